"""Small inputs on which other trainers fail. Parameters, modes and losses have their own files."""

import ctypes
import gc
import itertools
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import (
    assert_close,
    assert_gradients,
    gradients_of_sum,
    graph,
    ints,
    linear,
    model,
    node,
    normal,
    ones,
    reference,
)

import onnxgrad as og

DOUBLING = np.array([1, 1, 2, 2], np.float32)


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [
        (node("Resize", "x,,scales"), ones(1, 1, 2, 2), 4 * ones(1, 1, 2, 2)),
        (node("Resize", "x,,scales", mode="linear"), ones(1, 1, 2, 2), 4 * ones(1, 1, 2, 2)),
        (node("ConvTranspose", "x,x", strides=[2, 2]), ones(1, 1, 2, 2), 8 * ones(1, 1, 2, 2)),
        (node("Atan", "x"), [1], [0.5]),
        (node("ReduceMin", "x"), [3, 1, 2], [0, 1, 0]),
        (node("Round", "x"), [0.3], [0]),
        (node("Gather", "x,rows"), [1, 2, 3, 4], [0, 2, 0, 2]),
    ],
)
def test_each_operator_has_its_gradient(op, x, expected):
    source = model([op], {"scales": DOUBLING, "rows": ints(1, 1, -1, 3)})
    assert_close(gradients_of_sum(source, {"x": np.float32(x)}, ["x"])["x"], expected)


def test_the_settings_of_an_operator_are_not_trained():
    source = model(
        [node("Mul", "x,w", "a"), node("Resize", "a,,scales")],
        {"w": normal(1, 2, 2, 2), "scales": DOUBLING},
    )
    assert list(og.load(source).parameters) == ["w"]


def test_a_lookup_that_was_folded_for_each_position_is_not_trained():
    weights = {"w": normal(4, 4), "types": np.tile(normal(4), (2, 3, 1))}
    source = model([node("MatMul", "x,w", "a"), node("Add", "a,types")], weights)
    assert list(og.load(source).parameters) == ["w"]


@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "attributes"),
    [
        ("LayerNormalization", "x,w", "y,mean,deviation", {}),
        ("MaxPool", "x", "y,indices", {"kernel_shape": [2]}),
        ("Dropout", "x", "y,mask", {}),
        ("SoftmaxCrossEntropyLoss", "x,classes", "y,log", {}),
    ],
)
def test_optional_outputs_change_no_gradient(op, inputs, outputs, attributes):
    weights = {"w": normal(4), "classes": np.ones((2, 4), np.int64)}
    found = [
        gradients_of_sum(
            model(
                [node(op, inputs, names, **attributes)],
                weights,
                outputs=dict.fromkeys(names.split(",")),
            ),
            {"x": normal(2, 3, 4)},
            ["x"],
        )["x"]
        for names in ("y", outputs)
    ]
    assert found[0].any()
    np.testing.assert_array_equal(*found)


def test_recurrent_layouts_and_padding():
    gru = model(
        [node("GRU", "x,w,r", hidden_size=4, layout=1)],
        {"w": normal(1, 12, 3), "r": normal(1, 12, 4)},
    )
    assert og.load(gru).run({"x": normal(2, 5, 3)})["y"].shape == (2, 5, 1, 4)
    assert_gradients(gru, {"x": normal(2, 5, 3)}, ["x"])
    weights = {"w": normal(2, 16, 3), "r": normal(2, 16, 4), "lengths": np.int32([5, 2])}
    lstm = model(
        [node("LSTM", "x,w,r,,lengths", hidden_size=4, direction="bidirectional")], weights
    )
    x = {"x": normal(5, 2, 3)}
    assert_close(og.load(lstm).run(x)["y"], reference(lstm, x)[0])
    assert_gradients(lstm, x, ["x"])
    assert not gradients_of_sum(lstm, x, ["x"])["x"][2:, 1].any()


