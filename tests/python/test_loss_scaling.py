"""Fixed and automatic loss scales."""

import numpy as np
import pytest
from support import (
    assert_close,
    assert_same_state,
    graph,
    graphcore,
    images,
    model,
    node,
    ones,
    small_cnn,
)

import onnxgrad as og

EDGE = 65504 * 0.125


def chain(middle=None):
    """y = 4 * (((x @ a) / 64) @ b), so with b = 16 the gradients are 4 at z, 64 at m and 1 at h."""
    nodes = [
        node("MatMul", "x,a", "first"),
        middle or node("Identity", "first", "h"),
        node("Div", "h,many", "m"),
        node("MatMul", "m,b", "z"),
        node("Mul", "z,four"),
    ]
    weights = {"a": ones(1, 1), "b": 16 * ones(1, 1), "many": np.float32(64), "four": np.float32(4)}
    return og.load(model(nodes, weights))


def trainer_for(loaded=None, **options):
    scale = og.AutoLossScale(**options)
    return og.Trainer(
        loaded or chain(), loss=None, optimizer=og.SGD(lr=0), precision="fp16", loss_scale=scale
    )


def step(trainer, seed=(1.0,)):
    seed = np.float32(seed)[:, None]
    trainer.step({"x": np.ones_like(seed)}, output_gradients={"y": seed})
    return trainer.loss_scale


def test_the_scale_turns_round_before_anything_overflows():
    trainer = trainer_for()
    assert trainer.loss_scale == 1
    assert [step(trainer) for _ in range(10)] == [2, 4, 8, 16, 32, 64, 128, 64, 128, 64]
    assert (trainer.steps, trainer.skipped_steps) == (10, 0)


@pytest.mark.parametrize(
    ("track", "middle", "largest"),
    [
        ("all", None, 64),
        ("conv_matmul", None, 64),
        (["h"], None, 1),
        (["z", "h"], None, 4),
        ([], graphcore("AutoLossScaleProxy", "first", "h"), 1),
        (["z"], graphcore("Scale", "first", "h", scale=8.0), 4),
    ],
)
def test_what_is_tracked(track, middle, largest):
    for share, factor in ((0.99, 2), (1.0, 0.5)):
        assert step(trainer_for(chain(middle), track=track), [share * EDGE / largest]) == factor


def test_products_alone_and_a_proxy_beside_them():
    def after(track, proxied):
        nodes = [node("MatMul", "x,a", "h"), node("MatMul", "h,b", "z")]
        nodes.append(graphcore("AutoLossScaleProxy", "z") if proxied else node("Identity", "z"))
        loaded = og.load(model(nodes, {"a": ones(1, 1), "b": ones(1, 1) / 64}))
        return step(trainer_for(loaded, track=track), [EDGE])

    assert (after("all", False), after("conv_matmul", False), after("conv_matmul", True)) == (
        0.5,
        2,
        0.5,
    )


@pytest.mark.parametrize(("large", "factor"), [(0, 2), (1, 2), (2, 2), (3, 0.5)])
def test_the_threshold_and_a_tie(large, factor):
    trainer = trainer_for(track=["z"], threshold=0.25, edge=2**-10)
    assert step(trainer, [-16] * large + [15] * (8 - large)) == factor


def test_counts_add_up_over_tensors():
    # Of two elements, one is large.
    options = {"track": ["z", "h"], "edge": 2**-10}
    assert step(trainer_for(threshold=0.5, **options), [16]) == 2
    assert step(trainer_for(threshold=0.49, **options), [16]) == 0.5


def test_the_period_and_that_an_overflow_ignores_it():
    trainer = trainer_for(initial=3, period=3)
    assert [step(trainer) for _ in range(7)] == [6, 6, 6, 12, 12, 12, 24]
    assert step(trainer, [1e4]) == 12
    assert (trainer.steps, trainer.skipped_steps) == (7, 1)


def test_the_bounds():
    rising = trainer_for(initial=2**39)
    assert [step(rising, [0]) for _ in range(3)] == [2**40] * 3
    falling = trainer_for(initial=2**-23, edge=0)
    assert [step(falling) for _ in range(3)] == [2**-24] * 3


def cnn_trainer(**options):
    return og.Trainer(og.load(small_cnn()), loss="cross_entropy", **options)


def test_gradients_are_unscaled_and_change_nothing():
    wanted = cnn_trainer().gradients(images(16))
    for name, found in cnn_trainer(loss_scale=1000).gradients(images(16)).items():
        assert_close(found, wanted[name])
    trainer = cnn_trainer(precision="fp16", loss_scale=og.AutoLossScale(initial=512))
    assert_close(trainer.gradients(images(16))["fc.weight"], wanted["fc.weight"], 5e-3)
    assert trainer.loss_scale == 512


