"""The CUDA device against the CPU, and what it must do beside computing."""

import gc
import json
import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from driver import IS_STAND_IN, OnGpu, count, counted, in_new_process, only_stand_in
from support import (
    MPIRUN,
    assert_close,
    assert_same_state,
    build_folder,
    call,
    fresh_mlp,
    graph,
    images,
    linear,
    model,
    node,
    normal,
    small_cnn,
)

import onnxgrad as og

BATCH = images(12)


def trainer_on(device, source=None, **options):
    return og.Trainer(og.load(source or small_cnn(), device=device), **options)


def assert_states_close(found, expected, tolerance=1e-4):
    for name, value in expected.model.state.items():
        assert_close(found.model.state[name], value, tolerance)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"optimizer": og.AdamW(0.01)}, 1e-4),
        ({"optimizer": og.SGD(0.01, momentum=0.9), "clip_norm": 0.5, "accumulate": 2}, 1e-4),
        ({"optimizer": og.SGD(0.01), "precision": "bf16"}, 0.05),
        (
            {"optimizer": og.SGD(0.01), "precision": "fp16", "loss_scale": og.AutoLossScale(2**20)},
            0.01,
        ),
    ],
)
def test_steps_match_the_cpu_and_repeat_bit_for_bit(options, tolerance):
    cpu, gpu, again = (trainer_on(name, **options) for name in ("cpu", "cuda", "cuda"))
    for seed in range(6):
        expected, found, repeated = (each.step(images(12, seed)) for each in (cpu, gpu, again))
        assert repeated == found == pytest.approx(expected, rel=tolerance)
    assert (gpu.steps, gpu.skipped_steps, gpu.loss_scale) == (
        cpu.steps,
        cpu.skipped_steps,
        cpu.loss_scale,
    )
    assert_states_close(gpu, cpu, tolerance)
    assert_same_state(dict(gpu.model.state), dict(again.model.state))


@only_stand_in
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_is_one_graph_that_moves_only_its_batch(precision):
    trainer = trainer_on("cuda", precision=precision)
    for _ in range(3):
        trainer.step(BATCH)
    names = "graphs", "launches", "products", "allocations", "uploaded", "downloaded"
    *calls, uploaded, downloaded = counted(lambda: trainer.step(BATCH), *names)
    assert calls == [1, 0, 0, 0]
    assert uploaded < BATCH["x"].nbytes + 512
    assert downloaded < 256


@only_stand_in
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_returns_early(precision):
    trainer = trainer_on("cuda", precision=precision)
    for _ in range(4):
        trainer.step(BATCH)
    assert count("waiting") > 0


def test_a_checkpoint_moves_between_devices(tmp_path):
    whole = trainer_on("cpu")
    for turn, device in enumerate(["cuda", "cpu", "cuda"]):
        trainer = trainer_on(device)
        if turn > 0:
            trainer.restore(tmp_path / "run.safetensors")
        for each in [trainer, whole] * 3:
            each.step(BATCH)
        trainer.save(tmp_path / "run.safetensors")
    assert_states_close(trainer, whole)


@pytest.mark.parametrize("bad", [{"labels": BATCH["labels"] + 5}, {"x": BATCH["x"] * np.inf}])
def test_a_failed_replay_has_the_cpus_message_and_changes_nothing(bad):
    cpu, gpu, unharmed = (trainer_on(name) for name in ("cpu", "cuda", "cuda"))
    messages = []
    for trainer in cpu, gpu, unharmed:
        for turn in range(5):
            trainer.step(BATCH)
            if turn == 2 and trainer is not unharmed:
                with pytest.raises(og.Error) as caught:
                    trainer.step(BATCH | bad)
                messages.append(str(caught.value).replace("-nan", "nan"))
    assert messages[0] == messages[1]
    assert_same_state(dict(gpu.model.state), dict(unharmed.model.state))


def test_branches_and_host_calls_between_replays():
    sides = {
        f"{name}_branch": graph([node("MatMul", f"x,{name}", name + "_y")], {}, {name + "_y": None})
        for name in ("then", "else")
    }
    nodes = [
        node("ReduceSum", "x", "s"),
        node("Greater", "s,zero", "c"),
        node("If", "c", "z", **sides),
        node("TopK", "z,two", "y,i"),
    ]
    weights = {
        "then": normal(3, 4),
        "else": normal(3, 4, seed=1),
        "zero": np.float32(0),
        "two": np.array([2]),
    }
    cpu, gpu = (trainer_on(name, model(nodes, weights), loss="mse") for name in ("cpu", "cuda"))
    for sign in 1, 1, 1, -1, 1, -1, -1, -1, 1:
        batch = {"x": sign * abs(normal(5, 3)), "labels": normal(5, 2)}
        assert gpu.step(batch) == pytest.approx(cpu.step(batch), rel=1e-5)
    assert_states_close(gpu, cpu)