@pytest.mark.parametrize("given", ["", "h"])
@pytest.mark.parametrize("lengths", ["", "lengths"])
@pytest.mark.parametrize("op", ["LSTM", "GRU"])
def test_recurrences_in_both_directions(op, lengths, given):
    width = {"LSTM": 28, "GRU": 21}[op]
    own = {"linear_before_reset": 1} if op == "GRU" else {}
    states = [given] if op == "GRU" else [given, "c"]
    outputs = ["y", "last", "cell"][: 1 + len(states)]
    inputs = {"x": normal(5, 3, 4), "w": normal(2, width, 4), "r": normal(2, width, 7) / 2}
    inputs["b"] = normal(2, 2 * width)
    inputs |= {name: normal(2, 3, 7, seed=i) for i, name in enumerate(states) if name}
    names = ",".join(["x,w,r,b", lengths, *states])
    source = model(
        [node(op, names, ",".join(outputs), hidden_size=7, direction="bidirectional", **own)],
        {"lengths": np.int32([2, 5, 1])},
        inputs=dict.fromkeys(inputs),
        outputs=dict.fromkeys(outputs),
    )
    found = og.load(source).run(inputs)
    for name, expected in zip(outputs, reference(source, inputs), strict=True):
        assert_close(found[name], expected)
    assert_gradients(source, inputs, list(inputs))


def three_products():
    scalars = {"i": (np.int64, []), "go": (np.bool_, [])}
    step = [node("Mul", "h,w", "next")]
    body = graph(
        [*step, node("Identity", "go", "on")],
        {**scalars, "h": [1]},
        {"on": (np.bool_, []), "next": [1]},
    )
    weights = {"w": 2 * ones(1), "trips": np.int64(3), "steps": ones(3)}
    yield model([node("Loop", "trips,,x", body=body)], weights)
    yield model(
        [
            node(
                "Scan",
                "x,steps",
                body=graph(step, {"h": [1], "s": []}, {"next": [1]}),
                num_scan_inputs=1,
            )
        ],
        weights,
    )
    calls = model(
        [
            node("Step", *names, domain="own")
            for names in (("x,w", "a"), ("a,w", "b"), ("b,w", "y"))
        ],
        weights,
    )
    calls.functions.append(
        helper.make_function("own", "Step", ["h", "w"], ["next"], step, calls.opset_import[:1])
    )
    yield calls


@pytest.mark.parametrize("source", list(three_products()))
def test_control_flow(source):
    assert gradients_of_sum(source, {"x": ones(1)})["w"].tolist() == [12]


def test_uneven_pads_between_transposes():
    nodes = [
        node("Transpose", "x", "a", perm=[0, 3, 1, 2]),
        node("Conv", "a,w", "b", strides=[2, 2], pads=[0, 0, 1, 1]),
        node("Transpose", "b", perm=[0, 2, 3, 1]),
    ]
    found = og.load(model(nodes, {"w": ones(1, 1, 3, 3)})).run({"x": ones(1, 4, 4, 1)})["y"]
    assert found[0, :, :, 0].tolist() == [[9, 6], [6, 4]]


def test_no_window_starts_in_the_padding():
    source = model([node("MaxPool", "x", kernel_shape=[3], strides=[3], pads=[1, 1], ceil_mode=1)])
    assert og.load(source).run({"x": ones(1, 1, 5)})["y"].shape == (1, 1, 2)


def with_a_transposed_copy(table):
    nodes = [node("Gather", "table,x", "rows"), node("MatMul", "rows,copy")]
    source = model(
        nodes,
        {"table": table, "copy": table.T.copy()},
        inputs={"x": (np.int64, [None]), "copy": [2, 4]},
        outputs={"y": [None, 4]},
    )
    return og.load(source)


def test_a_transposed_copy_is_tied(tmp_path):
    loaded = with_a_transposed_copy(ones(4, 2))
    earlier = og.Trainer(loaded, loss=og.Output("y"))
    earlier.gradients({"x": ints(0)})
    loaded.tie("table", "copy")
    assert list(loaded.parameters) == ["table"]
    assert_close(
        loaded.vjp({"x": ints(0)}, {"y": ones(1, 4)})["table"], [[5, 5], [1, 1], [1, 1], [1, 1]]
    )
    earlier.step({"x": ints(0)})
    earlier.export(tmp_path / "tied.onnx")
    saved = onnx.load(tmp_path / "tied.onnx")
    onnx.checker.check_model(saved)
    assert [tensor.name for tensor in saved.graph.initializer] == ["table"]
    assert_close(reference(saved, {"x": ints(0, 1)})[0], loaded.run({"x": ints(0, 1)})["y"])


