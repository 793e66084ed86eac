"""The two ends of `make demo`, which trains with the command line in between.

    python fashion_mnist.py prepare DIR    writes an untrained cnn.onnx, train.npz and test.npz
    python fashion_mnist.py check DIR      compares `onnxgrad eval --json`, on standard input,
                                           with ONNX Runtime on DIR/trained.onnx

Fashion-MNIST is by Zalando Research, and comes from Debian's dataset-fashion-mnist.
"""

import gzip
import json
import math
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

SOURCE = Path("/usr/share/datasets/fashion-mnist")
MEAN, DEVIATION = 72.9, 90.0


def read_split(part: str) -> dict[str, np.ndarray]:
    def read(kind: str) -> bytes:
        return gzip.decompress((SOURCE / f"{part}-{kind}-ubyte.gz").read_bytes())

    # The pixels stay bytes. Each batch is converted to what the model takes.
    images = np.frombuffer(read("images-idx3"), np.uint8, offset=16).reshape(-1, 1, 28, 28)
    return {"x": images, "labels": np.frombuffer(read("labels-idx1"), np.uint8, offset=8)}


def untrained_cnn() -> onnx.ModelProto:
    generator = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    tensors: list[onnx.TensorProto] = []

    def layer(op: str, name: str, weights: dict[str, ArrayLike], **attributes: list[int]) -> None:
        names = [f"{name}.{key}" for key in weights]
        for key, value in zip(names, weights.values(), strict=True):
            tensors.append(numpy_helper.from_array(np.asarray(value, np.float32), key))
        previous = nodes[-1].output[0] if nodes else "x"
        nodes.append(helper.make_node(op, [previous, *names], [name], name))
        nodes[-1].attribute.extend(helper.make_attribute(*item) for item in attributes.items())

    def uniform(fan_in: int, *shape: int) -> ArrayLike:
        return generator.uniform(-1, 1, shape) / math.sqrt(fan_in)

    layer("Sub", "center", {"mean": MEAN})
    layer("Div", "scale", {"deviation": DEVIATION})
    for index, (before, after) in enumerate([(1, 32), (32, 64)]):
        filters = uniform(9 * before, after, before, 3, 3)
        layer("Conv", f"conv{index}", {"weight": filters}, pads=[1, 1, 1, 1])
        one, zero = np.ones(after), np.zeros(after)
        statistics: dict[str, ArrayLike] = {"weight": one, "bias": zero, "mean": zero, "var": one}
        layer("BatchNormalization", f"norm{index}", statistics)
        layer("Relu", f"relu{index}", {})
        layer("MaxPool", f"pool{index}", {}, kernel_shape=[2, 2], strides=[2, 2])
    layer("Flatten", "flatten", {})
    layer("Gemm", "hidden", {"weight": uniform(3136, 3136, 128), "bias": np.zeros(128)})
    layer("Relu", "relu", {})
    layer("Gemm", "logits", {"weight": uniform(128, 128, 10), "bias": np.zeros(10)})

    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 1, 28, 28])
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 10])
    graph = helper.make_graph(nodes, "cnn", [x], [logits], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def prepare(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "train.npz", allow_pickle=False, **read_split("train"))
    np.savez(folder / "test.npz", allow_pickle=False, **read_split("t10k"))
    onnx.save(untrained_cnn(), folder / "cnn.onnx")


def check(folder: Path) -> None:
    ours = json.load(sys.stdin)["accuracy"]
    test = np.load(folder / "test.npz")
    session = onnxruntime.InferenceSession(folder / "trained.onnx")
    batches = np.split(test["x"].astype(np.float32), 100)
    logits = np.concatenate([session.run(None, {"x": x})[0] for x in batches])
    theirs = np.mean(logits.argmax(1) == test["labels"])
    print(f"Test accuracy: {ours:.2%} in onnxgrad, and {theirs:.2%} in ONNX Runtime.")
    # Rounding can tip an image whose two best classes tie.
    if ours < 0.9 or abs(ours - theirs) * len(logits) > 1.5:
        sys.exit("Both should be the same, and at least 90%.")


if __name__ == "__main__":
    {"prepare": prepare, "check": check}[sys.argv[1]](Path(sys.argv[2]))
