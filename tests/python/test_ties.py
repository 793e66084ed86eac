"""Weights that a file holds twice."""

import numpy as np
import onnx
import pytest
from support import (
    assert_close,
    ints,
    model,
    node,
    normal,
    ones,
    reference,
)

import onnxgrad as og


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
