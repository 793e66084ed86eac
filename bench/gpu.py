"""Times a step on the GPU, and prints a row of a Markdown table as soon as it has one.

    python gpu.py DIR onnxgrad|pytorch|export [NAME...]

Our times are kept in DIR, and PyTorch's are given over them. Each workload has a process of its
own, so one that fails does not end the others. Both sides read a batch that is on the GPU, and
neither uses TF32.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from compare import HERE, NAMES, export, print_head

SWITCHES = ["lanes", "join", "split-k"]
HEADS = {
    "onnxgrad": ["step, ms", *(f"time without {each}" for each in SWITCHES)],
    "pytorch": ["eager, ms", "in one CUDA graph", "x eager", "x graph"],
}


def main(folder: Path, side: str, names: list[str]) -> bool:
    with ThreadPoolExecutor() as pool:
        exports = [pool.submit(export, folder, name) for name in names]
    errors = [error for each in exports if (error := each.exception())]
    for error in errors:
        print(error, flush=True)
    if side == "export":
        return not errors
    print_head(side, *HEADS[side])
    command = [sys.executable, str(HERE / "gpu_steps.py"), str(folder), side]
    failed = [name for name in names if subprocess.run([*command, name]).returncode != 0]
    print(f"These failed: {', '.join(failed)}" if failed else "")
    return not failed


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:] or NAMES))
