"""Steps, epochs, modes and exports."""

import os
import signal
import threading

import numpy as np
import onnx
import pytest
from support import (
    assert_close,
    assert_same_state,
    images,
    ints,
    linear,
    model,
    node,
    normal,
    ones,
    reference,
    small_cnn,
)

import onnxgrad as og


def trained(source, steps=3, **options):
    trainer = og.Trainer(og.load(source), **options)
    for step in range(steps):
        trainer.step(images(6, seed=step))
    return trainer


def test_running_statistics():
    weights = {"g": ones(1), "b": 0 * ones(1), "mean": 0 * ones(1), "variance": ones(1)}
    loaded = og.load(model([node("BatchNormalization", "x,g,b,mean,variance")], weights))
    trainer = og.Trainer(loaded, loss=og.Output("y"))
    trainer.gradients({"x": [[1], [5]]})
    trainer.step({"x": [[1], [5]]})
    assert_close([loaded.state["mean"], loaded.state["variance"]], [[0.3], [1.3]])


def test_the_mode_of_the_export_does_not_matter():
    assert_same_state(trained(small_cnn(0)).model.state, trained(small_cnn(1)).model.state)


def test_the_seed_decides_dropout():
    first, same, other = (trained(small_cnn(), seed=s).model.state for s in (1, 1, 2))
    assert_same_state(first, same)
    assert (first["fc.weight"] != other["fc.weight"]).any()


def test_each_dropout_has_a_new_mask_at_each_step():
    nodes = [node("Dropout", "w,r", "a"), node("Dropout", "a,r", "b"), node("Mul", "b,x")]
    loaded = og.load(model(nodes, {"w": ones(20000), "r": np.float32(0.5)}))
    trainer, batch = og.Trainer(loaded, loss=og.Output("y")), {"x": ones(20000)}
    first = trainer.gradients(batch)["w"]
    trainer.step(batch)
    second = trainer.gradients(batch)["w"]
    assert first.sum() == pytest.approx(1, abs=0.05)
    assert np.mean((first != 0) & (second != 0)) == pytest.approx(1 / 16, abs=0.01)


@pytest.mark.parametrize("training_mode", [0, 1])
def test_the_export_is_for_inference(training_mode, tmp_path):
    source, path, data = small_cnn(training_mode), tmp_path / "tuned.onnx", images(30)
    trainer = trained(source)
    trainer.export(path)
    exported = onnx.load(path)
    onnx.checker.check_model(exported, full_check=True)
    assert (exported.graph.input, exported.graph.output) == (
        source.graph.input,
        source.graph.output,
    )
    logits = reference(path, {"x": data["x"]})[0]
    assert_close(reference(path, {"x": data["x"][:1]})[0], logits[:1])
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(30), data["labels"]]
    expected = {"loss": losses.mean(), "accuracy": np.mean(logits.argmax(1) == data["labels"])}
    found = trainer.evaluate(data, batch_size=7)
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"labels": np.full(6, 3)}, "label 3"),
        ({"x": np.full((6, 2, 6, 6), np.nan)}, "loss is not finite"),
        ({"x": ones(6, 2, 6, 7)}, 'input "x"'),
        ({"x": ones(0, 2, 6, 6)}, "no samples"),
        ({"labels": None}, "labels"),
    ],
)
def test_a_step_that_fails_changes_nothing(fault, message):
    steady, disturbed = trained(small_cnn()), trained(small_cnn())
    with pytest.raises(og.Error, match=message):
        disturbed.step({**images(6), **fault})
    assert disturbed.steps == 3
    assert disturbed.step(images(6)) == steady.step(images(6))
    assert_same_state(disturbed.model.state, steady.model.state)


def test_shapes_change_from_step_to_step():
    trainer = og.Trainer(og.load(model([node("MatMul", "x,w")], {"w": ones(3, 2)})), loss=None)
    for n, t in [(4, 5), (1, 5), (3, 7), (4, 5)]:
        found = trainer.gradients({"x": ones(n, t, 3)}, output_gradients={"y": ones(n, t, 2)})
        assert_close(found["w"], n * t * ones(3, 2))


