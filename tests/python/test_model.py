"""Running a model and taking its gradients, at any shapes and along any branches."""

import numpy as np
import pytest
from support import (
    assert_close,
    gradients_of_sum,
    graph,
    ints,
    linear,
    model,
    node,
    normal,
    ones,
    reference,
    small_cnn,
)

import onnxgrad as og


def test_declarations():
    loaded = og.load(linear())
    assert [(v.name, v.dtype, v.shape) for v in loaded.inputs + loaded.outputs] == [
        ("x", np.float32, ["batch", 3]),
        ("y", np.float32, ["batch", 4]),
    ]


def test_any_tensor_can_be_an_output():
    inputs = {"x": normal(3, 2, 6, 6)}
    found = og.load(small_cnn()).run(inputs, outputs=["y", "c", "b"])
    assert list(found) == ["y", "c", "b"]
    assert_close(found["c"], np.maximum(found["b"], 0))
    assert_close(found["y"], reference(small_cnn(), inputs)[0])


def test_each_run_needs_only_the_inputs_of_its_outputs():
    nodes = [node("Neg", "a", "p"), node("Gemm", "b,w", "y")]
    inputs = {"w": [3, 4], "a": [2], "b": ["batch", 3]}
    source = model(nodes, {"w": normal(3, 4)}, inputs=inputs, outputs={"y": ["batch", 4]})
    loaded, a, b = og.load(source), normal(2), normal(5, 3)
    assert_close(loaded.run({"a": a}, outputs=["p"])["p"], -a)
    with pytest.raises(og.Error, match=r'"b".* is missing'):
        loaded.run({"a": a})
    assert loaded.run({"b": b})["y"].shape == (5, 4)
    loaded.replace_head(7)
    assert loaded.run({"b": b})["y"].shape == (5, 7)


def test_arrays_of_any_kind():
    loaded, x = og.load(linear()), np.arange(12, dtype=np.float32).reshape(4, 3)
    expected = loaded.run({"x": x})["y"]
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(4, 3)
    strided = np.repeat(x[::-1], 2, axis=1)[::-1, ::2]
    others = [x.astype(kind) for kind in (float, np.int32, np.uint8, ">f4")]
    for given in [np.asfortranarray(x), strided, unaligned, x.tolist(), *others]:
        assert_close(loaded.run({"x": given})["y"], expected, 0)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r'input "x" \(float32 \[batch, 3\]\) is missing'),
        ({"x": ones(2, 5)}, r'"x" must be float32 \[batch, 3\], but has the shape \[2, 5\]'),
        ({"x": ones(3)}, r"has the shape \[3\]"),
        ({"x": ones(2, 3), "z": ones(1)}, 'no input "z"'),
        ({"x": np.full((2, 3), "a")}, '"x": its type is str32'),
        ({"x": np.full((2, 3), 1e300)}, "1e\\+300 does not fit"),
        ([1, 2], "must map names to arrays"),
    ],
)
def test_bad_inputs(inputs, message):
    with pytest.raises(og.Error, match=message):
        og.load(linear()).run(inputs)


def test_indices():
    source = model([node("Gather", "w,x", name="g")], {"w": ones(4, 2)}, inputs={"x": (int, None)})
    assert gradients_of_sum(source, {"x": [1, 1, -1, 3]})["w"][:, 0].tolist() == [0, 2, 0, 2]
    with pytest.raises(og.Error, match=r'node "g" \(Gather\): index 4 is out of range'):
        og.load(source).run({"x": [0, 4]})
    with pytest.raises(
        og.Error, match=r'"x": it must be int64, but is float64, and its value 0\.5'
    ):
        og.load(source).run({"x": [0.5]})


def test_weights_are_copies_and_assignable_as_a_whole():
    loaded = og.load(small_cnn())
    assert set(loaded.state) - set(loaded.parameters) == {"bn.mean", "bn.variance"}
    with pytest.raises(ValueError, match="read-only"):
        loaded.parameters["conv.weight"][:] = 0
    assert_close(loaded.parameters["conv.weight"], normal(8, 2, 3, 3), 0)
    loaded.parameters["conv.weight"] = normal(8, 2, 3, 3, seed=1)
    assert_close(dict(loaded.state)["conv.weight"], normal(8, 2, 3, 3, seed=1), 0)
    with pytest.raises(og.Error, match=r'"fc.bias": its shape is \[3\]'):
        loaded.state = {"bn.bias": ones(8), "fc.bias": ones(4)}
    assert not loaded.state["bn.bias"].any()
    with pytest.raises(og.Error, match="nothing"):
        loaded.parameters["nothing"]
    assert loaded.parameters.get("nothing") is None


def test_a_weight_that_is_used_twice():
    nodes = [node("Gather", "e,i", "a"), node("Transpose", "e", "t"), node("MatMul", "a,t")]
    gradient = gradients_of_sum(model(nodes, {"e": ones(4, 2), "i": ints(0)}, inputs={}), {})["e"]
    assert gradient[:, 0].tolist() == [5, 1, 1, 1]


