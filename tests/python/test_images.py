"""Folders of images, against Pillow."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image, ImageOps
from support import (
    RGB,
    accuracy,
    by_colour,
    call,
    linear,
    model,
    node,
    normal,
    pictures,
    reference,
    saved,
)

import onnxgrad as og


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data/a").mkdir(parents=True)


def picture(height=40, width=56, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def read(shape=("n", 3, 16, 20), dtype=np.float32, **options):
    source = model([node("Identity", "x")], inputs={"x": (dtype, list(shape))})
    return next(og.load(source).read(og.Dataset("data", **options)))["x"]


def expected(path, size=(20, 16)):
    upright = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    return np.asarray(upright.resize(size, Image.Resampling.BILINEAR)).transpose(2, 0, 1) / 255


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *(("x.png", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
        *(("x.JPG", mode, {}) for mode in ("RGB", "L", "CMYK")),
        *((f"x.{kind}", mode, {}) for kind in ("bmp", "tiff") for mode in ("RGB", "L", "P", "1")),
        ("x.tif", "RGB", {"compression": "tiff_lzw"}),
        ("x.webp", "RGB", {}),
        ("x.webp", "RGBA", {"lossless": True}),
        ("x.jpeg", "RGB", {"progressive": True}),
        ("really_a_png.jpg", "RGB", {"format": "PNG"}),
    ],
)
def test_each_kind_of_file(name, mode, options):
    picture().convert(mode).save(f"data/a/{name}", **options)
    np.testing.assert_allclose(read()[0], expected(f"data/a/{name}"), atol=1.5 / 255)


@pytest.mark.parametrize("size", [(1, 1), (5, 7), (16, 20), (3, 900), (1200, 1600)])
@pytest.mark.parametrize("name", ["x.png", "x.jpg"])
def test_any_size(name, size):
    picture(*size).save(f"data/a/{name}")
    np.testing.assert_allclose(read()[0], expected(f"data/a/{name}"), atol=2.5 / 255)


def test_sixteen_bits():
    grey = picture().convert("L")
    grey.save("eight.png")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save("data/a/x.png")
    np.testing.assert_allclose(read()[0], expected("eight.png"), atol=1.5 / 255)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["x.png", "x.jpg"])
def test_exif_turns_it_upright(name, orientation):
    (exif := Image.Exif())[274] = orientation
    picture().save(f"data/a/{name}", exif=exif)
    np.testing.assert_allclose(read()[0], expected(f"data/a/{name}"), atol=1.5 / 255)


def test_the_input_decides_the_layout():
    picture().save("data/a/x.png")
    plain = read()
    np.testing.assert_array_equal(read(("n", 16, 20, 3)), plain.transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(read(("n", 3, "h", "w"), image_size=(16, 20)), plain)
    assert read(("n", 3, "h", "w")).shape == (1, 3, 224, 224)
    np.testing.assert_allclose(read(dtype=np.uint8), 255 * plain, atol=0.501)
    grey = np.einsum("nchw,c->nhw", plain, [0.299, 0.587, 0.114])
    np.testing.assert_allclose(read(("n", 1, 16, 20))[:, 0], grey, atol=1e-6)
    mean = np.array([0.1, 0.2, 0.3])
    np.testing.assert_allclose(
        read(mean=mean, std=0.5), 2 * (plain - mean[:, None, None]), atol=1e-6
    )


@pytest.mark.parametrize("name", ["x.png", "x.jpg"])
def test_a_bad_image_is_named(name):
    picture().save(path := Path("data/a", name))
    whole = path.read_bytes()
    for contents, message in (whole[:-200], "cut short"), (b"", "empty"), (b"<html>", "web page"):
        path.write_bytes(contents)
        with pytest.raises(og.Error, match=f"^{path}: .*{message}"):
            read()


def test_a_huge_image_is_refused_before_it_is_decoded():
    picture().save(path := Path("data/a/x.jpg"))
    data = path.read_bytes()
    at = data.index(b"\xff\xc0") + 5
    path.write_bytes(data[:at] + b"\xf0\0\xf0\0" + data[at + 4 :])
    with pytest.raises(og.Error, match="over the limit"):
        read()


def test_so_is_a_chunk_that_is_longer_than_its_file():
    picture().save(path := Path("data/a/x.png"))
    path.write_bytes(path.read_bytes()[:33] + b"\x61\0\0\0tEXt")
    with pytest.raises(og.Error, match="a chunk is longer than the file"):
        read()


def save_classes():
    for index, name in enumerate(["a", "<b>&", "c c"]):
        Path("data", name, "deeper").mkdir(parents=True, exist_ok=True)
        for i in range(12):
            pixels = np.asarray(picture(20 + i, 30, i)) // 3
            pixels[..., index] += 150
            Image.fromarray(pixels).save(
                f"data/{name}/{'deeper/' * (i % 2)}{i}.{'JPG' if i % 3 else 'png'}"
            )
    Path("data/.ipynb_checkpoints").mkdir()
    for stray in "README.txt", "a/Thumbs.db", "a/._1.JPG", ".ipynb_checkpoints/x.png":
        Path("data", stray).write_text("not an image")
    nodes = [node("GlobalAveragePool", "x", "a"), node("Flatten", "a", "b"), node("Gemm", "b,w,c")]
    source = model(
        nodes,
        {"w": normal(3, 10), "c": normal(10)},
        inputs={"x": [1, 3, 8, 8]},
        outputs={"y": [1, 10]},
    )
    onnx.save(source, "m.onnx")


def test_one_command_trains_on_new_classes():
    save_classes()
    done = call(
        "train m.onnx --data data --validation 0.25 --mean 0.5 --std 0.25 --flip --crop "
        "--epochs 15 --lr 0.1 --batch-size 8 -o t.onnx --json"
    )
    assert "36 images in 3 classes" in done.stderr
    assert json.loads(done.stdout)["val_accuracy"] == 1
    names = og.load("t.onnx").class_names
    assert names == ["<b>&", "a", "c c"]
    for name in names:
        x = (expected(f"data/{name}/0.png", (8, 8))[None].astype(np.float32) - 0.5) / 0.25
        assert names[reference("t.onnx", {"x": x})[0].argmax()] == name
    assert json.loads(call("eval t.onnx --data data --json").stdout)["accuracy"] == 1
    call("run t.onnx --data data -o out.npz")
    assert np.load("out.npz")["y"].argmax(1).tolist() == [0] * 12 + [1] * 12 + [2] * 12


def test_variations_follow_the_seed_and_leave_validation_alone():
    save_classes()

    def history(seed=0, **options):
        loaded = og.load("m.onnx")
        assert loaded.fit_head("data") == 3
        trainer = og.Trainer(loaded, optimizer=og.SGD(0), seed=seed)
        return trainer.fit(og.Dataset("data", **options), validation=0.5, progress=False)[0]

    plain, cropped = history(), history(crop=True)
    assert cropped == history(crop=True) != history(1, crop=True)
    assert cropped["loss"] != plain["loss"]
    assert cropped["val_loss"] == plain["val_loss"]


def test_a_resumed_run_reads_as_the_first_part_did():
    save_classes()
    line = "train m.onnx --data data --schedule constant --checkpoint run.safetensors --resume"
    call(
        "train m.onnx --data data --schedule constant --mean 0.5 --std 0.2 --epochs 2 -o whole.onnx"
    )
    call(f"{line} --mean 0.5 --std 0.2 -o t.onnx")
    call(f"{line} --epochs 2 -o t.onnx")
    assert Path("t.onnx").read_bytes() == Path("whole.onnx").read_bytes()
    Path("data/a").rename("data/z")
    assert '"z" is not one of the model' in call(f"{line} --epochs 3 -o t.onnx", 1).stderr


def test_a_folder_of_splits_is_not_one_of_classes():
    for split in "seg_train", "seg_test":
        pictures(root=f"data/{split}")
    with pytest.raises(og.Error, match="give data/seg_train as the data"):
        og.load(linear()).fit_head("data")


@pytest.mark.parametrize(("training", "other"), [("train", "val"), ("Training", "Testing")])
def test_train_and_val_folders(training, other):
    pictures(root=f"data/{training}", each=5)
    pictures({"RED": RGB["red"], "blue": RGB["green"]}, root=f"data/{other}", each=2)
    onnx.save(by_colour(np.zeros((3, 3))), "m.onnx")
    done = call("train m.onnx --data data --lr 0.1 --epochs 9 --json -o t.onnx")
    assert "15 images in 3 classes" in done.stderr
    assert json.loads(done.stdout)["val_accuracy"] == 0.5 == accuracy("t.onnx --data data")


def test_a_few_damaged_images_are_skipped_and_many_are_refused():
    pictures(each=40, suffix="jpg")
    line = f"train {saved(by_colour(np.eye(3)[:, ::-1]))} --data pictures -o t.onnx"
    for number in range(7):
        path = Path(f"pictures/red/{number}.jpg")
        path.write_bytes(path.read_bytes()[:200])
        if number == 1:
            said = call(line).stderr
            assert ("skipping pictures/red/1.jpg" in said, "118 images" in said) == (True, True)
    said = call(line, 1).stderr
    assert ("7 of its 120 images cannot be read" in said, "epoch" in said) == (True, False)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("reads_on", [False, True])
def test_a_forked_child_can_use_or_drop_an_open_reader(reads_on):
    for number in range(6):
        picture(1500, 1500, number).save(f"data/a/{number}.jpg")
    loaded = og.load(by_colour(np.eye(3)))
    whole = next(loaded.read("data"))["x"]
    batches = loaded.read("data", batch_size=2)
    next(batches)
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        is_right = (
            not reads_on or (np.concatenate([each["x"] for each in batches]) == whole[2:]).all()
        )
        del batches
        os._exit(0 if is_right else 1)
    assert os.waitpid(child, 0)[1] == 0
