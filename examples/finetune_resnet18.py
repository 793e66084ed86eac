"""Exports a ResNet-18 that was trained on ImageNet, and fine-tunes it on some of Fashion-MNIST.

python finetune_resnet18.py DIR
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from fashion_mnist import read_split

import onnxgrad as og


def images(split: str, count: int) -> dict[str, np.ndarray]:
    """As the network expects them: larger, and in three channels."""
    data = read_split(split)
    x = data["x"][:count].repeat(3, 1).repeat(2, 2).repeat(2, 3)
    return {"x": ((x - x.mean()) / x.std()).astype(np.float32), "labels": data["labels"][:count]}


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    torch.onnx.export(
        timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10),
        (torch.zeros(2, 3, 56, 56),), folder / "resnet18.onnx", dynamo=False,
        training=torch.onnx.TrainingMode.PRESERVE, do_constant_folding=False,
        input_names=["x"], dynamic_axes={"x": {0: "batch"}},
    )  # fmt: skip
    held_out = images("t10k", 1000)
    trainer = og.Trainer(og.load(folder / "resnet18.onnx"), optimizer=og.AdamW(lr=1e-3))
    print(f"before: held-out accuracy {trainer.evaluate(held_out)['accuracy']:.1%}")
    trainer.fit(images("train", 4000), batch_size=32)
    trainer.export(folder / "resnet18_tuned.onnx")
    session = onnxruntime.InferenceSession(folder / "resnet18_tuned.onnx")
    best = session.run(None, {"x": held_out["x"]})[0].argmax(1)
    print(f"after, in ONNX Runtime: held-out accuracy {np.mean(best == held_out['labels']):.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
