"""PopART's operators against NumPy, and their exports against ONNX Runtime."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from support import (
    assert_close,
    exported,
    gradients_of_sum,
    graph,
    graphcore,
    ints,
    model,
    node,
    normal,
    ones,
    reference,
)

import onnxgrad as og

X = normal(2, 6, 5)
W = normal(6, 2, 3, 2)
PROBABILITIES = np.exp(X) / np.exp(X).sum(-1, keepdims=True)
LABELS = np.arange(12).reshape(2, 6) % 5


def flipped(w, group=1, groupReshape=0):
    filters, channels = w.shape[0] // group, w.shape[1]
    out = np.zeros((group * channels, filters, *w.shape[2:]), w.dtype)
    for g, c, m in np.ndindex(group, channels, filters):
        out[g * channels + c, m] = np.flip(w[g * filters + m, c])
    return out if groupReshape else out.reshape(channels, -1, *w.shape[2:])


def group_norm(x, scale, bias, num_groups, epsilon=1e-5):
    rows = x.reshape(len(x) * num_groups, -1)
    mean, inverse = rows.mean(1), 1 / np.sqrt(rows.var(1) + epsilon)
    y = ((rows - mean[:, None]) * inverse[:, None]).reshape(x.shape)
    return [y * scale[:, None] + bias[:, None], mean, inverse]


def reduced(losses, reduction="Mean", count=None):
    return {"None": losses, "Sum": losses.sum(), "Mean": losses.sum() / (count or losses.size)}[
        reduction
    ]


def nll(p, labels, ignoreIndex=None, inputIsLogProbability=0, reduction="Mean"):
    valid = labels != ignoreIndex
    chosen = np.take_along_axis(p, (labels * valid)[..., None], -1)[..., 0]
    return reduced(
        -(chosen if inputIsLogProbability else np.log(chosen)) * valid, reduction, valid.sum()
    )


MEANINGS = {
    "Scale": lambda x, scale=1: scale * x,
    "AutoLossScaleProxy": lambda x: x,
    "ConvFlipWeights": flipped,
    "Gelu": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "GeluErf": lambda x: 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "GroupNormalization": group_norm,
    "Nll": nll,
    "L1": lambda x, reduction="Mean", **more: reduced(more.get("lambda", 1) * abs(x), reduction),
    "IdentityLoss": reduced,
}

CASES = [
    ("Scale", [X], {}),
    ("Scale", [X], {"scale": -2.5}),
    ("AutoLossScaleProxy", [X], {}),
    ("ConvFlipWeights", [W], {}),
    ("ConvFlipWeights", [W], {"group": 2}),
    ("ConvFlipWeights", [W], {"group": 2, "groupReshape": 1}),
    ("ConvFlipWeights", [X], {"groupReshape": 1}),
    ("Gelu", [X], {}),
    ("GeluErf", [X], {}),
    ("GroupNormalization", [X, normal(6), normal(6, seed=1)], {"num_groups": 3}),
    ("GroupNormalization", [X, normal(6), normal(6, seed=1)], {"num_groups": 6, "epsilon": 0.5}),
    ("Nll", [PROBABILITIES, LABELS], {}),
    ("Nll", [PROBABILITIES, LABELS.astype(np.uint32)], {"ignoreIndex": 3}),
    ("Nll", [PROBABILITIES, LABELS - 1], {"ignoreIndex": -1, "reduction": "None"}),
    ("Nll", [X, LABELS.astype(np.int32)], {"inputIsLogProbability": 1, "reduction": "Sum"}),
    *(("L1", [X], {"lambda": 0.25, "reduction": how}) for how in ("Sum", "Mean", "None")),
    *(("IdentityLoss", [X], {"reduction": how}) for how in ("Sum", "Mean", "None")),
]


def meaning(op, arrays, attributes):
    found = MEANINGS[op](
        *(a if a.dtype.kind in "iu" else a.astype(float) for a in arrays), **attributes
    )
    return found if isinstance(found, list) else [found]


def single(op, arrays, attributes, results, opset=10):
    batch = {f"x{i}": np.asarray(array) for i, array in enumerate(arrays)}
    outputs = {f"y{i}": (y.dtype, y.shape) for i, y in enumerate(results)}
    nodes = [graphcore(op, ",".join(batch), ",".join(outputs), name="it", **attributes)]
    inputs = {name: (array.dtype, array.shape) for name, array in batch.items()}
    return model(nodes, inputs=inputs, outputs=outputs, opset=opset), batch


def with_head(source):
    """A trainer, which an export needs, needs something to train."""
    source.graph.node.append(node("MatMul", "head,head", "extra"))
    source.graph.MergeFrom(graph([], {}, {"extra": [1, 1]}, {"head": ones(1, 1)}))
    return source


@pytest.mark.parametrize(("op", "arrays", "attributes"), CASES)
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(np.float64, 1e-9), (np.float32, 1e-6), (np.float16, 1e-3), (ml_dtypes.bfloat16, 8e-3)],
)
def test_results_and_exports(op, arrays, attributes, dtype, tolerance, tmp_path):
    arrays = [a if a.dtype.kind in "iu" else a.astype(dtype) for a in arrays]
    wanted = meaning(op, arrays, attributes)
    source, batch = single(op, arrays, attributes, [np.asarray(y, dtype) for y in wanted])
    standard = exported(with_head(source), tmp_path)
    runs = [og.load(each).run(batch).values() for each in (source, standard)]
    if dtype in (np.float32, np.float16):
        runs.append(reference(standard, batch))
        assert standard.opset_import[0].version == (11 if op == "Nll" else 10)
    for outputs in runs:
        for found, y in zip(outputs, wanted, strict=False):
            assert found.dtype == dtype
            assert_close(found.astype(float), y, tolerance)


@pytest.mark.parametrize(("op", "arrays", "attributes"), CASES)
def test_gradients(op, arrays, attributes):
    wanted = meaning(op, arrays, attributes)
    source, batch = single(op, arrays, attributes, [np.asarray(y, np.float32) for y in wanted])
    seeds = {f"y{i}": normal(*y.shape, seed=i) for i, y in enumerate(wanted)}
    for index, (name, array) in enumerate(batch.items()):
        if array.dtype.kind != "f":
            continue
        direction = normal(*array.shape, seed=7).astype(float)
        totals = []
        for step in (1e-7, -1e-7):
            moved = [*arrays[:index], array + step * direction, *arrays[index + 1 :]]
            pairs = zip(meaning(op, moved, attributes), seeds.values(), strict=True)
            totals.append(sum(np.sum(y * seed) for y, seed in pairs))
        found = og.load(source).vjp(batch, seeds, wrt=[name])[name]
        slope = (totals[0] - totals[1]) / 2e-7
        assert np.sum(found * direction) == pytest.approx(slope, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("op", [*MEANINGS, "Detach", "Pow2ScaleThenCast"])
@pytest.mark.parametrize("dtype", [np.int32, np.bool_, ml_dtypes.float8_e5m2])
def test_other_types_are_refused_by_name(op, dtype):
    source, batch = single(op, [X.astype(dtype), np.int32(0)], {}, [X])
    with pytest.raises(og.Error, match=rf'"it" \({op}\): input 0 .* is {np.dtype(dtype).name}'):
        og.load(source).run(batch)


def test_a_scale_writes_over_neither_an_input_nor_a_weight():
    nodes = [graphcore("Scale", name, name * 2, scale=3.0) for name in "xw"]
    loaded = og.load(model([*nodes, node("MatMul", "xx,ww")], {"w": ones(4, 4)}))
    x = ones(4, 4)
    assert loaded.run({"x": x})["y"][0, 0] == 36
    assert (x == 1).all()
    assert (loaded.parameters["w"] == 1).all()


def test_detach(tmp_path):
    nodes = [graphcore("Detach", "x", "d"), node("Mul", "x,d")]
    source = model(nodes, inputs={"x": list(X.shape)}, outputs={"y": list(X.shape)})
    np.testing.assert_array_equal(gradients_of_sum(source, {"x": X}, ["x"])["x"], X)
    assert_close(reference(exported(with_head(source), tmp_path), {"x": X})[0], X * X)


def test_an_nll_of_only_ignored_labels_is_zero():
    source, batch = single("Nll", [0 * ones(2, 3), ints(7, 7)], {"ignoreIndex": 7}, [np.float32(0)])
    assert og.load(source).run(batch)["y0"] == 0
    assert not og.load(source).vjp(batch, {"y0": 1.0}, wrt=["x0"])["x0"].any()


@pytest.mark.parametrize(
    ("factor", "counts", "wanted"),
    [
        (np.float32(4), [10, 0], np.float32(8)),
        (np.float32(4), [10, 1], np.float32(2)),
        (np.float32(4), [0, 0], np.float32(8)),
        (np.float32(4), [4_000_000_000, 400], np.float32(8)),
        (np.float32(4), [4_000_000_000, 401], np.float32(2)),
        (np.float32([4]), [1, 0], np.float16(8)),
        (np.float16(2**15), [1, 0], np.float32(2**16)),
        (np.float16(2**15), [1, 0], np.float16(2**15)),
        (np.float16(2**-24), [0, 1], np.float16(2**-24)),
        (np.float16(2**-23), [0, 1], np.float16(2**-24)),
        (np.float32(2**127), [1, 0], np.float32(2**127)),
    ],
)
def test_loss_scale_update(factor, counts, wanted, tmp_path):
    number = helper.np_dtype_to_tensor_dtype(wanted.dtype)
    attributes = {} if factor.dtype == wanted.dtype else {"updateFactorDType": number}
    source, batch = single("LossScaleUpdate", [factor, np.uint32(counts)], attributes, [wanted])
    standard = exported(with_head(source), tmp_path)
    for found in (og.load(source).run(batch)["y0"], reference(standard, batch)[0]):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize(
    ("to", "dtype"),
    [
        ("FLOAT8_143", ml_dtypes.float8_e4m3fnuz),
        ("FLOAT8_152", ml_dtypes.float8_e5m2fnuz),
        (17, ml_dtypes.float8_e4m3fn),
        (19, ml_dtypes.float8_e5m2),
    ],
)
def test_scaled_casts(to, dtype, tmp_path):
    nodes = [
        graphcore("Pow2ScaleThenCast", "x,up", "q", to=to),
        graphcore("CastThenPow2Scale", "q,down", to=1),
    ]
    scales = {"up": np.int32(3), "down": np.int32(-1)}
    source = model(nodes, scales, inputs={"x": [64]}, outputs={"y": [64]})
    batch = {"x": np.float32([*X.flat, 1e5, -np.inf, 1e-9, 0])}
    largest = float(ml_dtypes.finfo(dtype).max)
    wanted = np.clip(8 * batch["x"], -largest, largest).astype(dtype).astype(np.float32) / 2
    np.testing.assert_array_equal(og.load(source).run(batch)["y"], wanted)
    np.testing.assert_array_equal(
        reference(exported(with_head(source), tmp_path), batch)[0], wanted
    )
    assert (gradients_of_sum(source, batch, ["x"])["x"] == 4).all()


@pytest.mark.parametrize(
    ("op", "arrays", "attributes", "message"),
    [
        ("LossScaleUpdate", [np.float32(1), np.uint32([1, 2, 3])], {}, r"\[2\], but have \[3\]"),
        ("LossScaleUpdate", [np.float32(1), ints(1, 2)], {}, "uint32, but are int64"),
        ("LossScaleUpdate", [np.float64(1), np.uint32([1, 2])], {}, "but is float64"),
        ("LossScaleUpdate", [np.float32(1), np.uint32([1, 2])], {"updateFactorDType": 6}, "int32"),
        ("ConvFlipWeights", [W], {"group": 4}, "group is 4, which does not divide the 6"),
        (
            "Pow2ScaleThenCast",
            [X, np.int32(0)],
            {"to": "FLOAT8_161"},
            "FP8 type, but is FLOAT8_161",
        ),
        ("Pow2ScaleThenCast", [X, np.int32(40)], {"to": 17}, "but is 40"),
        ("CastThenPow2Scale", [X, np.int32(0)], {"to": 1}, "must be FP8, but is float32"),
        ("GroupNormalization", [X, ones(6), ones(6)], {"num_groups": 4}, "num_groups is 4"),
        ("Nll", [PROBABILITIES, LABELS + 1], {}, "5"),
        ("L1", [X], {"reduction": "Median"}, 'reduction is "Median"'),
    ],
)
def test_refusals(op, arrays, attributes, message):
    source, batch = single(op, arrays, attributes, [X])
    with pytest.raises(og.Error, match=rf'"it" \({op}\): .*{message}'):
        og.load(source).run(batch)


def test_raising_the_opset_converts_the_nodes_that_it_affects(tmp_path):
    branch = graph(
        [node("Unsqueeze", "j", "u", axes=[0]), graphcore("Gelu", "u", "v")], {}, {"v": None}
    )
    nodes = [
        graphcore("Pow2ScaleThenCast", "x,s", "q", to="FLOAT8_143"),
        graphcore("CastThenPow2Scale", "q,s", "a", to=1),
        node("BatchNormalization", "a,one,one,one,one", "b"),
        node("Clip", "b", "c", max=1.5),
        node("Pad", "c", "d", pads=[0, 0, 1, 0, 0, 2], value=0.5),
        node("Slice", "d", "e", starts=[1], ends=[7], axes=[2]),
        node("Softmax", "e", "f"),
        node("Dropout", "f", "g", ratio=0.5),
        node("Split", "g", "h,i", axis=1),
        node("ReduceMean", "h", "j", axes=[1]),
        node("If", "flag", "k", then_branch=branch, else_branch=branch),
        node("Squeeze", "k", "l", axes=[0]),
        node("ReduceSum", "i", "m", axes=[1]),
        node("OneHot", "indices,depth,values", "n"),
        node("Scatter", "m,place,update", "o", axis=2),
        node("Sum", "l,n,o"),
    ]
    constants = {"s": np.int32(1), "one": ones(6), "flag": np.bool_(True), "depth": ints(6)}
    constants |= {"indices": ints(-1, 2).reshape(2, 1), "values": np.float32([0, 1])}
    constants |= {"place": ints(4).reshape(1, 1, 1), "update": ones(1, 1, 1)}
    source = model(nodes, constants, inputs={"x": list(X.shape)}, outputs={"y": [2, 1, 6]}, opset=9)
    source.ir_version = 4
    standard = exported(source, tmp_path)
    assert (standard.opset_import[0].version, standard.ir_version) == (19, 9)
    assert list(standard.graph.input) == list(source.graph.input)
    assert list(standard.graph.output) == list(source.graph.output)
    assert_close(reference(standard, {"x": X})[0], og.load(source).run({"x": X})["y"])


def one_hot(indices, depth, values, opset=11, **attributes):
    batch = {"i": np.asarray(indices), "d": np.asarray(depth), "v": np.asarray(values)}
    inputs = {name: (array.dtype, None) for name, array in batch.items()}
    return og.load(
        model([node("OneHot", "i,d,v", **attributes)], inputs=inputs, opset=opset)
    ), batch


@pytest.mark.parametrize("numbers", [np.int8, np.uint64, np.float16, np.float64])
@pytest.mark.parametrize("kind", [np.bool_, np.int16, np.float32, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot_of_any_types(numbers, kind, axis):
    indices = np.array([[0, 3], [2, 9]])
    loaded, batch = one_hot(indices.astype(numbers), numbers(4), np.array([1, 0], kind), axis=axis)
    wanted = np.moveaxis(indices[..., None] != np.arange(4), -1, axis).astype(kind)
    np.testing.assert_array_equal(loaded.run(batch)["y"], wanted, strict=True)


@pytest.mark.parametrize(
    ("indices", "opset", "hot"),
    [
        (ints(-1, -3, -4, 3), 11, [2, 0, -1, -1]),
        (ints(-1, 1), 9, [-1, 1]),
        (np.float32([1.9, np.nan, np.inf]), 11, [1, -1, -1]),
        (np.uint64([2**64 - 1]), 11, [-1]),
    ],
)
def test_one_hot_ranges_and_infinite_values(indices, opset, hot):
    loaded, batch = one_hot(indices, [3], np.float32([-np.inf, 0]), opset)
    wanted = np.where(np.array(hot)[:, None] == np.arange(3), 0, -np.inf)
    np.testing.assert_array_equal(loaded.run(batch)["y"], wanted)


def test_one_hot_depth_and_gradient():
    loaded, batch = one_hot(np.float32([0, 2]), 3, np.float32([5, 7]))
    seed = np.arange(6.0).reshape(2, 3)
    found = loaded.vjp(batch, {"y": seed}, wrt=["v", "i"])
    assert found["v"].tolist() == [10, 5]
    assert not found["i"].any()
    assert loaded.run({**batch, "d": 5})["y"].shape == (2, 5)
    with pytest.raises(og.Error, match=r"OneHot.*one element.*\[2\]"):
        loaded.run({**batch, "d": [3, 3]})
