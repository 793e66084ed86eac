"""Times inference beside ONNX Runtime, and how a step scales. Prints a Markdown table.

    python scaling.py DIR [NAME...]

DIR holds the models that compare.py exported. What is compared takes turns, and each figure is the
median ratio of neighbouring runs.
"""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from compare import NAMES, print_head, print_row

import onnxgrad as og


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def turn(work: Callable[[], object]) -> float:
    """Its time, as the median of a tenth of a second at least."""
    time.sleep(0.05)  # The other's threads stop spinning.
    times = [seconds_of(work)]
    while sum(times) < 0.1:
        times.append(seconds_of(work))
    return statistics.median(times)


def ratio(first: Callable[[], object], second: Callable[[], object]) -> float:
    """The time of the first over that of the second."""
    return statistics.median([turn(first) / turn(second) for _ in range(6)][1:])


def second_thread(
    trainers: list[og.Trainer], batch: dict[str, np.ndarray], rounds: int = 21
) -> tuple[float, float]:
    """What two cores gain over one: on one step, and on two steps that share nothing.

    Cores differ in speed, so that of one is the mean of both.
    """
    cores = sorted(os.sched_getaffinity(0))

    def rate_alone(index: int) -> float:
        os.sched_setaffinity(0, [cores[index % len(cores)]])  # Of the calling thread.
        return 1 / turn(partial(trainers[index].step, batch))

    shared, apart = [], []
    with ThreadPoolExecutor(2) as pool:
        for _ in range(1 + rounds):
            og.set_threads(1)
            before = pool.submit(rate_alone, 0).result()
            both = sum(pool.map(rate_alone, (0, 1)))
            og.set_threads(2)
            together = 1 / turn(partial(trainers[0].step, batch))
            og.set_threads(1)
            one = (before + pool.submit(rate_alone, 1).result()) / 2
            shared.append(together / one)
            apart.append(both / one)
    og.set_threads(0)
    return statistics.median(shared[1:]), statistics.median(apart[1:])


def inference_ratio(trainer: og.Trainer, x: np.ndarray) -> float:
    with tempfile.TemporaryDirectory() as folder:
        trainer.export(Path(folder) / "model.onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = og.get_threads()
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(Path(folder) / "model.onnx", options)
        model = og.load(Path(folder) / "model.onnx")
    return ratio(lambda: session.run(None, {"x": x}), lambda: model.run({"x": x}))


def compile_seconds(trainer: og.Trainer, batches: list[dict[str, np.ndarray]]) -> float:
    """A label out of range ends a step at its first check, so little but compiling is timed."""

    def refused(batch: dict[str, np.ndarray]) -> None:
        with contextlib.suppress(og.Error):
            trainer.step({**batch, "labels": batch["labels"] - 10**6})

    first, again = ([seconds_of(partial(refused, each)) for each in batches] for _ in range(2))
    for batch in batches:
        trainer.step(batch)  # Nothing but the labels may have been refused.
    return statistics.median(first) - statistics.median(again)


def of_other_sizes(batch: dict[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    return [
        {key: np.resize(value, (size, *value.shape[1:])) for key, value in batch.items()}
        for size in (3, 4, 5)
    ]


def seconds_for_new_length(path: Path, batch: dict[str, np.ndarray]) -> float:
    """Compiling, for a model of tokens. Its file declares a length that its nodes do not need."""
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder) / "model.onnx")
        trainer = og.Trainer(og.load(Path(folder) / "model.onnx"), optimizer=og.AdamW(1e-4))
    trainer.step(batch)
    shorter = [
        {key: value[:, :length].copy() if value.ndim > 1 else value for key, value in batch.items()}
        for length in (120, 96, 77)
    ]
    return compile_seconds(trainer, shorter)


def ten_times_the_batch(trainer: og.Trainer, batch: dict[str, np.ndarray]) -> tuple[float, float]:
    """The ratios of time and of activation memory."""
    larger = {key: np.concatenate([value] * 10) for key, value in batch.items()}
    trainer.step(larger)
    memory = trainer.activation_bytes
    tenfold = ratio(lambda: trainer.step(larger), lambda: [trainer.step(batch) for _ in range(10)])
    return 10 * tenfold, memory / trainer.activation_bytes


def measure(folder: Path, name: str) -> float:
    batch = dict(np.load(folder / f"{name}.npz"))
    trainer, other = (
        og.Trainer(og.load(folder / f"{name}.onnx"), optimizer=og.AdamW(1e-4)) for _ in range(2)
    )
    inference = inference_ratio(trainer, batch["x"])
    threads = (f"{each:.2f}" for each in second_thread([trainer, other], batch))
    compiling = f"{1e3 * compile_seconds(trainer, of_other_sizes(batch)):.0f}"
    if batch["x"].dtype == np.int64:
        compiling += f" / {1e3 * seconds_for_new_length(folder / f'{name}.onnx', batch):.0f}"
    tenfold = (f"{each:.1f}" for each in ten_times_the_batch(trainer, batch))
    print_row(name, f"{inference:.2f}", *threads, compiling, *tenfold)
    return inference


def main(folder: Path, names: list[str]) -> None:
    print()
    print_head(
        "workload",
        "inference, x ONNX Runtime",
        "two threads, x one",
        "two trainers, x one",
        "compiling for a new batch / length, ms",
        "10 x batch: time",
        "activations",
    )
    mean = statistics.geometric_mean([measure(folder, name) for name in names])
    print_row("geometric mean", f"{mean:.2f}", *[""] * 5)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or NAMES)
