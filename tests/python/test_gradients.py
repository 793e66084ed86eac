"""Gradients that other trainers lack or get wrong, on inputs small enough to work out by hand."""

import numpy as np
import pytest
from support import (
    assert_close,
    gradients_of_sum,
    ints,
    model,
    node,
    normal,
    ones,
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
