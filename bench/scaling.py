"""Times inference beside ONNX Runtime, and how a step scales. Prints a Markdown table.

    python scaling.py DIR [NAME...]

DIR holds the models that compare.py exported. What is compared takes turns, and each figure is the
median ratio of neighbouring runs.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from compare import NAMES, print_row

import onnxgrad as og


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ratio(first: Callable[[], object], second: Callable[[], object]) -> float:
    """The time of the first over that of the second."""

    def turn(work: Callable[[], object]) -> float:
        time.sleep(0.05)  # The other's threads stop spinning.
        times = [seconds_of(work)]
        while sum(times) < 0.1:
            times.append(seconds_of(work))
        return statistics.median(times)

    return statistics.median([turn(first) / turn(second) for _ in range(6)][1:])


def inference_ratio(trainer: og.Trainer, x: np.ndarray) -> float:
    with tempfile.TemporaryDirectory() as folder:
        trainer.export(Path(folder) / "model.onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = og.get_threads()
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(Path(folder) / "model.onnx", options)
        model = og.load(Path(folder) / "model.onnx")
    return ratio(lambda: session.run(None, {"x": x}), lambda: model.run({"x": x}))


def measure(folder: Path, name: str) -> float:
    batch = dict(np.load(folder / f"{name}.npz"))
    trainer = og.Trainer(og.load(folder / f"{name}.onnx"), optimizer=og.AdamW(1e-4))

    def step_on(threads: int) -> None:
        og.set_threads(threads)
        trainer.step(batch)
        og.set_threads(0)

    inference = inference_ratio(trainer, batch["x"])
    threads = ratio(lambda: step_on(1), lambda: step_on(2))
    print_row(name, f"{inference:.2f}", f"{threads:.2f}")
    return inference


def main(folder: Path, names: list[str]) -> None:
    print()
    print_row("workload", "inference, x ONNX Runtime", "two threads, x one")
    print_row(*["---"] * 3)
    mean = statistics.geometric_mean([measure(folder, name) for name in names])
    print_row("geometric mean", f"{mean:.2f}", "")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or NAMES)
