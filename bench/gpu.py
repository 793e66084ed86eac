"""Times a step on the GPU beside PyTorch's, and prints a Markdown table for each precision.

    python gpu.py DIR [NAME...]

Each workload and precision has a process. They all compile at once, and are then timed in turn.
Both sides read a batch that is on the GPU, and neither uses TF32.
"""

import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

from compare import HERE, NAMES, export, print_row

PRECISIONS = ["fp32", "bf16"]
FACTORS = [1, 8]


def answer(worker: "subprocess.Popen[str]") -> list[float]:
    assert worker.stdout is not None
    for line in worker.stdout:
        if line.startswith("["):
            return list(json.loads(line))
    sys.exit(f"{worker.args!r} failed")


def ask(worker: "subprocess.Popen[str]", request: str) -> None:
    print(request, file=worker.stdin, flush=True)


def main(folder: Path, names: list[str]) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(export, folder), names))
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    workers = {
        key: start([sys.executable, HERE / "gpu_steps.py", folder, *key])
        for key in product(names, PRECISIONS)
    }
    for factor in FACTORS:
        for worker in workers.values():
            ask(worker, str(factor))
        for worker in workers.values():
            answer(worker)
        for precision in PRECISIONS:
            print()
            title = f"{precision}, {factor} x the batch"
            print_row(title, "step, ms", "PyTorch eager / compiled", "x eager", "x compiled")
            print_row(*["---"] * 5)
            ratios = []
            for name in names:
                ask(workers[name, precision], "time")
                ours, *peers = answer(workers[name, precision])
                ratios.append([peer / ours for peer in peers])
                listed = " / ".join(f"{peer:.4g}" for peer in peers)
                print_row(name, f"{ours:.4g}", listed, *(f"{each:.2f}" for each in ratios[-1]))
            means = map(statistics.geometric_mean, zip(*ratios, strict=True))
            print_row("geometric mean", "", "", *(f"{mean:.2f}" for mean in means))
    for worker in workers.values():
        worker.communicate()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or NAMES)
