"""Masks and boxes on exported models, against pycocotools, scikit-learn, SciPy and PyTorch."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import transformers
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scenes import write_scenes
from sklearn.metrics import jaccard_score
from support import assert_close, call, model, node, normal, reference
from transformers.loss.loss_for_object_detection import HungarianMatcher, ImageLoss
from vision_models import GridDetector, UNet, export

import onnxgrad as og

pytestmark = pytest.mark.usefixtures("in_tmp")


def trained(data, epochs):
    line = f"train m.onnx --data {data} --epochs {epochs} --threads 1 --json -o t.onnx"
    return json.loads(call(line).stdout)


def test_a_fresh_unet_learns_masks():
    write_scenes(Path(), 800, 48)
    torch.manual_seed(0)
    export(UNet(2), "m.onnx", 48)
    metrics = trained("masks", 10)
    assert metrics["val_miou"] > 0.8
    rows = og.load("t.onnx").predict("masks/val/images")
    actual = [np.asarray(Image.open(row["input"].replace("images", "masks"))) for row in rows]
    predicted = np.ravel([row["mask"] for row in rows])
    expected = jaccard_score(np.ravel(actual), predicted, average="macro")
    assert metrics["val_miou"] == pytest.approx(expected, abs=1e-4)
    assert reference("t.onnx", {"images": normal(1, 3, 48, 48)})[0].shape == (1, 5, 48, 48)


def test_a_fresh_detector_learns_boxes():
    write_scenes(Path(), 800)
    torch.manual_seed(0)
    export(GridDetector(80), "m.onnx", 96)
    assert trained("boxes", 10)["val_map50"] > 0.85
    assert reference("t.onnx", {"images": normal(1, 3, 96, 96)})[0].shape == (1, 8, 189)

    truth = json.loads(Path("boxes/val.json").read_text())
    for annotation in truth["annotations"][::9]:
        annotation["iscrowd"] = 1
    Path("boxes/val.json").write_text(json.dumps(truth))
    ids = {category["name"]: category["id"] for category in truth["categories"]}
    results = [
        {
            "image_id": number,
            "category_id": ids[box["label"]],
            "bbox": [*box["box"][:2], *np.subtract(box["box"][2:], box["box"][:2])],
            "score": box["score"],
        }
        for number, row in enumerate(og.load("t.onnx").predict("boxes/val.json", threshold=0.001))
        for box in row["boxes"]
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO("boxes/val.json")
        judge = COCOeval(coco, coco.loadRes(results), "bbox")
        judge.evaluate(), judge.accumulate(), judge.summarize()
    found = json.loads(call("eval t.onnx --data boxes/val.json --json").stdout)
    assert [found["map"], found["map50"]] == pytest.approx(judge.stats[:2], abs=1e-4)


@pytest.mark.parametrize(
    ("joins", "options"),
    [
        (True, {"opset_version": 12}),
        (True, {"open_axes": (0, 2, 3)}),
        (False, {"open_axes": (0,)}),
        (True, {"dynamo": True, "opset_version": 18}),
    ],
)
@pytest.mark.parametrize("classes", [1, 64])
def test_a_detector_keeps_its_boxes_and_known_classes_under_a_new_head(joins, options, classes):
    write_scenes(Path(), 5)
    names = ["bag", *map("class {}".format, range(classes - 1))]
    source = export(GridDetector(classes, 4, joins), "m.onnx", 64, **options)
    loaded, x = og.load(source, class_names=names), {"images": normal(1, 3, 64, 64)}
    assert loaded.fit_head("boxes") == 4
    loaded.save("t.onnx")
    before, after = reference(source, x)[0], reference("t.onnx", x)[0]
    assert after.shape == (1, 8, 84)
    assert_close(after[:, :4], before[:, :4])


def segformer():
    sizes = {"hidden_sizes": [8, 8, 10, 16], "depths": [1] * 4, "decoder_hidden_size": 16}
    config = transformers.SegformerConfig(num_labels=21, **sizes)
    return transformers.SegformerForSemanticSegmentation(config)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None),
        lambda: torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None),
        segformer,
    ],
)
def test_public_architectures_get_a_head_for_masks(make):
    write_scenes(Path(), 20, 64)
    x = {"images": normal(1, 3, 64, 64)}
    before = reference(export(make(), "m.onnx", 64), x)[0]
    assert 0 < trained("masks", 1)["val_miou"] <= 1
    assert reference("t.onnx", x)[0].shape == (1, 5, *before.shape[2:])


def free_outputs(**outputs):
    """A model whose outputs are its weights, so that their gradients are those of the loss."""
    nodes = [node("Add", f"{name}_weight,zero", name) for name in outputs]
    nodes[:0] = [node("ReduceMin", "x", "zero", keepdims=0)]
    weights = {f"{name}_weight": values for name, values in outputs.items()}
    shapes = {name: list(values.shape) for name, values in outputs.items()}
    return og.load(model(nodes, weights, inputs={"x": ["n", 3, 8, 8]}, outputs=shapes))


def assert_same_loss(loaded, loss, labels, expected, tensors):
    expected.backward()
    batch = {"x": np.zeros((len(labels), 3, 8, 8), np.float32), "labels": labels}
    trainer = og.Trainer(loaded, loss=loss, trainable=[f"{name}_weight" for name in tensors])
    gradients = trainer.gradients(batch)
    for name, tensor in tensors.items():
        assert_close(gradients[f"{name}_weight"], tensor.grad.numpy(), 1e-4)
    assert trainer.step(batch) == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_the_loss_of_detr_equals_that_of_transformers(seed):
    generator = np.random.default_rng(seed)
    logits, boxes = normal(3, 12, 5, seed=seed), np.float32(generator.uniform(0.1, 0.6, (3, 12, 4)))
    labels, targets = np.full((3, 9, 6), -1, np.float32), []
    for image, count in enumerate([9, 0, 4]):
        kinds, own = (
            generator.integers(0, 4, count),
            np.float32(generator.uniform(0.2, 0.5, (count, 4))),
        )
        edges = np.c_[own[:, :2] - own[:, 2:] / 2, own[:, :2] + own[:, 2:] / 2]
        labels[image, :count] = np.c_[kinds, edges, np.zeros(count)]
        targets.append({"class_labels": torch.tensor(kinds), "boxes": torch.tensor(own)})
    outputs = {"logits": logits, "pred_boxes": boxes}
    tensors = {name: torch.tensor(values, requires_grad=True) for name, values in outputs.items()}
    parts = ImageLoss(HungarianMatcher(1, 5, 2), 4, 0.1, ["labels", "boxes"])(tensors, targets)
    expected = parts["loss_ce"] + 5 * parts["loss_bbox"] + 2 * parts["loss_giou"]
    assert_same_loss(free_outputs(**outputs), "detection", labels, expected, tensors)


def test_the_loss_for_masks_equals_that_of_pytorch():
    logits, labels = (
        normal(2, 4, 3, 5),
        np.random.default_rng(0).choice([0, 1, 3, -100], (2, 8, 12)),
    )
    tensor, target = torch.tensor(logits, requires_grad=True), torch.tensor(labels)
    large = torch.nn.functional.interpolate(tensor, (8, 12), mode="bilinear")
    shares = large.softmax(1) * (target >= 0)[:, None]
    dice = [
        2 * shares[:, k][target == k].sum() / (shares[:, k].sum() + (target == k).sum() + 1)
        for k in (0, 1, 3)
    ]
    expected = torch.nn.functional.cross_entropy(large, target) + 1 - sum(dice) / 3
    assert_same_loss(free_outputs(y=logits), "segmentation", labels, expected, {"y": tensor})
