"""What ONNX Runtime's quantizers write into transformers, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic
from support import (
    TIGHT_ARENA,
    assert_close,
    declare,
    gradients_of_sum,
    ints,
    model,
    needs_runtime,
    node,
    normal,
    reference,
)
from test_operators import MASK, bytes_of, check, single

import onnxgrad as og


def microsoft(op, inputs, outputs="y", **attributes):
    return node(op, inputs, outputs, domain="com.microsoft", **attributes)


def codes(dtype, *shape):
    if "float" in np.dtype(dtype).name:
        return normal(*shape).astype(dtype)
    return bytes_of(*shape) if dtype == np.uint8 else (bytes_of(*shape) % 16).astype(dtype)


def gather(table, scales, zeros=None, **attributes):
    stored = {"table": table, "scales": scales} | ({} if zeros is None else {"zeros": zeros})
    names = "table,x,scales" + ("" if zeros is None else ",zeros")
    nodes = [microsoft("GatherBlockQuantized", names, block_size=16, **attributes)]
    return model(nodes, stored, inputs={"x": (np.int64, None)}, opset=21)


def assert_gathers(source, indices):
    assert_close(og.load(source).run({"x": indices})["y"], reference(source, {"x": indices})[0])
    assert not og.load(source).parameters


@needs_runtime
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_from_bytes(bits, has_zeros):
    zeros = bytes_of(7, -(-3 * bits // 8)) if has_zeros else None
    source = gather(bytes_of(7, 6 * bits), normal(7, 3), zeros, bits=bits)
    assert_gathers(source, np.array([[0, 6, -2], [3, 7, -8]]))


@pytest.mark.parametrize(
    "dtype",
    [ml_dtypes.int4, ml_dtypes.uint4, pytest.param(ml_dtypes.float8_e4m3fn, marks=needs_runtime)],
)
@pytest.mark.parametrize(("axis", "blocked"), [(0, 2), (0, 0), (1, 0), (-1, -1), (1, 2)])
def test_gather_along_any_axis(dtype, axis, blocked):
    shape = [20, 3, 40]
    table, shape[blocked] = codes(dtype, *shape), -(-shape[blocked] // 16)
    zeros = None if dtype == ml_dtypes.float8_e4m3fn else codes(dtype, *shape)
    source = gather(table, normal(*shape), zeros, gather_axis=axis, quantize_axis=blocked)
    assert_gathers(source, np.array([[0, 2], [-1, 1]]))


@pytest.mark.parametrize("rows", [4096, 4097])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.uint8])
def test_only_the_gathered_rows_are_unpacked(rows, dtype, two_threads):
    source = gather(codes(dtype, rows, 32 if dtype == np.uint8 else 64), normal(rows, 4))
    indices = ints(0, 2047, 2048, 2049, rows - 1)
    assert_gathers(source, indices)
    source.graph.node[0].output[0] = "rows"
    source.graph.node.append(node("MatMul", "rows,w"))
    source.graph.initializer.append(onnx.numpy_helper.from_array(normal(64, 2), "w"))
    trainer = og.Trainer(og.load(source), loss="mse", **TIGHT_ARENA)
    trainer.step({"x": indices, "labels": normal(5, 2)})
    assert trainer.arena_bytes < rows * 32


@pytest.mark.parametrize("kind", [0, 1])
@pytest.mark.parametrize(("depth", "columns"), [(32, 6), (21, 5)])
def test_bitsandbytes_products(depth, columns, kind):
    op, x = "com.microsoft.MatMulBnb4", normal(2, 3, columns)
    stored = bytes_of(-(-depth * columns // 2)), normal(-(-depth * columns // 16))
    options = {"K": depth, "N": columns, "block_size": 16, "quant_type": kind}
    check(op, normal(2, 3, depth), *stored, wrt=["x0"], **options)
    # ONNX Runtime's CPU kernel ignores transB, so it only supplies the weight.
    (weight,) = reference(*single(op, [np.eye(depth, dtype=np.float32), *stored], **options))
    nodes = [microsoft("MatMulBnb4", "x,codes,largest", transB=0, **options)]
    loaded = og.load(model(nodes, {"codes": stored[0], "largest": stored[1]}))
    assert_close(og.Trainer(loaded, lora=og.LoRA(2)).model.run({"x": x})["y"], x @ weight.T)


def test_bitsandbytes_weights_are_widened_one_at_a_time(two_threads):
    nodes, stored, size = [], {}, 512
    options = {"K": size, "N": size, "block_size": 64, "quant_type": 1}
    for i in range(12):
        stored |= {f"q{i}": bytes_of(size * size // 2), f"s{i}": normal(size * 8) / 20}
        x = f"h{i}" if i else "x"
        nodes.append(microsoft("MatMulBnb4", f"{x},q{i},s{i}", f"h{i + 1}", **options))
    loaded = og.load(model(nodes, stored, outputs={"h12": None}))
    trainer = og.Trainer(loaded, loss="mse", lora=og.LoRA(), **TIGHT_ARENA)
    trainer.step({"x": normal(2, size), "labels": normal(2, size)})
    assert trainer.arena_bytes < 4 * 4 * size**2


@pytest.mark.parametrize("has_segments", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantized_embeddings(dtype, has_segments):
    words = bytes_of(2, 5, dtype=np.int32) % 7
    tables = [bytes_of(*shape, dtype=dtype) for shape in [(7, 8), (6, 8), (2, 8), (8,)]]
    tables.append(tables[0][0])
    scales, zeros = list(abs(normal(5)) / 50), list(bytes_of(5, dtype=dtype))
    if not has_segments:
        tables[2] = scales[2] = zeros[2] = None
    inputs = [words, words % 2 if has_segments else None, *tables, MASK, *scales, *zeros]
    check("com.microsoft.QEmbedLayerNormalization", *inputs, outputs=("y", "lengths"), wrt=[])


# Weights have seven bits, as ONNX Runtime's sums of two products saturate on some CPUs.
WEIGHT, STEPS = bytes_of(8, 24, dtype=np.int8) // 2, abs(normal(24)) / 99


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("has_past", [False, True])
@pytest.mark.parametrize("mask", [None, MASK, MASK.sum(1, dtype=np.int32)])
def test_quantized_attention(mask, has_past, opset):
    past = normal(2, 2, 2, 2, 4) if has_past else None
    steps, zeros = (STEPS, WEIGHT[0] // 9) if has_past else (STEPS[0], np.int8(3))
    x = bytes_of(2, 3 if has_past else 5, 8)
    inputs = [x, WEIGHT, normal(24), np.float32(0.01), steps, mask, np.uint8(120), zeros, past]
    source, given = single(
        "com.microsoft.QAttention",
        inputs,
        ("y", "present")[: 1 + has_past],
        opset,
        num_heads=2,
        unidirectional=int(has_past),
    )
    loaded, wanted = og.load(source), reference(source, given)
    saved = onnx.load_from_string(loaded.to_bytes())
    for found in (loaded.run(given).values(), reference(saved, given)):
        for each, other in zip(found, wanted, strict=True):
            assert_close(each, other, 2e-5)


QUANTIZER = node("DynamicQuantizeLinear", "x", "q,s,z")
BNB4 = {"block_size": 16, "quant_type": 1}
LAYERS = {
    "QAttention": [QUANTIZER, microsoft("QAttention", "q,w,b,s,steps,,z", num_heads=2)],
    "DynamicQuantizeMatMul": [microsoft("DynamicQuantizeMatMul", "x,w,steps,,b")],
    "MatMulIntegerToFloat": [QUANTIZER, microsoft("MatMulIntegerToFloat", "q,w,s,steps,z,,b")],
    "MatMulBnb4": [microsoft("MatMulBnb4", "x,codes,largest", K=8, N=24, **BNB4)],
}
STORED = {"w": WEIGHT, "steps": STEPS, "b": normal(24)}
STORED |= {"codes": bytes_of(96), "largest": abs(normal(12))}


def layer(name):
    read = {each for one in LAYERS[name] for each in one.input}
    stored = {k: v for k, v in STORED.items() if k in read}
    return model(LAYERS[name], stored, inputs={"x": ["n", 5, 8]}, outputs={"y": ["n", 5, None]})


@pytest.mark.parametrize("name", LAYERS)
def test_lora_trains_and_exports(name, tmp_path):
    source, x = layer(name), {"x": normal(3, 5, 8)}
    assert set(og.load(source).parameters) <= {"b"}
    trainer = og.Trainer(og.load(source), loss="mse", lora=og.LoRA(2), optimizer=og.AdamW(0.02))
    (y,) = reference(source, x)
    assert_close(trainer.model.run(x)["y"], y)
    assert [each.split(".")[1] for each in trainer.trainable] == ["lora_A", "lora_B"]
    losses = [trainer.step(x | {"labels": y / 2}) for _ in range(30)]
    assert losses[-1] < 0.8 * losses[0]
    trainer.export(tmp_path / "tuned.onnx")
    assert_close(reference(tmp_path / "tuned.onnx", x)[0], trainer.model.run(x)["y"])
    kept = onnx.load(tmp_path / "tuned.onnx").graph.initializer
    assert all(each in kept for each in source.graph.initializer)


@pytest.mark.parametrize("name", list(LAYERS)[:3])
def test_gradients_are_near_those_of_the_float_layer(name):
    nodes = [node("MatMul", "x,w")]
    if name == "QAttention":
        nodes = [microsoft("Attention", "x,w,b", num_heads=2)]
    plain, x = model(nodes, {"w": WEIGHT * STEPS, "b": STORED["b"]}), {"x": normal(3, 5, 8)}
    found, wanted = (gradients_of_sum(each, x, ["x"])["x"] for each in (layer(name), plain))
    assert_close(found, wanted, 0.05)


@pytest.mark.parametrize("name", list(LAYERS)[1:])
def test_a_new_head_replaces_a_quantized_one(name):
    loaded, x = og.load(layer(name)), {"x": normal(3, 5, 8)}
    loaded.replace_head(3)
    assert loaded.run(x)["y"].shape == (3, 5, 3)
    assert_close(loaded.run(x)["y"], reference(onnx.load_from_string(loaded.to_bytes()), x)[0])


def test_what_the_dynamic_quantizer_makes_of_a_fused_encoder(tmp_path):
    nodes = [
        microsoft("EmbedLayerNormalization", "x,,words,places,,scale,shift,mask", "h,lengths"),
        microsoft("Attention", "h,w,b,lengths", num_heads=2),
    ]
    stored = {"words": normal(7, 8), "places": normal(6, 8), "w": normal(8, 24), "b": normal(24)}
    stored["scale"], stored["shift"] = normal(2, 8)
    inputs = dict.fromkeys(["x", "mask"], (np.int32, ["n", 5]))
    source = model(nodes, stored, inputs=inputs, outputs={"y": ["n", 5, 8]})
    source.graph.value_info.extend(declare({"h": ["n", 5, 8]}))
    quantize_dynamic(source, tmp_path / "int8.onnx", reduce_range=True)
    made = {each.op_type for each in onnx.load(tmp_path / "int8.onnx").graph.node}
    assert "QAttention" in made
    given = {"x": bytes_of(2, 5, dtype=np.int32) % 7, "mask": MASK}
    trainer = og.Trainer(og.load(tmp_path / "int8.onnx"), lora=og.LoRA(2))
    assert_close(trainer.model.run(given)["y"], reference(tmp_path / "int8.onnx", given)[0])
    assert len(trainer.trainable) == 2
