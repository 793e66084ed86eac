"""Times a step of the Windows build under Wine beside Linux's, and prints a Markdown table.

    python windows.py DIR [WORKLOAD...]

DIR has the exported workloads. The two take turns, and each time is the median of five rounds.
"""

import json
import os
import statistics
import sys
from pathlib import Path

from compare import HERE, NAMES, output_of, print_head, print_row

BUILD = HERE.parent / "build"
COMMANDS = [["onnxgrad"], ["wine", str(BUILD / "windows/onnxgrad.exe")]]


def step_ms(command: list[str], stem: Path) -> float:
    said = output_of(*command, "bench", f"{stem}.onnx", "--data", f"{stem}.npz", "--json")
    return float(json.loads(said)["step_ms"])


def main(folder: Path, names: list[str]) -> None:
    os.environ.update(WINEPREFIX=str(BUILD / "wine"), WINEDEBUG="-all")
    print_head("workload", "Linux, ms", "under Wine", "ratio")
    for name in names:
        rounds = [[step_ms(command, folder / name) for command in COMMANDS] for _ in range(5)]
        linux, wine = map(statistics.median, zip(*rounds, strict=True))
        print_row(name, f"{linux:.4g}", f"{wine:.4g}", f"{wine / linux:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(NAMES))
