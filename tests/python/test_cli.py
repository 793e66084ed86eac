"""The onnxgrad command, which must be on the PATH."""

import json
import signal
import subprocess

import numpy as np
import onnx
import pytest
from support import assert_close, call, images, model, node, normal, reference, small_cnn

import onnxgrad as og

TRAIN = "train model.onnx --data train.npz -o t.onnx"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_cnn(), "model.onnx")
    np.savez("train.npz", **images(200))
    np.savez_compressed("test.npz", **images(60, seed=1))


def test_train_eval_and_run_agree_with_onnx_runtime():
    done = call(
        "train model.onnx --data train.npz --validation test.npz --epochs 6 --lr 1e-2 -o t.onnx"
    )
    assert done.stderr.count("loss: cross_entropy") == 1
    assert "epoch 6/6" in done.stderr
    test = images(60, seed=1)
    logits = reference("t.onnx", {"x": test["x"]})[0]
    accuracy = np.mean(logits.argmax(1) == test["labels"])
    assert accuracy > 0.9
    assert json.loads(call("eval t.onnx --data test.npz --json").stdout)["accuracy"] == accuracy
    call("run t.onnx --data test.npz -o out.npz")
    assert_close(np.load("out.npz")["y"], logits)


def test_the_flags_of_a_whole_run_match_python_s_arguments():
    np.savez("both.npz", **images(40), targets=normal(40, 5))
    line = (
        "train model.onnx --data both.npz -o t.onnx --classes 5 --lora-rank 2 --lora-alpha 3 "
        "--optimizer sgd --lr 0.1 --momentum 0.9 --optimizer-option nesterov --schedule linear "
        "--warmup 1 --final-lr 0.01 --group fc.* lr=0.2,weight_decay=0.1 --accumulate 2 "
        "--clip-norm 1 --memory-limit 4.5MiB --batch-size 8 --loss cross_entropy --delta 0.5 "
        "--loss 0.5*huber,labels=targets --checkpoint run.safetensors --epochs"
    )
    call(f"{line} 2")
    loaded = og.load("model.onnx")
    loaded.replace_head(5)
    groups = {"fc.*": {"lr": 0.2, "weight_decay": 0.1}}
    trainer = og.Trainer(
        loaded,
        loss=[(1, "cross_entropy"), (0.5, og.Huber(delta=0.5, labels="targets"))],
        optimizer=og.SGD(og.Linear(0.1, None, 1, 0.01), momentum=0.9, nesterov=True, groups=groups),
        lora=og.LoRA(2, alpha=3),
        accumulate=2,
        clip_norm=1,
    )
    trainer.fit("both.npz", epochs=2, batch_size=8, progress=False)
    trainer.export("python.onnx")
    assert onnx.load("python.onnx") == onnx.load("t.onnx")
    resumed = call(f"{line} 3 --resume").stderr
    assert ("epoch 2/3" in resumed, "epoch 3/3" in resumed) == (False, True)
    assert "needs at least" in call(f"{TRAIN} --memory-limit 1", 1).stderr
    assert "must be a size" in call(f"{TRAIN} --memory-limit -5", 2).stderr
    assert "KEY=VALUE" in call(f"{TRAIN} --group fc.* weight_decay", 2).stderr
    assert "a file of its own" in call(f"{TRAIN} --checkpoint model.onnx", 1).stderr
    assert "--checkpoint" in call(f"{TRAIN} --resume", 2).stderr


