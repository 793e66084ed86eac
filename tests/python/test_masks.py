"""Segmentation: masks as people save them, and what is learned from them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support import assert_close, call, model, node, normal, reference

import onnxgrad as og

pytestmark = pytest.mark.usefixtures("in_tmp")
COLOURS = np.uint8([[0, 0, 0], [0, 200, 0], [200, 0, 0]])


def pixelwise(classes, stride=1, side=16):
    weights = {"w": 0.1 * normal(classes, 3, stride, stride), "b": np.zeros(classes, np.float32)}
    shape = ["n", classes, side // stride, side // stride]
    nodes = [node("Conv", "x,w,b", strides=[stride, stride])]
    return model(nodes, weights, inputs={"x": ["n", 3, side, side]}, outputs={"y": shape})


def classes_of(i, side=16):
    blocks = np.random.default_rng(i).integers(0, 3, (4, 4), np.uint8)
    return blocks.repeat(side // 4, 0).repeat(side // 4, 1)


def data_set(save=lambda mask, path: Image.fromarray(mask).save(f"{path}.png"), side=16, count=8):
    for folder in "images", "masks":
        Path("set", folder).mkdir(parents=True)
    for i in range(count):
        Image.fromarray(COLOURS[classes_of(i, side)]).save(f"set/images/{i}.png")
        save(classes_of(i, side), f"set/masks/{i}")
    return "set"


def labels_in(data="set", classes=3):
    return next(og.load(pixelwise(classes)).read(data, labels="labels"))["labels"]


def with_palette(mask, path, order=(0, 1, 2)):
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[mask])
    image.putpalette(COLOURS[list(order)].tobytes())
    image.save(f"{path}.png")


@pytest.mark.parametrize(
    "save",
    [
        with_palette,
        lambda mask, path: with_palette(mask, path, np.roll([0, 1, 2], int(path[-1]))),
        lambda mask, path: Image.fromarray(COLOURS[mask]).save(f"{path}.bmp"),
        lambda mask, path: Image.fromarray(mask).convert("RGB").save(f"{path}_mask.PNG"),
        lambda mask, path: Image.fromarray(np.uint16(mask)).save(f"{path}.tif"),
        lambda mask, path: Image.fromarray(mask + 1).save(f"{path}.png"),
        lambda mask, path: Image.fromarray(np.uint8([0, 128, 255])[mask]).save(f"{path}.png"),
        lambda mask, path: Image.fromarray(mask[::2, ::2]).save(f"{path}.png"),
    ],
)
def test_any_form_of_mask_gives_the_same_labels(save):
    assert (labels_in(data_set(save)) == [classes_of(i) for i in range(8)]).all()


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_black_and_white_masks(suffix):
    data_set(lambda mask, path: Image.fromarray(np.uint8(mask > 0) * 255).save(f"{path}.{suffix}"))
    assert (labels_in(classes=1) == [classes_of(i) > 0 for i in range(8)]).all()
    trainer = og.Trainer(og.load(pixelwise(1)), optimizer=og.AdamW(0.3))
    trainer.fit("set", epochs=30, progress=False)
    assert trainer.model.outputs[0].shape == ["n", 1, 16, 16]
    assert trainer.evaluate("set")["miou"] == 1


@pytest.mark.parametrize(("value", "ignore"), [(255, None), (7, "7")])
def test_an_ignored_value(value, ignore):
    def save(mask, path):
        mask[0] = value
        Image.fromarray(mask).save(f"{path}.png")

    labels = labels_in(og.Dataset(data_set(save), ignore=ignore))
    assert (labels[:, 0] == -100).all()
    assert (labels[:, 1:] == [classes_of(i)[1:] for i in range(8)]).all()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda: Path("set/masks/3.png").unlink(), "3.png has no mask of its name"),
        (lambda: Image.new("L", (16, 8)).save("set/masks/3.png"), "is 8 by 16, but its image is"),
        (lambda: Image.new("L", (16, 16), 5).save("set/masks/3.png"), "the value 5, which is none"),
    ],
)
def test_a_bad_mask_is_named(spoil, cause):
    data_set()
    spoil()
    with pytest.raises(og.Error, match=cause):
        labels_in()


@pytest.mark.parametrize(
    "line", ["{0} #{1:02x}{2:02x}{3:02x}", "{1} {2} {3}\t{0}", "{0}:{1},{2},{3}::"]
)
def test_names_go_by_their_colours(line):
    data_set(lambda mask, path: Image.fromarray(COLOURS[mask]).save(f"{path}.png"))
    Path("set/classes.txt").write_text("red\ndark\ngreen")
    with pytest.raises(og.Error, match="does not say which colour each class has"):
        labels_in()
    lines = [line.format(name, *COLOURS[i]) for name, i in [("red", 2), ("dark", 0), ("green", 1)]]
    Path("set/classes.txt").write_text("\n".join(lines))
    assert (labels_in() == [(classes_of(i) + 1) % 3 for i in range(8)]).all()


def test_flips_and_crops_move_the_mask_with_the_image():
    trainer = og.Trainer(og.load(pixelwise(3, side=32)), optimizer=og.SGD(0))
    trainer.model.parameters["w"] = np.float32([[0, 0, 0], [0, 50, 0], [50, 0, 0]])[..., None, None]
    trainer.model.parameters["b"] = [20, 0, 0]
    data = og.Dataset(data_set(side=32), flip=True, crop=True)
    assert trainer.fit(data, epochs=3, progress=False)[-1]["loss"] < 0.05


def test_one_command_and_masks_at_the_size_of_each_image():
    onnx.save(pixelwise(21, stride=2), "m.onnx")
    Path(data_set(side=48, count=64), "classes.txt").write_text("dark\ngreen\nred\n")
    line = "train m.onnx --data set --epochs 40 --validation 0.2 --report r.html --json -o t.onnx"
    assert json.loads(call(line).stdout)["val_miou"] > 0.9
    assert Path("r.html").read_text().count("data:image/jpeg") == 24
    assert reference("t.onnx", {"x": normal(2, 3, 16, 16)})[0].shape == (2, 3, 8, 8)
    mask = og.load("t.onnx").predict("set/images/5.png")[0]["mask"]
    assert (mask == classes_of(5, 48)).mean() > 0.95
    done = call("predict t.onnx --data set/images/5.png --json -o out/")
    assert json.loads(done.stdout)["mask"] == mask.tolist()
    assert (np.asarray(Image.open("out/5.mask.png")) == mask).all()
    assert "%, green " in call("predict t.onnx --data set").stdout


def test_a_new_head_reaches_both_branches_of_a_sum():
    nodes = [
        node("Conv", "x,a", "fine"),
        node("Conv", "x,b", "coarse", strides=[2, 2]),
        node("Resize", "coarse,,,sizes", "large", mode="linear"),
        node("Add", "fine,large"),
    ]
    weights = {"a": normal(4, 3, 1, 1), "b": normal(4, 3, 2, 2), "sizes": np.int64([1, 4, 16, 16])}
    shapes = {"inputs": {"x": [1, 3, 16, 16]}, "outputs": {"y": [1, 4, 16, 16]}}
    loaded = og.load(model(nodes, weights, **shapes), class_names=["x", "red", "y", "dark"])
    x = {"x": normal(1, 3, 16, 16)}
    before = loaded.run(x)["y"]
    Path(data_set(), "classes.txt").write_text("dark\ngreen\nred\n")
    assert loaded.fit_head("set") == 3
    after = reference(onnx.load_from_string(loaded.to_bytes()), x)[0]
    assert_close(after[:, [0, 2]], before[:, [3, 1]])
