"""ScatterND and GatherND with a grid of indices, as `x[a:b, c] = y` is exported, against NumPy."""

import json

import numpy as np
import onnx
import pytest
from support import assert_close, call, gradients_of_sum, graph, ints, model, node, normal, saved

import onnxgrad as og


def grid(lines, is_folded):
    """Nodes and constants that make "places" from one line of indices for each axis."""
    spread = np.meshgrid(*lines, indexing="ij", sparse=True)
    if is_folded:
        return [], {"places": np.stack(np.broadcast_arrays(*spread), -1)}
    constants = {"shape": ints(*map(len, lines)), "last": ints(-1)}
    nodes = []
    for axis, line in enumerate(spread):
        constants[f"line{axis}"] = line
        nodes.append(node("Expand", f"line{axis},shape", f"all{axis}"))
        nodes.append(node("Unsqueeze", f"all{axis},last", f"own{axis}"))
    names = ",".join(f"own{axis}" for axis in range(len(lines)))
    return [*nodes, node("Concat", names, "places", axis=-1)], constants


def check(x, nodes, constants, where):
    """`where` is the same index for NumPy."""
    ends = [node("ScatterND", "x,places,u"), node("GatherND", "x,places", "z")]
    source = model(nodes + ends, constants, inputs=dict.fromkeys("xu"), outputs=dict.fromkeys("yz"))
    loaded, inputs = og.load(source), {"x": x, "u": normal(*x[where].shape, seed=1)}
    found, wanted = loaded.run(inputs), x.copy()
    wanted[where] = inputs["u"]
    np.testing.assert_array_equal(found["y"], wanted)
    np.testing.assert_array_equal(found["z"], x[where])

    seeds = {key: normal(*value.shape, seed=2) for key, value in found.items()}
    gradients, wanted = loaded.vjp(inputs, seeds, wrt=["x", "u"]), seeds["y"].copy()
    wanted[where] = seeds["z"]
    np.testing.assert_array_equal(gradients["x"], wanted)
    np.testing.assert_array_equal(gradients["u"], seeds["y"][where])


@pytest.mark.parametrize("is_folded", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_random_slices(seed, is_folded):
    random = np.random.default_rng(seed)
    shape = random.integers(1, 12, random.integers(1, 5))
    lines = []
    for size in shape[: max(1, len(shape) - seed % 3 // 2)]:
        first, last = random.integers(0, (size + 2) // 3, 2)
        line = np.arange(first, size - last, random.choice([1, 1, 1, 2, 3, 5]))
        lines.append(random.choice([line, line, line - size, line[::-1], random.permutation(line)]))
    check(normal(*shape), *grid(lines, is_folded), np.ix_(*lines))


@pytest.mark.parametrize(
    "where",
    [
        (np.arange(3), np.arange(3)),
        (np.arange(3)[None], np.arange(3)[:, None]),
        (np.arange(4).reshape(2, 2), np.zeros((2, 2), np.int64)),
    ],
    ids=["diagonal", "transposed", "folded line"],
)
def test_even_indices_that_are_no_slice(where):
    check(normal(4, 3), [], {"places": np.stack(np.broadcast_arrays(*where), -1)}, where)


def test_a_large_slice_needs_no_indices(tmp_path):
    lines = [np.arange(2), np.arange(1, 200), np.arange(0, 400, 2)]
    check(normal(2, 200, 400), *grid(lines, is_folded=True), np.s_[:, 1:, ::2])
    nodes, constants = grid(lines, is_folded=False)
    check(normal(2, 200, 400), nodes, constants, np.s_[:, 1:, ::2])
    nodes += [node("Tanh", "w", "u"), node("ScatterND", "x,places,u")]
    source = model(nodes, {**constants, "w": normal(2, 199, 200)}, inputs={"x": [2, 200, 400]})
    onnx.save(source, tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", x=normal(2, 200, 400), labels=normal(2, 200, 400))
    kernels = call(f"bench {tmp_path}/m.onnx --data {tmp_path}/d.npz").stdout
    assert "Tanh" in kernels
    assert "Scatter [" not in kernels


def test_a_loop_that_fills_an_array_compiles_in_linear_memory(in_tmp):
    """Each of 1,000 trips does `out[t] = h`. Quadratic memory would be 4 GB."""
    flag = (bool, [])
    nodes = [
        node("Identity", "go", "on"),
        node("Add", "h,w", "next"),
        node("Reshape", "t,single", "place"),
        node("Unsqueeze", "next,first", "row"),
        node("ScatterND", "out,place,row", "filled"),
    ]
    body = graph(
        nodes,
        {"t": (np.int64, []), "go": flag, "h": None, "out": None},
        {"on": flag, "next": None, "filled": None},
    )
    weights = {
        "w": normal(64),
        "trips": np.int64(1000),
        "single": ints(1, 1),
        "first": ints(0),
        "sizes": ints(1000, 4, 64),
    }
    outer = [
        node("ConstantOfShape", "sizes", "zeros"),
        node("Loop", "trips,,x,zeros", "last,y", body=body),
    ]
    source = model(outer, weights)
    np.savez("d.npz", x=normal(4, 64))
    # A GPU's libraries would add their own memory.
    line = f"bench {saved(source)} --data d.npz --loss output:y --device cpu --json"
    found = json.loads(call(line).stdout)
    assert found["peak_mib"] < 200
    assert_close(
        gradients_of_sum(source, {"x": normal(4, 64)})["w"], np.full(64, 4 * sum(range(1001)))
    )
