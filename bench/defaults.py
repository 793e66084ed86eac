"""Held-out results with no flag but --epochs, beside the best of a small grid of flags.

    python defaults.py DIR [PAIR...]

Each pair is a real model and real data. Fashion-MNIST is by Zalando Research, the texts are from
Debian's `fortunes`, and the tables come with scikit-learn.
"""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from sklearn import datasets
from tokenizers import Tokenizer

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import fashion_mnist
import fortunes

CLASSES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "shoe", "bag", "boot"]
MINILM, DINO = "Xenova/all-MiniLM-L6-v2", "facebook/dinov2-small"
IMAGENET = "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"
SUFFIXES = {"clothes": "", "fashion": ".npz", "fortunes": ".npz"}


def export(net: torch.nn.Module, shape: tuple[int, ...], path: Path, **options: object) -> None:
    torch.onnx.export(
        net, (torch.zeros(2, *shape),), path, dynamo=False, input_names=["x"], output_names=["y"],
        dynamic_axes={"x": {0: "batch"}, "y": {0: "batch"}}, **options,
    )  # fmt: skip


def resnet(path: Path, *, folded: bool) -> None:
    """Nothing beside it says how its pixels are scaled."""
    net = timm.create_model("resnet18.a1_in1k", pretrained=True).train(not folded)
    mode = torch.onnx.TrainingMode.EVAL if folded else torch.onnx.TrainingMode.PRESERVE
    export(net, (3, 64, 64), path, training=mode, do_constant_folding=folded)


def vit(path: Path) -> None:
    class Backbone(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = transformers.AutoModel.from_pretrained(DINO, attn_implementation="eager")

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.net(x).last_hidden_state

    export(Backbone().eval(), (3, 56, 56), path)
    shutil.copy(hf_hub_download(DINO, "preprocessor_config.json"), path.parent)


def published(file: str, path: Path) -> None:
    shutil.copy(hf_hub_download(MINILM, file), path)


def cnn(path: Path) -> None:
    onnx.save(fashion_mnist.untrained_cnn(), path)


def mlp(inputs: int, outputs: int, path: Path) -> None:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(inputs, 64), torch.nn.ReLU(), torch.nn.Linear(64, outputs)]
    export(torch.nn.Sequential(*layers), (inputs,), path)


def write_data(folder: Path) -> None:
    for part, source, images in ("train", "train", 600), ("test", "t10k", 1000):
        data = fashion_mnist.read_split(source)
        np.savez(folder / f"fashion_{part}.npz", x=data["x"][:5000], labels=data["labels"][:5000])
        for i, label in enumerate(data["labels"][:images]):
            place = folder / f"clothes_{part}" / CLASSES[label]
            place.mkdir(parents=True, exist_ok=True)
            Image.fromarray(data["x"][i, 0]).save(place / f"{i}.png")
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_padding(length=40)
    tokenizer.enable_truncation(40)
    texts = [sample for half in fortunes.load(200) for sample in half]
    for part, samples in ("train", texts[::2]), ("test", texts[1::2]):
        ids = np.array([tokenizer.encode(text).ids for text, _ in samples])
        np.savez(
            folder / f"fortunes_{part}.npz", input_ids=ids, attention_mask=np.sign(ids),
            token_type_ids=0 * ids, labels=[topic for _, topic in samples],
        )  # fmt: skip
    tables = {
        "wine": datasets.load_wine(),
        "cancer": datasets.load_breast_cancer(),
        "diabetes": datasets.load_diabetes(scaled=False),
    }
    for name, table in tables.items():
        rows = np.random.default_rng(0).permutation(np.column_stack([table.data, table.target]))
        header = ",".join([*table.feature_names, "label"])
        for part, some in zip(("test", "train"), np.split(rows, [len(rows) // 3]), strict=True):
            np.savetxt(
                folder / f"{name}_{part}.csv", some, "%.10g", ",", header=header, comments=""
            )


def grid(rates: str, batch_size: int = 32, flags: str = "") -> list[str]:
    schedule = f"--batch-size {batch_size} --schedule linear --warmup 10"
    return [f"--lr {rate} {schedule} {flags}".strip() for rate in rates.split()]


@dataclass
class Pair:
    write_model: Callable[[Path], None]
    data: str
    epochs: int
    grid: list[str]


TABLES = grid("1e-3 3e-3 1e-2 3e-2", 8) + grid("1e-2 3e-2")
PAIRS = {
    "resnet18_folded": Pair(
        partial(resnet, folded=True), "clothes", 5, grid("3e-5 1e-4 3e-4 1e-3", flags=IMAGENET)
    ),
    "resnet18": Pair(
        partial(resnet, folded=False), "clothes", 5, grid("3e-4 1e-3 3e-3", flags=IMAGENET)
    ),
    "dinov2_backbone": Pair(vit, "clothes", 3, grid("1e-5 3e-5 1e-4")),
    "minilm": Pair(partial(published, "onnx/model.onnx"), "fortunes", 3, grid("3e-5 1e-4 3e-4")),
    "minilm_quantized": Pair(
        partial(published, "onnx/model_quantized.onnx"),
        "fortunes",
        3,
        grid("3e-3 1e-2") + grid("1e-3 3e-3", flags="--lora"),
    ),
    "fresh_cnn": Pair(cnn, "fashion", 3, grid("3e-4 1e-3 3e-3 1e-2")),
    "wine": Pair(partial(mlp, 13, 3), "wine", 5, TABLES),
    "cancer": Pair(partial(mlp, 30, 2), "cancer", 5, TABLES),
    "diabetes": Pair(partial(mlp, 10, 1), "diabetes", 10, TABLES),
}


def score(folder: Path, name: str, flags: str) -> float:
    """Accuracy, or R squared for a quantity, in points."""
    pair = PAIRS[name]
    train, test = (
        f"{pair.data}_{part}{SUFFIXES.get(pair.data, '.csv')}" for part in ("train", "test")
    )
    for line in (
        f"train {name}/model.onnx --data {train} --epochs {pair.epochs} -q -o tuned.onnx {flags}",
        f"eval tuned.onnx --data {test} --json",
    ):
        printed = subprocess.check_output(["onnxgrad", *line.split()], cwd=folder)
    metrics = json.loads(printed)
    if "accuracy" in metrics:
        return 100 * float(metrics["accuracy"])
    targets = np.loadtxt(folder / test, delimiter=",", skiprows=1)[:, -1]
    return 100 * float(1 - metrics["loss"] / targets.var())


def prepare(folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_data(folder)
    for name in names:
        (folder / name).mkdir(exist_ok=True)
        PAIRS[name].write_model(folder / name / "model.onnx")


def main(folder: Path, names: list[str]) -> None:
    prepare(folder, names)
    print(
        "| pair | epochs | no flags | seconds | best of the grid | its flags |\n" + "|---" * 6 + "|"
    )
    for name in names:
        start = time.perf_counter()
        ours = score(folder, name, "")
        seconds = time.perf_counter() - start
        best, flags = max((score(folder, name, flags), flags) for flags in PAIRS[name].grid)
        row = f"{name} | {PAIRS[name].epochs} | {ours:.1f} | {seconds:.1f} | {best:.1f} | `{flags}`"
        print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(PAIRS))
