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
