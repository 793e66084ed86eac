"""Times the readers of data. Prints Markdown tables.

    python reading.py DIR

DIR holds the resnet18 that compare.py exported.
"""

import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx.parser
from compare import print_head, print_row
from PIL import Image
from scaling import ratio, seconds_of

import onnxgrad as og

SMALL = """<ir_version: 8, opset_import: ["" : 17]>
small (float[n, 3, 4, 4] x) => (float[n, 2] y) <float[48, 2] w = {ZEROS}> {
    flat = Flatten(x)
    y = MatMul(flat, w)
}""".replace("ZEROS", ",".join("0" * 96))


def write_photos(path: Path, count: int) -> None:
    """Of ImageNet's usual size, 500 by 375, with enough noise for about its 100 kB."""
    generator = np.random.default_rng(0)
    for i in range(count):
        coarse = Image.fromarray(generator.integers(20, 236, (12, 16, 3), np.uint8))
        pixels = np.asarray(coarse.resize((500, 375))) + generator.normal(0, 16, (375, 500, 1))
        (path / f"class{i % 2}").mkdir(parents=True, exist_ok=True)
        photo = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        photo.save(path / f"class{i % 2}/{i}.jpg", quality=90)


def write_rows(path: Path, count: int) -> None:
    x = np.random.default_rng(0).standard_normal((count, 3, 4, 4), np.float32)
    labels = np.arange(count) % 2
    if path.suffix == ".csv":
        header = ",".join([*(f"x{i}" for i in range(48)), "label"])
        np.savetxt(path, np.c_[x.reshape(count, -1), labels], "%g", ",", header=header, comments="")
    else:
        (np.savez_compressed if "compressed" in path.name else np.savez)(path, x=x, labels=labels)


def fit(source: Path, data: Path) -> None:
    og.Trainer(og.load(source)).fit(data, progress=False)


def loader_share(source: Path, folder: Path) -> None:
    write_photos(folder / "photos", 192)
    model = og.load(source)
    model.replace_head(2)
    trainer = og.Trainer(model, optimizer=og.AdamW(1e-4))
    decoded = next(model.read(folder / "photos", batch_size=192, labels="labels"))
    varied = og.Dataset(folder / "photos", flip=True, crop=True)
    train = partial(trainer.fit, batch_size=16, progress=False)
    slower = ratio(lambda: train(varied), lambda: train(decoded))
    alone = statistics.median(
        seconds_of(lambda: sum(1 for _ in model.read(varied, batch_size=16))) for _ in range(3)
    )
    print_head("resnet18", "an epoch's extra time over decoded arrays", "decoding alone")
    print_row("share", f"{1 - 1 / slower:.1%}", f"{alone / seconds_of(lambda: train(varied)):.1%}")


def main(models: Path, folder: Path) -> None:
    print()
    if (models / "resnet18.onnx").exists():
        loader_share(models / "resnet18.onnx", folder)
    onnx.save(onnx.parser.parse_model(SMALL), folder / "small.onnx")
    print()
    print_head("data", "samples", "10 x the data: time")
    kinds: list[tuple[str, int, Callable[[Path, int], None]]] = [
        ("plain.npz", 60000, write_rows),
        ("compressed.npz", 60000, write_rows),
        ("table.csv", 20000, write_rows),
        ("photos", 200, write_photos),
    ]
    for name, count, write in kinds:
        few, many = (folder / f"{size}{name}" for size in (count, 10 * count))
        write(few, count)
        write(many, 10 * count)
        small = folder / "small.onnx"
        print_row(
            name, str(count), f"{ratio(partial(fit, small, many), partial(fit, small, few)):.1f}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
