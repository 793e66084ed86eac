"""The bound on the whole process, measured as its peak resident size."""

import filecmp
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import MPIRUN, assert_close, fresh_mlp, model, node, normal, saved
from text_models import language_model, write_rows

import onnxgrad as og

WIDTH, LAYERS = 1024, 24
MIB = 4 * LAYERS  # Of the weights.
TRAIN = "train model.onnx --data train.npz --batch-size 8 --threads 2"
# A child's peak starts at its parent's size, so a small process stands between.
MEASURED = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
sys.stderr.write(f"peak {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10}\\n")
sys.exit(status)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("large")
    saved(fresh_mlp(*[WIDTH] * (LAYERS + 1), 5), path / "model.onnx")
    np.savez(path / "train.npz", x=normal(24, WIDTH), labels=np.arange(24) % 5)
    return path


@pytest.fixture(autouse=True)
def files(folder, in_tmp):
    for each in folder.iterdir():
        Path(each.name).symlink_to(each)


def measured(line, status=0, launcher=""):
    """Its messages, and the largest process's peak in MiB."""
    command = [*launcher.split(), sys.executable, "-S", "-c", MEASURED, "onnxgrad", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr, max(map(int, re.findall(r"peak (\d+)", done.stderr)))


def least_in(message):
    return int(re.search(r"at least (\d+)MiB", message)[1])


def assert_same_files(*pairs):
    for first, second in pairs:
        assert filecmp.cmp(first, second, shallow=False)


@pytest.mark.parametrize(
    "flags",
    ["", "--accumulate 2 --keep-best", "--lora", "--weights bf16 --optimizer lamb --clip-norm 1"],
)
def test_the_least_bound_that_is_named_holds_and_changes_no_bit(flags):
    run = f"{TRAIN} {flags} --epochs 2"
    said, free = measured(f"{run} --checkpoint free.safetensors -o free.onnx")
    assert "to stay within" not in said
    refusal, _ = measured(f"{run} --max-memory 20MiB -o bound.onnx", 1)
    assert "epoch" not in refusal
    assert not list(Path().glob("bound*"))
    least = least_in(refusal)
    assert least < 0.7 * free
    bound = f"{run} --max-memory {least}MiB --checkpoint bound.safetensors -o bound.onnx"
    said, peak = measured(bound)
    assert peak <= least
    assert "are kept in files" in said or flags == "--lora"
    assert_same_files(("free.onnx", "bound.onnx"), ("free.safetensors", "bound.safetensors"))

    measured(
        f"{run} --checkpoint free.safetensors -o free.onnx".replace("epochs 2", "epochs 3 --resume")
    )
    assert measured(bound.replace("epochs 2", "epochs 3 --resume"))[1] <= least
    assert_same_files(("free.onnx", "bound.onnx"))


def test_the_least_bound_holds_for_an_optimizer_that_keeps_nothing():
    run = f"{TRAIN} --optimizer sgd -o tuned.onnx --max-memory"
    least = least_in(measured(f"{run} 20MiB", 1)[0])
    assert measured(f"{run} {least}MiB")[1] <= least
    np.savez("zeros.npz", x=np.zeros((24, WIDTH), np.float32), labels=np.arange(24) % 5)
    stuck = f"{run} {least}MiB --trainable w*".replace("train.npz", "zeros.npz")
    assert "no gradient was ever nonzero" in measured(stuck, 1)[0]


def test_recomputing_comes_first_and_the_advice_for_a_batch_holds():
    saved(fresh_mlp(*[64] * 25, 5), "deep.onnx")
    np.savez("many.npz", x=normal(32768, 64), labels=np.arange(32768) % 5)
    run = "train deep.onnx --data many.npz --threads 2 --batch-size"
    _, free = measured(f"{run} 32768 -o free.onnx")
    said, peak = measured(f"{run} 32768 --max-memory {free - 40}MiB -o bound.onnx")
    assert "activations are computed again" in said
    assert "files" not in said
    assert peak <= free - 40
    assert_same_files(("free.onnx", "bound.onnx"))

    refusal, _ = measured(f"{run} 32768 --max-memory 80MiB -o small.onnx", 1)
    size, count = map(int, re.search(r"size (\d+) --accumulate (\d+) would fit", refusal).groups())
    assert size * count == 32768
    assert measured(f"{run} {size} --accumulate {count} --max-memory 80MiB -o small.onnx")[1] <= 80


def test_a_long_text_is_refused_before_the_first_step():
    language_model()
    write_rows([{"text": "a b"}] * 200 + [{"text": f"{letter} " * 40} for letter in "abcd"])
    refusal, _ = measured("train lm --data rows.jsonl --max-memory 10MiB -o tuned/", 1)
    assert re.search(r"rows.jsonl, in batches of \d+: a step needs at least", refusal)


def test_narrow_state_takes_under_seven_bytes_a_weight_beside_the_program_itself():
    saved(fresh_mlp(WIDTH, 5), "tiny.onnx")
    run = f"{TRAIN} --weights bf16 --optimizer-state bf16 --validation 0.25 -o tuned.onnx"
    assert measured(run)[1] - measured(run.replace("model.", "tiny."))[1] <= 7 * MIB / 4


def test_four_sharded_replicas_hold_a_part_each():
    # Each replica also holds about 50 MiB that is not the model's.
    saved(fresh_mlp(*[WIDTH] * 45, 5), "deep.onnx")
    train = f"{TRAIN} --lr 1e-5".replace("model.", "deep.")
    run = f"{train} --shard-weights --keep-best --checkpoint"
    _, alone = measured(f"{train} -o alone.onnx")
    for more in "", "--resume --epochs 2":
        line = f"{run} run.safetensors {more} -o sharded.onnx".replace("threads 2", "threads 1")
        assert measured(line, launcher=f"{MPIRUN} -n 4")[1] <= 0.45 * alone
        if not more:
            expected, found = (og.load(f"{name}.onnx").state for name in ("alone", "sharded"))
            for name, value in expected.items():
                np.testing.assert_allclose(found[name], value, atol=2e-5)


def test_a_model_that_is_read_on_demand():
    x = {"x": normal(2, WIDTH)}
    loaded = og.load("model.onnx")
    loaded.save("own.onnx")
    expected = loaded.run(x)["y"]
    _, peak = measured("run own.onnx --data train.npz --max-memory 48MiB -o outputs.npz")
    assert peak <= 48
    assert_close(np.load("outputs.npz")["y"], loaded.run({"x": normal(24, WIDTH)})["y"])

    lazy = og.load("own.onnx", max_memory=1)
    with pytest.raises(og.Error, match=r"at least \d+MiB of memory, but max_memory is 1MiB"):
        lazy.run(x)
    lazy.parameters["w3"] = 2 * loaded.parameters["w3"]
    lazy.save("own.onnx")  # Replacing the file leaves what was opened as it is.
    np.testing.assert_array_equal(lazy.parameters["w5"], loaded.parameters["w5"])
    np.testing.assert_array_equal(og.load("own.onnx").run(x)["y"], 2 * expected)

    lazy = og.load("own.onnx", max_memory=1)
    os.truncate("own.onnx", 100)
    with pytest.raises(og.Error, match=r"own.onnx: the file was changed while it was in use"):
        lazy.parameters["w5"]


def test_layouts_and_types_that_are_made_on_demand():
    nodes = [node("Cast", "half", "w", to=1), node("Conv", "x,w", "a"), node("Conv", "a,v")]
    weights = {"half": np.float16(normal(128, 128, 3, 3) / 30), "v": normal(64, 128, 3, 3) / 30}
    saved(model(nodes, weights), "conv.onnx", "conv.data")
    states = []
    for bound in None, 1:
        loaded = og.load("conv.onnx", max_memory=bound)
        trainer = og.Trainer(loaded, optimizer="adam", loss="mse", max_memory="64GiB")
        trainer.step({"x": normal(2, 128, 5, 5), "labels": normal(2, 64, 1, 1)})
        states.append(loaded.to_bytes())
    assert states[0] == states[1]


def test_a_scratch_folder_that_cannot_be_written_is_named(monkeypatch):
    monkeypatch.setenv("TMPDIR", "/missing")
    said, _ = measured(f"{TRAIN} --max-memory 150MiB -o tuned.onnx", 1)
    assert "/missing: No such file or directory. TMPDIR chooses another folder" in said
