"""Compares onnxgrad's precisions on the workloads, and prints a Markdown table.

    python precisions.py DIR [NAME...]

DIR holds the models that compare.py exported. The trainers take their steps in turn, and each
figure is the median ratio of neighbouring steps, so a noisy machine affects both sides alike.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
from compare import NAMES, print_head, print_row

import onnxgrad as og

SETTINGS: dict[str, tuple[str, float | None]] = {
    "fp32": ("fp32", None),
    "bf16": ("bf16", None),
    "fp8": ("fp8", None),
    "fixed": ("fp16", 1024),
    "fp16": ("fp16", None),
}


def compare(folder: Path, name: str) -> None:
    batch = dict(np.load(folder / f"{name}.npz"))
    trainers = {
        key: og.Trainer(
            og.load(folder / f"{name}.onnx"),
            optimizer=og.AdamW(1e-4),
            precision=precision,
            loss_scale=scale,
        )
        for key, (precision, scale) in SETTINGS.items()
    }
    times: dict[str, list[float]] = {key: [] for key in trainers}
    while len(times["fp32"]) < 10 or sum(times["fp32"]) < 2:
        for key, trainer in trainers.items():
            start = time.perf_counter()
            trainer.step(batch)
            times[key].append(time.perf_counter() - start)

    def time_ratio(key: str, base: str) -> str:
        pairs = zip(times[key][1:], times[base][1:], strict=True)
        return f"{statistics.median(own / other for own, other in pairs):.2f}"

    narrow = ["bf16", "fp16", "fp8"]
    wide = trainers["fp32"].activation_bytes
    print_row(
        name,
        f"{wide / 2**20:.3g}",
        " / ".join(f"{trainers[key].activation_bytes / wide:.2f}" for key in narrow),
        " / ".join(time_ratio(key, "fp32") for key in narrow),
        time_ratio("fp16", "fixed"),
    )


def main(folder: Path, names: list[str]) -> None:
    print("\nRatios are for bf16 / fp16 / fp8, over fp32.\n")
    print_head(
        "workload",
        "fp32 activations, MiB",
        "activations",
        "step time",
        "automatic over fixed scale",
    )
    for name in names:
        compare(folder, name)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or NAMES)