def test_a_scalar_initializer_has_a_gradient_but_is_no_parameter():
    loaded = og.load(model([node("Mul", "x,s")], {"s": np.float32(3)}))
    assert loaded.vjp({"x": [1, 2]}, {"y": [1, 1]}, wrt=["s"])["s"] == 3
    assert list(loaded.parameters) == []


def test_axes_given_at_run_time():
    loaded = og.load(model([node("ReduceSum", "x,axes")], inputs={"x": None, "axes": (int, [1])}))
    x = normal(3, 4)
    for axis in [0, 1, 0, -1]:
        assert_close(loaded.run({"x": x, "axes": [axis]})["y"], x.sum(axis, keepdims=True))


def test_a_branch_on_the_data_gives_the_gradient_of_the_side_taken():
    nodes = [
        node("ReduceSum", "x", "total", keepdims=0),
        node("Greater", "total,zero", "positive"),
        node(
            "If",
            "positive",
            then_branch=graph([node("Mul", "x,w", "p")], {}, {"p": None}),
            else_branch=graph([node("Sub", "x,w", "q")], {}, {"q": None}),
        ),
    ]
    loaded = og.load(model(nodes, {"w": ones(2), "zero": np.float32(0)}))
    for x, expected in [([2, 3], [2, 3]), ([-2, 1], [-1, -1]), ([4, 1], [4, 1])]:
        assert loaded.vjp({"x": x}, {"y": ones(2)})["w"].tolist() == expected


def test_non_zero_follows_the_data():
    nodes = [node("NonZero", "x", "i"), node("Gather", "w,i")]
    loaded = og.load(model(nodes, {"w": np.float32([1, 2, 3, 4])}))
    for x in [[1, 0, 1, 0], [0, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 0]]:
        y = loaded.run({"x": x})["y"]
        assert y.tolist() == [(np.flatnonzero(x) + 1).tolist()]
        assert loaded.vjp({"x": x}, {"y": np.ones_like(y)})["w"].tolist() == x


def test_a_loop_that_ends_on_its_data():
    body = graph(
        [node("Mul", "h,w", "next"), node("Less", "next,limit", "again")],
        {"i": (int, []), "going": (bool, []), "h": [1]},
        {"again": (bool, [1]), "next": [1]},
    )
    weights = {"w": np.float32([2]), "limit": np.float32(5), "yes": np.True_}
    loaded = og.load(model([node("Loop", ",yes,x", body=body)], weights))
    for x, expected in [(1, 12), (2, 8), (2.0**-100, 103 * 4), (1, 12)]:
        assert loaded.vjp({"x": [x]}, {"y": [1]})["w"] == expected


def test_a_cache_that_is_left_out_is_empty():
    inputs = {"x": ["batch", "time", 2], "past_key_values.0.key": ["batch", "past", 2]}
    source = model([node("Concat", "past_key_values.0.key,x", axis=1)], inputs=inputs)
    assert_close(og.load(source).run({"x": normal(3, 4, 2)})["y"], normal(3, 4, 2))


def fixed_batch(*nodes):
    return og.load(model(nodes, {"w": normal(8, 3), "shape": ints(1, 8)}, inputs={"x": [1, 2, 4]}))


def test_a_batch_fixed_at_one_takes_more():
    loaded = fixed_batch(node("Reshape", "x,shape", "a"), node("MatMul", "a,w"))
    x = normal(4, 2, 4)
    assert_close(loaded.run({"x": x})["y"], x.reshape(4, 8) @ normal(8, 3))


@pytest.mark.parametrize(
    "mixing",
    [
        node("ReduceMean", "x", name="mix", axes=[0]),
        node("Softmax", "x", name="mix", axis=0),
        node("Concat", "x,x", name="mix", axis=0),
        node("Squeeze", "x,zero", name="mix"),
    ],
)
def test_a_node_that_would_mix_samples_is_named(mixing):
    loaded = og.load(model([mixing], {"zero": ints(0)}, inputs={"x": [1, 2, 4]}))
    loaded.run({"x": ones(1, 2, 4)})
    with pytest.raises(og.Error, match=r'node "mix" .* fixes the batch size at 1, but 4'):
        loaded.run({"x": ones(4, 2, 4)})


@pytest.mark.parametrize("attributes", [{}, {"axis": 0}])
def test_an_old_softmax_spans_all_later_axes_and_so_can_mix_samples(attributes):
    nodes = [node("Transpose", "x", "t", perm=[1, 0, 2]), node("Softmax", "t", **attributes)]
    old, new = (og.load(model(nodes, inputs={"x": [1, 2, 4]}, opset=each)) for each in (12, 13))
    assert new.run({"x": ones(3, 2, 4)})["y"].shape == (2, 3, 4)
    with pytest.raises(og.Error, match="fixes the batch size at 1, but 3"):
        old.run({"x": ones(3, 2, 4)})
