"""Runs whose checkpoints were written by a release, on models that later ones treat differently.

With that release on the PYTHONPATH, this writes checkpoints/NAME.safetensors, from part way through
each run, and checkpoints/outputs.safetensors, with the output that each run ended on.
"""

import contextlib
from pathlib import Path

import numpy as np
import safetensors.numpy
from support import (
    behind_if,
    constant_q,
    dynamically_quantized,
    fresh_mlp,
    images,
    model,
    node,
    normal,
    ones,
    shared_embedding,
    small_cnn,
)

import onnxgrad as og

FOLDER = Path(__file__).parent / "checkpoints"
LABELS = np.arange(150) % 2
IDS = np.arange(150).reshape(150, 1) % 7
MERGED = [
    node("Gemm", "x,w,zero", "a"),
    node("LayerNormalization", "a,one,zero", "b"),
    node("Gemm", "b,v,zero"),
]
RUNS = {
    "raw_table": (fresh_mlp(3, 4, 2), 500 + 100 * normal(150, 3), LABELS, {}),
    "two_copies": (shared_embedding(normal(8, 4)), IDS, IDS + 1, {}),
    "quantization_scales": (dynamically_quantized(), normal(150, 3), LABELS, {}),
    "merged_biases": (
        model(
            MERGED,
            {"w": normal(4, 4), "v": normal(4, 4, seed=1), "one": ones(4), "zero": 0 * ones(4)},
        ),
        normal(150, 4),
        LABELS,
        {},
    ),
    "constant_q": (constant_q(), normal(150, 1, 128), LABELS, {}),
    "one_hot": (fresh_mlp(3, 4, 2), normal(150, 3), np.eye(2, dtype="f")[LABELS], {}),
    "copies_its_input": (
        model([node("Gather", "table,x")], {"table": normal(7, 7)}, inputs={"x": (np.int64, None)}),
        IDS.repeat(3, 1),
        IDS.repeat(3, 1),
        {},
    ),
    "last_batch_of_one": (small_cnn(), images(129)["x"], images(129)["labels"], {}),
    "lora_beside_if": (behind_if(), normal(150, 8), LABELS, {"lora": og.LoRA(2)}),
}


class Stop(Exception):
    pass


def stop(metrics):
    raise Stop


def fit(name, **options):
    """Returns the trainer, and its output at the end."""
    source, x, labels, chosen = RUNS[name]
    trainer = og.Trainer(og.load(source), **chosen)
    with contextlib.suppress(Stop):
        trainer.fit({"x": x, "labels": labels}, epochs=8, progress=False, **options)
    return trainer, trainer.model.run({"x": x[:7]})["y"]


if __name__ == "__main__":
    for name in RUNS:
        fit(name, checkpoint=FOLDER / f"{name}.safetensors", on_epoch=stop)
    outputs = {name: fit(name)[1] for name in RUNS}
    safetensors.numpy.save_file(outputs, FOLDER / "outputs.safetensors")
