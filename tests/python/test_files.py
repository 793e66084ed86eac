"""Reading and writing ONNX files."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from support import (
    assert_close,
    constant,
    images,
    linear,
    model,
    node,
    normal,
    ones,
    reference,
    saved,
    small_cnn,
)

import onnxgrad as og


def decorated():
    source = small_cnn()
    source.doc_string = "a model"
    source.graph.node[0].doc_string = "a node"
    source.graph.initializer[0].doc_string = "a weight"
    onnx.helper.set_model_props(source, {"author": "tests"})
    source.graph.initializer.extend(
        [
            onnx.helper.make_tensor("listed", onnx.TensorProto.FLOAT, [2], [1, 2]),
            onnx.helper.make_tensor("numbers", onnx.TensorProto.INT64, [2], [-1, 2]),
            onnx.helper.make_tensor("words", onnx.TensorProto.STRING, [1], [b"word"]),
        ]
    )
    return onnx.shape_inference.infer_shapes(source)


def test_saving_keeps_every_byte(tmp_path):
    unknown_field = b"\xfa\x3e\x03abc"
    original = decorated().SerializeToString() + unknown_field
    og.load(original).save(tmp_path / "copy.onnx")
    assert (tmp_path / "copy.onnx").read_bytes() == original


def test_training_changes_only_the_weights():
    source = decorated()
    loaded = og.load(source)
    og.Trainer(loaded).step(images(6))
    saved = onnx.load_from_string(loaded.to_bytes())
    for before, after in zip(source.graph.initializer, saved.graph.initializer, strict=True):
        if after.name in loaded.state:
            assert after.raw_data != before.raw_data
            assert_close(onnx.numpy_helper.to_array(after), loaded.state[after.name], 0)
            after.raw_data = before.raw_data
    assert saved == source


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "in" / "model.onnx"
    path.parent.mkdir()
    onnx.save(linear(40, 30), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


def test_external_data_trains_saves_and_reloads(external, tmp_path):
    loaded, x = og.load(external), normal(5, 40)
    og.Trainer(loaded).step({"x": x, "labels": np.arange(5)})
    for target in (tmp_path / "out.onnx", external):
        loaded.save(target)
        assert target.stat().st_size < 1000
        assert_close(reference(target, {"x": x})[0], loaded.run({"x": x})["y"])
        assert_close(og.load(target).parameters["w"], loaded.parameters["w"], 0)


@pytest.mark.parametrize("form", ["bytes", "file", "external"])
def test_threads_copy_many_and_large_weights_whole(form, tmp_path):
    sizes = [0, 1, 524_288, 524_289, 8_500_001, *range(2, 1100), 1_300_003]
    weights = {f"w{index}": normal(size) for index, size in enumerate(sizes)}
    source = model([node("Concat", ",".join(["x", *weights]), axis=0)], weights)
    path = tmp_path / "model.onnx"
    onnx.save(source, path, save_as_external_data=form == "external", size_threshold=0)
    loaded = og.load(path.read_bytes() if form == "bytes" else path)
    x = normal(1)
    assert np.array_equal(loaded.run({"x": x})["y"], np.concatenate([x, *weights.values()]))


def after_loading(path, code):
    """The number that `code` prints in a new process, where `grown` is a rise in MiB."""
    script = f"""
import os, re, onnxgrad as og
def figures():
    return dict(re.findall(r"(Vm\\w+):\\s+(\\d+)", open("/proc/self/status").read()))
