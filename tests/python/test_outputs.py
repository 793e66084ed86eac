"""No output overwrites an input, and a run that ends early is not lost."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from support import assert_close, call, graph, linear, model, node, normal, reference, saved

import onnxgrad as og

BATCH = {"x": normal(64, 3), "labels": np.arange(64) % 4}
TRAIN = "train model.onnx --data d.npz"


@pytest.fixture(autouse=True)
def files(in_tmp):
    np.savez("d.npz", **BATCH)
    saved(linear())


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def answer(path):
    return reference(path, {"x": BATCH["x"]})[0]


def steps_in(path):
    return safetensors.numpy.load_file(path)["onnxgrad/steps"]


@pytest.mark.parametrize("was_copied", [False, True])
def test_the_inputs_data_file_is_not_replaced(was_copied):
    saved(linear(), "t.onnx", "t.onnx.data")
    Path("model.onnx").write_bytes(Path("t.onnx").read_bytes())
    if not was_copied:
        os.remove("t.onnx")
    before = answer("model.onnx")
    for _ in range(2):
        call(f"{TRAIN} -o t.onnx")
    assert_close(answer("model.onnx"), before, 0)
    assert np.abs(answer("t.onnx") - before).max() > 0.01
    assert sorted(map(str, Path().glob("*.data"))) == ["t.onnx.1.data", "t.onnx.data"]


@pytest.mark.parametrize(
    "line",
    [
        f"{TRAIN} -o weights.bin",
        f"{TRAIN} -o t.onnx --checkpoint weights.bin",
        f"{TRAIN} -o t.onnx --report link",
        "bench model.onnx --data d.npz --profile weights.bin",
        *(
            f"run model.onnx --data d.npz -o {name}"
            for name in ("model.onnx", "link", "weights.bin", "other.model", "new.onnx", "new.csv")
        ),
    ],
)
def test_a_command_keeps_off_its_inputs(line):
    saved(linear(), data_file="weights.bin")
    saved(linear(), "other.model")
    os.symlink("model.onnx", "link")
    before = contents()
    call(line, 1)
    assert contents() == before


def test_a_program_keeps_off_its_inputs():
    trainer, before = og.Trainer(og.load("model.onnx")), contents()
    for work in (
        lambda: trainer.save("model.onnx"),
        lambda: trainer.fit("d.npz", checkpoint="d.npz"),
        lambda: trainer.fit("d.npz", report="model.onnx"),
    ):
        with pytest.raises(og.Error):
            work()
    assert contents() == before


def test_nothing_is_written_through_a_link_to_the_input():
    os.symlink("model.onnx", "link.onnx")
    before = Path("model.onnx").read_bytes()
    call("train link.onnx --data d.npz -o link.onnx")
    assert Path("model.onnx").read_bytes() == before != Path("link.onnx").read_bytes()


def test_no_kill_leaves_one_graph_over_the_others_data():
    """The two models differ in shape, so a mixed pair does not load or gives neither answer."""
    answers = [answer(saved(linear(3, n), f"{n}.onnx", f"{n}.bin")) for n in (4, 9)]
    code = (
        "import onnxgrad as og\nmodels = og.load('4.onnx'), og.load('9.onnx')\nprint(flush=True)\n"
        "while True: [each.save('t.onnx') for each in models]"
    )
    og.load("4.onnx").save("t.onnx")
    for wait in np.linspace(0, 0.01, 25):
        with subprocess.Popen(
            [sys.executable, "-Sc", f"import sys; sys.path = {sys.path}\n{code}"],
            stdout=subprocess.PIPE,
        ) as process:
            process.stdout.readline()
            time.sleep(wait)
            process.kill()
        found = og.load("t.onnx").run({"x": BATCH["x"]})["y"]
        assert_close(found, answers[found.shape[1] == 9])


def test_a_checkpoint_survives_a_forgotten_resume():
    line = f"{TRAIN} --checkpoint run.safetensors -o t.onnx"
    call(f"{line} --epochs 20")
    before = Path("run.safetensors").read_bytes()
    assert "kept as run.1.safetensors" in call(f"{line} --epochs 2").stderr
    assert Path("run.1.safetensors").read_bytes() == before
    assert len(list(Path().glob("*.safetensors"))) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_run_goes_on_to_the_same_bits(number):
    line = f"{TRAIN} --epochs 2000 -o t.onnx"
    call(line)
    expected = Path("t.onnx").read_bytes()
    with subprocess.Popen(
        ["env", "--default-signal", "onnxgrad", *line.split()], stderr=subprocess.PIPE, text=True
    ) as process:
        # It cannot finish while its progress fills a pipe that is not read.
        next(each for each in process.stderr if each.startswith("epoch 3/"))
        process.send_signal(number)
        assert (
            "saved t.checkpoint.safetensors, from which the same command with --resume"
            in process.communicate()[1]
        )
    assert "epoch 2/" not in call(f"{line} --resume").stderr
    assert Path("t.onnx").read_bytes() == expected
    assert not any(Path().glob("*.safetensors"))


@pytest.mark.parametrize("flags", ["", "--checkpoint t.checkpoint.safetensors"])
def test_an_error_part_way_saves_the_run(flags):
    x = BATCH["x"].copy()
    x[5] = np.nan
    np.savez("d.npz", x=x, labels=BATCH["labels"])
    line = f"{TRAIN} --batch-size 1 -o t.onnx {flags}"
    assert "--resume" in call(line, 1).stderr
    assert 0 < steps_in("t.checkpoint.safetensors") < 64
    np.savez("d.npz", **BATCH)
    call(f"{line} --resume")


def test_ctrl_c_stops_a_long_compile():
    flag = (bool, [])
    body = graph(
        [node("Identity", "go", "on"), node("MatMul", "a,w", "m"), node("Tanh", "m", "b")],
        {"i": (np.int64, []), "go": flag, "a": None},
        {"on": flag, "b": None},
    )
    source = model(
        [node("Loop", "trips,,x", body=body)],
        {"trips": np.int64(100_000), "w": normal(3, 3)},
        inputs={"x": ["n", 3]},
    )
    np.savez("d.npz", x=BATCH["x"], labels=BATCH["x"])
    onnx.save(source, "model.onnx")
    line = f"onnxgrad {TRAIN} --batch-size 64 --checkpoint run.safetensors -o t.onnx"
    with subprocess.Popen(line.split(), stderr=subprocess.PIPE, text=True) as process:
        next(each for each in process.stderr if each.startswith("training"))
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 130
    assert steps_in("run.safetensors") == 0


def test_a_run_outlives_the_reader_of_its_progress():
    subprocess.run(f"onnxgrad {TRAIN} --epochs 2000 -o t.onnx 2>&1 | head -1", shell=True)
    assert Path("t.onnx").exists()
