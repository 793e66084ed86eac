"""Fine-tunes a ResNet-18 that was trained on ImageNet, by one command, on a folder of images.

python finetune_resnet18.py DIR
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from fashion_mnist import read_split
from PIL import Image

CLASSES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "shoe", "bag", "boot"]
SIZE, MEAN, DEVIATION = 56, 0.45, 0.225


def write_images(folder: Path, count: int) -> None:
    data = read_split("train")
    for i, label in enumerate(data["labels"][:count]):
        (folder / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(data["x"][i, 0]).save(folder / CLASSES[label] / f"{i}.png")


def held_out_accuracy(path: Path, count: int) -> float:
    data = read_split("t10k")
    session = onnxruntime.InferenceSession(path)
    names = np.array(json.loads(session.get_modelmeta().custom_metadata_map["class_names"]))
    larger = [
        Image.fromarray(x[0]).resize((SIZE, SIZE), Image.Resampling.BILINEAR)
        for x in data["x"][:count]
    ]
    x = (np.array(larger, np.float32)[:, None].repeat(3, 1) / 255 - MEAN) / DEVIATION
    found = names[session.run(None, {"x": x})[0].argmax(1)]
    return float(np.mean(found == np.array(CLASSES)[data["labels"][:count]]))


def main(folder: Path) -> None:
    write_images(folder / "clothes", 4000)
    torch.onnx.export(
        timm.create_model("resnet18.a1_in1k", pretrained=True),
        (torch.zeros(2, 3, SIZE, SIZE),), folder / "resnet18.onnx", dynamo=False,
        training=torch.onnx.TrainingMode.PRESERVE, do_constant_folding=False,
        input_names=["x"], dynamic_axes={"x": {0: "batch"}},
    )  # fmt: skip
    command = (
        f"onnxgrad train resnet18.onnx --data clothes --mean {MEAN} --std {DEVIATION} --epochs 2 "
        "--validation 0.1 --report resnet18.html -o resnet18_tuned.onnx"
    )
    subprocess.run(command.split(), cwd=folder, check=True)
    accuracy = held_out_accuracy(folder / "resnet18_tuned.onnx", 1000)
    print(f"after, in ONNX Runtime: held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