def test_a_gradient_from_elsewhere_and_a_new_learning_rate():
    loaded = og.load(linear())
    trainer = og.Trainer(loaded, loss=None, optimizer=og.SGD(lr=1))
    for lr in (1, 0.25):
        trainer.lr, before = lr, loaded.parameters["b"]
        trainer.step({"x": ones(2, 3)}, output_gradients={"y": ones(2, 4)})
        assert_close(loaded.parameters["b"], before - 2 * lr)
    with pytest.raises(og.Error, match="no loss"):
        trainer.step({"x": ones(2, 3)})
    with pytest.raises(og.Error, match="lr must be"):
        trainer.lr = -1


def test_adamw_follows_its_formula_and_can_be_reset():
    loaded, batch = og.load(linear()), {"x": normal(5, 3), "labels": normal(5, 4)}
    trainer = og.Trainer(loaded, optimizer=og.AdamW(lr=0.1, betas=(0.8, 0.9), weight_decay=0.5))
    for _ in range(2):
        w, m, v = loaded.parameters["w"], 0, 0
        for step in (1, 2, 3):
            g = trainer.gradients(batch)["w"]
            m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
            w = 0.95 * w - 0.1 * m / (1 - 0.8**step) / (np.sqrt(v / (1 - 0.9**step)) + 1e-8)
            trainer.step(batch)
            assert_close(loaded.parameters["w"], w)
        trainer.reset()


@pytest.mark.parametrize("batch", ["batch", 1])
def test_fit_learns_and_uses_the_short_batch(batch):
    trainer = og.Trainer(og.load(small_cnn(batch=batch)), optimizer=og.AdamW(lr=1e-2))
    seen = []
    history = trainer.fit(
        images(100), epochs=5, batch_size=16, validation=images(60, 1), on_epoch=seen.append
    )
    assert trainer.steps == 5 * 7
    assert history == seen
    assert [metrics["epoch"] for metrics in history] == [1, 2, 3, 4, 5]
    assert history[-1]["val_accuracy"] > 0.9


def test_data_as_arrays_a_file_or_batches(tmp_path):
    data = {**images(12), "names": np.array(["a", "b", "c"])}
    np.savez_compressed(tmp_path / "data.npz", **data)
    batches = [{k: data[k][i : i + 5] for k in ("x", "labels")} for i in (0, 5, 10)]
    trainer = trained(small_cnn())
    for source in (tmp_path / "data.npz", batches, iter(batches)):
        assert trainer.evaluate(source) == pytest.approx(trainer.evaluate(data))
    with pytest.raises(og.Error, match="only once"):
        trainer.fit(iter(batches), epochs=2)
    with pytest.raises(og.Error, match='"labels" has 11 samples, but "x" has 12'):
        trainer.fit({**data, "labels": data["labels"][1:]})


def test_patience_and_keep_best():
    trainer = og.Trainer(og.load(small_cnn()), optimizer=og.AdamW(lr=1e-2))
    wrong = {**images(30), "labels": (images(30)["labels"] + 1) % 3}
    history = trainer.fit(images(60), epochs=20, validation=wrong, patience=2, keep_best=True)
    assert len(history) == 3
    assert trainer.evaluate(wrong)["loss"] == history[0]["val_loss"]


def test_ctrl_c_ends_fit_and_the_gil_is_free():
    trainer, data = og.Trainer(og.load(small_cnn())), images(60)

    def interrupt():
        while trainer.steps == 0:
            pass
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(data, epochs=10**9, progress=False)
    signal.signal(signal.SIGINT, previous)


def test_threads_change_no_bit():
    states = []
    for count in (1, 3, 0):
        og.set_threads(count)
        trainer = og.Trainer(og.load(small_cnn()))
        trainer.fit(images(1500), batch_size=700)
        states.append(trainer.model.state)
    assert_same_state(states[0], states[1])
    assert_same_state(states[0], states[2])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_can_train():
    trainer = og.Trainer(og.load(small_cnn(), device="cpu"))
    trainer.step(images(700))
    if (child := os.fork()) == 0:
        os._exit(int(not trainer.step(images(700)) > 0))
    assert os.waitpid(child, 0)[1] == 0


def test_patience_ends_with_the_best_epoch():
    x = normal(64, 3)
    data = {"x": x, "labels": np.int64(x[:, 0] > 0)}
    held_out = {**data, "labels": 1 - data["labels"]}
    trainer = og.Trainer(og.load(linear(3, 2)), optimizer=og.SGD(0.5))
    history = trainer.fit(data, epochs=200, validation=held_out, patience=5, progress=False)
    assert trainer.evaluate(held_out)["loss"] == history[-6]["val_loss"] < history[-1]["val_loss"]


