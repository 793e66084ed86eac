"""Optimizers, schedules, accumulation, clipping, and losses of several parts."""

import numpy as np
import pytest
from support import assert_close, assert_same_state, images, linear, model, node, normal, small_cnn

import onnxgrad as og

OPTIMIZERS = og.Optimizer.__subclasses__()


def two_heads():
    nodes = [
        node("MatMul", "x,w", "a"),
        node("Tanh", "a", "h"),
        node("MatMul", "h,u"),
        node("MatMul", "h,v", "z"),
    ]
    weights = {"w": normal(3, 5), "u": normal(5, 4), "v": normal(5, 2)}
    return model(nodes, weights, inputs={"x": ["n", 3]}, outputs={"y": ["n", 4], "z": ["n", 2]})


def samples(count):
    labels = np.arange(count) % 4
    labels[[0, 1, 2, 3, 5]] = -100
    return {"x": normal(count, 3), "labels": labels, "targets": normal(count, 2)}


def part(batch, first, count):
    return {key: value[first : first + count] for key, value in batch.items()}


BOTH = [(1, og.CrossEntropy(weight=[1, 2, 3, 4])), (0.5, og.MSE(output="z", labels="targets"))]


def test_lamb_follows_its_paper():
    trainer = og.Trainer(og.load(linear()), optimizer=og.LAMB(0.05, weight_decay=0.1))
    trainer.model.parameters["b"] = np.zeros(4)
    weights = {k: v.astype(float) for k, v in trainer.model.parameters.items()}
    m, v = ({key: 0.0 for key in weights} for _ in range(2))
    batch = {"x": normal(9, 3), "labels": np.arange(9) % 4}
    for step in range(1, 21):
        shares = np.exp(batch["x"] @ weights["w"] + weights["b"])
        errors = (shares / shares.sum(1, keepdims=True) - np.eye(4)[batch["labels"]]) / 9
        for key, gradient in {"w": batch["x"].T @ errors, "b": errors.sum(0)}.items():
            m[key] = 0.9 * m[key] + 0.1 * gradient
            v[key] = 0.999 * v[key] + 0.001 * gradient**2
            direction = m[key] / (1 - 0.9**step) / (np.sqrt(v[key] / (1 - 0.999**step)) + 1e-6)
            direction += 0.1 * weights[key]
            size = np.linalg.norm(weights[key])
            weights[key] -= 0.05 * (size / np.linalg.norm(direction) if size else 1) * direction
        trainer.step(batch)
    for key, expected in weights.items():
        assert_close(trainer.model.parameters[key], expected)


@pytest.mark.parametrize("loss", ["cross_entropy", BOTH])
@pytest.mark.parametrize("clip_norm", [None, 0.1])
@pytest.mark.parametrize("optimizer", OPTIMIZERS[:-1])
def test_four_micro_batches_equal_one_batch(optimizer, clip_norm, loss):
    options = {"loss": loss, "optimizer": optimizer(og.Step(0.1, 1, 0.5)), "clip_norm": clip_norm}
    whole, parts = (og.Trainer(og.load(two_heads()), accumulate=n, **options) for n in (1, 4))
    batch = samples(14)
    for update in range(3):
        whole.step(batch)
        for first in range(0, 14, 4):
            assert parts.steps == update
            parts.step(part(batch, first, 4))
    for name, expected in whole.model.parameters.items():
        assert_close(parts.model.parameters[name], expected)


def test_output_gradients_add_up():
    whole, parts = (
        og.Trainer(og.load(linear()), loss=None, optimizer=og.SGD(0.1), accumulate=n)
        for n in (1, 2)
    )
    x, dy = normal(4, 3), normal(4, 4)
    whole.step({"x": x}, output_gradients={"y": dy})
    for rows in (slice(1), slice(1, 4)):
        parts.step({"x": x[rows]}, output_gradients={"y": dy[rows]})
    assert_close(parts.model.parameters["w"], whole.model.parameters["w"])


def test_a_bad_micro_batch_is_left_out_or_skips_its_update():
    batch = part(samples(9), 6, 3)
    bad = {**batch, "x": batch["x"] * np.nan}
    plain, scaled, clean = (
        og.Trainer(og.load(two_heads()), accumulate=2, precision=p)
        for p in ("fp32", "fp16", "fp32")
    )
    plain.step(batch)
    with pytest.raises(og.Error, match="not finite"):
        plain.step(bad)
    for trainer in (plain, clean, clean):
        trainer.step(batch)
    assert_same_state(plain.model.state, clean.model.state)
    for each in (bad, batch):
        scaled.step(each)
    assert (scaled.steps, scaled.skipped_steps, scaled.loss_scale) == (0, 1, 0.5)
    assert_same_state(scaled.model.state, og.load(two_heads()).state)
    for each in (batch, batch):
        scaled.step(each)
    assert (scaled.steps, scaled.loss_scale) == (1, 1)
    assert_close(scaled.model.state["u"], clean.model.state["u"])


