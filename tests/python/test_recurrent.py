"""LSTM, GRU and RNN: their layouts, directions and padding."""

import numpy as np
import pytest
from support import (
    assert_close,
    assert_gradients,
    gradients_of_sum,
    model,
    node,
    normal,
    reference,
)

import onnxgrad as og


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
