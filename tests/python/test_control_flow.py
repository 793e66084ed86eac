"""If, Loop and Scan."""

import numpy as np
import pytest
from onnx import helper
from support import (
    gradients_of_sum,
    graph,
    model,
    node,
    ones,
)

import onnxgrad as og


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