def test_a_fixed_scale_stays_and_gives_the_same_update():
    plain, scaled = cnn_trainer(), cnn_trainer(loss_scale=1024)
    for trainer in (plain, scaled):
        trainer.fit(images(64), batch_size=16, progress=False)
    assert (plain.loss_scale, scaled.loss_scale) == (1, 1024)
    for name, wanted in plain.model.state.items():
        assert_close(scaled.model.state[name], wanted)


def test_from_far_too_high_it_recovers_with_nothing_harmed():
    trainer = cnn_trainer(precision="fp16", loss_scale=og.AutoLossScale(initial=2**30))
    before = dict(trainer.model.state)
    while trainer.steps == 0:
        assert_same_state(before, trainer.model.state)
        assert trainer.loss_scale == 2 ** (30 - trainer.skipped_steps)
        trainer.step(images(16))
    assert trainer.skipped_steps > 5
    # The optimizer has no memory of them either.
    fresh = cnn_trainer(
        precision="fp16", loss_scale=og.AutoLossScale(2 ** (30 - trainer.skipped_steps))
    )
    fresh.step(images(16))
    for each in (trainer, fresh):
        each.step(images(16))
    assert_same_state(fresh.model.state, trainer.model.state)


def test_a_loss_that_is_not_finite():
    bad = images(4)
    bad["x"][0, 0, 0, 0] = np.nan
    with pytest.raises(og.Error, match="the loss is not finite"):
        cnn_trainer(precision="fp16", loss_scale=8).step(bad)
    trainer = cnn_trainer(precision="fp16")
    before = dict(trainer.model.state)
    for _ in range(99):
        assert np.isnan(trainer.step(bad))
    with pytest.raises(og.Error, match="100 steps in a row were skipped"):
        trainer.step(bad)
    assert_same_state(before, trainer.model.state)
    (metrics,) = trainer.fit([images(4), bad], progress=False)
    assert np.isfinite(metrics["loss"])
    assert (metrics["skipped_steps"], metrics["loss_scale"]) == (101, trainer.loss_scale)


def test_gradients_that_underflow_need_the_scale():
    source = small_cnn()
    source.graph.node.append(node("SoftmaxCrossEntropyLoss", "y,labels", "plain"))
    source.graph.node.append(node("Mul", "plain,tiny", "loss"))
    source.graph.MergeFrom(
        graph([], {"labels": (np.int64, None)}, {"loss": []}, {"tiny": np.float32(1e-8)})
    )

    def accuracy(**options):
        loaded = og.load(source)
        trainer = og.Trainer(
            loaded, loss=og.Output("loss"), optimizer=og.Adam(1e-2, eps=1e-20), **options
        )
        trainer.fit(images(600), epochs=5, batch_size=20, progress=False)
        test = images(300, seed=1)
        return np.mean(loaded.run(test, outputs=["y"])["y"].argmax(1) == test["labels"])

    wanted = accuracy()
    assert wanted > 0.95
    assert accuracy(precision="fp16", loss_scale=1) < 0.6
    assert accuracy(precision="fp16") == pytest.approx(wanted, abs=0.02)


def test_a_proxy_is_an_identity_when_nothing_is_scaled():
    found = []
    for middle in (None, graphcore("AutoLossScaleProxy", "first", "h")):
        trainer = og.Trainer(chain(middle), loss=og.Output("y"))
        found.append(trainer.gradients({"x": ones(2, 1)}))
    assert_same_state(*found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edge": -0.1}, "edge must be from 0 to 1, but is -0.1"),
        ({"edge": 1.5}, "edge must be from 0 to 1"),
        ({"threshold": 2}, "threshold must be from 0 to 1, but is 2"),
        ({"threshold": np.nan}, "threshold must be from 0 to 1"),
        ({"period": 0}, "period must be at least 1, but is 0"),
        ({"initial": 0}, r"initial must be from 2\^-24"),
        ({"track": "some"}, 'track must be .* but is "some"'),
        ({"track": ["nothing"]}, '"nothing", but there is no such tensor'),
        ({"track": ["h", "x"]}, '"x", which gets no float16 gradient'),
        ({"track": ["a"]}, '"a", which gets no float16 gradient'),
        ({"track": []}, "tracks nothing"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(og.Error, match=message):
        step(trainer_for(**options))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp8"])
def test_automatic_scaling_needs_a_float16_gradient(precision):
    with pytest.raises(og.Error, match="needs a float16 gradient, and this step has none"):
        cnn_trainer(precision=precision, loss_scale=og.AutoLossScale()).step(images(4))


@pytest.mark.parametrize("scale", [0, -1, np.inf, "large", True])
def test_a_fixed_scale_must_be_a_positive_number(scale):
    with pytest.raises(og.Error, match="loss_scale must be"):
        cnn_trainer(loss_scale=scale)