def test_clipping_comes_after_the_loss_scale_and_survives_huge_gradients():
    for options, size in [({}, 1e25), ({"precision": "fp16", "loss_scale": 64}, 1)]:
        trainer = og.Trainer(og.load(linear()), optimizer=og.SGD(1), clip_norm=0.25, **options)
        before = dict(trainer.model.parameters)
        trainer.step({"x": size * normal(5, 3), "labels": np.arange(5) % 4})
        moved = sum(np.sum((trainer.model.parameters[k] - v) ** 2) for k, v in before.items())
        assert np.sqrt(moved) == pytest.approx(0.25, rel=1e-4)


@pytest.mark.parametrize("as_list", [False, True])
def test_fit_spans_a_schedule_and_applies_what_is_left(as_list):
    data = images(50)
    data = [part(data, first, 10) for first in range(0, 50, 10)] if as_list else data
    trainer = og.Trainer(og.load(small_cnn()), optimizer=og.SGD(og.Linear(0.06)), accumulate=2)
    with pytest.raises(og.Error, match="only `fit` can"):
        trainer.step(images(3))
    with pytest.raises(og.Error, match="the schedule needs `steps`"):
        trainer.fit(iter([images(3)]))
    rates = []
    for _ in range(2):
        trainer.fit(
            data,
            epochs=2,
            batch_size=10,
            progress=False,
            on_epoch=lambda _: rates.append(trainer.lr),
        )
    assert (trainer.steps, rates) == (12, pytest.approx([0.03, 0, 0.03, 0]))
    with pytest.raises(og.Error, match="only `fit` can"):
        trainer.step(images(3))
    trainer.lr = 0.5
    trainer.step(images(3))
    assert trainer.lr == 0.5


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "fp8"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_all_of_it_combines(optimizer, precision):
    rate = {og.SGD: 0.3, og.Adadelta: 5, og.Adagrad: 0.1, og.LAMB: 0.2}.get(optimizer, 0.02)
    trainer = og.Trainer(
        og.load(small_cnn()),
        optimizer=optimizer(og.Cosine(rate, warmup=1), groups={"*.bias": {"weight_decay": 0}}),
        precision=precision,
        accumulate=2,
        clip_norm=1,
        lora=og.LoRA(2, alpha=2),
        trainable=["fc.bias"],
        memory_limit=2**22,
    )
    before = trainer.evaluate(images(60))["loss"]
    trainer.fit(images(60), epochs=4, batch_size=8, progress=False)
    assert trainer.evaluate(images(60))["loss"] < 0.7 * before


def test_several_losses_are_each_a_mean_over_all_the_data():
    loaded, batch = og.load(two_heads()), samples(14)
    each = [og.Trainer(loaded, loss=loss).evaluate(batch) for _, loss in BOTH]
    found = og.Trainer(loaded, loss=BOTH).evaluate(batch, batch_size=4)
    assert found == pytest.approx(each[0] | {"loss": each[0]["loss"] + 0.5 * each[1]["loss"]})


def test_a_loss_graph():
    nodes = [node("Sub", "z,targets", "e"), node("Mul", "e,e", "s"), node("Mul", "s,k", "loss")]
    declared = {"targets": ["n", 2], "z": ["n", 2]}
    graph = og.Graph(
        model(nodes, {"k": np.float32([3, 3])}, inputs=declared, outputs={"loss": None})
    )
    ours, same = (
        og.Trainer(og.load(two_heads()), loss=loss) for loss in (graph, [(3, BOTH[1][1])])
    )
    for _ in range(3):
        assert ours.step(samples(9)) == pytest.approx(same.step(samples(9)))
    assert_close(ours.model.parameters["w"], same.model.parameters["w"])
    with pytest.raises(og.Error, match='"targets", are missing'):
        ours.step({"x": normal(2, 3)})
    with pytest.raises(og.Error, match='the loss graph: input "targets" must be'):
        ours.step({"x": normal(2, 3), "targets": normal(2, 1)})
    with pytest.raises(og.Error, match="an input that the model makes"):
        og.Trainer(og.load(small_cnn()), loss=graph)


