"""Where there is no single derivative, or a naive one is NaN, ours is PyTorch's."""

import numpy as np
import pytest
import torch
from onnx import helper
from torch.nn import functional

from onnxgrad import backend

POINTS = [-2.0, -1.0, 0.0, 0.0, 1.0, 3.0, 3.0]
IMAGE = [[[0.0, 0.0, 3.0, 3.0]]]
CASES = [
    ("Abs", torch.abs, [POINTS]),
    ("Relu", torch.relu, [POINTS]),
    ("LeakyRelu", functional.leaky_relu, [POINTS]),
    ("Elu", functional.elu, [POINTS]),
    ("Softplus", functional.softplus, [[0.0, 100.0, -100.0]]),
    ("Sqrt", torch.sqrt, [[0.0, 4.0]]),
    ("Max", torch.maximum, [POINTS, POINTS[::-1]]),
    ("Min", torch.minimum, [POINTS, POINTS[::-1]]),
    ("Pow", torch.pow, [[-2.0, -2.0, 0.0, 0.0, 0.0], [3.0, 2.0, 0.0, 1.0, 2.0]]),
    ("ReduceMax", torch.amax, [POINTS]),
    ("ReduceProd", torch.prod, [[2.0, 0.0, 3.0]]),
    ("ReduceProd", torch.prod, [POINTS]),
    ("ReduceL2", torch.linalg.vector_norm, [[0.0, 0.0]]),
    ("ReduceSum", torch.sum, [[]]),
    ("MatMul", torch.matmul, [[[], []], np.zeros((0, 3))]),
    ("CumProd", torch.cumprod, [[2.0, 0.0, 3.0, 0.0], 0]),
    ("LogCumSumExp", lambda x: x.logcumsumexp(0), [POINTS]),
    ("GlobalLpPool", lambda x: torch.linalg.vector_norm(x, dim=2), [[[[0.0, 0.0], [3.0, 4.0]]]]),
    ("MaxPool", lambda x: functional.max_pool1d(x, 2, 1), [IMAGE]),
]


@pytest.mark.parametrize(("op", "function", "inputs"), CASES, ids=[case[0] for case in CASES])
def test_gradient(op, function, inputs):
    given = {
        f"x{i}": x
        if isinstance(x, int)
        else torch.tensor(x, dtype=torch.float32, requires_grad=True)
        for i, x in enumerate(inputs)
    }
    wrt = [name for name, x in given.items() if not isinstance(x, int)]
    function(*given.values()).sum().backward()
    ends = (
        [helper.make_empty_tensor_value_info(name) for name in names] for names in (given, ["y"])
    )
    node = helper.make_node(op, given, ["y"], **({"kernel_shape": [2]} if op == "MaxPool" else {}))
    loaded = backend.prepare(helper.make_model(helper.make_graph([node], "g", *ends))).model
    arrays = {name: x.detach() if name in wrt else x for name, x in given.items()}
    found = loaded.vjp(arrays, {"y": np.ones_like(loaded.run(arrays)["y"])}, wrt=wrt)
    for name in wrt:
        np.testing.assert_allclose(found[name], given[name].grad, rtol=1e-5, atol=1e-30)