def test_weights_that_the_host_writes_reach_the_gpu():
    cpu, gpu = trainer_on("cpu"), trainer_on("cuda")
    for turn in range(6):
        for trainer in cpu, gpu:
            if turn == 3:
                trainer.model.state["fc.bias"] = normal(3)
            if turn == 4:
                trainer.reset()
            trainer.step(BATCH)
    assert_states_close(gpu, cpu)


def test_arrays_on_the_gpu_are_taken_by_any_device():
    turned = np.asfortranarray(BATCH["x"])
    for device in "cuda", "cpu":
        given, expected = trainer_on(device), trainer_on(device)
        for x in BATCH["x"], BATCH["x"], turned, BATCH["x"].astype(np.float64):
            batch = {"x": OnGpu(x), "labels": OnGpu(BATCH["labels"])}
            assert given.step(batch) == expected.step(BATCH)
        assert given.evaluate(batch) == expected.evaluate(BATCH)


def test_a_batch_from_a_side_stream_is_waited_for():
    batch = {name: OnGpu(array, late=True) for name, array in BATCH.items()}
    assert trainer_on("cuda").step(batch) == trainer_on("cuda").step(BATCH)


@pytest.mark.parametrize("skipped", ["join", "lanes", "split-k"])
def test_what_can_be_switched_off(skipped, monkeypatch):
    source = fresh_mlp(1024, *[40] * 6, 3)
    batch = {"x": normal(6, 1024), "labels": np.arange(6) % 3}

    def train():
        trainer = trainer_on("cuda", source, optimizer=og.SGD(0.1, momentum=0.5))
        steps = partial(list, map(trainer.step, [batch] * 4))
        return trainer, counted(
            steps, "nodes", "longest chains", "biases"
        ) if IS_STAND_IN else steps()

    usual, (nodes, chain, biases, *_) = train()
    monkeypatch.setenv("ONNXGRAD_SKIP", skipped)
    plain, counts = train()
    assert_states_close(plain, usual, 1e-5)
    if IS_STAND_IN:
        assert biases > 0
        assert {
            "join": counts[0] > nodes,
            "lanes": counts[1] > chain,
            "split-k": counts[0] < nodes,
        }[skipped]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.02)])
@pytest.mark.parametrize(
    ("first", "second", "joined"),
    [("bias", "h", 1), ("h", "bias", 1), ("h", "h", 0), ("bias", "bias", 0), ("column", "h", 0)],
)
def test_a_product_adds_its_bias_and_residual_itself(first, second, joined, precision, tolerance):
    nodes = [node("MatMul", "x,u", "h"), node("MatMul", "h,v", "p"), node("Add", f"p,{first}", "q")]
    nodes += [node("Add", f"{second},q", "r"), node("MatMul", "r,w")]
    weights = {name: normal(8, 8, seed=i) / 3 for i, name in enumerate("uvw")}
    source = model(nodes, weights | {"bias": normal(8), "column": normal(8, 1)})
    batch = {"x": normal(8, 8, seed=4), "labels": normal(8, 8, seed=5)}
    cpu, gpu = (
        trainer_on(name, source, loss="mse", precision=precision) for name in ("cpu", "cuda")
    )
    found = gpu.gradients(batch)
    for name, expected in cpu.gradients(batch).items():
        assert_close(found[name], expected, tolerance)
    if IS_STAND_IN:
        assert counted(lambda: gpu.evaluate(batch), "biases", "residuals") == [joined] * 2


def test_a_batched_product_of_over_65535_matrices():
    source = model([node("MatMul", "x,z")], inputs={"x": None, "z": None})
    inputs = {"x": normal(70000, 8, 16), "z": normal(70000, 16, 8)}
    assert_close(og.load(source, device="cuda").run(inputs)["y"], inputs["x"] @ inputs["z"])


def test_narrow_state_rounds_as_on_the_cpu():
    options = {
        "weights": "bf16",
        "optimizer_state": "bf16",
        "optimizer": og.SGD(0.01, momentum=0.5),
    }
    cpu, gpu = (trainer_on(name, linear(40, 50), **options) for name in ("cpu", "cuda"))
    for trainer in [cpu, gpu] * 3:
        trainer.step({"x": normal(8, 40), "labels": np.arange(8)})
    assert (gpu.model.state["w"] == cpu.model.state["w"]).mean() > 0.99
    assert (gpu.model.state["w"] != og.load(linear(40, 50)).state["w"]).mean() > 0.5


@only_stand_in
def test_arrays_on_the_gpu_are_not_copied():
    trainer, batch = trainer_on("cuda"), {name: OnGpu(array) for name, array in BATCH.items()}
    trainer.step(batch)
    assert max(counted(lambda: trainer.step(batch), "uploaded", "downloaded")) < 256
    assert count("waiting") == 0