def test_contrastive_pooling_leaves_out_padding():
    inputs = {"x": None, "attention_mask": (np.int64, None)}
    loaded = og.load(model([node("MatMul", "x,w")], {"w": normal(3, 4)}, inputs=inputs))
    x, mask, labels = normal(4, 5, 3), np.arange(5) < [[2], [5], [1], [3]], [0, 1, 1, 0]

    def loss(x, pooling):
        batch = {"x": x, "attention_mask": mask, "labels": labels}
        return og.Trainer(loaded, loss=og.Contrastive(pooling=pooling)).evaluate(batch)["loss"]

    means = (x * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
    assert loss(x, "mean") == pytest.approx(loss(means, "mean"), rel=1e-4)
    assert loss(x, "cls") == pytest.approx(loss(x[:, 0], "mean"), rel=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_first_node_to_make_nan_is_named(precision):
    nodes = [
        node("MatMul", "x,w", "a"),
        node("Log", "a", "b", name="guilty"),
        node("MatMul", "b,w"),
    ]
    trainer = og.Trainer(
        og.load(model(nodes, {"w": abs(normal(3, 3))})), loss="mse", precision=precision
    )
    before, good = dict(trainer.model.state), abs(normal(2, 3))
    for x, labels, fault in [
        (-good, good, r'"guilty" \(Log\): it is the first to hold -?nan'),
        (good * np.nan, good, 'input "x": it is the first'),
        (good, good * np.nan, '"labels": it is the first'),
        (good * 0, good, '"guilty" .* the first to hold -inf'),
    ]:
        with pytest.raises(og.Error, match=f"the loss is not finite.*{fault}"):
            trainer.fit({"x": x, "labels": labels}, progress=False)
    assert_same_state(trainer.model.state, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            lambda: {"optimizer": og.AdamW(groups={"*.bais": {"lr": 0}})},
            'group pattern "\\*.bais" matches no',
        ),
        (
            lambda: {"optimizer": og.AdamW(groups={"b": {"momentum": 0}})},
            '"momentum" is not an option of adamw',
        ),
        (lambda: {"optimizer": og.AdamW(groups={"b": {"betas": (0.5, 1)}})}, r"betas\[1\] must be"),
        (lambda: {"optimizer": og.AdamW(groups={"b": {"lr": "low"}})}, "lr cannot be 'low'"),
        (lambda: {"optimizer": og.AdamW("fast")}, "a number or a schedule"),
        (lambda: {"optimizer": og.SGD(og.Step(1, 0, 0.5))}, "every must be"),
        (
            lambda: {"optimizer": og.Muon(adjust_lr_fn="other")},
            'no adjust_lr_fn "other": the choices',
        ),
        (lambda: {"accumulate": 0}, "accumulate must be at least 1"),
        (lambda: {"clip_norm": 0}, "clip_norm must be positive"),
        (lambda: {"loss": []}, "the list of losses is empty"),
        (lambda: {"loss": ["mse"]}, r"must be \(weight, loss\)"),
        (lambda: {"loss": og.Contrastive(0)}, "temperature must be positive"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(og.Error, match=message):
        og.Trainer(og.load(linear()), **options())


@pytest.mark.parametrize("options", [{}, {"lr": 0.03, "betas": (0.5, 0.8), "weight_decay": 0.4}])
def test_lion_follows_its_paper(options):
    """Its algorithm 2, on gradients that the test chooses: y is the weight itself."""
    lr, (beta1, beta2), decay = (
        {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0} | options
    ).values()
    generator = np.random.default_rng(0)
    weight, momentum = generator.normal(size=(5, 40)).astype(np.float32), 0
    loaded = og.load(model([node("MatMul", "x,w")], {"w": weight}))
    trainer = og.Trainer(loaded, loss=None, optimizer=og.Lion(**options))
    for _ in range(12):
        gradient = generator.normal(size=weight.shape)
        gradient[0] = 0  # The sign of 0 is 0.
        trainer.step({"x": np.eye(5)}, output_gradients={"y": gradient})
        weight = weight - lr * (np.sign(beta1 * momentum + (1 - beta1) * gradient) + decay * weight)
        momentum = beta2 * momentum + (1 - beta2) * gradient
        np.testing.assert_allclose(loaded.parameters["w"], weight, rtol=0, atol=lr / 20)
    assert trainer.optimizer_bytes == 4 * weight.size