before = figures()
loaded = og.load({str(path)!r}, device="cpu")
def grown(key):
    return (int(figures()[key]) - int(before[key])) >> 10
{code}"""
    return int(subprocess.check_output([sys.executable, "-c", script]))


def many_weights(count, size):
    weights = {f"w{index}": ones(size) for index in range(count)}
    return model([node("Concat", ",".join(["x", *weights]), axis=0)], weights)


def test_loading_leaves_the_cores_to_be_chosen(tmp_path):
    onnx.save(many_weights(2, 2 << 20), tmp_path / "model.onnx")
    code = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(og.get_threads())"
    assert after_loading(tmp_path / "model.onnx", code) == 1


def test_a_file_of_external_data_is_mapped_once(tmp_path):
    onnx.save(many_weights(1000, 8192), tmp_path / "model.onnx", save_as_external_data=True)
    # Once for each tensor would be 31 GiB.
    assert after_loading(tmp_path / "model.onnx", 'print(grown("VmPeak"))') < 4096


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_file_does_not_stay_resident_beside_its_weights(is_listed, tmp_path):
    source = many_weights(64, 1 << 19)
    for tensor in source.graph.initializer if is_listed else []:
        # Packed floats are encoded as raw data is, but for the number of their field.
        field = onnx.TensorProto(raw_data=tensor.raw_data).SerializeToString()
        tensor.ClearField("raw_data")
        tensor.MergeFromString(b"\x22" + field[1:])
    onnx.save(source, tmp_path / "model.onnx")
    assert after_loading(tmp_path / "model.onnx", 'print(grown("VmHWM"))') < 128 * 1.5


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "../w.bin", "leaves the model's folder"),
        ("location", "{folder}/w.bin", "leaves the model's folder"),
        ("location", "link.bin", "leaves the model's folder"),
        ("location", "gone.bin", "gone.bin.*No such file"),
        ("offset", "99999", "beyond"),
        ("length", "-4", "not a number"),
    ],
)
def test_bad_external_data(external, tmp_path, key, value, message):
    (tmp_path / "w.bin").write_bytes((external.parent / "w.bin").read_bytes())
    (external.parent / "link.bin").symlink_to(tmp_path / "w.bin")
    source = onnx.load(external, load_external_data=False)
    entry = next(e for e in source.graph.initializer[0].external_data if e.key == key)
    entry.value = value.format(folder=tmp_path)
    external.write_bytes(source.SerializeToString())
    with pytest.raises(og.Error, match=f'model.onnx: tensor "w": .*{message}'):
        og.load(external)


def test_a_cut_file_is_always_refused():
    whole = linear().SerializeToString()
    for length in range(len(whole)):
        with pytest.raises(og.Error):
            og.load(whole[:length])


def test_damage_gives_an_error_or_a_model_and_never_a_crash():
    whole, batch = small_cnn(training_mode=1).SerializeToString(), images(2)
    generator = np.random.default_rng(0)
    refused = 0
    for _ in range(1500):
        damaged = bytearray(whole)
        damaged[generator.integers(len(whole))] = generator.integers(256)
        try:
            og.Trainer(og.load(damaged)).step(batch)
        except og.Error:
            refused += 1
    assert 100 < refused < 1500


def test_what_is_not_a_model(tmp_path):
    (tmp_path / "page.onnx").write_text("<html>Not found</html>")
    (tmp_path / "empty").mkdir()
    for name, message in [
        ("gone.onnx", "No such file"),
        ("page.onnx", "not an ONNX"),
        ("empty", "a folder with no .onnx file"),
    ]:
        with pytest.raises(og.Error, match=f"{name}: .*{message}"):
            og.load(tmp_path / name)


def test_a_failed_save_leaves_nothing(tmp_path):
    with pytest.raises(og.Error, match="cannot write"):
        og.load(linear()).save(tmp_path / "missing" / "out.onnx")
    assert list(tmp_path.iterdir()) == []


def test_all_unsupported_operators_are_listed_at_once():
    nodes = [node("Frob", "x", "a", name="first"), node("Nicate", "a", domain="org.example")]
    with pytest.raises(og.Error, match=r'Frob \(at "first"\); org.example.Nicate'):
        og.load(model(nodes)).run({"x": ones(2)})


def test_nodes_out_of_order_are_sorted_and_cycles_refused():
    assert og.load(model([node("Neg", "a"), node("Abs", "x", "a")])).run({"x": [2]})["y"] == -2
    with pytest.raises(og.Error, match="cycle"):
        og.load(model([node("Neg", "a"), node("Abs", "y", "a")]))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_narrow_file_trains_on_float32_and_keeps_its_type(dtype):
    values = {"x": (dtype, None)}, {"y": (dtype, None)}
    weights = {"w": ones(3, 2).astype(dtype)}
    loaded = og.load(model([node("MatMul", "x,w")], weights, inputs=values[0], outputs=values[1]))
    trainer = og.Trainer(loaded, loss=og.Output("y"), optimizer=og.SGD(lr=2e-4))
    for _ in range(100):
        trainer.step({"x": ones(4, 3).astype(dtype)})
    saved = onnx.numpy_helper.to_array(
        onnx.load_from_string(loaded.to_bytes()).graph.initializer[0]
    )
    assert saved.dtype == dtype
    assert_close(saved.astype(float), 0.99 * ones(3, 2), 2e-3)


ROWS = {"x": normal(2, 3)}


@pytest.mark.usefixtures("in_tmp")
def test_a_model_in_the_hugging_face_cache():
    saved(linear(), data_file="model.onnx_data")
    for folder in "blobs", "snapshots/main/onnx":
        Path(folder).mkdir(parents=True)
    for name, blob in ("model.onnx", "aa"), ("model.onnx_data", "bb"):
        Path(name).rename(f"blobs/{blob}")
        Path("snapshots/main/onnx", name).symlink_to(f"../../../blobs/{blob}")
    assert_close(
        og.load("snapshots/main/onnx/model.onnx").run(ROWS)["y"], reference(linear(), ROWS)[0]
    )
    Path("blobs/bb").rename("secret")
    Path("blobs/bb").symlink_to("../secret")
    with pytest.raises(og.Error, match="leaves the model's folder"):
        og.load("snapshots/main/onnx/model.onnx")


@pytest.mark.usefixtures("in_tmp")
def test_external_data_of_length_zero():
    source = onnx.load(saved(linear(), data_file="data"), load_external_data=False)
    for tensor in source.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "length").value = "0"
    Path("model.onnx").write_bytes(source.SerializeToString())
    assert_close(og.load("model.onnx").run(ROWS)["y"], reference(linear(), ROWS)[0])


def test_a_graph_in_two_parts():
    first, second = linear(), onnx.ModelProto()
    second.graph.initializer.append(first.graph.initializer.pop())
    loaded = og.load(first.SerializeToString() + second.SerializeToString())
    assert onnx.load_from_string(loaded.to_bytes()) == linear()


@pytest.mark.usefixtures("in_tmp")
def test_external_tensors_in_local_functions():
    source = model(
        [node("Layer", "x", domain="own")], inputs={"x": ["n", 3]}, outputs={"y": ["n", 4]}
    )
    body = [constant("w", normal(3, 4)), node("MatMul", "x,w")]
    source.functions.append(
        onnx.helper.make_function("own", "Layer", ["x"], ["y"], body, source.opset_import[:1])
    )
    onnx.save(
        source,
        "model.onnx",
        save_as_external_data=True,
        location="old",
        size_threshold=0,
        convert_attribute=True,
    )
    trainer = og.Trainer(og.load("model.onnx"))
    trainer.step({**ROWS, "labels": [0, 1]})
    trainer.export("t.onnx")
    Path("old").unlink()
    assert_close(reference(onnx.load("t.onnx"), ROWS)[0], trainer.model.run(ROWS)["y"])


@pytest.mark.usefixtures("in_tmp")
@pytest.mark.parametrize("level", ["EXTENDED", "ALL"])
@pytest.mark.parametrize(
    ("op", "more", "attributes"),
    [
        ("Relu", "", {}),
        ("Clip", ",low,high", {}),
        ("LeakyRelu", "", {"alpha": 0.3}),
        ("HardSigmoid", "", {"alpha": 0.3, "beta": 0.4}),
    ],
)
def test_a_file_that_onnx_runtime_optimized(op, more, attributes, level):
    nodes = [
        node("Conv", "x,k,c", "a"),
        node(op, f"a{more}", "b", **attributes),
        node("Flatten", "b", "f"),
        node("Gemm", "f,w", "g"),
        node(op, f"g{more}", "h", **attributes),
        node("Gemm", "h,v"),
    ]
    weights = {
        "k": normal(3, 2, 3, 3) / 4,
        "c": normal(3),
        "w": normal(48, 5) / 7,
        "v": normal(5, 3),
        "low": np.float32(0),
        "high": np.float32(1),
    }
    source = model(nodes, weights, inputs={"x": ["n", 2, 6, 6]}, outputs={"y": ["n", 3]})
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(
        onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}"
    )
    options.optimized_model_filepath = "fused.onnx"
    onnxruntime.InferenceSession(source.SerializeToString(), options)
    written = onnx.load("fused.onnx").graph.node
    if any("nchwc" in each.domain for each in written):
        with pytest.raises(og.Error, match="ORT_ENABLE_EXTENDED"):
            og.load("fused.onnx")
        return
    assert any(each.op_type.startswith("Fused") for each in written)
    answers = []
    for each in source, "fused.onnx":
        trainer = og.Trainer(og.load(each), optimizer=og.SGD(0.1))
        trainer.step(images(6))
        trainer.export("t.onnx")
        answers.append(reference("t.onnx", {"x": images(6)["x"]})[0])
    assert_close(*answers)
