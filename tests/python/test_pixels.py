"""How a model expects its pixels to be scaled."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import assert_close, by_colour, call, metadata_of, model, node, normal, pictures, saved

import onnxgrad as og

pytestmark = pytest.mark.usefixtures("in_tmp")
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
PIXEL = np.array([255, 51, 0])


def pixel_for(path):
    if not Path("pictures").exists():
        pictures({"only": tuple(PIXEL)})
    return next(og.load(path).read("pictures"))["x"][0, :, 0, 0]


@pytest.mark.parametrize(
    ("steps", "takes_bytes"),
    [
        ([("Mul", 1 / 255)], True),
        ([("Div", 127.5), ("Sub", 1)], True),
        ([("Sub", 255 * MEAN)], True),
        ([("Sub", MEAN), ("Div", STD)], False),
        ([("Mul", 255)], False),
    ],
)
def test_from_the_first_operators(steps, takes_bytes):
    names = ["x", *(f"t{i}" for i in range(len(steps) - 1)), "s"]
    before = [node(op, f"{names[i]},c{i}", names[i + 1]) for i, (op, _) in enumerate(steps)]
    constants = {f"c{i}": np.float32(value).reshape(-1, 1, 1) for i, (_, value) in enumerate(steps)}
    Path("config.json").write_text('{"mean": [0.5], "std": [0.5]}')
    assert_close(
        pixel_for(saved(by_colour(np.eye(3), before, **constants))),
        PIXEL / (1 if takes_bytes else 255),
    )


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        (
            "preprocessor_config.json",
            {"image_mean": [*MEAN], "image_std": [*STD]},
            (PIXEL / 255 - MEAN) / STD,
        ),
        ("preprocessor_config.json", {"image_mean": 0.5, "do_normalize": False}, PIXEL / 255),
        ("onnx/preprocessor_config.json", {"do_rescale": False, "image_mean": [9] * 3}, PIXEL - 9),
        (
            "config.json",
            {"pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}},
            PIXEL / 127.5 - 1,
        ),
        ("config.json", {"hidden_size": 3}, PIXEL / 255),
        ("config.json", {"best_loss": np.inf, "mean": "of another program"}, PIXEL / 255),
        ("preprocessor_config.json", {"do_rescale": True, "do_normalize": None}, PIXEL / 255),
        (
            "preprocessor_config.json",
            {"do_rescale": True, "do_flip_channel_order": True},
            PIXEL[::-1] / 255,
        ),
        (
            "preprocessor_config.json",
            {"do_rescale": True, "rescale_factor": 1 / 127.5, "rescale_offset": True},
            PIXEL / 127.5 - 1,
        ),
    ],
)
def test_from_a_file_beside_the_model(name, config, expected):
    Path("onnx").mkdir()
    Path(name).write_text(json.dumps(config), "utf-8-sig")
    assert_close(pixel_for(saved(by_colour(np.eye(3)), "onnx/model.onnx")), expected)


def test_from_metadata():
    path = saved(by_colour(np.eye(3)), **{"Image.NominalPixelRange": "NominalRange_0_255"})
    assert_close(pixel_for(path), PIXEL)


def test_the_export_remembers_that_it_takes_blue_first():
    Path("source").mkdir()
    Path("source/preprocessor_config.json").write_text('{"do_flip_channel_order": true}')
    path = saved(by_colour(np.eye(3)), "source/model.onnx")
    call(f"train {path} --data {pictures(root='all')} --mean 0 --std 1 -o t.onnx")
    assert_close(pixel_for("t.onnx"), PIXEL[::-1] / 255)


@pytest.mark.parametrize("has_new_head", [False, True])
@pytest.mark.parametrize(("mean", "std"), [(MEAN, STD), ([0] * 3, [1 / 255] * 3)])
def test_a_trial_finds_what_the_model_was_trained_on(mean, std, has_new_head):
    """Each of its units responds to a narrow range of brightness, and to nothing else."""
    levels = np.array([60, 120, 180])
    generator = np.random.default_rng(0)
    for name, level in zip("abc", levels, strict=True):
        Path("photos", name).mkdir(parents=True)
        for i in range(30):
            Image.new("RGB", (4, 4), (level + generator.integers(-5, 6),) * 3).save(
                f"photos/{name}/{i}.png"
            )
    width = 10 / 255 / std[0]
    nodes = [
        node("GlobalAveragePool", "x", "p"),
        node("Flatten", "p", "f"),
        node("Gemm", "f,w,b", "z"),
        node("Abs", "z", "distance"),
        node("HardSigmoid", "distance", "near", alpha=-1.0, beta=1.0),
        node("MatMul", "near,head"),
    ]
    classes = 5 if has_new_head else 3
    weights = {
        "w": np.float32([[1] * 3, [0] * 3, [0] * 3]) / np.float32(width)
        + np.float32(normal(3, 3) / 1e6),
        "b": np.float32(-(levels / 255 - mean[0]) / std[0] / width),
        "head": 9 * np.eye(3, classes, dtype="f"),
    }
    source = model(nodes, weights, inputs={"x": ["n", 3, 4, 4]}, outputs={"y": ["n", classes]})
    assert "did best in a trial" in call(f"train {saved(source)} --data photos -o t.onnx").stderr
    assert_close(json.loads(metadata_of("t.onnx")["image_mean"]), mean)
    assert_close(json.loads(metadata_of("t.onnx")["image_std"]), std)
