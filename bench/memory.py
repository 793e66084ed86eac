"""Measures what `memory_limit` costs, what LoRA saves and what attention needs. Prints tables.

    python memory.py DIR

DIR keeps the exported models.
"""

import sys
from pathlib import Path

import numpy as np
from compare import export, measure, print_head, print_row
from onnx import parser
from scaling import ratio

import onnxgrad as og


def limit(folder: Path, name: str, share: float) -> None:
    """The limit covers gradients and scratch too, and is a share of the activations alone."""
    export(folder, name)
    batch = dict(np.load(folder / f"{name}.npz"))
    plain = og.Trainer(og.load(folder / f"{name}.onnx"))
    plain.step(batch)
    limited = og.Trainer(
        og.load(folder / f"{name}.onnx"), memory_limit=share * plain.activation_bytes
    )
    slower = ratio(lambda: limited.step(batch), lambda: plain.step(batch))
    sizes = plain.activation_bytes, plain.arena_bytes, limited.arena_bytes
    print_row(name, *(f"{size / 2**20:.1f}" for size in sizes), f"{slower:.2f}")


ATTENTION = """
<ir_version: 9, opset_import: ["": 17]>
attention (float[1, 12, length, 64] x) => (float[1, 12, length, 64] y) <float[1] w = {0.1}> {
    q = Mul(x, w)
    k = Transpose<perm = [0, 1, 3, 2]>(q)
    scores = MatMul(q, k)
    shares = Softmax(scores)
    y = MatMul(shares, q)
}
"""


def attention(length: int) -> None:
    trainer = og.Trainer(og.load(parser.parse_model(ATTENTION)), loss="mse", trainable=["w"])
    x = np.ones((1, 12, length, 64), np.float32)
    trainer.step({"x": x, "labels": x})
    print_row(str(length), f"{trainer.arena_bytes / 2**20:.1f}")


def main(folder: Path) -> None:
    print()
    print_head("workload", "activations, MiB", "arena", "under the limit", "step time")
    limit(folder, "bert", 1 / 3)
    limit(folder, "resnet18", 2 / 3)
    export(folder, "gpt")
    command = (
        "onnxgrad",
        "bench",
        str(folder / "gpt.onnx"),
        "--data",
        str(folder / "gpt.npz"),
        "--json",
    )
    print()
    print_head("gpt", "peak, MiB", "step, ms")
    for title, figures in {
        "all weights": measure(*command),
        "LoRA": measure(*command, "--lora"),
    }.items():
        print_row(title, f"{figures.peak_mib:.0f}", f"{figures.step_ms:.0f}")
    print()
    print_head("attention's length", "arena, MiB")
    for length in (256, 512, 1024, 2048):
        attention(length)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