def normed(**attributes):
    nodes = [
        node("MatMul", "x,w", "h"),
        node("BatchNormalization", "h,g,b,mean,var", "n", **attributes),
        node("MatMul", "n,v"),
    ]
    weights = {
        "w": normal(4, 6),
        "g": ones(6),
        "b": 0 * ones(6),
        "mean": 0 * ones(6),
        "var": 4 * ones(6),
        "v": normal(6, 2),
    }
    return model(nodes, weights, inputs={"x": ["n", 4]})


@pytest.mark.parametrize("optimizer", [None, og.AdamW(0.02)])
@pytest.mark.parametrize("momentum", [1.0, 0.9997, 0.99])
def test_running_statistics_catch_up_within_a_run(momentum, optimizer, tmp_path):
    x = normal(256, 4) + 5
    labels = np.int64(x[:, 0] > 5)
    trainer = og.Trainer(og.load(normed(momentum=momentum)), optimizer=optimizer)
    trainer.fit({"x": x, "labels": labels}, epochs=30, progress=False)
    trainer.export(tmp_path / "t.onnx")
    assert np.mean(reference(tmp_path / "t.onnx", {"x": x})[0].argmax(1) == labels) > 0.9


def test_a_batch_of_one_sample_uses_the_running_statistics():
    x, trainer = normal(9, 4), og.Trainer(og.load(normed()), optimizer=og.SGD(0))
    trainer.fit({"x": x, "labels": np.arange(9) % 2}, epochs=40, batch_size=8, progress=False)
    assert 0.8 < np.mean(trainer.model.state["var"] / (x @ normal(4, 6)).var(0)) < 1.2
    one = {"x": x[:1], "labels": [0]}
    assert trainer.step(one) == pytest.approx(trainer.evaluate(one)["loss"])


@pytest.mark.parametrize(
    "lines",
    [
        "RandomUniformLike like u, Add keep,u s, Floor s mask",
        "RandomUniformLike like u, Less u,keep s, Cast s mask",
        "RandomUniformLike like u, GreaterOrEqual u,drop s, Cast s mask",
        "Expand keep,sizes p, Bernoulli p mask",
    ],
)
def test_stochastic_depth_is_off_in_evaluation_and_the_export(lines, tmp_path):
    nodes = [
        node("Shape", "x", "count", end=1),
        node("Concat", "count,single", "sizes", axis=0),
        node("ConstantOfShape", "sizes", "like"),
        *(node(*line.split(), **{"to": 1} if "Cast" in line else {}) for line in lines.split(", ")),
        node("MatMul", "x,w", "h"),
        node("Div", "mask,keep", "scaled"),
        node("Mul", "h,scaled", "branch"),
        node("Add", "x,branch"),
    ]
    weights = {
        "w": normal(4, 4),
        "keep": np.float32(0.75),
        "drop": np.float32(0.25),
        "single": ints(1),
    }
    trainer = og.Trainer(
        og.load(model(nodes, weights, inputs={"x": ["n", 4]}, outputs={"y": ["n", 4]}))
    )
    x = normal(64, 4)
    batch = {"x": x, "labels": x + x @ weights["w"]}
    trainer.export(tmp_path / "t.onnx")
    onnx.checker.check_model(tmp_path / "t.onnx", full_check=True)
    assert_close(reference(tmp_path / "t.onnx", {"x": x})[0], batch["labels"])
    assert trainer.evaluate(batch)["loss"] < 1e-10 < 0.1 < trainer.step(batch)


def test_a_language_model_with_its_cache():
    nodes = [
        node("Gather", "table,x", "h"),
        node("Concat", "past_key_values.0.key,h", "present.0.key", axis=1),
        node("MatMul", "present.0.key,w", "logits"),
    ]
    inputs = {"x": (np.int64, ["batch", "length"]), "past_key_values.0.key": ["batch", "past", 4]}
    source = model(
        nodes,
        {"table": normal(5, 4), "w": 0 * ones(4, 5)},
        inputs=inputs,
        outputs={"logits": ["batch", "length", 5], "present.0.key": None},
    )
    tokens = np.arange(6).reshape(2, 3) % 5
    loss = og.Trainer(og.load(source), loss=og.CrossEntropy(shift=1)).step(
        {"x": tokens, "labels": tokens}
    )
    assert loss == pytest.approx(np.log(5))
