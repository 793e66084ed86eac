"""Replicas under a real mpirun, against one process with the whole batch."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import replica_cases as cases
import safetensors.numpy
from support import MPIRUN, assert_close, assert_same_state, build_folder, call, images, small_cnn

import onnxgrad as og

TRAIN = "onnxgrad train model.onnx --data train.npz --batch-size 10 --optimizer adam"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases.network().save("model.onnx")
    np.savez("train.npz", **images(201))


def mpirun(line, fails=False):
    done = subprocess.run([*MPIRUN.split(), *line.split()], capture_output=True, text=True)
    assert (done.returncode != 0) == fails, done.stderr
    return done


def on_replicas(count, *names):
    """For each function, each replica's result."""
    mpirun(f"-n {count} {sys.executable} {cases.__file__} {' '.join(names)}")
    ranks = [pickle.loads(Path(f"rank{rank}.pickle").read_bytes()) for rank in range(count)]
    return [[rank[name] for rank in ranks] for name in names]


def assert_alike(states, expected, tolerance=1e-5):
    for state in states:
        assert_same_state(state, states[0])
    assert list(states[0]) == list(expected)
    for name, value in expected.items():
        assert_close(states[0][name], value, tolerance)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_replicas_end_where_one_process_does(count):
    (found,) = on_replicas(count, "fits")
    for key, (state, history, counts, memory) in cases.fits().items():
        print(key)
        # Half precision rounds each replica's part by itself, and Muon rounds to bfloat16.
        tolerance = 1e-3 if key[0] in ("fp16", "muon") else 1e-5
        assert_alike([rank[key][0] for rank in found], state, tolerance)
        assert all(rank[key][1:3] == (found[0][key][1], counts) for rank in found)
        assert found[0][key][1] == [pytest.approx(epoch, rel=tolerance) for epoch in history]
        assert sum(rank[key][3] for rank in found) == memory * (1 if key[1] else count)
        assert (counts[1] > 0) == (key[0] == "fp16")


def test_all_make_the_choices_that_one_process_does():
    (found,) = on_replicas(2, "defaults")
    assert "head.weight" in found[0]
    assert_alike(found, cases.defaults(), 1e-4)


def test_a_thread_level_that_is_too_low_is_refused():
    Path("single.py").write_text(
        "import ctypes, onnxgrad as og\n"
        "ctypes.CDLL('libmpi.so', ctypes.RTLD_GLOBAL).MPI_Init(None, None)\n"
        "og.Trainer(og.load('model.onnx'), distributed=True)"
    )
    assert "MPI_THREAD_SERIALIZED" in mpirun(f"-n 2 {sys.executable} single.py", fails=True).stderr


def test_batches_of_their_own():
    steps, branches, others = on_replicas(3, "steps", "branches", "statistics_and_dropout")
    assert_alike(steps, cases.steps())
    # The loss is the mean of (w x)^2, over the replicas that take that branch or not.
    first, second = (1 - 0.25 * 2 * squares / 16 / 3 for squares in (1 + 9, 4))
    assert branches == [pytest.approx({"then": first * second, "else": first * second})] * 3
    alone, masks = cases.statistics_and_dropout()
    assert_alike([{"mean": state["bn.mean"]} for state, _ in others], {"mean": alone["bn.mean"]})
    assert_same_state(others[0][0], others[2][0])
    assert (masks, others[0][1]) == (2, 4)


def test_a_checkpoint_resumes_on_another_number_of_replicas(monkeypatch):
    (errors,) = on_replicas(3, "checkpoints")
    assert errors == ["Error: replica 2 has stopped"] * 2 + ["Stop: "]
    cases.checkpoints()
    monkeypatch.setenv("CHECKPOINT", "of1.safetensors")
    expected = cases.resumed()
    monkeypatch.setenv("CHECKPOINT", "of3.safetensors")
    assert_alike([cases.resumed()], expected)
    assert_alike(on_replicas(2, "resumed")[0], expected)
    assert [path.name for path in Path().glob("by*")] == ["by0.onnx"]


def test_sharded_weights_end_where_one_process_does():
    (found,) = on_replicas(3, "sharded_fits")
    for name, state in cases.sharded_fits().items():
        print(name)
        # Each element rounds at random, by its place within a shard.
        assert_alike([rank[name] for rank in found], state, 0.03 if name == "bf16" else 1e-5)
        assert_same_state(og.load(f"{name}3.onnx").state, found[0][name])


