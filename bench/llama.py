"""Writes a decoder of Llama-7B's shape, with random weights."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper

LAYERS, WIDTH, HIDDEN, HEADS, VOCABULARY, BLOCK = 32, 4096, 11008, 32, 32000, 32


class Writer:
    """Each tensor goes straight to the external data, so that none stays in memory."""

    def __init__(self, data: BinaryIO, is_4_bit: bool) -> None:
        self.data, self.is_4_bit = data, is_4_bit
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []
        self.random = np.random.default_rng(0)

    def tensor(self, name: str, array: np.ndarray) -> str:
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        stored = TensorProto(
            name=name, data_type=kind, dims=array.shape, data_location=TensorProto.EXTERNAL
        )
        place = {"location": Path(self.data.name).name, "offset": self.data.tell()}
        for key, value in place.items():
            stored.external_data.add(key=key, value=str(value))
        self.data.write(array.data)
        self.tensors.append(stored)
        return name

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:  # noqa: ANN401
        name = f"{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def linear(self, x: str, name: str, depth: int, columns: int) -> str:
        if not self.is_4_bit:
            values = (self.random.random((depth, columns), np.float32) - 0.5) * (3 / depth**0.5)
            return self.node("MatMul", x, self.tensor(name, values))
        codes = self.random.integers(2**64, size=(columns, depth // BLOCK, 2), dtype=np.uint64)
        scales = self.random.uniform(-0.4, 0.4, columns * depth // BLOCK) / np.sqrt(depth)
        weight = self.tensor(name, codes.view(np.uint8))
        sizes = {"K": depth, "N": columns, "bits": 4, "block_size": BLOCK}
        scale = self.tensor(f"{name}.scales", scales.astype(np.float32))
        return self.node("MatMulNBits", x, weight, scale, domain="com.microsoft", **sizes)

    def norm(self, x: str, name: str) -> str:
        return self.node("RMSNormalization", x, self.tensor(name, np.ones(WIDTH, np.float32)))

    def layer(self, x: str, name: str) -> str:
        normed = self.norm(x, f"{name}.norm1")
        q, k, v = (self.linear(normed, f"{name}.{part}_proj", WIDTH, WIDTH) for part in "qkv")
        q, k = (
            self.node("RotaryEmbedding", each, "cos", "sin", "position_ids", num_heads=HEADS)
            for each in (q, k)
        )
        mixed = self.node("Attention", q, k, v, is_causal=1, q_num_heads=HEADS, kv_num_heads=HEADS)
        x = self.node("Add", x, self.linear(mixed, f"{name}.o_proj", WIDTH, WIDTH))
        normed = self.norm(x, f"{name}.norm2")
        gate, up = (self.linear(normed, f"{name}.{p}_proj", WIDTH, HIDDEN) for p in ("gate", "up"))
        hidden = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
        return self.node("Add", x, self.linear(hidden, f"{name}.down_proj", HIDDEN, WIDTH))


def write(path: Path, layers: int = LAYERS, is_4_bit: bool = True) -> None:
    with path.with_suffix(".data").open("wb") as data:
        writer = Writer(data, is_4_bit)
        pairs = WIDTH // HEADS // 2
        angles = np.outer(np.arange(2048), 10000 ** (-np.arange(pairs) / pairs))
        writer.tensor("cos", np.cos(angles).astype(np.float32))
        writer.tensor("sin", np.sin(angles).astype(np.float32))
        table = writer.random.standard_normal((VOCABULARY, WIDTH), np.float32)
        x = writer.node("Gather", writer.tensor("embedding", table), "input_ids")
        for index in range(layers):
            x = writer.layer(x, f"layers.{index}")
        writer.linear(writer.norm(x, "norm"), "lm_head", WIDTH, VOCABULARY)
    writer.nodes[-1].output[0] = "logits"
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "length"])
        for name in ("input_ids", "position_ids")
    ]
    shape: list[str | int] = ["batch", "length", VOCABULARY]
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, shape)
    graph = helper.make_graph(writer.nodes, "llama", inputs, [logits], writer.tensors)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    path.write_bytes(helper.make_model(graph, opset_imports=opsets).SerializeToString())
