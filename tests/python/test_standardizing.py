"""Raw columns and targets."""

import numpy as np
import onnx
import pytest
from support import (
    accuracy,
    assert_close,
    assert_same_state,
    call,
    fresh_mlp,
    model,
    node,
    normal,
    reference,
    saved,
    table,
)

import onnxgrad as og

pytestmark = pytest.mark.usefixtures("in_tmp")
Z = normal(400, 4)
X = np.float32(Z * [300, 0.01, 1, 20] + [1000, 0.5, 0, -100])
CLASSES = (Z[:, :3]).argmax(1)
PRICES = np.float32(2e5 + 5e4 * (Z[:, 0] - Z[:, 1]))


@pytest.mark.parametrize("flags", ["", "--lr 0.01"])
def test_the_export_takes_raw_columns(flags):
    saved(fresh_mlp(4, 32, 3))
    line = f"train model.onnx --data {table(X, CLASSES)} --epochs 20 {flags} -o t.onnx"
    assert "standardising the columns" in call(line).stderr
    onnx.checker.check_model("t.onnx", full_check=True)
    assert np.mean(reference("t.onnx", {"x": X})[0].argmax(1) == CLASSES) > 0.95
    assert list(og.load("t.onnx").parameters) == ["w0", "b0", "w1", "b1"]
    assert "standardising" not in call("train t.onnx --data table.csv -o again.onnx").stderr
    call(f"{line} --standardize=false")
    assert accuracy("t.onnx --data table.csv") < 0.8


@pytest.mark.parametrize(
    "targets", [PRICES, np.stack([PRICES, 1e5 * Z[:, 3]], 1), np.int64(PRICES)]
)
def test_the_export_gives_raw_targets(targets):
    trainer = og.Trainer(og.load(fresh_mlp(4, 32, targets[0].size)))
    trainer.fit({"x": X, "labels": targets}, epochs=20, progress=False)
    trainer.export("t.onnx")
    assert np.abs(reference("t.onnx", {"x": X})[0].squeeze() - targets).mean() < 3000
    assert list(og.load("t.onnx").parameters) == ["w0", "b0", "w1", "b1"]


def test_a_model_that_works_on_raw_numbers_keeps_its_results():
    w = np.float32(5 * np.eye(4, 3) / X.std(0)[:, None])
    source = model(
        [node("Gemm", "x,w,b")],
        {"w": w, "b": -X.mean(0) @ w},
        inputs={"x": ["n", 4]},
        outputs={"y": ["n", 3]},
    )
    trainer, data = og.Trainer(og.load(source)), {"x": X, "labels": CLASSES}
    before = trainer.evaluate(data)
    trainer.fit(data, epochs=0)
    assert trainer.evaluate(data) == before
    trainer.fit(data, epochs=3, progress=False)
    assert trainer.evaluate(data)["accuracy"] > before["accuracy"] - 0.03


def test_what_is_scaled_well_or_by_the_model_is_left():
    scaled = fresh_mlp(4, 3)
    scaled.graph.node[0].input[0] = "s"
    scaled.graph.node.insert(0, node("Div", "x,largest", "s"))
    scaled.graph.initializer.append(onnx.numpy_helper.from_array(np.abs(X).max(0), "largest"))
    for source, x in (fresh_mlp(4, 3), Z), (scaled, X):
        call(f"train {saved(source)} --data {table(x, CLASSES)} -o t.onnx")
        assert onnx.load("t.onnx").graph.node == source.graph.node


def test_a_checkpoint_brings_the_scaling_and_the_state_has_it():
    first, second = (og.Trainer(og.load(fresh_mlp(4, 8, 1))) for _ in range(2))
    first.fit({"x": X, "labels": PRICES}, checkpoint="run.safetensors", progress=False)
    second.restore("run.safetensors")
    assert_same_state(second.model.state, first.model.state)
    assert_close(first.model.state["onnxgrad.standard_input.mean"], X.mean(0))
    assert_close(second.model.run({"x": X})["y"], first.model.run({"x": X})["y"], 0)


def fitted(source, x, labels, epochs=20):
    trainer = og.Trainer(og.load(source))
    trainer.fit({"x": x, "labels": labels}, epochs=epochs, progress=False)
    trainer.export("t.onnx")
    return reference("t.onnx", {"x": x})[0]


def explained(found, targets):
    return 1 - np.mean((found.squeeze() - targets) ** 2) / targets.var()


@pytest.mark.parametrize(
    ("before", "shape"),
    [
        ([node("Reshape", "x,rows", "s")], (4,)),
        ([node("Gather", "x,order", "s", axis=1)], (4,)),
        ([node("LayerNormalization", "x,gain", "s")], (4,)),
        ([node("MatMul", "x,mix", "m"), node("Add", "x,m", "s")], (4,)),
        (
            [node("MatMul", "x,mix", "m"), node("ReduceMean", "m", "s", axes=[1], keepdims=0)],
            (2, 4),
        ),
        ([node("Conv", "x,kernel", "m"), node("Flatten", "m", "s")], (4, 2)),
    ],
)
def test_columns_that_reach_their_layers_by_other_ways(before, shape):
    source = model(
        [*before, node("Gemm", "s,w,b")],
        {
            "rows": np.int64([-1, 4]),
            "order": np.int64([3, 2, 1, 0]),
            "gain": np.ones(4, "f"),
            "mix": normal(4, 4) / 2,
            "kernel": normal(4, 4, 2) / 3,
            "w": normal(4, 3) / 2,
            "b": normal(3),
        },
        inputs={"x": ["n", *shape]},
        outputs={"y": ["n", 3]},
    )
    x = X if len(shape) == 1 else np.stack([X, X], 1 + shape.index(2))
    assert np.mean(fitted(source, x, CLASSES).argmax(1) == CLASSES) > 0.9


def test_a_wide_table_has_a_scale_for_each_column_unless_it_holds_pixels():
    wide = normal(400, 300) * np.float32([1] * 299 + [2e4])
    for x, scales in (wide, 300), (np.float32(255 * (wide > 0)), 1):
        fitted(fresh_mlp(300, 8, 3), x, CLASSES, 1)
        sizes = {each.name: each.dims for each in onnx.load("t.onnx").graph.initializer}
        assert sizes["onnxgrad.standard_input.mean"] == [scales]


def test_a_target_behind_a_softplus():
    source = fresh_mlp(4, 32, 1)
    source.graph.node[-1].output[0] = "z"
    source.graph.node.append(node("Softplus", "z"))
    assert explained(fitted(source, X, PRICES + 2e5), PRICES + 2e5) > 0.95


def test_scaling_that_does_not_suit_new_data_is_renewed():
    fitted(fresh_mlp(4, 32, 1), X, PRICES)
    first = onnx.load("t.onnx")
    assert explained(fitted(first, X, PRICES / 1e4), PRICES / 1e4) > 0.95
    assert explained(fitted(first, 100 * X, PRICES), PRICES) > 0.95
    assert explained(fitted(first, Z, Z[:, 0]), Z[:, 0]) > 0.95
    names = np.array(["a", "b", "c"])[CLASSES]
    call(f"train {saved(first)} --data {table(X, names)} --epochs 20 -o t.onnx")
    assert accuracy("t.onnx --data table.csv") > 0.9
    assert np.abs(reference("t.onnx", {"x": X})[0]).max() < 100