def test_sharded_weights_resume_on_another_number_of_replicas(monkeypatch):
    (errors,) = on_replicas(3, "sharded_start")
    assert all("only a trainer with shard_weights" in each for each in errors)
    cases.sharded_start()
    monkeypatch.setenv("CHECKPOINT", "start1.safetensors")
    expected = cases.sharded_end()
    monkeypatch.setenv("CHECKPOINT", "start3.safetensors")
    assert_alike([cases.sharded_end()], expected)
    assert_alike(on_replicas(2, "sharded_end")[0], expected)


def test_a_mistake_on_one_raises_on_all_and_changes_nothing():
    ((first, second),) = on_replicas(2, "mistakes")
    for name, message in {
        "model": "disagree on the model",
        "lr": "disagree on lr: replica 0 has 1, but replica 1 has 2",
        "loss": "label_smoothing=0.1",
        "epochs": "disagree on epochs",
        "data": "disagree on the data, which each must have all of",
        "label": "label 7",
        "input": 'input "x"',
        "auto": "both binary_cross_entropy and mse",
        "call": "out of step",
        "path": "missing/run.safetensors",
    }.items():
        assert message in first[name]
        assert message in second[name]
    assert first["label"].startswith("Error: replica 1: ")
    assert all(rank["unchanged"] and rank["goes on"] for rank in (first, second))
    assert "replica 1 has ended" in first["exit"]


def test_the_command_needs_no_flag_and_speaks_once():
    line = f"{TRAIN} --validation 0.2 --epochs 2 --report run.html --json"
    alone = json.loads(call(f"{line.partition(' ')[2]} -o alone.onnx").stdout)
    done = mpirun(f"-n 3 {line} --shard-optimizer -o t.onnx")
    assert json.loads(done.stdout) == pytest.approx(alone, rel=1e-5)
    assert done.stderr.count("epoch 2/2") == done.stderr.count("3 replicas") == 1
    assert_alike([og.load("t.onnx").state], og.load("alone.onnx").state)


def test_the_command_ends_on_a_bad_batch_or_a_missing_file():
    data = images(201)
    data["x"][77] = np.nan
    np.savez("bad.npz", **data)
    error = mpirun(f"-n 3 {TRAIN.replace('train.npz', 'bad.npz')} -o t.onnx", True).stderr
    assert error.count("the loss is not finite") == 1
    error = mpirun(
        f"-n 1 {TRAIN} -o t.onnx : -n 1 {TRAIN.replace('model', 'none')} -o t.onnx", True
    ).stderr
    assert "none.onnx" in error
    assert not Path("t.onnx").exists()


def start_and_signal(line, number):
    """Sends that to the last replica, once there is a checkpoint."""
    with subprocess.Popen(
        [*MPIRUN.split(), *line.split()], stderr=subprocess.PIPE, text=True
    ) as run:
        while not Path("run.safetensors").exists() and run.poll() is None:
            time.sleep(0.005)
        children = [task.read_text() for task in Path(f"/proc/{run.pid}/task").glob("*/children")]
        os.kill(int(" ".join(children).split()[-1]), number)
        error = run.communicate()[1]
    assert run.returncode != 0
    assert not Path("t.onnx").exists()
    return error


def test_a_killed_rank_is_survived_by_resuming():
    onnx.save(small_cnn(), "model.onnx")
    line = f"-n 2 {TRAIN} --shard-optimizer --checkpoint-every 30 --resume --checkpoint"
    killed = f"{line} run.safetensors -q --epochs 1000000 -o t.onnx"
    assert "signal 9" in start_and_signal(killed, signal.SIGKILL)
    epochs = safetensors.numpy.load_file("run.safetensors")["onnxgrad/epochs"] + 2
    assert "epoch 1/" not in mpirun(f"{line} run.safetensors --epochs {epochs} -o t.onnx").stderr
    mpirun(f"{line} other.safetensors --epochs {epochs} -o whole.onnx")
    assert Path("t.onnx").read_bytes() == Path("whole.onnx").read_bytes()


def test_a_rank_that_stands_still_ends_the_run(monkeypatch):
    monkeypatch.setenv("ONNXGRAD_TIMEOUT", "5")
    line = f"-n 2 {TRAIN} -q --epochs 1000000 --checkpoint run.safetensors -o t.onnx"
    assert "has waited 5 s for the others" in start_and_signal(line, signal.SIGSTOP)


def test_without_mpi_it_says_what_to_install():
    shutil.copy(build_folder() / "onnxgrad", "onnxgrad")
    done = subprocess.run(
        f"./{TRAIN} --distributed -o t.onnx".split(), capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "apt-get install openmpi-bin" in done.stderr


def test_an_installed_copy_finds_its_plug_in(installed):
    assert "2 replicas" in mpirun(f"-n 2 {installed}/bin/{TRAIN} -o t.onnx").stderr
