"""Files of arrays in all their forms, and files that are something else."""

import gzip
import io
import json
import pickle
import struct
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from support import (
    assert_close,
    assert_same_state,
    call,
    images,
    ints,
    linear,
    model,
    node,
    normal,
    reference,
    saved,
    small_cnn,
)

import onnxgrad as og

DATA = images(50)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_cnn(), "model.onnx")
    np.savez("train.npz", **DATA)


def trained(data, **options):
    trainer = og.Trainer(og.load("model.onnx"))
    history = trainer.fit(data, batch_size=16, progress=False, **options)
    return trainer, history


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("types", [("<f4", "<i8"), (">f4", ">i2"), (">f8", "u1")])
def test_each_form_of_npz_trains_to_the_same_bits(save, order, types):
    x, labels = (DATA[key].astype(kind, order) for key, kind in zip(DATA, types, strict=True))
    save("other.npz", names=np.array(["a", "b"]), x=x, labels=labels)
    assert_same_state(trained("other.npz")[0].model.state, trained(DATA)[0].model.state)


def test_so_does_safetensors():
    safetensors.numpy.save_file(DATA, "train.safetensors")
    assert_same_state(trained("train.safetensors")[0].model.state, trained(DATA)[0].model.state)


def test_data_over_4_gb_is_read_from_a_file_with_holes():
    rows, width = 70, 2**24
    header = (
        f'{{"x":{{"dtype":"F32","shape":[{rows},{width}],"data_offsets":[0,{4 * rows * width}]}}}}'
    ).encode()
    with open("big.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.seek(4 * rows * width - 4, 1)
        file.write(np.float32(7).tobytes())
    batches = og.load(linear()).read("big.safetensors", batch_size=1)
    assert [batch["x"][0, -1] for batch in batches] == [0] * (rows - 1) + [7]


def test_a_share_is_held_out_and_never_trained_on():
    trainer, history = trained("train.npz", epochs=2, validation=0.36)
    assert trainer.steps == 2 * 32 // 16
    assert history[-1]["val_accuracy"] * 18 == pytest.approx(
        round(history[-1]["val_accuracy"] * 18)
    )
    assert (
        "between 0 and 1"
        in call("train model.onnx --data train.npz --validation 10 -o t", 2).stderr
    )


def zipped(name, contents):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, contents)
    return file.getvalue()


@pytest.mark.parametrize("name", ["model.onnx", "train.npz", "train.safetensors"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda whole: whole[: len(whole) // 2], "cut short"),
        (
            lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "Git LFS pointer",
        ),
        (lambda _: zipped("archive/data.pkl", b""), "a PyTorch file"),
        (lambda _: pickle.dumps(0x1950A86A20F9469CFC6C, 2), "a PyTorch file"),
        (lambda _: b"<!DOCTYPE html><html>", "a web page"),
        (gzip.compress, "a gzip archive"),
        (lambda _: b"", "empty"),
    ],
)
def test_a_wrong_file_is_named_for_what_it_is(name, change, message):
    safetensors.numpy.save_file(DATA, "train.safetensors")
    Path(name).write_bytes(change(Path(name).read_bytes()))
    data = name if "train" in name else "train.npz"
    error = call(f"eval model.onnx --data {data}", 1).stderr
    assert error.startswith(f"error: {name}: ")
    assert message in error


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2**30, 2**9), "bytes, but there are 0"), ((2**30, 2**30), "2^40"), ((1,) * 33, "32")],
)
def test_a_size_that_is_only_claimed_is_refused_before_it_is_allocated(shape, message):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    Path("train.npz").write_bytes(zipped("x.npy", file.getvalue()))
    assert message in call("eval model.onnx --data train.npz", 1).stderr


def test_an_npz_over_two_gib():
    """The labels lie past 2 GiB, and each row's label shows in its first element."""
    x = np.zeros((530_000, 1024), np.float32)
    x[:, 0] = 2 * (labels := np.arange(len(x)) % 3 % 2) - 1
    np.savez("large.npz", x=x, labels=labels)
    w = np.float32(np.eye(1024, 1) * [-1, 1])
    source = model([node("MatMul", "x,w")], {"w": w}, inputs={"x": ["n", 1024]})
    try:
        assert (
            json.loads(call(f"eval {saved(source)} --data large.npz --json").stdout)["accuracy"]
            == 1
        )
    finally:
        Path("large.npz").unlink()


def test_names_outside_ascii():
    saved(model([node("Neg", "größe", "出力")], inputs={"größe": None}, outputs={"出力": None}))
    np.savez("in.npz", größe=np.float32([1]))
    call("run model.onnx --data in.npz -o out.npz")
    assert dict(np.load("out.npz")) == {"出力": -1}


def test_arrays_of_unknown_types_matter_only_if_they_are_used():
    for name in "extra", "x":
        safetensors.numpy.save_file(
            DATA | {name: np.zeros(50, np.complex64)}, f"{name}.safetensors"
        )
    assert (
        call("eval model.onnx --data extra.safetensors").stdout
        == call("eval model.onnx --data train.npz").stdout
    )
    assert '"x": its type, C64' in call("eval model.onnx --data x.safetensors", 1).stderr


@pytest.mark.parametrize("rows", [50, 2**19])
@pytest.mark.parametrize("name", ["d.npz", "d.safetensors"])
def test_data_that_is_rewritten_during_a_run_is_an_error(name, rows):
    data = {"x": np.ones((rows, 72), np.float32), "labels": np.arange(rows) % 4}
    np.savez(name, **data) if "npz" in name else safetensors.numpy.save_file(data, name)
    with pytest.raises(og.Error, match=f"{name}: the file was changed"):
        og.Trainer(og.load(linear(72))).fit(
            name,
            epochs=2,
            batch_size=4096,
            progress=False,
            on_epoch=lambda _: Path(name).write_text("x"),
        )


@pytest.mark.parametrize(("batch", "samples"), [("n", 5), ("batch_size", 2)])
def test_inputs_whose_samples_lie_on_another_axis_or_on_none(batch, samples):
    nodes = [
        node("ReduceSum", "state,first", "s", keepdims=0),
        node("Add", "x,s", "h"),
        node("Mul", "h,gain", "g"),
        node("Add", "g,shift", "a"),
        node("MatMul", "a,w"),
    ]
    inputs = {"state": [2, batch, 3], "x": [batch, 3], "gain": [], "shift": [3]}
    source = model(nodes, {"w": normal(3, 2), "first": ints(0)}, inputs=inputs)
    data = {
        "state": normal(2, samples, 3),
        "x": normal(samples, 3),
        "gain": np.array(2, "f"),
        "shift": normal(3),
    }
    labels = normal(samples, 2)
    np.savez("d.npz", **data, labels=labels)
    for given in "d.npz", data | {"labels": labels}:
        found = og.Trainer(og.load(source)).evaluate(given, batch_size=samples - 1)["loss"]
        assert_close(found, np.mean((reference(source, data)[0] - labels) ** 2))
