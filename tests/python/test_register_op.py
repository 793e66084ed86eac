"""Operators that are written in Python."""

import numpy as np
import onnx
import pytest
from support import assert_close, exported, ints, model, node, normal, reference

import onnxgrad as og

X = normal(3, 4)
W = normal(4, 4)


def using(op, version=1, outputs="y", opset=17, **attributes):
    nodes = [
        node("MatMul", "x,w", "h"),
        node(op, "h", outputs, name="it", domain="mine", **attributes),
    ]
    declared = {name: [None, None] for name in outputs.split(",")}
    source = model(nodes, {"w": W}, inputs={"x": ["batch", 4]}, outputs=declared, opset=opset)
    source.opset_import.add(domain="mine", version=version)
    return source


def run(source):
    return og.load(source).run({"x": X})["y"]


def test_its_gradient_comes_free_and_its_export_is_standard(tmp_path):
    og.register_op("mine", "Gate", lambda x, beta=1.0: x * og.call("Sigmoid", beta * x) - 1)
    source = using("Gate", beta=2.0)
    h = X @ W
    gate = 1 / (1 + np.exp(-2 * h))
    assert_close(run(source), h * gate - 1)
    found = og.load(source).vjp({"x": X}, {"y": np.ones_like(h)})["w"]
    assert_close(found, X.T @ (gate + 2 * h * gate * (1 - gate)))
    assert_close(reference(exported(source, tmp_path), {"x": X})[0], h * gate - 1)
    assert og.Trainer(og.load(source), loss=og.Output("y"), precision="fp16").step(
        {"x": X}
    ) == pytest.approx(np.mean(h * gate - 1), abs=0.01)


def test_several_outputs_attributes_and_other_registered_operators(tmp_path):
    def halves(x, *, axes, names, shift):
        assert (axes, names) == ([1], ["a", "b"])
        first, second = og.call("Split", og.call("mine.Twice", x) + shift, axis=1, outputs=2)
        return og.call("Where", first > 0, first, 0.5), og.call(
            "ReduceMean", og.call("Mish", second), axes=axes
        )

    og.register_op("mine", "Twice", lambda x: og.call("ai.graphcore.Scale", x, scale=2.0))
    og.register_op("mine", "Halves", halves)
    shift = onnx.numpy_helper.from_array(X[0])
    source = using("Halves", outputs="y,z", opset=13, axes=[1], names=["a", "b"], shift=shift)
    first, second = np.split(2 * X @ W + X[0], 2, 1)
    wanted = (
        np.where(first > 0, first, 0.5),
        (second * np.tanh(np.logaddexp(0, second))).mean(1, keepdims=True),
    )
    standard = exported(source, tmp_path)
    assert standard.opset_import[0].version == 18
    for outputs in (og.load(source).run({"x": X}).values(), reference(standard, {"x": X})):
        for found, y in zip(outputs, wanted, strict=True):
            assert_close(found, y)


@pytest.mark.parametrize(
    ("fn", "wanted"),
    [
        (lambda x: og.call("Where", x - x == 0, 7, x), lambda h: 0 * h + 7),
        (lambda x: og.call("Cast", x != x * 2, to=x.dtype), np.ones_like),
        (lambda x: og.call("Where", x < 0, -1, 1.0), np.sign),
        (lambda x: og.call("Unsqueeze", og.call("Gather", x, 1), [0]), lambda h: h[1:2]),
        (lambda x: og.call("Elu", abs(x) * [1, 2, 3, 4], alpha=1), lambda h: abs(h) * [1, 2, 3, 4]),
    ],
)
def test_numbers_take_the_type_that_their_place_needs(fn, wanted, tmp_path):
    og.register_op("mine", "Natural", fn)
    assert_close(run(using("Natural")), wanted(X @ W))
    assert_close(reference(exported(using("Natural"), tmp_path), {"x": X})[0], wanted(X @ W))


def test_one_that_reads_shapes_stays_in_the_export(tmp_path):
    og.register_op("mine", "PerRow", lambda x: og.call("Reshape", x / x.shape[0], ints(-1, 2)))
    og.Trainer(og.load(using("PerRow"))).export(tmp_path / "out.onnx")
    assert [each.op_type for each in onnx.load(tmp_path / "out.onnx").graph.node] == [
        "MatMul",
        "PerRow",
    ]
    assert_close(run(tmp_path / "out.onnx"), (X @ W).reshape(-1, 2) / 3)


def test_it_is_found_by_domain_name_and_version():
    og.register_op("mine", "Versioned", lambda x: x + 2, version=2)
    og.register_op("mine", "Versioned", lambda x: x + 5, version=5)
    og.register_op("other", "Versioned", lambda x: x + 9, version=3)
    for version, added in ((2, 2), (4, 2), (5, 5), (70, 5)):
        assert_close(run(using("Versioned", version)), X @ W + added)
    with pytest.raises(og.Error, match=r"not supported: mine\.Versioned of version 1"):
        run(using("Versioned", 1))


def test_registering_again_reaches_a_model_that_has_run():
    loaded = og.load(using("Changing"))
    for factor in (2, 3):
        og.register_op("mine", "Changing", lambda x, factor=factor: x * factor)
        assert_close(loaded.run({"x": X})["y"], X @ W * factor)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (
            lambda x: x,
            {"dtypes": [np.float16, "int8"]},
            "is float32, but it takes only float16, int8",
        ),
        (lambda x: 1 / 0, {}, "ZeroDivisionError"),
        (lambda x: 3, {}, "must return a Symbol"),
        (lambda x: [], {}, "output 0 is not supported"),
        (lambda x: x if x > 0 else -x, {}, "no truth value"),
        (lambda x: x @ X, {}, "MatMul: cannot multiply"),
        (lambda x: og.call("Frob", x), {}, "Frob: this operator is not supported"),
        (lambda x: og.call("mine.Faulty", x), {}, "calls itself without end"),
    ],
)
def test_faults_name_the_node(fn, options, message):
    og.register_op("mine", "Faulty", fn, **options)
    with pytest.raises(og.Error, match=rf'node "it" \(Faulty\): .*{message}'):
        run(using("Faulty"))


def test_a_symbol_does_not_outlive_its_call():
    kept = []
    og.register_op("mine", "Keeps", lambda x: kept.append(x) or x)
    run(using("Keeps"))
    with pytest.raises(og.Error, match="kept from a call that has ended"):
        kept[0] + 1


def test_what_is_built_in_cannot_be_replaced():
    with pytest.raises(og.Error, match="Relu is built in"):
        og.register_op("", "Relu", lambda x: x)
