"""The Windows build under Wine, in a folder whose name no code page holds, and beside Linux's."""

import filecmp
import json
import os
import pty
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, assert_close, by_colour, call, fresh_mlp, normal, pictures, saved, shell
from text_models import chat, encoder, language_model, write_rows

import onnxgrad as og

BUILD = ROOT / "build/windows"
TRAIN = "train 模型.onnx --data données.npz --batch-size 16 --threads 2"
RESUMABLE = f"{TRAIN} --epochs 40 --checkpoint κατάσταση.safetensors --checkpoint-every 7 --resume"


@pytest.fixture(scope="session", autouse=True)
def prefix():
    own = {"WINEPREFIX": str(ROOT / "build/wine"), "WINEDEBUG": "-all", "LC_ALL": "C.UTF-8"}
    os.environ.update(own)
    subprocess.run(["wineboot", "--init"], stderr=subprocess.DEVNULL, check=True)
    yield
    subprocess.run(["wineserver", "--kill"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "Übung 試験 🙂").mkdir()
    monkeypatch.chdir(tmp_path / "Übung 試験 🙂")
    saved(fresh_mlp(300, 400, 5), "模型.onnx")
    np.savez("données.npz", x=normal(800, 300), labels=normal(800, 300)[:, :5].argmax(1))


def start(line, **streams):
    return subprocess.Popen(["wine", BUILD / "onnxgrad.exe", *line.split()], text=True, **streams)


def wine(line, status=0):
    with start(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        output, errors = process.communicate(timeout=600)
    assert process.returncode == status, errors
    return errors if status else output


def wait_for(process, name):
    while not Path(name).exists():
        assert process.poll() is None
        time.sleep(0.002)


def is_same(first, second):
    return filecmp.cmp(first, second, shallow=False)


def assert_alike(first, second):
    """The two systems' results differ in their last bits."""
    found, expected = og.load(first), og.load(second)
    assert found.class_names == expected.class_names
    for name, value in expected.state.items():
        assert_close(found.state[name], value, 1e-4)


def test_the_cpp_tests():
    command = ["wine", BUILD / "onnxgrad_tests.exe", "--gtest_brief=1"]
    shards = [
        subprocess.Popen(
            command, env=os.environ | {"GTEST_TOTAL_SHARDS": "2", "GTEST_SHARD_INDEX": i}
        )
        for i in "01"
    ]
    assert [shard.wait() for shard in shards] == [0, 0]


def test_the_demo():
    example = f"{sys.executable} {ROOT}/examples/fashion_mnist.py"
    shell(f"{example} prepare démo")
    data = "--data démo\\train.npz"
    wine(f"train démo\\cnn.onnx {data} --validation démo/test.npz --epochs 2 -o démo\\trained.onnx")
    wine(f"train démo\\trained.onnx {data} --lr 1e-4 -o démo\\trained.onnx")
    Path("found.json").write_text(wine("eval démo/trained.onnx --data démo/test.npz --json"))
    shell(f"{example} check démo < found.json")


def test_a_text_classifier():
    encoder("编码器")
    rows = [
        {"text": f"{a} {b}", "label": "früh" if a < "n" else "遅い"}
        for a in "abyz"
        for b in "cdefg"
    ]
    write_rows(rows * 4, "тексты.jsonl")
    wine("train 编码器\\ --data тексты.jsonl --epochs 8 --lr 0.01 --report отчёт.html -o готово\\")
    found = wine("predict готово --data тексты.jsonl --json")
    assert [json.loads(line)["label"] for line in found.splitlines()] == [
        r["label"] for r in rows * 4
    ]
    assert found == call("predict готово --data тексты.jsonl --json").stdout
    assert "遅い" in Path("отчёт.html").read_text()


def test_a_language_model_with_external_data_is_trained_over_itself():
    language_model("чат")
    write_rows([chat("hi", "yes")] * 16)
    wine("train чат --data rows.jsonl --epochs 40 --lr 0.01 -o чат")
    assert wine("generate чат --prompt hi") == "yes\n"
    assert sorted(os.listdir("чат/onnx")) == ["model.onnx", "model.onnx_data"]


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tiff", "bmp"])
def test_images(suffix):
    saved(by_colour(normal(3, 3)), "cnn.onnx")
    pictures(suffix=suffix, root="照片")
    for each in Path("照片").iterdir():
        each.rename(f"{each}é")
    wine("train cnn.onnx --data 照片 --epochs 2 -o windows.onnx")
    call("train cnn.onnx --data 照片 --epochs 2 -o linux.onnx")
    assert_alike("windows.onnx", "linux.onnx")
    wine("predict windows.onnx --data 照片 -o рисунки\\")
    assert len(list(Path("рисунки").rglob("*.predicted.jpg"))) == 12


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_a_table_as_windows_saves_it(encoding):
    saved(fresh_mlp(2, 8, 2), "mlp.onnx")
    text = "größe;preis;label\r\n" + "1,5;2;früh\r\n3;0,5;spät€\r\n" * 9
    Path("tabelle.csv").write_bytes(("\ufeff" * (encoding != "cp1252") + text).encode(encoding))
    wine("train mlp.onnx --data tabelle.csv -o windows.onnx")
    call("train mlp.onnx --data tabelle.csv -o linux.onnx")
    assert_alike("windows.onnx", "linux.onnx")


@pytest.mark.parametrize("bound", ["", "--max-memory 200MiB"])
def test_the_output_replaces_an_input_that_is_mapped(bound):
    saved(fresh_mlp(300, 3000, 3000, 3000, 5), "模型.onnx")
    flags = f"--trainable w3 --optimizer sgd --batch-size 400 {bound}"
    call(f"train 模型.onnx --data données.npz {flags} -o linux.onnx")
    wine(f"train 模型.onnx --data données.npz {flags} -o 模型.onnx")
    assert_alike("模型.onnx", "linux.onnx")
    wine("run 模型.onnx --data données.npz -o résultats.npz")
    assert np.load("résultats.npz")["y"].shape == (800, 5)
    assert sorted(os.listdir()) == ["données.npz", "linux.onnx", "résultats.npz", "模型.onnx"]


def test_a_checkpoint_moves_between_the_systems():
    run = f"{TRAIN} --lr 1e-3 --checkpoint état.safetensors --resume -o moved.onnx --epochs"
    for epochs, system in enumerate([wine, call, wine], 1):
        system(f"{run} {epochs}")
    call(f"{TRAIN} --lr 1e-3 --epochs 3 -o linux.onnx")
    assert_alike("moved.onnx", "linux.onnx")


def test_a_killed_run_resumes():
    with start(f"{RESUMABLE} -o resumed.onnx") as process:
        wait_for(process, "κατάσταση.safetensors")
        process.kill()
    assert not Path("resumed.onnx").exists()
    wine(f"{RESUMABLE} -o resumed.onnx")
    wine(f"{TRAIN} --epochs 40 -o whole.onnx")
    assert is_same("resumed.onnx", "whole.onnx")
    assert not list(Path().glob("*.tmp"))


def test_a_console_shows_a_bar_and_ctrl_c_saves_the_run():
    np.savez("données.npz", x=normal(40000, 300), labels=np.arange(40000) % 5)
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (30, 160))
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    shown = b""
    with start(f"{TRAIN} --epochs 5 -o конец.onnx", **streams) as process:
        os.close(terminal)
        while b"left" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)  # Wine makes a Ctrl-C of it.
        while b"goes" not in shown:
            shown += os.read(screen, 4096)
    assert process.returncode == 130
    assert "конец" in shown.decode()
    assert len(list(Path().glob("*.safetensors"))) == 1


def test_errors_name_the_file():
    assert "нет.onnx: cannot open the file: No such file" in wine("inspect нет.onnx", 1)
    assert "not available on Windows" in wine(f"{TRAIN} --device cuda -o tuned.onnx", 1)
    assert "cannot write" in wine(f"{TRAIN} -o нет\\там\\tuned.onnx", 1)


def test_a_c_program_uses_the_dll():
    sources = f"{ROOT}/examples/native/train.c -I{ROOT}/include"
    shell(f"cp {BUILD}/onnxgrad.dll . && x86_64-w64-mingw32-gcc-posix {sources} onnxgrad.dll")
    shell("cp 模型.onnx model.onnx && cp données.npz train.npz")
    assert "epoch 10" in shell("wine a.exe model.onnx train.npz tuned.onnx")
