"""A new head, and LoRA."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import (
    TIGHT_ARENA,
    assert_close,
    assert_same_state,
    behind_if,
    constant,
    images,
    ints,
    linear,
    model,
    node,
    normal,
    reference,
    small_cnn,
)

import onnxgrad as og

ROWS, IMAGES = ["n", 6], ["n", 6, 3, 3]
W, B = normal(6, 4), normal(4)


def classifier(nodes, weights, shape=ROWS, result=("n", 4), opset=17):
    return model(nodes, weights, inputs={"x": shape}, outputs={"y": list(result)}, opset=opset)


def inputs_of(source):
    sizes = [size.dim_value or 7 for size in source.graph.input[0].type.tensor_type.shape.dim]
    return normal(*sizes)


def export(trainer, folder):
    trainer.export(folder / "out.onnx")
    result = onnx.load(folder / "out.onnx")
    onnx.checker.check_model(result, full_check=True)
    return result


CODES = (W * 30).astype(np.int8)
FOUR_BITS = node("MatMulNBits", "x,q,s", domain="com.microsoft", K=32, N=4, bits=4, block_size=16)


def dynamic(product):
    return [
        node("DynamicQuantizeLinear", "x", "codes,step,zero"),
        node(product, "codes,q,zero", "whole"),
        node("Cast", "whole", "real", to=1),
        node("Mul", "step,s", "both"),
        node("Mul", "real,both"),
    ]


HEADS = {
    "four bits": classifier(
        [FOUR_BITS],
        {"q": np.arange(64, dtype=np.uint8).reshape(4, 2, 8) * 3, "s": normal(8) / 9},
        ["n", 32],
    ),
    "dynamic": classifier(dynamic("MatMulInteger"), {"q": CODES // 2, "s": np.float32(0.03)}),
    "dynamic conv": classifier(
        dynamic("ConvInteger"),
        {"q": abs(normal(4, 6, 3, 3) * 20).astype(np.uint8), "s": np.float32(0.01)},
        IMAGES,
        ("n", 4, 1, 1),
    ),
    "requantized": classifier(
        [
            node("MatMul", "x,w", "a"),
            node("QuantizeLinear", "a,s", "q"),
            node("DequantizeLinear", "q,s"),
        ],
        {"w": W, "s": np.float32(9)},
    ),
    "last token": classifier(
        [node("MatMul", "x,w", "a"), node("Gather", "a,last", axis=1)],
        {"w": W, "last": np.int64(-1)},
        ["n", 4, 6],
    ),
    "transposed": classifier(
        [node("MatMul", "x,w", "a"), node("Transpose", "a", perm=[0, 2, 1])],
        {"w": W},
        ["n", 4, 6],
        ("n", 4, 4),
    ),
    "binary": classifier(
        [node("MatMul", "x,w", "a"), node("Sigmoid", "a")], {"w": W[:, :1]}, result=("n", 1)
    ),
    "gemm": classifier([node("Gemm", "x,w,b", transB=1)], {"w": W.T, "b": B}),
    "softmax": classifier(
        [node("MatMul", "x,w", "a"), node("Add", "b,a", "z"), node("Softmax", "z")],
        {"w": W, "b": B},
    ),
    "constants": classifier(
        [constant("w", W.T), node("Transpose", "w", "t"), node("MatMul", "x,t")], {}
    ),
    "quantized": classifier(
        [node("DequantizeLinear", "q,s", "w"), node("Gemm", "x,w,b")],
        {"q": CODES, "s": np.float32(0.03), "b": B},
    ),
    "conv": classifier(
        [
            node("Conv", "x,w,b", "a"),
            node("GlobalAveragePool", "a", "p"),
            node("Reshape", "p,shape"),
        ],
        {"w": normal(4, 6, 1, 1), "b": B, "shape": ints(-1, 4)},
        IMAGES,
    ),
    "shared": classifier(
        [node("MatMul", "x,w", "a"), node("MatMul", "a,w")], {"w": normal(6, 6)}, result=("n", 6)
    ),
}


@pytest.mark.parametrize("kind", HEADS)
def test_a_new_head_trains_and_exports(kind, tmp_path):
    loaded = og.load(onnx.shape_inference.infer_shapes(HEADS[kind]))
    loaded.replace_head(classes=5)
    x = inputs_of(HEADS[kind])
    shape = loaded.run({"x": x})["y"].shape
    assert (loaded.outputs[0].shape, shape[1]) == (["n", *shape[1:]], 5)
    labels = np.resize(np.arange(5), (7, *shape[2:]))
    trainer = og.Trainer(loaded, optimizer=og.Adam(0.05))
    losses = [trainer.step({"x": x, "labels": labels}) for _ in range(30)]
    assert losses[-1] < 0.8 * losses[0]
    result = export(trainer, tmp_path)
    assert_close(reference(result, {"x": x})[0], loaded.run({"x": x})["y"])
    read = {name for each in result.graph.node for name in each.input}
    assert all(tensor.name in read for tensor in result.graph.initializer)


def test_a_new_head_keeps_the_rest_and_retires_trainers():
    loaded = og.load(small_cnn())
    before, old = dict(loaded.state), og.Trainer(loaded)
    old.gradients(images(3))
    loaded.replace_head(3)
    changed = {name for name in before if not np.array_equal(before[name], loaded.state[name])}
    assert (changed, set(loaded.state)) == ({"fc.weight", "fc.bias"}, set(before))
    with pytest.raises(og.Error, match="head was replaced"):
        old.step(images(3))
    assert set(og.Trainer(loaded, trainable=["bn.bias"]).trainable) == changed | {"bn.bias"}
    assert set(og.Trainer(loaded, lora=og.LoRA()).trainable) == changed | {
        "conv.weight.lora_A",
        "conv.weight.lora_B",
    }


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            classifier(
                [node("MatMul", "x,w", "a"), node("Squeeze", "a,axis")],
                {"w": W[:, :1], "axis": ints(1)},
                result=["n"],
            ),
            "is not of size 1",
        ),
        (linear(tail="Exp"), r"comes from .*\(Exp\)"),
        (
            classifier([node("MatMul", "x,w", "a"), node("Mul", "a,b")], {"w": W, "b": B}),
            "a constant for each of the 4 classes",
        ),
    ],
)
def test_a_head_that_cannot_be_replaced_stays(source, message):
    loaded = og.load(source)
    before = loaded.to_bytes()
    with pytest.raises(og.Error, match=message):
        loaded.replace_head(5)
    assert loaded.to_bytes() == before


MERGED = {
    **{key: HEADS[key] for key in ("gemm", "softmax", "constants")},
    "scaled": classifier(
        [node("Transpose", "x", "t"), node("Gemm", "t,w", transA=1, alpha=0.5)], {"w": W}
    ),
    "grouped": classifier(
        [node("Conv", "x,w", group=2, pads=[1, 0, 1, 0], strides=[2, 1])],
        {"w": normal(4, 3, 3, 2)},
        IMAGES,
        ("n", 4, 2, 2),
    ),
}
KEPT = {key: HEADS[key] for key in ("quantized", "shared", "four bits", "dynamic", "dynamic conv")}


@pytest.mark.parametrize("kind", MERGED | KEPT)
def test_lora_learns_and_its_export_matches(kind, tmp_path):
    source = (MERGED | KEPT)[kind]
    loaded, x = og.load(source), inputs_of(source)
    before, start = dict(loaded.parameters), loaded.run({"x": x})["y"]
    trainer = og.Trainer(
        loaded, loss="mse", optimizer=og.Adam(0.02), lora=og.LoRA(2, alpha=4, targets=["*"])
    )
    assert_close(loaded.run({"x": x})["y"], start)
    losses = [trainer.step({"x": x, "labels": start / 2}) for _ in range(40)]
    assert losses[-1] < 0.7 * losses[0]
    assert_same_state(loaded.parameters, before)
    assert all(".lora_" in name for name in trainer.gradients({"x": x, "labels": start}))
    result = export(trainer, tmp_path)
    assert_close(reference(result, {"x": x})[0], loaded.run({"x": x})["y"])
    again = og.Trainer(og.load(loaded.to_bytes()), lora=og.LoRA(2, alpha=4, targets=["*"]))
    assert again.trainable == trainer.trainable
    assert export(again, tmp_path) == result
    if kind in MERGED:
        assert [each.op_type for each in result.graph.node] == [
            each.op_type for each in source.graph.node
        ]
    else:
        assert all(tensor in result.graph.initializer for tensor in source.graph.initializer)


def test_lora_has_its_paper_s_gradients():
    loaded, x, dy = og.load(HEADS["gemm"]), normal(7, 6), normal(7, 4)
    trainer = og.Trainer(loaded, loss=None, lora=og.LoRA(2, alpha=6))
    down, up = loaded.state["w.lora_A"], normal(2, 4)
    loaded.state["w.lora_B"] = up
    assert_close(loaded.run({"x": x})["y"], x @ (W + 3 * down @ up) + B)
    found = trainer.gradients({"x": x}, output_gradients={"y": dy})
    assert_close(found["w.lora_A"], 3 * x.T @ dy @ up.T)
    assert_close(found["w.lora_B"], 3 * down.T @ x.T @ dy)


def test_lora_s_targets_and_refusals():
    loaded = og.load(small_cnn())
    with pytest.raises(og.Error, match='target "/bn" matches no MatMul, Gemm or Conv'):
        og.Trainer(loaded, lora=og.LoRA(targets=["/bn"]))
    with pytest.raises(og.Error, match='pattern "typo" matches no'):
        og.Trainer(loaded, lora=og.LoRA(4), frozen=["typo"])
    before = dict(loaded.state)
    assert_same_state(before, og.load(small_cnn()).state)
    for _ in range(2):
        trainer = og.Trainer(loaded, lora=og.LoRA(targets=["/fc"]))
        assert trainer.trainable == ["fc.weight.lora_A", "fc.weight.lora_B"]
    trainer.step(images(6))
    assert_same_state({name: loaded.state[name] for name in before}, before)
    with pytest.raises(og.Error, match="already has adapters, of rank 8"):
        og.Trainer(loaded, lora=og.LoRA(4))


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_weights_are_widened_only_one_at_a_time(bits, two_threads):
    nodes, weights, size = [], {}, 512
    for i in range(12):
        x = f"h{i}" if i else "x"
        if bits == 4:
            weights |= {
                f"q{i}": np.full((size, 16, 16), 0x79, np.uint8),
                f"s{i}": normal(size * 16) / 50,
            }
            nodes.append(
                node(
                    "MatMulNBits",
                    f"{x},q{i},s{i}",
                    f"h{i + 1}",
                    domain="com.microsoft",
                    K=size,
                    N=size,
                    block_size=32,
                )
            )
        else:
            weights |= {
                f"q{i}": normal(size, size, seed=i).astype(np.int8),
                f"s{i}": normal(size) / 50,
            }
            nodes += [
                node("DequantizeLinear", f"q{i},s{i}", f"w{i}"),
                node("MatMul", f"{x},w{i}", f"h{i + 1}"),
            ]
    trainer = og.Trainer(
        og.load(model(nodes, weights, outputs={"h12": None})),
        loss="mse",
        lora=og.LoRA(),
        **TIGHT_ARENA,
    )
    trainer.step({"x": normal(2, size), "labels": normal(2, size)})
    assert trainer.arena_bytes < 4 * 4 * size**2


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_large_4_bit_tensors_are_read_and_saved_exactly(dtype):
    codes = np.random.default_rng(0).integers(0, 16, (511, 514)).astype(dtype)
    nodes = [node("DequantizeLinear", "q,x"), node("Identity", "q", "same")]
    source = model(nodes, {"q": codes}, outputs={"y": None, "same": (dtype, None)}, opset=21)
    loaded = og.load(source)
    found = loaded.run({"x": np.float32(0.5)})
    np.testing.assert_array_equal(found["y"], codes.astype(float) / 2)
    np.testing.assert_array_equal(found["same"].astype(int), codes.astype(int))
    assert onnx.load_from_string(loaded.to_bytes()) == source


def test_patterns_find_the_modules_that_pytorch_notes():
    nodes = [node("MatMul", "x,val_1", "a"), node("MatMul", "a,val_2")]
    for each, module in zip(nodes, ["block.q_proj", "head"], strict=True):
        each.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(["", module, "linear"]))
    loaded = og.load(classifier(nodes, {"val_1": normal(6, 6), "val_2": W}))
    assert og.Trainer(loaded, frozen=["block.*"]).trainable == ["val_2"]
    assert og.Trainer(loaded, trainable=["block.q_proj.weight"]).trainable == ["val_1"]
    assert og.Trainer(loaded, lora=og.LoRA(targets=["*q_proj"])).trainable == [
        "val_1.lora_A",
        "val_1.lora_B",
    ]


def fused_attention():
    nodes = [
        node("Reshape", "x,tokens", "t"),
        node("Attention", "t,inner,b", "a", domain="com.microsoft", num_heads=2),
        node("Flatten", "a"),
    ]
    weights = {"tokens": ints(0, 1, 8), "inner": normal(8, 24) / 3, "b": normal(24)}
    return model(nodes, weights, inputs={"x": ["n", 8]}, outputs={"y": ["n", 8]})


@pytest.mark.parametrize(
    ("source", "adapted"),
    [(behind_if(), {"outer", "inner", "own"}), (fused_attention(), {"inner"})],
)
def test_lora_reaches_into_if_and_fused_attention(source, adapted, tmp_path):
    batch = {"x": normal(16, 8), "labels": normal(16, 8, seed=1)}
    trainer = og.Trainer(og.load(source), lora=og.LoRA(2), optimizer=og.AdamW(0.02))
    assert {name.split(".")[0] for name in trainer.trainable} == adapted
    losses = [trainer.step(batch) for _ in range(30)]
    assert losses[-1] < 0.7 * losses[0]
    assert all(trainer.model.state[name].any() for name in trainer.trainable)
    again = og.Trainer(og.load(trainer.model.to_bytes()), lora=og.LoRA(2))
    assert sorted(again.trainable) == sorted(trainer.trainable)
    trainer.export(tmp_path / "t.onnx")
    assert b"lora" not in (tmp_path / "t.onnx").read_bytes()
    assert_close(
        reference(tmp_path / "t.onnx", {"x": batch["x"]})[0], trainer.model.run(batch)["y"]
    )


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_lora_on_onnx_runtimes_fused_quantized_products(is_dynamic):
    fused = (
        [node("DynamicQuantizeMatMul", "x,w,steps,zero,b", domain="com.microsoft")]
        if is_dynamic
        else [
            node("DynamicQuantizeLinear", "x", "q,s,z"),
            node("MatMulIntegerToFloat", "q,w,s,steps,z,,b", domain="com.microsoft"),
        ]
    )
    weights = {"w": np.int8(15 * normal(8, 4)), "steps": np.float32(0.02), "zero": np.int8(1)}
    source, x = model(fused, weights | {"b": normal(4)}, inputs={"x": ["n", 8]}), normal(5, 8)
    trainer = og.Trainer(og.load(source), lora=og.LoRA(2))
    assert_close(trainer.model.run({"x": x})["y"], reference(source, {"x": x})[0])
    assert sum("lora" in name for name in trainer.trainable) == 2
