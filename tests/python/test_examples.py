"""The examples, of which the native ones are built against an installed copy."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image
from support import ROOT, images, reference, shell, small_cnn

NATIVE = ROOT / "examples/native"
TEST = images(60, seed=1)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_cnn(), "model.onnx")
    np.savez("train.npz", **images(200))


def accuracy(path):
    return np.mean(reference(path, {"x": TEST["x"]})[0].argmax(1) == TEST["labels"])


def check_program(program):
    assert "val_loss" in shell(f"{program} model.onnx train.npz tuned.onnx")
    assert accuracy("tuned.onnx") > 0.9
    done = subprocess.run([program, "none.onnx", "train.npz", "x"], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("error: none.onnx")


def test_c_with_pkg_config(installed):
    flags = "-std=c99 -pedantic -Wall -Wextra -Werror $(pkg-config --cflags --libs onnxgrad)"
    shell(f"cc {NATIVE}/train.c {flags} -o train")
    check_program("./train")


def test_c_and_cpp_with_find_package(installed):
    shell(f"cmake -S {NATIVE} -B out -G Ninja -DCMAKE_PREFIX_PATH={installed} && cmake --build out")
    check_program("out/train_c")
    check_program("out/train_cpp")


def test_rust(installed):
    if shutil.which("rustc") is None:
        shell(f"{ROOT}/scripts/install-packages rustc")
    shell(f"rustc --edition 2021 -D warnings {NATIVE}/train.rs $(pkg-config --libs onnxgrad)")
    check_program("./train")


def test_the_library_exports_its_headers_and_nothing_else(installed):
    lines = shell(f"nm -DC --defined-only {os.environ['LD_LIBRARY_PATH']}/libonnxgrad.so")
    names = {line.split(" ", 2)[2] for line in lines.splitlines()}
    header = (ROOT / "include/onnxgrad/onnxgrad.h").read_text()
    declared = set(re.findall(r"(onnxgrad_\w+)\(", header))
    assert {name for name in names if "::" not in name} == declared
    for name in names - declared:
        assert re.match(
            r"((typeinfo|typeinfo name|vtable) for )?onnxgrad::(?!ir:|cpu:|onnx:)", name
        )


def test_federated_averaging_learns_classes_that_no_client_has_together():
    data = images(300)
    for missing in range(3):
        rows = (data["labels"] != missing) & (np.arange(300) // 100 == missing)
        np.savez(f"client{missing}.npz", **{name: array[rows] for name, array in data.items()})
    shell(f"{sys.executable} {ROOT}/examples/federated.py model.onnx tuned.onnx client?.npz")
    assert accuracy("tuned.onnx") > 0.9


def test_the_saliency_map_matches_finite_differences():
    shell(f"{sys.executable} {ROOT}/examples/saliency.py model.onnx train.npz map.png")
    x = images(200)["x"][:1]
    scores = reference("model.onnx", {"x": x})[0][0]
    steps = 1e-3 * np.eye(72, dtype=np.float32).reshape(72, 2, 6, 6)
    moved = reference("model.onnx", {"x": x + steps})[0] - scores
    slopes = np.abs(moved[:, scores.argmax()]).reshape(2, 6, 6).max(0)
    np.testing.assert_allclose(Image.open("map.png"), 255 * slopes / slopes.max(), atol=2)