def test_arrays_that_move_about_on_the_gpu_still_replay_a_graph():
    given, expected = trainer_on("cuda"), trainer_on("cuda")
    for seed in range(5):
        batch = images(12, seed)
        lent = {"x": OnGpu(batch["x"]), "labels": batch["labels"]}
        before = IS_STAND_IN and count("launches")
        assert given.step(lent) == expected.step(batch)
        assert not IS_STAND_IN or seed < 3 or count("launches") == before


def test_models_train_in_threads_of_their_own():
    def train(_):
        trainer = trainer_on("cuda")
        return [trainer.step(BATCH) for _ in range(8)]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(train, range(6))) == [train(0)] * 6


@only_stand_in
def test_a_model_gives_all_its_memory_back():
    gc.collect()
    before = count("used")
    trainer_on("cuda").fit(BATCH, epochs=3, progress=False)
    assert count("used") <= before


def test_tf32_is_used_only_on_request():
    source = model(
        [node("MatMul", "x,w", "y"), node("Conv", "image,kernel", "z")],
        {"w": normal(64, 64), "kernel": normal(32, 32, 3, 3)},
        inputs={"x": None, "image": None},
        outputs={"y": None, "z": None},
    )
    inputs = {"x": normal(64, 64), "image": normal(2, 32, 8, 8)}
    exact = og.load(source, device="cpu").run(inputs)
    plain, rough = (og.load(source, device="cuda", tf32=tf32).run(inputs) for tf32 in (False, True))
    for name, value in exact.items():
        assert_close(plain[name], value, 1e-5)
        assert 2e-5 < abs(rough[name] - value).max() / abs(value).max() < 2e-3


@pytest.mark.parametrize(
    ("precision", "routine", "tolerance"),
    [("fp8", "fp8 products", 0.1), ("bf16", "attentions", 0.03)],
)
def test_narrow_work_goes_to_the_libraries_that_have_it(precision, routine, tolerance, monkeypatch):
    nodes = [node("MatMul", f"x,w{name}", name) for name in "qkv"]
    nodes += [node("Transpose", "k", "t", perm=[0, 1, 3, 2]), node("MatMul", "q,t", "s")]
    nodes += [node("Softmax", "s", "p"), node("MatMul", "p,v", "a"), node("MatMul", "a,w")]
    source = model(
        nodes, {f"w{name}": normal(16, 16, seed=i) / 6 for i, name in enumerate([*"qkv", ""])}
    )
    batch = {"x": normal(2, 2, 8, 16), "labels": normal(2, 2, 8, 16, seed=1)}
    expected = trainer_on("cpu", source, loss="mse", precision=precision).gradients(batch)
    for words in "", "no_libraries":
        monkeypatch.setenv("STAND_IN", words)
        before = IS_STAND_IN and count(routine)
        for name, found in (
            trainer_on("cuda", source, loss="mse", precision=precision).gradients(batch).items()
        ):
            assert_close(found, expected[name], tolerance)
        assert not IS_STAND_IN or (count(routine) > before) == (not words)


def test_a_large_narrow_convolution_is_rounded_once():
    source = model([node("Conv", "x,w", pads=[1] * 4)], {"w": normal(32, 32, 3, 3) / 17})
    batch = {"x": normal(2, 32, 16, 16), "labels": normal(2, 32, 16, 16, seed=1)}
    cpu, gpu = (
        trainer_on(name, source, loss="mse", precision="bf16").gradients(batch)
        for name in ("cpu", "cuda")
    )
    assert_close(gpu["w"], cpu["w"], 2**-8)


@only_stand_in
def test_all_works_where_the_libraries_refuse(monkeypatch):
    monkeypatch.setenv("STAND_IN", "no_libraries")
    nodes = [
        node("Conv", "x,a", "h", pads=[1, 0, 1, 1]),
        node("Conv", "h,b", strides=[2, 1], group=2),
    ]
    source = model(nodes, {"a": normal(6, 2, 3, 3), "b": normal(4, 3, 2, 3)})
    batch = {"x": BATCH["x"], "labels": normal(12, 4, 3, 3)}
    cpu, gpu = (trainer_on(name, source, loss="mse").gradients(batch) for name in ("cpu", "cuda"))
    for name, value in cpu.items():
        assert_close(gpu[name], value)


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_cnn(), "model.onnx")
    np.savez("train.npz", **images(60))
    done = call(
        "train model.onnx --data train.npz --device cuda --tf32 --epochs 9 --batch-size 12 "
        "--lr 0.01 --report run.html -o tuned.onnx"
    )
    assert "tensors on cuda\n" in done.stderr
    found = json.loads(call("eval tuned.onnx --data train.npz --device cpu --json").stdout)
    assert found["accuracy"] == 1
    assert "Conv" in call("bench model.onnx --data train.npz --device cuda").stdout


