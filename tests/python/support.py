"""Making small models, and the oracles that they are checked against."""

import fcntl
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from PIL import Image

import onnxgrad as og

onnxruntime.set_default_logger_severity(4)
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
if DEVICE != "cpu":
    og.load = partial(og.load, device=DEVICE)
# A GPU's arena delays the reuse of freed memory, so that kernels can run at once. Under any limit
# it does not, and its size can then be held to the CPU's bounds.
TIGHT_ARENA = {} if DEVICE == "cpu" else {"memory_limit": 1 << 40}
ROOT = Path(__file__).parents[2]
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --timeout 300"


def is_older(oracle, *version):
    """Whether a module is below (major, minor), as it may be on an offline GPU machine."""
    return tuple(map(int, oracle.__version__.split(".")[:2])) < version


needs_onnx = pytest.mark.skipif(is_older(onnx, 1, 24), reason="it needs onnx 1.24")
needs_runtime = pytest.mark.skipif(is_older(onnxruntime, 1, 32), reason="it needs onnxruntime 1.32")


def build_folder():
    return Path(shutil.which("onnxgrad")).parent


def exported_workload(name):
    """Its model, beside which lies its batch. `make` has exported all, but a lone test may have to.

    PyTorch stays in another process, or its cuDNN would replace ours.
    """
    folder = ROOT / "build/workloads"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / f"{name}.npz").exists():
            subprocess.run([sys.executable, ROOT / "bench/workloads.py", folder, name], check=True)
    return folder / f"{name}.onnx", dict(np.load(folder / f"{name}.npz"))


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
    words = line.split()
    if DEVICE != "cpu" and words[1:] and words[0] != "inspect" and "--device" not in words:
        words.insert(1, f"--device={DEVICE}")
    done = subprocess.run(["onnxgrad", *words], capture_output=True, text=True)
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


def by_colour(w, before=(), **constants):
    """A classifier of an image's mean colour. `before` leads from "x" to "s"."""
    nodes = [
        *before,
        node("GlobalAveragePool", "s" if before else "x", "p"),
        node("Flatten", "p", "f"),
        node("Gemm", "f,w,b"),
    ]
    weights = {"w": np.float32(w), "b": np.zeros(len(w[0]), np.float32), **constants}
    return model(nodes, weights, inputs={"x": ["n", 3, 8, 8]}, outputs={"y": ["n", len(w[0])]})


RGB = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


def pictures(colours=RGB, each=4, suffix="png", root="pictures"):
    for name, colour in colours.items():
        Path(root, name).mkdir(parents=True)
        for i in range(each):
            Image.new("RGB", (8, 8), colour).save(Path(root, name, f"{i}.{suffix}"))
    return root


def table(x, labels, path="table.csv"):
    header = ",".join([*(f"c{i}" for i in range(len(x[0]))), "label"])
    rows = (",".join(map(str, [*row, label])) for row, label in zip(x, labels, strict=True))
    Path(path).write_text("\n".join([header, *rows]))
    return path


def fresh_mlp(*widths):
    """Initialised as PyTorch does it."""
    generator, nodes, weights = np.random.default_rng(0), [], {}
    for i, (before, after) in enumerate(itertools.pairwise(widths)):
        weights[f"w{i}"] = np.float32(generator.uniform(-1, 1, (before, after)) / before**0.5)
        weights[f"b{i}"] = np.zeros(after, np.float32)
        nodes.append(node("Gemm", f"{f'h{i}' if i else 'x'},w{i},b{i}", f"z{i}"))
        nodes.append(node("Relu", f"z{i}", f"h{i + 1}"))
    nodes[-2].output[0] = "y"
    return model(
        nodes[:-1], weights, inputs={"x": ["n", widths[0]]}, outputs={"y": ["n", widths[-1]]}
    )


def shared_embedding(rows):
    """The output layer is a transposed copy of the embedding."""
    nodes = [node("Gather", "table,x", "h"), node("MatMul", "h,copy")]
    weights = {"table": rows, "copy": rows.T.copy()}
    outputs = {"y": ["n", "length", len(rows)]}
    return model(nodes, weights, inputs={"x": (np.int64, ["n", "length"])}, outputs=outputs)


def dynamically_quantized():
    """With a scale for each channel."""
    nodes = [
        node("DynamicQuantizeLinear", "x", "q,s,z"),
        node("MatMulInteger", "q,w,z", "i"),
        node("Cast", "i", "f", to=1),
        node("Mul", "s,steps", "both"),
        node("Mul", "f,both", "h"),
        node("Add", "h,bias", "a"),
        node("MatMul", "a,head"),
    ]
    weights = {"w": np.int8(40 * normal(3, 6)), "steps": 0.003 + np.abs(normal(6)) / 999}
    return model(nodes, weights | {"bias": normal(6), "head": normal(6, 2)})


def merged_norms():
    """A simplifier has left one tensor of ones, and one of zeros."""
    nodes = [
        node("BatchNormalization", "x,one,zero,zero,one", "a"),
        node("Gemm", "a,w,zero", "h"),
        node("BatchNormalization", "h,one,zero,zero,one"),
    ]
    return model(nodes, {"one": ones(4), "zero": 0 * ones(4), "w": normal(4, 4)})


def constant_q(kernels=None):
    """The magnitude of 12 complex filters, and a classifier."""
    moments, pitch = np.arange(64) - 32, 0.08 * 2 ** (np.arange(12)[:, None] / 6)
    window = np.cos(np.pi * (moments * pitch / 4.8).clip(-0.5, 0.5)) ** 2 * pitch
    waves = np.exp(2j * np.pi * pitch * moments) * window if kernels is None else kernels
    nodes = [
        *(node("Conv", f"x,{part}", f"{part}_out", strides=[32]) for part in ("re", "im")),
        *(node("Mul", f"{part}_out,{part}_out", f"{part}_square") for part in ("re", "im")),
        node("Add", "re_square,im_square", "power"),
        node("Sqrt", "power", "size"),
        node("Flatten", "size", "f"),
        node("MatMul", "f,w"),
    ]
    parts = {"re": np.float32(waves.real)[:, None], "im": np.float32(waves.imag)[:, None]}
    return model(nodes, parts | {"w": normal(36, 2)})


def behind_if():
    """Both branches multiply by one weight, and one of them by a weight of its own too."""
    then = [node("MatMul", "h,inner", "t"), node("MatMul", "t,own", "u")]
    branches = {
        "then_branch": graph(then, {}, {"u": ["n", 8]}, {"own": normal(8, 8, seed=2) / 3}),
        "else_branch": graph([node("MatMul", "h,inner", "e")], {}, {"e": ["n", 8]}),
    }
    nodes = [node("MatMul", "x,outer", "h"), node("If", "yes", **branches)]
    weights = {"outer": normal(8, 8) / 3, "inner": normal(8, 8, seed=1) / 3, "yes": np.True_}
    return model(nodes, weights, inputs={"x": ["n", 8]}, outputs={"y": ["n", 8]})


def saved(source, path="model.onnx", data_file=None, **metadata):
    helper.set_model_props(source, metadata)
    onnx.save(
        source, path, save_as_external_data=bool(data_file), location=data_file, size_threshold=0
    )
    return path


def metadata_of(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def accuracy(line):
    return json.loads(call(f"eval {line} --json").stdout)["accuracy"]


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
