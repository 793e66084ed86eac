"""Saving, restoring and resuming."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import released_runs
import safetensors.numpy
from support import (
    assert_close,
    assert_same_state,
    constant,
    images,
    linear,
    model,
    node,
    normal,
    small_cnn,
)

import onnxgrad as og

RELEASED = Path(__file__).parent / "checkpoints"
PATH = "run.safetensors"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def new_trainer(**changes):
    options = {
        "optimizer": og.AdamW(og.Cosine(0.01, 12, warmup=2)),
        "precision": "fp16",
        "accumulate": 2,
        "seed": 3,
    }
    return og.Trainer(og.load(small_cnn()), **options | changes)


def take_steps(trainer, numbers):
    return [trainer.step(images(6, seed=number)) for number in numbers]


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"lora": og.LoRA(2)},
        {"optimizer": og.Muon(), "accumulate": 1},
        {"optimizer": og.Adadelta(), "precision": "fp32"},
    ],
)
def test_going_on_from_a_checkpoint_gives_the_same_bits(changes, is_used):
    first, second = new_trainer(**changes), new_trainer(**changes, seed=4)
    take_steps(first, range(5))
    first.save(PATH)
    take_steps(second, range(3 * is_used))
    second.restore(PATH)
    assert take_steps(second, range(5, 10)) == take_steps(first, range(5, 10))
    assert_same_state(second.model.state, first.model.state)
    assert (second.steps, second.lr, second.loss_scale) == (first.steps, first.lr, first.loss_scale)


def test_safetensors_opens_it_and_a_chosen_rate_is_kept():
    trainer, other = new_trainer(), new_trainer()
    take_steps(trainer, range(2))
    trainer.lr = 0.125
    trainer.save(PATH)
    found = safetensors.numpy.load_file(PATH)
    assert_same_state({name: found[name] for name in trainer.model.state}, trainer.model.state)
    assert found["onnxgrad/steps"] == 1
    assert found["onnxgrad/optimizer/conv.weight/m"].shape == (8, 2, 3, 3)
    other.restore(PATH)
    assert other.lr == 0.125


class Stop(Exception):
    pass


class Batches(list):
    """Ends a run when it is asked for one batch too many."""

    left = -1

    def __iter__(self):
        for batch in super().__iter__():
            self.left -= 1
            if self.left == -1:
                raise Stop
            yield batch


def fit(trainer, stop_after=-1, **options):
    data = Batches(images(6, seed=number) for number in range(5))
    data.left = stop_after
    return trainer.fit(
        data,
        epochs=4,
        validation=images(9, seed=7),
        keep_best=True,
        progress=False,
        checkpoint=PATH,
        **options,
    )


@pytest.mark.parametrize("stop_after", [0, 3, 5, 11])
def test_fit_goes_on_where_it_stopped(stop_after):
    whole, stopped, resumed = (new_trainer(optimizer=og.AdamW(og.Cosine(0.5))) for _ in range(3))
    history = fit(whole)
    with pytest.raises(Stop):
        fit(stopped, stop_after)
    assert fit(resumed, resume=True) == history
    assert_same_state(resumed.model.state, whole.model.state)


def test_validation_that_is_new_at_a_resume_is_not_compared_with_training():
    options = {"checkpoint": PATH, "resume": True, "progress": False, "patience": 1}
    new_trainer().fit(images(30), epochs=2, batch_size=3, **options)
    unlike = {**images(9), "labels": (images(9)["labels"] + 1) % 3}
    trainer = new_trainer()
    history = trainer.fit(images(30), epochs=4, validation=unlike, keep_best=True, **options)
    assert len(history) == 4
    assert trainer.evaluate(unlike, batch_size=3)["loss"] == min(
        each["val_loss"] for each in history[2:]
    )


def test_a_run_that_diverges_does_not_replace_a_checkpoint():
    source = model([node("MatMul", "x,w", "a"), node("Exp", "a")], {"w": abs(normal(2, 2))})
    data = [
        {"x": np.full((1, 2), x, np.float32), "labels": [[5.0, 5.0]]} for x in (1, 1, 1, 1, 1e4)
    ]
    with pytest.raises(og.Error, match="loss is not finite"):
        og.Trainer(og.load(source)).fit(data, checkpoint=PATH, checkpoint_every=3, progress=False)
    assert safetensors.numpy.load_file(PATH)["onnxgrad/steps"] == 3


@pytest.mark.parametrize("name", released_runs.RUNS)
def test_a_released_checkpoint_goes_on_as_it_would_have(name):
    shutil.copy(RELEASED / f"{name}.safetensors", PATH)
    expected = safetensors.numpy.load_file(RELEASED / "outputs.safetensors")[name]
    # The second time, it is a checkpoint that this release has saved from the old one.
    released_runs.fit(name, checkpoint=PATH, resume=True, on_epoch=released_runs.stop)
    trainer, found = released_runs.fit(name, checkpoint=PATH, resume=True)
    assert (trainer.steps, trainer.lr) == (24, 1e-3)
    assert_close(found, expected, 1e-4)


@pytest.mark.parametrize(
    ("stop_at", "epochs", "new_steps"), [(3, 2, 10), (7, 2, 5), (10, 2, 10), (10, 3, 5)]
)
def test_resuming_with_other_data_skips_none_of_it(stop_at, epochs, new_steps):
    data = images(30)
    order = np.arange(30)
    options = {"batch_size": 6, "checkpoint": PATH, "progress": False}
    first, second = (og.Trainer(og.load(small_cnn())) for _ in range(2))
    # A label that is out of range ends the first run, wherever the shuffle puts it.
    first.fit(data, epochs=stop_at // 5, **options) if stop_at >= 5 else None
    if stop_at % 5:
        with pytest.raises(og.Error, match="out of range"):
            bad = {**data, "labels": np.where(order == 20, 9, data["labels"])}
            first.fit(bad, epochs=2, resume=True, **options)
    second.fit(images(30, seed=1), epochs=epochs, resume=True, **options)
    assert first.steps > 0
    assert second.steps - first.steps == new_steps


def test_each_released_format_opens_whole():
    """Each was written by `fit(new_trainer(), stop_after=8)`."""
    whole = new_trainer()
    history = fit(whole)
    for path in [RELEASED / "format1.safetensors"]:
        trainer = new_trainer()
        trainer.restore(path)
        trainer.save(PATH)
        assert_same_state(
            *(dict(sorted(safetensors.numpy.load_file(p).items())) for p in (PATH, path))
        )
        # It was trained in float16, and perhaps on another instruction set.
        assert_close(
            [each["loss"] for each in fit(trainer)], [each["loss"] for each in history], 1e-2
        )
        assert (trainer.steps, trainer.loss_scale) == (whole.steps, whole.loss_scale)


def test_damage_is_refused_and_changes_nothing():
    trainer, same = new_trainer(), new_trainer()
    whole = (RELEASED / "format1.safetensors").read_bytes()
    generator = random.Random(0)
    damaged = [
        b"",
        b"not a checkpoint",
        whole[:100],
        whole[:-1],
        whole.replace(b'checkpoint":"1', b'checkpoint":"9'),
    ]
    for place in generator.sample(range(len(whole)), 200):
        damaged.append(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
    for contents in damaged:
        Path(PATH).write_bytes(contents)
        with pytest.raises(og.Error, match=PATH):
            trainer.restore(PATH)
    assert take_steps(trainer, range(4)) == take_steps(same, range(4))


def test_a_checkpoint_of_something_else_is_refused():
    def on(source, **options):
        return og.Trainer(og.load(source), **options)

    saved = on(linear(tail="Relu"), accumulate=2)
    saved.step({"x": normal(1, 3), "labels": [0]})
    saved.save(PATH)
    for trainer, message in [
        (on(small_cnn()), 'another model: it lacks "conv.weight"'),
        (
            on(linear(classes=5, tail="Relu")),
            r'its "w" is float32 \[3, 4\], and not float32 \[3, 5\]',
        ),
        (on(linear(tail="Tanh")), "another model, with other operators"),
        (on(linear(tail="Relu"), frozen=["b"]), "trained other weights"),
        (on(linear(tail="Relu"), optimizer="sgd"), "the optimizer adamw, but this one has sgd"),
        (on(linear(tail="Relu")), "part way through 2 micro-batches"),
    ]:
        with pytest.raises(og.Error, match=f"{PATH}: .*{message}"):
            trainer.restore(PATH)
    new_trainer(lora=og.LoRA(alpha=4)).save(PATH)
    with pytest.raises(og.Error, match="an alpha of 4, but the model's have 16"):
        new_trainer(lora=og.LoRA()).restore(PATH)
    safetensors.numpy.save_file({"w": normal(3, 4)}, PATH)
    with pytest.raises(og.Error, match="not a checkpoint"):
        saved.restore(PATH)


TRAIN = (
    "onnxgrad train model.onnx --data data.safetensors -o out.onnx -q --batch-size 4 "
    "--accumulate 2 --schedule cosine --warmup 5 --precision fp16 "
    f"--checkpoint {PATH} --resume --epochs"
).split()


@pytest.fixture
def files():
    nodes = [node("MatMul", "x,w", "a"), node("Dropout", "a,ratio", "b"), node("MatMul", "b,u")]
    weights = {"w": normal(256, 256) / 16, "u": normal(256, 4) / 16, "ratio": np.float32(0.2)}
    onnx.save(
        model(nodes, weights, inputs={"x": ["n", 256]}, outputs={"y": ["n", 4]}), "model.onnx"
    )
    safetensors.numpy.save_file(
        {"x": normal(902, 256), "labels": np.arange(902) % 4}, "data.safetensors"
    )


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None


def saves():
    return os.stat(PATH).st_mtime_ns if os.path.exists(PATH) else 0


def test_fifty_kills_change_no_bit(files):
    def is_saving():
        return any(Path().glob(f"{PATH}.{process.pid}-[1-9]*.tmp"))

    command, generator, while_saving = (
        [*TRAIN, "60", "--checkpoint-every", "1"],
        random.Random(0),
        0,
    )
    subprocess.run([*TRAIN, "60"], check=True, capture_output=True)
    expected = Path("out.onnx").read_bytes()
    for name in (PATH, "out.onnx"):
        os.remove(name)
    for kill in range(50):
        before, process = saves(), subprocess.Popen(command)
        if kill % 5 != 0:
            wait_for(lambda before=before: saves() != before, process)
        wait_for(is_saving, process) if kill % 2 else time.sleep(generator.uniform(0, 0.005))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        while_saving += is_saving()
    subprocess.run([*TRAIN, "60"], check=True, capture_output=True)
    assert Path("out.onnx").read_bytes() == expected
    assert while_saving > 0
    assert not any(Path().glob(f"{PATH}*.tmp"))


IN_PYTHON = [
    sys.executable,
    "-c",
    "import onnxgrad as og; og.Trainer(og.load('model.onnx')).fit('data.safetensors', "
    f"batch_size=4, epochs=10**6, checkpoint='{PATH}', progress=False)",
]


@pytest.mark.parametrize(
    ("command", "number", "status"),
    [
        ([*TRAIN, "1000000"], signal.SIGINT, 130),
        ([*TRAIN, "1000000"], signal.SIGTERM, 130),
        (IN_PYTHON, signal.SIGINT, -signal.SIGINT),
        (IN_PYTHON, signal.SIGTERM, 143),
    ],
)
def test_a_signal_saves(files, command, number, status):
    process = subprocess.Popen(
        command,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for(saves, process)
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    os.remove(PATH)
    for each in (number, signal.SIGCONT):
        process.send_signal(each)
    assert process.wait() == status
    assert safetensors.numpy.load_file(PATH)["onnxgrad/steps"] > 0


def test_a_full_disk_leaves_the_last_checkpoint(files):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    subprocess.run([*TRAIN, "1"], check=True, capture_output=True)
    shutil.copy(PATH, "copy")
    done = subprocess.run([*TRAIN, "2"], capture_output=True, text=True, preexec_fn=limit)
    assert done.returncode == 1
    assert f"{PATH}: cannot write the file" in done.stderr
    assert Path(PATH).read_bytes() == Path("copy").read_bytes()
    assert not any(Path().glob("*.tmp"))


def with_gain(name, **options):
    """The name decides whether the gain is a parameter, as the release might."""
    nodes = [constant(name, normal(3)), node("MatMul", "x,w", "a"), node("Mul", f"a,{name}")]
    loaded = og.load(model(nodes, {"w": np.eye(3, dtype=np.float32)}))
    return loaded, og.Trainer(loaded, loss=og.Output("y"), optimizer=og.AdamW(0.1), **options)


@pytest.mark.parametrize("frozen", [[], ["gain.w_0"]])
def test_a_file_whose_writer_left_a_constant_node_out(frozen):
    batch = {"x": normal(2, 3)}
    old_model, old = with_gain("gain")
    old.step(batch)
    old.save(PATH)
    new_model, new = with_gain("gain.w_0", frozen=frozen)
    for _ in range(2):
        new.restore(PATH)
        new.step(batch)
    old.step(batch)
    old.save("old.safetensors")
    new.save("new.safetensors")
    assert Path("new.safetensors").read_bytes() == Path("old.safetensors").read_bytes()
    assert_close(new_model.parameters["w"], old_model.parameters["w"])
    with pytest.raises(og.Error, match=r'lacks "gain\.w_0"'):
        with_gain("gain.w_0", trainable=["w", "gain.w_0"])[1].restore(PATH)
    later = og.Trainer(new_model, loss=og.Output("y"), optimizer=og.AdamW(0.1))
    later.step(batch)
    with pytest.raises(og.Error, match=r'lacks "gain\.w_0"'):
        later.restore(PATH)


def test_a_file_whose_writer_trained_another_constant():
    batch = {"x": normal(2, 3)}
    old_model, old = with_gain("gain", trainable=["*", "gain"])
    old.step(batch)
    old.save(PATH)
    new_model, new = with_gain("gain")
    new.step(batch)
    new.restore(PATH)
    for trainer in (old, new):
        trainer.step(batch)
    assert new_model.to_bytes() == old_model.to_bytes()
    assert list(new_model.parameters) == ["w"]
    old.save("old.safetensors")
    new.save(PATH)
    assert Path(PATH).read_bytes() == Path("old.safetensors").read_bytes()


@pytest.mark.parametrize("frozen", [["gain"], []])
def test_a_refused_file_adopts_no_constant(frozen):
    with_gain("gain", trainable=["gain"])[1].save(PATH)
    loaded, trainer = with_gain("gain", frozen=frozen)
    with pytest.raises(og.Error, match="trained other weights"):
        trainer.restore(PATH)
    trainer.step({"x": normal(2, 3)})
    assert list(loaded.parameters) == list(trainer.trainable) == ["w"]