def test_inspect():
    found = json.loads(call("inspect model.onnx --json").stdout)
    assert found["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 2, 6, 6]}]
    assert [entry["name"] for entry in found["statistics"]] == ["bn.mean", "bn.variance"]
    assert "conv.weight: float32 [8, 2, 3, 3]" in call("inspect model.onnx").stdout
    assert call("inspect model.onnx --dot").stdout.count("->") == 15
    onnx.save(model([node("Frob", "x")]), "odd.onnx")
    assert 'Frob (at "y")' in call("inspect odd.onnx").stdout


def test_inspect_names_only_the_nodes_in_the_way():
    def obstacles(*nodes):
        source = model(nodes, {"w": normal(3, 3)}, outputs={"y": None, "extra": None})
        onnx.save(source, "some.onnx")
        found = json.loads(call("inspect some.onnx --json").stdout)
        assert found["trainable"] == (not found["obstacles"])
        return found["obstacles"]

    assert obstacles(node("MatMul", "x,w"), node("Frob", "x", "extra")) == []
    [found] = obstacles(node("MatMul", "x,w", "extra"), node("Frob", "extra", name="odd"))
    assert '"odd"' in found
    [found] = obstacles(node("Relu", "x"), node("Neg", "x", "extra"))
    assert "nothing to train" in found


def test_a_copy_is_pointed_out_and_tied():
    table = normal(4, 3)
    nodes = [node("Gather", "table,x", "rows"), node("MatMul", "rows,copy")]
    weights = {"table": table, "copy": table.T.copy()}
    onnx.save(model(nodes, weights, inputs={"x": (np.int64, [None])}), "model.onnx")
    np.savez("train.npz", x=[0, 1, 2], labels=[1, 2, 3])
    assert '"copy" is a copy of "table"' in call("inspect model.onnx").stdout
    call(f"{TRAIN} --tie table copy")
    assert [each.name for each in onnx.load("t.onnx").graph.initializer] == ["table"]


def test_bench(tmp_path):
    found = json.loads(call("bench model.onnx --data test.npz --json --profile trace.json").stdout)
    assert min(found["step_ms"], found["first_step_s"], found["peak_mib"]) > 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    conv = next(event for event in events if event["name"].startswith("Conv "))
    assert conv["args"]["flops"] == 2 * (60 * 6 * 6 * 8) * (2 * 3 * 3)
    assert any(event["name"].startswith("ConvWeightGrad") for event in events)


def test_arrays_as_other_machines_write_them():
    test = images(60, seed=1)
    x = np.asfortranarray(test["x"].astype(">f8"))
    np.savez("odd.npz", x=x, labels=test["labels"].astype(">u2"), note="hello", extra=[1, 2])
    expected = call("eval model.onnx --data test.npz").stdout
    assert call("eval model.onnx --data odd.npz").stdout == expected


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "subcommand"),
        ("train model.onnx --data train.npz", 2, "--output"),
        ("train model.onnx --data train.npz -o t.onnx --loss nope", 2, 'no loss "nope"'),
        ("train model.onnx --data train.npz -o t.onnx --lr -1", 2, "lr must be"),
        ("train gone.onnx --data train.npz -o t.onnx", 1, "gone.onnx: cannot open"),
        ("train train.npz --data train.npz -o t.onnx", 1, "train.npz: it is an .npz file, not an"),
        ("train model.onnx --data model.onnx -o t.onnx", 1, "model.onnx: it is not an .npz"),
        ("train model.onnx --data train.npz -o gone/t.onnx", 1, "gone/t.onnx: cannot write"),
        ("train model.onnx --data train.npz -o train.npz", 1, "would replace the data"),
        ("train model.onnx --data train.npz -o t.onnx --labels y", 1, '"y", are missing'),
        ("train model.onnx --data train.npz -o t.onnx --lr 1e30", 1, "loss is not finite"),
        ("eval model.onnx --data test.npz --device cuda:99", 1, '"cuda:99" is not available'),
    ],
)
def test_failures(line, status, message, tmp_path):
    assert message in call(line, status).stderr
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("name", ["model.onnx", "test.npz"])
def test_damaged_files_never_crash(name, tmp_path):
    np.savez("test.npz", **images(2))
    whole, generator = (tmp_path / name).read_bytes(), np.random.default_rng(0)
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[generator.integers(len(whole))] ^= 1 << generator.integers(8)
        (tmp_path / name).write_bytes(damaged)
        line = "onnxgrad train model.onnx --data test.npz -o t.onnx -q"
        done = subprocess.run(line.split(), capture_output=True)
        assert done.returncode == 0 or done.stderr.startswith(b"error: "), done.stderr


def test_ctrl_c(tmp_path):
    line = "onnxgrad train model.onnx --data train.npz --epochs 100000000 -o t.onnx"
    with subprocess.Popen(line.split(), stderr=subprocess.PIPE) as process:
        next(each for each in process.stderr if each.startswith(b"epoch"))
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 130
    assert [path.name for path in tmp_path.glob("t.*")] == ["t.checkpoint.safetensors"]


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
def test_precisions(precision):
    done = call(f"{TRAIN} --epochs 4 --lr 1e-2 --precision {precision} --conv algorithm=direct")
    for shown in (done.stdout, done.stderr):
        assert ("loss_scale" in shown and "skipped_steps" in shown) == (precision == "fp16")
    assert json.loads(call("eval t.onnx --data test.npz --json").stdout)["accuracy"] > 0.9


def test_loss_scale_flags():
    def scale(flags):
        return json.loads(call(f"{TRAIN} --batch-size 64 --precision fp16 --json {flags}").stdout)[
            "loss_scale"
        ]

    assert scale("--loss-scale 64") == 64
    assert scale("--loss-scale-initial 3 --loss-scale-period 2 --loss-scale-track a f") == 12
    assert scale("--loss-scale auto --loss-scale-edge 0 --loss-scale-threshold 0.5") == 1 / 16


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--precision int4", "no precision"),
        ("--loss-scale big", "a number or auto"),
        ("--loss-scale 8 --loss-scale-period 2", "option of the automatic scale"),
        ("--loss-scale-edge 2", "edge must be"),
        ("--conv algorithm=fft", '"auto" or "direct"'),
    ],
)
def test_bad_precision_flags(flags, message):
    assert message in call(f"{TRAIN} {flags}", 2).stderr


def test_inspect_sums_up_a_large_model_in_one_screen():
    nodes = [node("MatMul", f"h{i},layer.{i}.weight", f"h{i + 1}") for i in range(300)]
    weights = {f"layer.{i}.weight": normal(4, 4) + i for i in range(300)}
    onnx.save(
        model(nodes, weights, inputs={"h0": ["n", 4]}, outputs={"h300": ["n", 4]}), "deep.onnx"
    )
    summary = call("inspect deep.onnx").stdout
    assert len(summary.splitlines()) <= 24
    assert "4800 numbers in 300 tensors" in summary
    assert "layer.*.weight: float32 [4, 4] (300 times)" in summary
    assert "layer.299.weight" in call("inspect deep.onnx --all").stdout


def test_each_optimizer_of_python_is_one_of_the_command():
    for kind in og.Optimizer.__subclasses__():
        call(f"{TRAIN} --optimizer {kind.__name__.lower()} --lr 0.01 --weight-decay 0.1")
