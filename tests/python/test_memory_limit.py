"""Recomputing activations changes no bit."""

import re

import numpy as np
import pytest
from support import assert_same_state, ints, model, node, normal, ones

import onnxgrad as og


def stack(block, depth=8):
    nodes, weights = [node("Identity", "x", "h0")], {"ratio": np.float32(0.2)}
    for i in range(depth):
        own, values = block()

        def local(name, i=i):
            return {"in": f"h{i}", "out": f"h{i + 1}", "ratio": name}.get(name, f"{name}.{i}")

        for each in own:
            each.input[:], each.output[:] = map(local, each.input), map(local, each.output)
        nodes += own
        weights |= {local(name): value for name, value in values.items()}
    return model([*nodes, node("Tanh", f"h{depth}")], weights)


def transformer():
    nodes = [
        node("LayerNormalization", "in,gain,shift", "n"),
        *(node("MatMul", f"n,w{name}", name) for name in "qkv"),
        node("Transpose", "k", "kt", perm=[0, 2, 1]),
        node("MatMul", "q,kt", "scores"),
        node("Softmax", "scores", "shares"),
        node("Dropout", "shares,ratio", "kept"),
        node("MatMul", "kept,v", "mixed"),
        node("Add", "mixed,in", "middle"),
        node("MatMul", "middle,up", "a"),
        node("Add", "a,bias", "b"),
        node("Tanh", "b", "c"),
        node("Dropout", "c,ratio", "d"),
        node("MatMul", "d,down", "e"),
        node("Add", "e,middle", "out"),
    ]
    weights = {f"w{name}": normal(32, 32, seed=ord(name)) / 9 for name in "qkv"}
    weights |= {
        "gain": ones(32),
        "shift": normal(32),
        "up": normal(32, 96) / 9,
        "bias": normal(96),
        "down": normal(96, 32) / 9,
    }
    return nodes, weights


def convolutional():
    nodes = [
        node("Conv", "in,w", "a", pads=[1] * 4),
        node("BatchNormalization", "a,gain,shift,mean,variance", "b"),
        node("Relu", "b", "c"),
        node("MaxPool", "c", "d", kernel_shape=[3, 3], pads=[1] * 4),
        node("Pad", "in,pads", "wide"),
        node("Concat", "d,wide", "e", axis=1),
        node("Conv", "e,u", "out"),
    ]
    weights = {
        "w": normal(8, 8, 3, 3) / 9,
        "u": normal(8, 18, 1, 1) / 4,
        "pads": ints(0, 1, 0, 0, 0, 1, 0, 0),
    }
    return nodes, weights | {name: ones(8) for name in ("gain", "shift", "mean", "variance")}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "fp16"},
        {"accumulate": 2, "clip_norm": 1},
        {"lora": og.LoRA(2), "precision": "bf16"},
    ],
)
@pytest.mark.parametrize(
    ("block", "shape"), [(transformer, (16, 40, 32)), (convolutional, (8, 8, 24, 24))]
)
def test_each_limit_down_to_the_least_gives_the_same_bits(block, shape, options, two_threads):
    batch = {"x": normal(*shape), "labels": normal(*shape, seed=1)}

    def trained(limit):
        trainer = og.Trainer(og.load(stack(block)), loss="mse", memory_limit=limit, **options)
        return [trainer.step(batch) for _ in range(4)], trainer

    losses, plain = trained(None)
    with pytest.raises(og.Error, match="memory_limit is too low") as refusal:
        trained(1)
    least = int(re.search(r"at least (\d+) bytes", str(refusal.value))[1])
    assert least < 0.6 * plain.arena_bytes
    with pytest.raises(og.Error, match=f"at least {least} bytes"):
        trained(least - 1)
    for limit in np.linspace(least, plain.arena_bytes, 4):
        found, trainer = trained(int(limit))
        assert trainer.arena_bytes <= limit
        assert found == losses
        assert_same_state(trainer.model.state, plain.model.state)
