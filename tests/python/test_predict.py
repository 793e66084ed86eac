"""Predictions for images, tables and arrays, and images in lists."""

import csv
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support import RGB, assert_close, by_colour, call, linear, model, node, normal, pictures, saved

import onnxgrad as og

pytestmark = pytest.mark.usefixtures("in_tmp")


def test_photos_in_two_commands():
    onnx.save(by_colour(np.zeros((3, 7))), "m.onnx")
    call(f"train m.onnx --data {pictures()} --epochs 20 -o t.onnx")
    Image.new("RGB", (50, 30), (10, 20, 230)).save("new.jpg")
    header, row = call("predict t.onnx --data new.jpg").stdout.splitlines()
    assert (header.split(), row.split()[:2]) == (["input", "label", "score"], ["new.jpg", "blue"])
    rows = og.load("t.onnx").predict("pictures")
    assert [row["label"] for row in rows] == [Path(row["input"]).parent.name for row in rows]
    assert len(rows) == 12
    assert og.load("t.onnx").predict([Path("new.jpg"), "pictures/red/0.png"])[1]["label"] == "red"
    with pytest.raises(og.Error, match="holds bytes, but the model was trained on pixels"):
        og.load("t.onnx").predict(np.zeros((1, 3, 8, 8), np.uint8))


@pytest.mark.parametrize("tail", [None, "Softmax", "LogSoftmax"])
def test_a_score_is_a_probability_whatever_the_model_ends_in(tail):
    x = normal(5, 3)
    shares = np.exp(x @ normal(3, 4) + normal(4))
    rows = og.load(linear(tail=tail), class_names=list("abcd")).predict(x)
    assert [row["label"] for row in rows] == ["abcd"[i] for i in shares.argmax(1)]
    assert_close(np.array([row["score"] for row in rows]), shares.max(1) / shares.sum(1))


def test_the_task_follows_from_the_output_and_is_remembered():
    x = normal(40, 3)
    assert list(og.load(linear(3, 1)).predict(x)[0]) == ["input", "value"]
    assert og.load(linear(3, 1, "Sigmoid")).predict(x)[0]["label"] in ("0", "1")
    assert og.load(linear(3, 4, "Sigmoid")).predict(x, threshold=0)[0]["label"] == list("0123")
    for outputs, labels, key in (2, x[:, :2], "value"), (1, np.int64(x[:, 0] > 0), "label"):
        trainer = og.Trainer(og.load(linear(3, outputs)))
        trainer.fit((x, labels), progress=False)
        assert key in og.load(trainer.model.to_bytes()).predict(x)[0]


def test_text_stays_text():
    names = ["=1+1", "@x\x1b[2J"]
    onnx.save(by_colour([[9, 0], [0, 9], [0, 0]]), "m.onnx")
    og.load("m.onnx", class_names=names).save("named.onnx")
    pictures({"-red": RGB["red"], "green": RGB["green"]}, each=1, root="=p")
    assert "\x1b" not in call("predict named.onnx --data =p -o out.csv --json").stdout
    assert "\x1b" not in call("predict named.onnx --data =p").stdout
    cells = [row[:2] for row in csv.reader(Path("out.csv").read_text().splitlines())]
    assert cells[1:] == [["'=p/-red/0.png", "'=1+1"], ["'=p/green/0.png", "'" + names[1]]]


def test_drawings_replace_no_image():
    onnx.save(by_colour(np.eye(3)), "m.onnx")
    before = Path(pictures(), "red/0.png").read_bytes()
    for _ in range(2):
        call("predict m.onnx --data pictures -o pictures/out/")
    assert len(list(Path("pictures").rglob("*.predicted.jpg"))) == 12
    refused = call("predict m.onnx --data pictures -o pictures/red/0.png", 1)
    assert "would replace the data" in refused.stderr
    assert Path("pictures/red/0.png").read_bytes() == before
    call("predict m.onnx --data pictures/red/0.png -o one.png")
    assert Image.open("one.png").getpixel((300, 300)) == RGB["red"]


def listed(line_of, header, name="list.csv"):
    Path("set/images").mkdir(parents=True)
    colours = np.random.default_rng(0).integers(0, 256, (120, 3))
    for i, colour in enumerate(colours):
        Image.new("RGB", (8, 8), tuple(colour)).save(f"set/images/{i}.png")
    lines = [line_of(f"images/{i}.png", colour) for i, colour in enumerate(colours)]
    Path("set", name).write_text("\n".join([*header, *lines]))
    onnx.save(by_colour(np.zeros((3, 10))), "m.onnx")
    line = f"train m.onnx --data set/{name} --lr 0.3 --epochs 200 --validation 0.2 --json -o t.onnx"
    metrics = json.loads(call(line).stdout)
    Image.new("RGB", (8, 8), (250, 10, 220)).save("new.png")
    assert len(og.load("t.onnx").predict(f"set/{name}")) == 120
    return metrics, og.load("t.onnx").predict("new.png")[0]


def bright(colour):
    return [name for name, value in zip(RGB, colour, strict=True) if value > 128]


def test_a_list_with_a_quantity():
    metrics, row = listed(lambda path, colour: f"{path};{colour[0] * 4},5", ["file;Price"])
    assert metrics["val_r2"] > 0.999
    assert row["value"] == pytest.approx(1000.5, abs=5)


def test_a_list_with_several_quantities():
    _, row = listed(
        lambda path, c: json.dumps({"image": path, "label": list(c / 2)}), [], "l.jsonl"
    )
    assert row["value"] == pytest.approx([125, 5, 110], abs=2)


@pytest.mark.parametrize(
    ("line_of", "header"),
    [
        (lambda path, colour: f"{path},{'|'.join(bright(colour) or ['dark'])}", "path,tags"),
        (lambda path, colour: f'{path[7:]},"{bright(colour)}"', "path,labels"),
        (lambda path, c: f"{path},{','.join(map(str, c // 129))}", "path,red,green,blue"),
    ],
)
def test_a_list_with_several_labels(line_of, header):
    metrics, row = listed(line_of, [header])
    assert metrics["val_auc"] > 0.95
    assert sorted(row["label"]) == ["blue", "red"]


@pytest.mark.parametrize(
    ("name", "config", "resized", "filter"),
    [
        ("preprocessor_config", {"size": {"shortest_edge": 40}, "crop_size": 32}, (60, 40), 2),
        ("preprocessor_config", {"size": 32, "crop_pct": 0.8, "resample": 3}, (60, 40), 3),
        ("preprocessor_config", {"size": {"height": 32, "width": 32}}, (32, 32), 2),
        (
            "config",
            {"input_size": [3, 32, 32], "crop_pct": 1, "interpolation": "bicubic"},
            (48, 32),
            3,
        ),
    ],
)
def test_the_resize_and_crop_of_a_config(name, config, resized, filter):
    Path(f"{name}.json").write_text(json.dumps(config))
    saved(model([node("Identity", "x")], inputs={"x": ["n", 3, "h", "w"]}))
    small = np.random.default_rng(0).integers(60, 200, (20, 30, 3), np.uint8)
    image = Image.fromarray(small).resize((150, 100))
    image.save("a.png")
    left, top = ((side - 32) // 2 for side in resized)
    expected = np.asarray(image.resize(resized, filter))[top : top + 32, left : left + 32]
    found = next(og.load("model.onnx").read("a.png"))["x"][0].transpose(1, 2, 0) * 255
    assert np.abs(found - expected).max() < 1.1
