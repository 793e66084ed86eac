"""Times two one-thread replicas beside one, and beside PyTorch's. Prints Markdown tables.

    python replicas.py DIR

Each process has the workload's whole batch. The modes take turns, and each figure is a median.
"""

import json
import statistics
import sys
from pathlib import Path

from compare import HERE, export, output_of, print_head, print_row

import onnxgrad as og

RUNS = [(1, "alone"), (2, "plain"), (2, "sharded"), (2, "alone"), (2, "ddp")]


def run(count: int, folder: Path, name: str, mode: str) -> dict[str, float]:
    launch = f"mpirun --allow-run-as-root --use-hwthread-cpus --bind-to hwthread -n {count}".split()
    printed = output_of(*launch, sys.executable, HERE / "replica_step.py", folder, name, mode)
    return dict(json.loads(printed.splitlines()[-1]))


def measure(folder: Path, name: str) -> None:
    export(folder, name)
    rounds = [[run(count, folder, name, mode) for count, mode in RUNS] for _ in range(3)]
    size = sum(each.nbytes for each in og.load(folder / f"{name}.onnx").parameters.values())
    for i, (count, mode) in enumerate(RUNS):
        last = rounds[-1][i]
        share = statistics.median(each[0]["step_ms"] / each[i]["step_ms"] for each in rounds)
        print_row(
            f"{name}, {size / 2**20:.1f} MiB" if i == 0 else "",
            f"{count} {mode}",
            f"{statistics.median(each[i]['step_ms'] for each in rounds):.0f}",
            f"{share:.0%}",
            f"{last['optimizer_mib']:.1f}" if "optimizer_mib" in last else "",
            f"{last['peak_mib']:.0f}",
        )


if __name__ == "__main__":
    print()
    print_head(
        "gradients", "processes", "step, ms", "throughput of each", "optimizer, MiB", "peak, MiB"
    )
    for workload in "resnet18", "bert":
        measure(Path(sys.argv[1]), workload)
