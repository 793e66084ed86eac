"""The rates, the schedule and the batch size of a run that is given none."""

import re

import numpy as np
import pytest
import safetensors.numpy
from support import assert_close, assert_same_state, call, fresh_mlp, model, node, normal, saved

import onnxgrad as og

pytestmark = pytest.mark.usefixtures("in_tmp")
X = normal(512, 48)
DATA = {"x": X, "labels": (X @ normal(48, 4)).argmax(1)}


def pretrained(layers=12, scale=1.0, head=None):
    """Its rows are correlated, as training leaves them."""
    weights = {
        f"w{i}": scale ** (-1) ** i
        * (normal(48, 6, seed=i) @ normal(6, 48, seed=i) / 12 + np.eye(48, dtype="f"))
        / 2
        for i in range(layers)
    }
    nodes = [node("MatMul", f"{f'h{i}' if i else 'x'},w{i}", f"h{i + 1}") for i in range(layers)]
    weights["head"] = normal(48, 1) * normal(1, 4) / 7 if head is None else head
    nodes.append(node("MatMul", f"h{layers},head"))
    return model(nodes, weights, inputs={"x": ["n", 48]}, outputs={"y": ["n", 4]})


def first_changes(source, **options):
    """Adam's first update moves each element by its rate."""
    loaded = og.load(source)
    before = dict(loaded.state)
    og.Trainer(loaded, **options).step(DATA)
    return {name: np.abs(loaded.state[name] - before[name]).max() for name in before}


def recipe_of(source, flags="", data=DATA):
    np.savez("d.npz", **data)
    said = call(f"train {saved(source)} --data d.npz -o t.onnx {flags}").stderr
    found = re.search(
        r"recipe for (\w+) weights: AdamW at about ([\d.e-]+).*batches of (\d+)", said
    )
    return found and (found[1], float(found[2]), int(found[3]))


def test_trained_weights_get_a_lower_rate_than_fresh_ones():
    kind, rate, _ = recipe_of(pretrained())
    fresh_kind, fresh_rate, _ = recipe_of(fresh_mlp(*[48] * 13, 4))
    assert (kind, fresh_kind) == ("trained", "untrained")
    assert 4 * rate < fresh_rate


def test_a_rate_follows_the_size_of_its_weight():
    """As a folded norm does, it scales one layer up and the next one down."""
    changes = first_changes(pretrained(scale=2))
    assert np.mean([changes[f"w{i}"] / changes[f"w{i + 1}"] for i in range(0, 12, 2)]) > 3.9


def test_a_fresh_head_on_a_trained_body_learns_faster():
    changes = first_changes(
        pretrained(head=np.float32(np.random.default_rng(0).uniform(-0.14, 0.14, (48, 4))))
    )
    assert changes["head"] > 3 * changes["w3"]


def test_an_optimizer_that_is_given_keeps_its_own_defaults():
    assert list(
        first_changes(pretrained(), optimizer=og.AdamW(weight_decay=0)).values()
    ) == pytest.approx([1e-3] * 13, 1e-3)
    assert (
        recipe_of(pretrained(), "--lr 1e-3") is recipe_of(pretrained(), "--optimizer adamw") is None
    )
    assert recipe_of(pretrained(), "--schedule cosine --weight-decay 0") == recipe_of(pretrained())


def test_a_rate_that_is_set_before_training_holds_for_all_weights():
    trainers = [
        og.Trainer(og.load(pretrained()), optimizer=each) for each in (None, og.AdamW(0.01))
    ]
    trainers[0].lr = 0.01
    for trainer in trainers:
        trainer.fit(DATA, progress=False)
    assert_same_state(*(trainer.model.state for trainer in trainers))


