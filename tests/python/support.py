"""Making small models, and the oracles that they are checked against."""

import os
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import onnxgrad as og

onnxruntime.set_default_logger_severity(4)
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
if DEVICE != "cpu":
    og.load = partial(og.load, device=DEVICE)
ROOT = Path(__file__).parents[2]
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --timeout 300"


def build_folder():
    return Path(shutil.which("onnxgrad")).parent


def snippets(language):
    pages = "".join(
        page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    )
    return re.findall(rf"^```{language}\n(.*?)^```", pages, re.MULTILINE | re.DOTALL)


def shell(line):
    """What it prints. It must succeed."""
    done = subprocess.run(["bash", "-eo", "pipefail", "-c", line], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def call(line, status=0):
    done = subprocess.run(["onnxgrad", *line.split()], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert "Sanitizer" not in done.stderr
    assert "runtime error" not in done.stderr
    return done


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def ones(*shape):
    return np.ones(shape, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def node(op, inputs, outputs="y", **attributes):
    """Names are separated by commas."""
    split = [names.split(",") if names else [] for names in (inputs, outputs)]
    return helper.make_node(op, *split, **attributes)


def graphcore(op, inputs, outputs="y", **attributes):
    return node(op, inputs, outputs, domain="ai.graphcore", **attributes)


def constant(name, array):
    return node("Constant", "", name, value=numpy_helper.from_array(array))


def declare(values):
    """Each is a float32 shape, None for any, or a pair of a NumPy type and a shape."""
    infos = []
    for name, given in values.items():
        dtype, shape = given if isinstance(given, tuple) else (np.float32, given)
        number = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        infos.append(helper.make_tensor_value_info(name, number, shape))
    return infos


def graph(nodes, inputs, outputs, weights=None):
    tensors = [numpy_helper.from_array(np.asarray(v), k) for k, v in (weights or {}).items()]
    return helper.make_graph(nodes, "test", declare(inputs), declare(outputs), tensors)


def model(nodes, weights=None, *, inputs=None, outputs=None, opset=17):
    body = graph(nodes, {"x": None} if inputs is None else inputs, outputs or {"y": None}, weights)
    imports = [helper.make_opsetid("", opset)]
    imports += [helper.make_opsetid(name, 1) for name in {each.domain for each in nodes} - {""}]
    return helper.make_model(body, opset_imports=imports, ir_version=10)


def linear(features=3, classes=4, tail=None):
    nodes = [node("Gemm", "x,w,b", "z" if tail else "y", name="fc")]
    weights = {"w": normal(features, classes), "b": normal(classes)}
    return model(
        [*nodes, node(tail, "z")] if tail else nodes,
        weights,
        inputs={"x": ["batch", features]},
        outputs={"y": ["batch", classes]},
    )


def small_cnn(training_mode=0, batch="batch"):
    statistics = ",mean2,variance2" if training_mode else ""
    nodes = [
        node("Conv", "x,conv.weight", "a", name="/conv", pads=[1, 1, 1, 1]),
        node(
            "BatchNormalization",
            "a,bn.weight,bn.bias,bn.mean,bn.variance",
            "b" + statistics,
            name="/bn",
            training_mode=training_mode,
        ),
        node("Relu", "b", "c"),
        node("MaxPool", "c", "d", kernel_shape=[2, 2], strides=[2, 2]),
        node("Dropout", "d,ratio,training", "e"),
        node("Flatten", "e", "f"),
        node("Gemm", "f,fc.weight,fc.bias", name="/fc", transB=1),
    ]
    weights = {
        "conv.weight": normal(8, 2, 3, 3),
        "bn.weight": ones(8),
        "bn.bias": 0 * ones(8),
        "bn.mean": 0 * ones(8),
        "bn.variance": ones(8),
        "ratio": np.float32(0.2),
        "training": np.bool_(training_mode),
        "fc.weight": 0.1 * normal(3, 72),
        "fc.bias": 0 * ones(3),
    }
    return model(nodes, weights, inputs={"x": [batch, 2, 6, 6]}, outputs={"y": [batch, 3]})


def images(count, seed=0):
    """Data that `small_cnn` can learn."""
    labels = np.arange(count) % 3
    return {
        "x": normal(count, 2, 6, 6, seed=seed) + normal(3, 2, 6, 6, seed=9)[labels],
        "labels": labels,
    }


def reference(source, inputs):
    """ONNX Runtime's outputs."""
    given = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    options = onnxruntime.SessionOptions()
    # Or it would quantize activations too, where a file quantizes only weights.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(given, options).run(None, inputs)


def exported(source, folder):
    """It must be valid, and have only standard operators."""
    og.Trainer(og.load(source), loss=None).export(folder / "exported.onnx")
    result = onnx.load(folder / "exported.onnx")
    onnx.checker.check_model(result, full_check=True)
    assert [entry.domain for entry in result.opset_import] == [""]
    return result


def gradients_of_sum(source, inputs, wrt=None):
    loaded = og.load(source)
    return loaded.vjp(inputs, {"y": np.ones_like(loaded.run(inputs)["y"])}, wrt=wrt)


def in_float64(source):
    """The same model, with every float type replaced."""
    copy = onnx.ModelProto()
    copy.CopyFrom(source)

    def is_float(number):
        return "FLOAT" in onnx.TensorProto.DataType.Name(number)

    def widen_tensor(tensor):
        if is_float(tensor.data_type):
            array = numpy_helper.to_array(tensor).astype(np.float64)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))

    def widen(body):
        for info in body.input:
            kind = info.type
            while (wrapper := kind.WhichOneof("value")) in ("optional_type", "sequence_type"):
                kind = getattr(kind, wrapper).elem_type
            if is_float(kind.tensor_type.elem_type):
                kind.tensor_type.elem_type = onnx.TensorProto.DOUBLE
        for tensor in body.initializer:
            widen_tensor(tensor)
        for each in body.node:
            if each.op_type == "ConstantOfShape" and not each.attribute:
                each.attribute.append(
                    helper.make_attribute("value", numpy_helper.from_array(np.zeros(1)))
                )
            if each.op_type == "LayerNormalization":
                each.attribute.append(helper.make_attribute("stash_type", 11))
            for entry in each.attribute:
                if entry.name in ("value_float", "value_floats") and each.op_type == "Constant":
                    array = np.array(helper.get_attribute_value(entry))
                    entry.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(array)))
                types = ("to", "dtype", "output_dtype", "softmax_precision")
                if entry.name in types and is_float(entry.i):
                    entry.i = onnx.TensorProto.DOUBLE
                widen_tensor(entry.t) if entry.HasField("t") else None
                widen(entry.g) if entry.HasField("g") else None

    widen(copy.graph)
    return copy


