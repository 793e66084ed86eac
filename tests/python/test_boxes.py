"""Detection: YOLO's and COCO's files as people lay them out, and letterboxing."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw
from support import assert_close, call, model, node, normal, reference

import onnxgrad as og

pytestmark = pytest.mark.usefixtures("in_tmp")
NAMES = ["red", "blue"]


def grid_detector(classes):
    """Images of 32 by 32, and 16 anchors that each see all of their own cell and its neighbours."""
    cells = np.indices((4, 4))[::-1].reshape(2, 16) * 8 + 4
    nodes = [
        node("Conv", "x,stem", "s", strides=[8, 8], pads=[8] * 4),
        node("Relu", "s", "h"),
        node("Conv", "h,box,box_bias", "b"),
        node("Conv", "h,score,score_bias", "c"),
        node("Concat", "b,c", "both", axis=1),
        node("Reshape", "both,shape", "flat"),
        node("Split", "flat,sizes", "raw,logits", axis=1),
        node("Mul", "raw,stride", "pixels"),
        node("Add", "pixels,anchors", "boxes"),
        node("Sigmoid", "logits", "scores"),
        node("Concat", "boxes,scores", axis=1),
    ]
    weights = {"stem": normal(32, 3, 24, 24) / 42, "box": normal(4, 32, 1, 1) / 60}
    weights |= {"score": normal(classes, 32, 1, 1) / 6}
    weights |= {"box_bias": normal(4) / 9, "score_bias": normal(classes)}
    weights |= {"shape": np.int64([1, 4 + classes, -1]), "sizes": np.int64([4, classes])}
    weights |= {"stride": np.float32(8), "anchors": np.float32([*cells, [12] * 16, [12] * 16])}
    source = model(
        nodes, weights, inputs={"x": [1, 3, 32, 32]}, outputs={"y": [1, 4 + classes, 16]}
    )
    onnx.helper.set_model_props(source, {"fixed_tensors": '["anchors"]'})
    return source


def box_of(i):
    """A class and edges, in an image that is 128 wide and 64 high."""
    left, top = np.random.default_rng(i).integers(0, [80, 24]).tolist()
    return i % 2, left, top, left + 48, top + 40


def yolo_set(count=6, images="set/images", labels="set/labels"):
    for i in range(count):
        kind, left, top, right, bottom = box_of(i)
        image = Image.new("RGB", (128, 64))
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), NAMES[kind])
        for folder in images, labels:
            Path(folder).mkdir(parents=True, exist_ok=True)
        image.save(f"{images}/{i}.png")
        line = f"{kind} {(left + right) / 256} {(top + bottom) / 128} {48 / 128} {40 / 64}\n"
        Path(f"{labels}/{i}.txt").write_text(line)
    return "set"


def coco_set(path, images, prefix=""):
    yolo_set(images=images, labels="unused")
    coco = {
        "categories": [{"id": 7, "name": "blue"}, {"id": 3, "name": "red"}],
        "images": [{"id": 10 + i, "file_name": f"{prefix}{i}.png"} for i in range(6)],
        "annotations": [
            {"image_id": 10 + i, "category_id": 3 + i % 2 * 4, "bbox": [*box_of(i)[1:3], 48, 40]}
            for i in range(6)
        ],
    }
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(coco))


def with_yaml(text, **folders):
    yolo_set(**folders)
    Path("set/data.yaml").write_text(text)


def rewritten(change):
    for file in Path(yolo_set(), "labels").iterdir():
        file.write_bytes(change(file.read_text()).encode())


def as_polygon(line):
    kind, x, y, w, h = map(float, line.split())
    return f"{kind} {x - w / 2} {y} {x} {y - h / 2} {x + w / 2} {y + h / 2}"


@pytest.mark.parametrize(
    "lay_out",
    [
        yolo_set,
        lambda: yolo_set(images="set/images/train", labels="set/labels/train"),
        lambda: yolo_set(images="set", labels="set"),
        lambda: with_yaml(
            "train: ../train/images\nnames:\n- red\n- blue\n",
            images="set/train/images",
            labels="set/train/labels",
        ),
        lambda: with_yaml("path: C:\\sets\\a # Mine\ntrain: images\nnames: {1: blue, 0: 'red'}\n"),
        lambda: rewritten(
            lambda line: "\ufeff" + line.replace(" ", "\t").replace("\n", "\r\n\r\n")
        ),
        lambda: rewritten(lambda line: line.replace(".", ",")),
        lambda: rewritten(lambda line: line.replace(" ", ",")),
        lambda: rewritten(as_polygon),
        lambda: (
            with_yaml("kpt_shape: [2, 3]"),
            [
                file.write_text(f"{file.read_text()[:-1]} 0 0 2 1 1 1")
                for file in Path("set/labels").iterdir()
            ],
        ),
        lambda: coco_set("set/train/_annotations.coco.json", "set/train"),
        lambda: coco_set("set/annotations/instances_train2017.json", "set/train2017"),
        lambda: coco_set("set/result.json", "set/images", "images\\"),
    ],
)
def test_any_layout_gives_the_same_letterboxed_labels(lay_out):
    lay_out()
    batch = next(og.load(grid_detector(2), class_names=NAMES).read("set", labels="labels"))
    boxes = np.array([box_of(i) for i in range(6)])
    edges = (boxes[:, 1:] + [0, 32, 0, 32]) / 128
    assert_close(batch["labels"][:, 0], np.c_[boxes[:, 0], edges, np.zeros(6)])
    assert_close(batch["x"][:, :, :8], np.full((6, 3, 8, 32), 114 / 255))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 60 30 48 40", "3.txt, line 1: 60 is not a fraction"),
        ("cat 0.5 0.5 0.1 0.1", '"cat" is not a number'),
        ("0 0.5 0.5", "it has 3 numbers"),
        ("2 0.5 0.5 0.1 0.1", "the class is 2, but must be a whole number from 0 to 1"),
    ],
)
def test_a_bad_line_is_named(line, cause):
    with_yaml("names: [red, blue]")
    Path("set/labels/3.txt").write_text(line)
    with pytest.raises(og.Error, match=cause):
        og.load(grid_detector(2)).fit_head("set")


def test_a_model_and_data_for_different_tasks():
    yolo_set()
    nodes = [node("GlobalAveragePool", "x", "p"), node("Flatten", "p", "f"), node("MatMul", "f,w")]
    classifier = model(nodes, {"w": normal(3, 2)}, inputs={"x": ["n", 3, 8, 8]})
    with pytest.raises(og.Error, match="it is data for detection, but the model"):
        og.load(classifier).fit_head("set")
    shutil.rmtree("set/labels")
    with pytest.raises(og.Error, match="the model is for detection, which needs images/ and"):
        og.load(grid_detector(2)).fit_head("set")


def test_one_command_and_boxes_in_the_pixels_of_the_image():
    onnx.save(grid_detector(80), "m.onnx")
    Path(yolo_set(200), "classes.txt").write_text("red\nblue\n")
    line = "train m.onnx --data set --epochs 20 --validation 0.1 --report r.html --json -o t.onnx"
    assert json.loads(call(line).stdout)["val_map50"] > 0.9
    assert reference("t.onnx", {"x": normal(1, 3, 32, 32)})[0].shape == (1, 6, 16)
    done = call("predict t.onnx --data set/images/3.png --json -o drawn.png")
    best = json.loads(done.stdout)["boxes"][0]
    assert best["label"] == "blue"
    assert best["box"] == pytest.approx(box_of(3)[1:], abs=8)
    assert og.load("t.onnx").predict("set/images/3.png", threshold=1)[0]["boxes"] == []
    call("train t.onnx --data set --lr 1e-12 -o again.onnx")
    x = {"x": normal(1, 3, 32, 32)}
    assert_close(reference("again.onnx", x)[0], reference("t.onnx", x)[0])