def test_the_rate_rises_and_falls_and_steps_go_on_afterwards():
    trainer, rates = og.Trainer(og.load(fresh_mlp(48, 64, 4))), []
    history = trainer.fit(
        DATA,
        epochs=20,
        validation=DATA,
        progress=False,
        on_epoch=lambda _: rates.append(trainer.lr),
    )
    assert rates[0] < rates[1] > rates[10] > rates[19] == 0
    assert history[-1]["val_accuracy"] > 0.98
    trainer.step(DATA)
    assert 0 < trainer.lr <= 1e-3


@pytest.mark.parametrize(("samples", "size"), [(100, 8), (512, 16), (5000, 64)])
def test_the_batch_suits_the_amount_of_data(samples, size):
    data = {"x": normal(samples, 48), "labels": np.arange(samples) % 4}
    assert recipe_of(fresh_mlp(48, 4), data=data)[2] == size


def test_the_batch_suits_the_size_of_a_sample():
    """Each sample has 2^26 logits, which take 256 MiB."""
    nodes = [node("Gather", "e,input_ids", "h"), node("MatMul", "h,w")]
    source = model(
        nodes,
        {"e": normal(9, 2), "w": normal(2, 2**16)},
        inputs={"input_ids": (np.int64, ["n", 1024])},
    )
    np.savez("d.npz", input_ids=np.ones((3000, 1024), np.int8))
    said = call(f"train {saved(source)} --data d.npz -o t.onnx --memory-limit 1", 1).stderr
    assert "in batches of 4 " in said


def test_the_recipe_is_stored_and_is_the_same_on_any_number_of_threads():
    class Stop(Exception):
        pass

    def stop(metrics):
        if metrics["epoch"] == 2:
            raise Stop

    def run(threads, **options):
        og.set_threads(threads)
        trainer = og.Trainer(og.load(fresh_mlp(48, 64, 4)))
        try:
            trainer.fit(DATA, epochs=4, progress=False, **options)
        finally:
            og.set_threads(0)
        return trainer.model.state

    with pytest.raises(Stop):
        run(1, checkpoint="run.safetensors", on_epoch=stop)
    assert safetensors.numpy.load_file("run.safetensors")["onnxgrad/recipe/warmup"] == 12
    assert_same_state(run(3, checkpoint="run.safetensors", resume=True), run(2))


def test_a_quantized_file_gets_lora(capfd):
    steps = np.abs(normal(32)) / 300 + 0.003
    nodes = [
        node("DequantizeLinear", "q,steps", "w"),
        node("Gemm", "x,w,b", "h"),
        node("DequantizeLinear", "r,step", "v"),
        node("MatMul", "h,v"),
    ]
    weights = {
        "q": np.int8(30 * normal(48, 32)),
        "steps": steps,
        "b": normal(32),
        "r": np.int8(30 * normal(32, 4)),
        "step": np.float32(0.01),
    }
    source = model(nodes, weights, inputs={"x": ["n", 48]}, outputs={"y": ["n", 4]})
    trainer = og.Trainer(og.load(source))
    trainer.fit(DATA, epochs=10, progress=False, checkpoint="run.safetensors")
    assert trainer.trainable == ["q.lora_A", "q.lora_B", "r.lora_A", "r.lora_B"]
    assert trainer.evaluate(DATA)["accuracy"] > 0.9
    other = og.Trainer(og.load(source))
    other.restore("run.safetensors")
    assert_close(other.evaluate(DATA)["loss"], trainer.evaluate(DATA)["loss"])
    og.Trainer(og.load(source), optimizer=og.AdamW()).fit(DATA, progress=False)
    assert "almost nothing is trained: --lora" in capfd.readouterr().err


@pytest.mark.parametrize("size", [0, 1e-3])
def test_a_layer_that_starts_near_zero_learns_as_fast(size):
    def final_loss(size):
        source = model([node("MatMul", "x,w")], {"w": size * normal(48, 8, seed=1)})
        return og.Trainer(og.load(source)).fit(DATA, epochs=5, progress=False)[-1]["loss"]

    assert final_loss(size) < 1.2 * final_loss(0.08)
