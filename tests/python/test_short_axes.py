"""Large tensors whose innermost axes are short, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_close, gradients_of_sum, ints, model, node, normal

import onnxgrad as og


def run(nodes, constants, x):
    source = model(nodes, constants, inputs={"x": (x.dtype, None)}, opset=18)
    return og.load(source).run({"x": x})["y"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, np.int32, np.uint8])
@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((701, 3, 3), (0, 2, 1)),
        ((5, 37, 2, 2, 11), (0, 2, 1, 4, 3)),
        ((3, 13, 17, 7, 2, 2), (0, 1, 4, 2, 5, 3)),
        ((2, 1031, 3), (1, 0, 2)),
        ((40, 30, 5), (2, 1, 0)),
        ((9, 2, 117), (0, 2, 1)),
        ((9, 117, 4), (0, 2, 1)),
    ],
)
def test_transposing(shape, order, dtype):
    x = np.abs(40 * normal(*shape)).astype(dtype)
    found = run([node("Transpose", "x", perm=order)], {}, x)
    np.testing.assert_array_equal(found, x.transpose(order))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64])
@pytest.mark.parametrize("width", [1, 2, 3])
def test_interleaving(width, dtype):
    x = (40 * normal(7, 311, width)).astype(dtype)
    found = run([node("Neg", "x", "a"), node("Concat", "x,a,x", axis=2)], {}, x)
    np.testing.assert_array_equal(found, np.concatenate([x, -x, x], 2))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("step", [2, 3, 4, -2])
def test_long_rows_with_gaps_keep_their_bits(step, dtype):
    x = normal(3, 1201).astype(dtype)
    x[1, 4:20] = ml_dtypes.finfo(dtype).smallest_subnormal
    start, end = (0, 1201) if step > 0 else (1200, -1202)
    constants = {"start": ints(start), "end": ints(end), "axes": ints(1), "step": ints(step)}
    source = model(
        [node("Slice", "x,start,end,axes,step")], constants, inputs={"x": (x.dtype, None)}, opset=18
    )
    loaded, wanted = og.load(source), np.zeros_like(x)
    assert loaded.run({"x": x})["y"].tobytes() == x[:, ::step].tobytes()
    wanted[:, ::step] = seed = normal(*x[:, ::step].shape).astype(dtype)
    np.testing.assert_array_equal(loaded.vjp({"x": x}, {"y": seed}, wrt=["x"])["x"], wanted)


@pytest.mark.parametrize("width", [2, 3, 4, 5])
@pytest.mark.parametrize("axes", [(3,), (2,), (1, 3)])
@pytest.mark.parametrize("kind", ["Sum", "Prod", "Max", "Min"])
def test_reducing_and_spreading_again(kind, axes, width):
    x = 1 + normal(3, 53, 11, width) / 20
    x[1, 7, 3, 1] = np.nan
    nodes = [node(f"Reduce{kind}", "x,axes", "a"), node("Div", "x,a")]
    wanted = x / getattr(np, kind.lower())(x.astype(np.float64), axes, keepdims=True)
    np.testing.assert_allclose(run(nodes, {"axes": ints(*axes)}, x), wanted, rtol=1e-5)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_many_tiny_products(size):
    x, w = normal(1001, size, size), normal(1001, size, size, seed=1)
    nodes = [node("MatMul", "x,w", "a"), node("Mul", "a,x")]
    assert_close(run(nodes, {"w": w}, x), x @ w * x)
    assert_close(gradients_of_sum(model(nodes, {"w": w}), {"x": x})["w"], x.swapaxes(1, 2) @ x)


@pytest.mark.parametrize("distinct", [(9, 1, 1), (9, 3, 1), (9, 1, 4), (1, 1, 1)])
def test_constant_indices_that_repeat(distinct):
    x = normal(5, 3, 4)
    places = np.broadcast_to(np.random.default_rng(0).integers(-5, 5, distinct), (9, 3, 4))
    nodes = [
        node("GatherElements", "x,places", "a"),
        node("ScatterElements", "x,places,a", reduction="add"),
    ]
    wanted = x.copy()
    np.add.at(wanted, (places, *np.indices(places.shape)[1:]), np.take_along_axis(x, places, 0))
    assert_close(run(nodes, {"places": places}, x), wanted)


@pytest.mark.parametrize("distinct", [(1, 1, 6, 1), (1, 3, 6, 4), (2, 1, 6, 1), (1, 1, 1, 1)])
@pytest.mark.parametrize("heads", [3, 4])
def test_indices_that_samples_and_heads_share(heads, distinct):
    x, seed = normal(2, heads, 5, 4), normal(2, 3, 6, 4)
    places = np.broadcast_to(np.random.default_rng(0).integers(-5, 5, distinct), seed.shape)
    loaded = og.load(model([node("GatherElements", "x,places", axis=2)], {"places": places}))
    where, wanted = list(np.indices(seed.shape)), np.zeros_like(x)
    where[2] = places
    np.add.at(wanted, tuple(where), seed)
    np.testing.assert_array_equal(loaded.run({"x": x})["y"], x[tuple(where)])
    assert_close(loaded.vjp({"x": x}, {"y": seed}, wrt=["x"])["x"], wanted)


def test_a_product_whose_parts_would_overflow():
    x = np.tile(np.float32([128, 1 / 128]), (2, 64, 3, 8))
    assert (run([node("ReduceProd", "x,axes")], {"axes": ints(1, 3)}, x) == 1).all()
    assert (run([node("ReduceProd", "x")], {}, x) == 1).all()
