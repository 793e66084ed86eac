"""The four FP8 formats against ml_dtypes, and scaled products against float64."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from support import assert_close, exported, graphcore, model, node, normal, reference

import onnxgrad as og

E4M3, E5M2 = ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz
FORMATS = [E4M3, E5M2, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def number_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def every_value(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype)


def saturated(x, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -largest, largest).astype(dtype)


def cast(x, dtype, **attributes):
    nodes = [node("Cast", "x", to=number_of(dtype), **attributes)]
    return og.load(model(nodes, inputs={"x": (x.dtype, None)}, opset=19)).run({"x": x})["y"]


def assert_same_numbers(found, wanted):
    assert found.dtype == wanted.dtype
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("wide", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_every_value_is_exact(dtype, wide):
    values = every_value(dtype)
    assert_same_numbers(cast(values, wide), values.astype(np.float32).astype(wide))
    assert_same_numbers(cast(values.astype(np.float32).astype(wide), dtype, saturate=0), values)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("wide", [np.float32, np.float16])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rounding_boundaries(dtype, wide):
    values = every_value(dtype).astype(np.float64)
    values = np.unique(values[np.isfinite(values)])
    beyond = 2 * values[-1] - values[-2]
    values = np.concatenate([[-beyond], values, [beyond]])
    middles = ((values[1:] + values[:-1]) / 2).astype(wide)
    edges = np.array([np.inf, -np.inf, np.nan, -0.0, 65504], wide)
    x = np.concatenate([middles, *(np.nextafter(middles, end) for end in edges[:2]), edges])
    assert_same_numbers(cast(x, dtype, saturate=0), x.astype(dtype))
    assert_same_numbers(cast(x, dtype), saturated(x, dtype))


@pytest.mark.parametrize("dtype", [*FORMATS, np.float16, ml_dtypes.bfloat16])
def test_float64_is_rounded_once(dtype):
    values = np.arange(8, 120).astype(f"u{np.dtype(dtype).itemsize}")
    values = (values + (0x3C00 if values.itemsize == 2 else 0)).view(dtype).astype(np.float64)
    middles = (values[1:] + values[:-1]) / 2
    for factor, wanted in [(1 - 1e-12, values[:-1]), (1 + 1e-12, values[1:])]:
        for sign in (1, -1):
            assert_same_numbers(cast(sign * factor * middles, dtype), (sign * wanted).astype(dtype))


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_cast_passes_its_gradient_straight_through(dtype):
    nodes = [node("Cast", "x", "q", to=number_of(dtype)), node("Cast", "q", to=1)]
    x, seed = np.float32([1e-9, 0.3, 1e9]), np.float32([1e-20, 0.123, 1e20])
    found = og.load(model(nodes, opset=19)).vjp({"x": x}, {"y": seed}, wrt=["x"])
    np.testing.assert_array_equal(found["x"], seed)


PRODUCTS = [
    ("MatMul", (5, 33), (33, 7), {}),
    ("MatMul", (2, 1, 5, 40), (3, 40, 17), {}),
    ("Conv", (2, 6, 11), (4, 3, 3), {"group": 2, "strides": [2], "pads": [2, 1]}),
    ("Conv", (2, 32, 8, 8), (32, 32, 3, 3), {"pads": [1, 1, 1, 1]}),
    ("Conv", (1, 5, 7, 6), (5, 1, 3, 2), {"group": 5, "dilations": [2, 1], "pads": [0, 1, 2, 0]}),
    ("Conv", (2, 4, 3, 3), (6, 4, 1, 1), {}),
    ("Conv", (1, 2, 4, 5, 4), (3, 2, 2, 3, 2), {"strides": [1, 2, 2]}),
    ("ConvTranspose", (2, 3, 4, 5), (3, 2, 3, 3), {"strides": [2, 2], "pads": [1, 0, 0, 1]}),
]


def scaled(op, a, b, names="a,b,s", scale=(np.int32, []), **attributes):
    inputs = {"a": (a.dtype, a.shape), "b": (b.dtype, b.shape), "s": scale}
    nodes = [node(op, names, name="product", **attributes)]
    return model(nodes, inputs=inputs, outputs={"y": (np.float16, [None] * a.ndim)}, opset=11)


def unscaled(op, attributes):
    return model([node(op, "a,b", **attributes)], inputs=dict.fromkeys("ab", (np.float64, None)))


@pytest.mark.parametrize(("op", "a_shape", "b_shape", "attributes"), PRODUCTS)
def test_scaled_products(op, a_shape, b_shape, attributes, tmp_path):
    plain = unscaled(op, attributes)
    for first, second in itertools.product(FORMATS, FORMATS):
        a, b = normal(*a_shape).astype(first), normal(*b_shape, seed=1).astype(second)
        exact = {"a": a.astype(np.float64), "b": b.astype(np.float64)}
        product = ReferenceEvaluator(plain).run(None, exact)[0]
        loaded = og.load(scaled(op, a, b, **attributes))
        for exponent in (-32, -12, 0, 5):
            found = loaded.run({"a": a, "b": b, "s": np.int32(exponent)})["y"]
            wanted = product * 2.0**exponent
            assert found.dtype == np.float16
            # Half a unit in the last place, and what summing in float32 adds.
            np.testing.assert_allclose(found, wanted, 2**-11, 2**-25 + 4e-6 * np.abs(wanted).max())
    seed = normal(*product.shape).astype(np.float16)
    gradients = loaded.vjp({"a": a, "b": b, "s": np.int32(-3)}, {"y": seed}, wrt=["a", "b"])
    for name, wanted in og.load(plain).vjp(exact, {"y": seed}, wrt=["a", "b"]).items():
        assert_close(gradients[name], wanted / 8)

    # Exported, with the first operand cast in the graph and the second a weight.
    nodes = [
        graphcore("Pow2ScaleThenCast", "x,s", "a", to="FLOAT8_143"),
        node(op, "a,b,s", **attributes),
    ]
    inputs = {"x": list(a_shape), "s": (np.int32, [])}
    outputs = {"y": (np.float16, [None] * len(a_shape))}
    source = model(nodes, {"b": b}, inputs=inputs, outputs=outputs, opset=11)
    batch = {"x": normal(*a_shape), "s": np.array(-2, np.int32)}
    standard = exported(source, tmp_path)
    assert standard.opset_import[0].version == 19
    assert_close(reference(standard, batch)[0], og.load(source).run(batch)["y"], 2e-3)


def test_the_largest_scale_overflows_to_infinity():
    a = np.array([[2**-10], [1]], E4M3)
    found = og.load(scaled("MatMul", a, a.T)).run({"a": a, "b": a.T, "s": np.int32(31)})["y"]
    np.testing.assert_array_equal(found, [[2**11, np.inf], [np.inf, np.inf]])


@pytest.mark.parametrize("op", ["MatMul", "Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    ("first", "second", "scale", "message"),
    [
        (E4M3, np.float16, np.int32(0), "both operands must be FP8 or neither.*float16"),
        (np.float32, E5M2, None, "both operands must be FP8 or neither"),
        (E4M3, E5M2, None, "needs log2_scale"),
        (np.float16, np.float16, np.int32(0), "log2_scale, which needs FP8 operands"),
        (E4M3, E4M3, np.int64(0), "log2_scale must be int32, but is int64"),
        (E4M3, E4M3, np.float16([0, 0]), "log2_scale must be int32, but is float16"),
        (E4M3, E4M3, np.int32([0]), r"log2_scale must be a scalar.*\[1\]"),
        (E4M3, E4M3, np.int32(32), r"\[-32, 31\], but is 32"),
        (E4M3, E4M3, np.int32(-33), r"\[-32, 31\], but is -33"),
    ],
)
def test_refusals(op, first, second, scale, message):
    batch = {"a": np.ones((2, 2, 2), first), "b": np.ones((2, 2, 2), second)}
    batch["s"] = np.int32(0) if scale is None else scale
    names = "a,b" if scale is None else "a,b,s"
    source = scaled(op, batch["a"], batch["b"], names, (batch["s"].dtype, None))
    with pytest.raises(og.Error, match=rf'node "product" \({op}\): .*{message}'):
        og.load(source).run(batch)


def test_other_operators_refuse_fp8_by_name():
    with pytest.raises(og.Error, match=r"\(Relu\): input 0 is float8_e4m3fnuz"):
        og.load(model([node("Relu", "x")], inputs={"x": (E4M3, None)})).run(
            {"x": every_value(E4M3)}
        )


def test_an_fp8_weight_trains_on_a_master_and_saturates(tmp_path):
    nodes = [
        graphcore("Pow2ScaleThenCast", "x,s", "a", to="FLOAT8_152"),
        node("Transpose", "w", "u"),
        node("Reshape", "u,shape", "t"),
        node("MatMul", "a,t,s"),
    ]
    weights = {"w": np.array([[1, 224]], E4M3), "s": np.int32(0), "shape": [2, 1]}
    source = model(nodes, weights, inputs={"x": [1, 2]}, outputs={"y": (np.float16, [1, 1])})
    loaded = og.load(source)
    trainer = og.Trainer(loaded, loss=og.Output("y"), optimizer=og.SGD(lr=1, maximize=True))
    batch = {"x": np.float32([[2**-6, 8]])}
    for _ in range(8):
        trainer.step(batch)
    np.testing.assert_array_equal(loaded.parameters["w"], [[1.125, 288]])
    trainer.export(tmp_path / "out.onnx")
    saved = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(saved, full_check=True)
    assert_same_numbers(
        og.load(saved).run(batch, outputs=["w"])["w"], np.array([[1.125, 240]], E4M3)
    )
    np.testing.assert_array_equal(reference(saved, batch)[0], loaded.run(batch)["y"])
