"""Weights and optimizer state in bf16, and 16-bit files whose weights stay as they are."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors
from support import (
    assert_close,
    assert_same_state,
    fresh_mlp,
    images,
    model,
    node,
    normal,
    ones,
    reference,
    saved,
    shared_embedding,
    small_cnn,
)

import onnxgrad as og

pytestmark = pytest.mark.usefixtures("in_tmp")
NARROW = {"weights": "bf16", "optimizer_state": "bf16"}
BATCH = {"x": normal(32, 300), "labels": np.arange(32) % 5}


def rounded(array):
    return np.asarray(array).astype(ml_dtypes.bfloat16).astype(np.float32)


def after_shifts(start, shift, steps=1, **options):
    """Weights from which each step takes `shift`."""
    loaded = og.load(model([node("Add", "x,w")], {"w": start}))
    trainer = og.Trainer(
        loaded, loss=None, optimizer=og.SGD(1), trainable=["w"], weights="bf16", **options
    )
    for _ in range(steps):
        trainer.step({"x": 0 * start}, output_gradients={"y": np.full_like(start, shift)})
    return loaded.state["w"]


@pytest.mark.parametrize("start", [1, -1, 1.5, 1.9921875, -3e-20, 7e20])
@pytest.mark.parametrize("share", [-0.003, -1e-4, 1e-4, 0.001, 0.3])
def test_rounding_picks_a_neighbour_without_bias(start, share):
    start = rounded(start)
    shift = np.float32(start * share)
    found = after_shifts(start * ones(50_000), shift)
    exact = np.float32(start - shift)
    bits = exact.view(np.uint32) & 0xFFFF0000
    neighbours = np.uint32([bits, bits + 0x10000]).view(np.float32)
    assert set(found) == set(neighbours)
    gap = abs(float(neighbours[1]) - float(neighbours[0]))
    assert abs(found.mean(dtype=np.float64) - float(exact)) < 4 * 0.5 * gap / 50_000**0.5


def test_small_updates_add_up_where_rounding_to_nearest_stalls(monkeypatch):
    found = after_shifts(ones(4000), 1e-3, 200)
    assert found.mean() == pytest.approx(0.8, abs=2e-3)
    assert found.std() < 0.04  # Each step draws anew.
    assert (found != after_shifts(ones(4000), 1e-3, 200, seed=1)).any()
    np.testing.assert_array_equal(after_shifts(rounded(normal(99)), 0), rounded(normal(99)))
    monkeypatch.setenv("ONNXGRAD_SKIP", "stochastic-rounding")
    assert (after_shifts(ones(4000), 1e-3, 200) == 1).all()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["mlp", "cnn", "tied", "depthwise"])
def test_gradients_are_those_of_the_rounded_weights(name, precision):
    layers = [
        node("Conv", "x,few", "a", pads=[1] * 4),
        node("Conv", "a,wide", "b", pads=[1] * 4),
        node("Conv", "b,each", "c", group=32),
        node("Conv", "c,groups", "d", group=2, strides=[2, 2]),
        node("ReduceMean", "d", axes=[2, 3], keepdims=0),
    ]
    shapes = {"few": (4, 2), "wide": (32, 4), "each": (32, 1), "groups": (32, 16)}
    source, batch = {
        "mlp": (fresh_mlp(300, 400, 5), BATCH),
        "cnn": (small_cnn(), images(8)),
        "tied": (shared_embedding(normal(9, 6)), {"x": [[1, 5, 1, 8]], "labels": [[2, 0, 3, 3]]}),
        "depthwise": (
            model(layers, {key: normal(*shape, 3, 3) / 8 for key, shape in shapes.items()}),
            {"x": normal(4, 2, 24, 24), "labels": np.arange(4)},
        ),
    }[name]
    wide = og.load(source)
    wide.parameters.update({key: rounded(value) for key, value in wide.parameters.items()})
    expected = og.Trainer(wide, precision=precision).gradients(batch)
    found = og.Trainer(og.load(source), precision=precision, weights="bf16").gradients(batch)
    assert list(found) == list(expected)
    for key, value in expected.items():
        assert found[key].dtype == np.float32
        assert_close(found[key], value)


@pytest.mark.parametrize("optimizer", ["adamw", "rmsprop", "adagrad", "lamb", "muon", "lion"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_every_optimizer_learns_as_in_float32_and_resumes_exactly(optimizer, accumulate):
    def trainer(**options):
        loaded = og.load(fresh_mlp(300, 400, 5))
        chosen = og.RMSprop(1e-4) if optimizer == "rmsprop" else optimizer  # Its default diverges.
        return og.Trainer(loaded, optimizer=chosen, accumulate=accumulate, **options)

    wide, narrow, resumed = trainer(), trainer(**NARROW), trainer(**NARROW)
    losses = np.array([(wide.step(BATCH), narrow.step(BATCH)) for _ in range(5)])
    assert losses[-1, 1] < losses[0, 1]
    assert_close(losses[:, 1], losses[:, 0], 0.03)
    assert 2 * narrow.optimizer_bytes == wide.optimizer_bytes
    narrow.save("run.safetensors")
    resumed.restore("run.safetensors")
    for _ in range(3):
        assert resumed.step(BATCH) == narrow.step(BATCH)
    assert_same_state(resumed.model.state, narrow.model.state)


def test_checkpoints_and_exports_of_narrow_state():
    narrow = og.Trainer(og.load(fresh_mlp(300, 400, 5)), **NARROW)
    narrow.fit(BATCH, epochs=2, keep_best=True, checkpoint="run.safetensors", progress=False)
    with safetensors.safe_open("run.safetensors", "numpy") as file:
        for name in "w0", "onnxgrad/optimizer/w0/v", "onnxgrad/best/w0":
            assert file.get_slice(name).get_dtype() == "BF16"
    wide = og.Trainer(og.load(fresh_mlp(300, 400, 5)))
    wide.restore("run.safetensors")
    assert_same_state(wide.model.state, narrow.model.state)
    assert wide.step(BATCH) == pytest.approx(narrow.step(BATCH))
    assert (rounded(wide.model.state["w0"]) != wide.model.state["w0"]).any()

    narrow.export("tuned.onnx")
    assert {each.data_type for each in onnx.load("tuned.onnx").graph.initializer} == {1}
    inputs = {"x": BATCH["x"]}
    assert_close(narrow.model.run(inputs)["y"], reference("tuned.onnx", inputs)[0])


def test_an_update_that_is_not_finite_leaves_its_element():
    start = rounded(normal(40))
    trainer = og.Trainer(
        og.load(model([node("Mul", "x,w")], {"w": start})), loss=None, trainable=["w"], **NARROW
    )
    trainer.step({"x": np.float32([3e38] + 39 * [1])}, output_gradients={"y": 9 * ones(40)})
    assert (trainer.model.state["w"][0], trainer.nonfinite_steps) == (start[0], 1)


def test_a_large_float16_weight_acts_as_its_float32_copy():
    w = (normal(512, 512) / 23).astype(np.float16)
    declared = (np.float16, ["n", 512])
    source = model(
        [node("MatMul", "x,w")], {"w": w}, inputs={"x": declared}, outputs={"y": declared}
    )
    x = normal(8, 512).astype(np.float16)
    batch = {"x": x, "labels": np.arange(8)}
    loaded = og.load(saved(source))
    assert loaded.parameters["w"].dtype == np.float32
    assert_close(loaded.run({"x": x})["y"], np.float32(x) @ np.float32(w), 1e-3)
    assert loaded.vjp({"x": x}, {"y": x})["w"].dtype == np.float32

    # A checkpoint over the frozen weight fits whichever way that is held.
    lora = og.Trainer(loaded, lora=og.LoRA())
    lora.step(batch)
    lora.save("lora.safetensors")
    widened = og.load("model.onnx")
    widened.parameters["w"] = np.float32(w)
    og.Trainer(widened, lora=og.LoRA()).restore("lora.safetensors")

    assigned = og.load("model.onnx")
    assigned.parameters["w"] = normal(512, 512)
    np.testing.assert_array_equal(assigned.parameters["w"], normal(512, 512))

    trainer = og.Trainer(og.load("model.onnx"), optimizer=og.AdamW(1e-6), loss_scale=1)
    trainer.step(batch)
    trainer.save("full.safetensors")
    assert_close(abs(trainer.model.parameters["w"] - np.float32(w)).max(), 1e-6, 1e-4)
    restored = og.Trainer(og.load("model.onnx"), optimizer=og.AdamW(1e-6), loss_scale=1)
    restored.restore("full.safetensors")
    assert_same_state(restored.model.state, trainer.model.state)