@only_stand_in
def test_kernels_come_from_disk_unless_they_are_damaged(tmp_path):
    run = "og.load(model([node('Neg', 'x')])).run({'x': ones(1)})['y']"
    code = f"print({run}, min(count('compiled'), 1))"
    assert in_new_process(code, ONNXGRAD_CACHE=str(tmp_path)) == "[-1.] 1\n"
    assert in_new_process(code, ONNXGRAD_CACHE=str(tmp_path)) == "[-1.] 0\n"
    kept = next(tmp_path.iterdir())
    os.truncate(kept, 200)
    assert in_new_process(code, ONNXGRAD_CACHE=str(tmp_path)) == "[-1.] 1\n"
    assert in_new_process(code, ONNXGRAD_CACHE=str(kept)) == "[-1.] 1\n"


def test_nvrtc_from_a_python_package(tmp_path):
    """Version 13.0 cannot find its builtins there by itself."""
    found = list(Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib/libnvrtc.so.*"))
    if not found:
        pytest.skip("PyTorch has not brought one")
    code = """
import ctypes
ctypes.CDLL(os.environ["NVRTC"])
loaded = og.load(model([node("Neg", "x")]), device="cuda")
print(*{line.split()[-1] for line in open("/proc/self/maps") if "nvrtc-builtins" in line})
assert loaded.run({"x": ones(1)})["y"] == -1
"""
    loaded = in_new_process(code, NVRTC=str(found[0]), ONNXGRAD_CACHE=str(tmp_path))
    assert Path(loaded.strip()).parent == found[0].parent


@only_stand_in
@pytest.mark.parametrize(
    ("words", "device", "message"),
    [
        ("no_gpu", "cuda", "finds no GPU"),
        ("old_gpu", "cuda", "Stand-in is too old"),
        ("old_driver", "cuda", "driver is for CUDA 11"),
        ("", "cuda:4", "the last GPU is cuda:3"),
        ("", "cuda:", 'the devices are "cpu", "cuda"'),
        ("", "gpu", 'the devices are "cpu", "cuda"'),
    ],
)
def test_a_gpu_that_is_not_there(words, device, message, monkeypatch):
    monkeypatch.setenv("STAND_IN", words)
    with pytest.raises(og.Error, match=f'"{device}" is not available: .*{message}'):
        og.load(linear(), device=device)


@only_stand_in
def test_no_driver(tmp_path):
    others = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    load = [sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"]
    if subprocess.run(load, env=others, capture_output=True).returncode == 0:
        pytest.skip("this machine has a driver")
    onnx.save(linear(), tmp_path / "model.onnx")
    line = [
        build_folder() / "onnxgrad",
        "eval",
        "model.onnx",
        "--data",
        "model.onnx",
        "--device",
        "cuda",
    ]
    done = subprocess.run(line, env=others, cwd=tmp_path, capture_output=True, text=True)
    assert "NVIDIA's driver is not installed" in done.stderr


@only_stand_in
def test_too_little_memory_loses_nothing(monkeypatch):
    trainer, unharmed = trainer_on("cuda"), trainer_on("cuda")
    for each in trainer, unharmed:
        each.step(BATCH)
    monkeypatch.setenv("STAND_IN", "small")
    with pytest.raises(og.Error, match=r"out of memory on Stand-in: cannot allocate \d+ MiB"):
        trainer.step(images(120000))
    assert trainer.step(BATCH) == unharmed.step(BATCH)


@only_stand_in
@pytest.mark.parametrize("words", ["", "one_gpu"])
def test_replicas_exchange_through_nccl_unless_they_share_a_gpu(words, tmp_path):
    code = """
import os
import replica_cases as cases
for shard in False, True:
    options = {"optimizer": og.SGD(0.1, momentum=0.5), "clip_norm": 0.5}
    ours, alone = cases.trainer_for(shard=shard, **options), og.Trainer(cases.network(), **options)
    for trainer in ours, alone:
        trainer.fit(cases.DATA, epochs=2, batch_size=23, progress=False)
    for name, value in alone.model.state.items():
        assert_close(ours.model.state[name], value)
    label = cases.error_of(lambda: ours.step({"x": images(1)["x"], "labels": [7 * cases.RANK]}))
    assert "label 7" in label
# What two ranks print is mixed in any order, so each writes a file.
open(f"{os.environ['SUMS']}/{cases.RANK}", "w").write(str(count("sums")))
"""
    in_new_process(code, [*MPIRUN.split(), "-n", "2"], STAND_IN=words, SUMS=str(tmp_path))
    assert [int((tmp_path / rank).read_text()) > 0 for rank in "01"] == [not words] * 2