def test_only_copies_are_tied():
    loaded = with_a_transposed_copy(normal(4, 2))
    loaded.parameters["copy"] = normal(2, 4)
    for names, message in [
        (("table", "copy"), "neither equal"),
        (("table", "table"), "itself"),
        (("table", "x"), "not one of its weights"),
    ]:
        with pytest.raises(og.Error, match=message):
            loaded.tie(*names)
    assert list(loaded.parameters) == ["table", "copy"]


def test_quantized_weights_stay_and_pass_the_gradient_on():
    packed = np.random.default_rng(0).integers(-128, 128, (3, 3)).astype(np.int8)
    weights = {"first": normal(3, 3), "packed": packed, "scale": ones(3) / 99, "head": normal(3, 2)}
    nodes = [
        node("MatMul", "x,first", "a"),
        node("DequantizeLinear", "packed,scale", "w"),
        node("MatMul", "a,w", "b"),
        node("MatMul", "b,head"),
    ]
    loaded = og.load(model(nodes, weights))
    og.Trainer(loaded).step({"x": normal(4, 3), "labels": ints(0, 1, 1, 0)})
    saved = onnx.load_from_string(loaded.to_bytes()).graph.initializer
    assert [t.name for t in saved if (numpy_helper.to_array(t) != weights[t.name]).any()] == [
        "first",
        "head",
    ]


def test_a_language_model_with_its_cache():
    nodes = [
        node("Gather", "table,x", "h"),
        node("Concat", "past_key_values.0.key,h", "present.0.key", axis=1),
        node("MatMul", "present.0.key,w", "logits"),
    ]
    inputs = {"x": (np.int64, ["batch", "length"]), "past_key_values.0.key": ["batch", "past", 4]}
    source = model(
        nodes,
        {"table": normal(5, 4), "w": 0 * ones(4, 5)},
        inputs=inputs,
        outputs={"logits": ["batch", "length", 5], "present.0.key": None},
    )
    tokens = np.arange(6).reshape(2, 3) % 5
    loss = og.Trainer(og.load(source), loss=og.CrossEntropy(shift=1)).step(
        {"x": tokens, "labels": tokens}
    )
    assert loss == pytest.approx(np.log(5))


def test_memory_levels_off():
    def resident():
        gc.collect()
        ctypes.CDLL(None).malloc_trim(
            0
        )  # What is free, earlier tests may have left resident or not.
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    kept, sizes = og.Trainer(og.load(linear(64, 64))), itertools.count(1)

    def some_rounds():
        for size in itertools.islice(sizes, 250):
            batch = {"x": ones(size, 64), "labels": np.zeros(size, np.int64)}
            for trainer in (kept, og.Trainer(og.load(linear(64, 64)))):
                trainer.step(batch)
        return resident()

    before = some_rounds()
    assert some_rounds() - before < 4 << 20


def test_a_loop_that_must_pass_the_limit_is_refused_before_its_second_trip():
    calls = []
    og.register_op("test", "Counted", lambda x: calls.append(x) or -x)
    nodes = [node("Identity", "go", "on"), node("Counted", "a", "b", domain="test")]
    flag = (bool, [])
    body = graph(nodes, {"i": (np.int64, []), "go": flag, "a": None}, {"on": flag, "b": None})
    weights = {"trips": np.int64(2**54), "start": np.True_}
    source = model([node("Loop", "trips,start,x", body=body)], weights)
    source.opset_import.add(domain="test", version=1)
    with pytest.raises(og.Error, match="more than 100000 trips"):
        og.load(source).run({"x": ones(1)})
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("each", "x", "message"),
    [
        (node("MaxUnpool", "x,x", kernel_shape=[2**20] * 4), ones(*[1] * 6), "the kernel"),
        (node("Scan", "x", num_scan_inputs=-(2**63), body=graph([], {}, {})), ones(1), "num_scan"),
        (node("BatchNormalization", "x,w,w,w,w", training_mode=1), ones(), "a scalar"),
    ],
)
def test_what_fuzzing_found(each, x, message):
    with pytest.raises(og.Error, match=message):
        og.load(model([each], {"w": ones(3)})).run({"x": x})
