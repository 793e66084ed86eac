"""Draws the automatic loss scale and the loss over one epoch of the demo. It needs matplotlib.

make demo && python plot_loss_scale.py build/demo docs/loss_scale.svg
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import onnxgrad as og

BATCH_SIZE = 64


def main(folder: Path, target: Path) -> None:
    data = dict(np.load(folder / "train.npz"))
    trainer = og.Trainer(og.load(folder / "cnn.onnx"), precision="fp16")
    order = np.random.default_rng(0).permutation(len(data["x"]))
    scales, losses = [], []
    for start in range(0, len(order), BATCH_SIZE):
        rows = order[start : start + BATCH_SIZE]
        scales.append(trainer.loss_scale)
        losses.append(trainer.step({name: array[rows] for name, array in data.items()}))

    plt.rcParams["svg.fonttype"] = "none"
    figure, (top, bottom) = plt.subplots(2, figsize=(8, 4), sharex=True, layout="constrained")
    top.semilogy(scales, base=2, linewidth=0.5)
    top.set(ylabel="loss scale", title=f"{trainer.steps} steps, {trainer.skipped_steps} skipped")
    bottom.plot(losses, linewidth=0.5)
    bottom.set(xlabel="step", ylabel="loss", ylim=(0, None))
    figure.savefig(target)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