def is_float(array):
    return "float" in array.dtype.name


def spread(values):
    """With the elements of each sequence under names of their own."""
    tensors = {name: value for name, value in values.items() if hasattr(value, "dtype")}
    lists = {name: value for name, value in values.items() if isinstance(value, list)}
    return tensors | {f"{name}[{i}]": x for name, all in lists.items() for i, x in enumerate(all)}


def assert_gradients(source, inputs, wrt, tolerance=1e-3):
    """`vjp` in float64 against finite differences, and in the model's own types against that."""
    generator = np.random.default_rng(0)
    exact, own = og.load(in_float64(source)), og.load(source)
    wide = {k: v.astype(np.float64) if is_float(v) else v for k, v in inputs.items()}
    outputs = {k: v for k, v in spread(exact.run(wide)).items() if is_float(v)}
    # These are exact in every type.
    seeds = {k: generator.integers(-2, 3, v.shape) / 2 * np.isfinite(v) for k, v in outputs.items()}
    gradients = exact.vjp(wide, seeds, wrt=wrt)
    for key in wrt:
        step = 1e-7 * generator.standard_normal(wide[key].shape) * np.maximum(abs(wide[key]), 0.1)
        up, down = (spread(exact.run({**wide, key: wide[key] + s})) for s in (step, -step))
        terms = [np.where(s != 0, (up[k] - down[k]) * s / 2, 0) for k, s in seeds.items()]
        noise = 1e-14 * sum(np.abs(outputs[k][s != 0]).sum() for k, s in seeds.items())
        allowed = 1e-5 * np.abs(gradients[key] * step).sum() + noise + 1e-18
        assert abs(np.sum(gradients[key] * step) - sum(map(np.sum, terms))) <= allowed, key
    scale = max(np.abs(each).max(initial=0.1) for each in gradients.values())
    for key, found in own.vjp(inputs, seeds, wrt=wrt).items():
        np.testing.assert_allclose(
            found.astype(float), gradients[key], 0, tolerance * scale, err_msg=key
        )


def assert_close(actual, expected, tolerance=1e-5):
    expected = np.asarray(expected)
    assert np.shape(actual) == expected.shape
    scale = np.abs(expected).max(initial=1e-3)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def assert_same_state(first, second):
    assert list(first) == list(second)
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)
