"""Gradients that are not finite, or always zero."""

import numpy as np
import onnx
import pytest
import safetensors.numpy
from support import assert_close, call, images, linear, model, node, normal, ones, saved, small_cnn

import onnxgrad as og

pytestmark = pytest.mark.usefixtures("in_tmp")
OPTIMIZERS = [
    og.SGD(0.1, momentum=0.9),
    og.Adam(amsgrad=True),
    og.AdamW(),
    og.RMSprop(centered=True),
    og.Adagrad(),
    og.Adadelta(),
    og.LAMB(),
    og.Muon(),
]


def masked_root():
    """As in PyTorch, the gradient is NaN wherever x * w is negative."""
    nodes = [
        node("Mul", "x,w", "z"),
        node("Sqrt", "z", "s", name="the_root"),
        node("Greater", "z,zero", "m"),
        node("Where", "m,s,z"),
    ]
    return model(
        nodes, {"w": 1 + normal(2, 3) / 9, "zero": np.float32(0)}, inputs={"x": ["n", 2, 3]}
    )


GOOD = {"x": ones(1, 2, 3), "labels": 5 + normal(1, 2, 3)}
BAD = {**GOOD, "x": np.float32([[[1, -1, 1], [1, 1, 1]]])}


def stored(trainer):
    trainer.save("run.safetensors")
    found = safetensors.numpy.load_file("run.safetensors")
    return {name: value for name, value in found.items() if value.ndim and "sums" not in name}


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"clip_norm": 1}])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_only_the_faulty_element_keeps_its_values(optimizer, options):
    trainer = og.Trainer(og.load(masked_root()), optimizer=optimizer, **options)
    for _ in range(2):
        trainer.step(GOOD)
    before = stored(trainer)
    for _ in range(options.get("accumulate", 1)):
        trainer.step(BAD)
    after = stored(trainer)
    assert trainer.nonfinite_steps == 1
    assert ((after["w"] == before["w"]) == (BAD["x"][0] < 0)).all()
    for name, value in after.items():
        assert np.isfinite(value).all()
        assert value[0, 1] == before[name][0, 1]


@pytest.mark.parametrize(("optimizer", "size"), [(og.AdamW(), 1e25), (og.SGD(1e30), 1e15)])
def test_an_update_that_overflows_is_not_written(optimizer, size):
    source = model([node("Mul", "x,w")], {"w": ones(2) / np.float32(size)})
    trainer = og.Trainer(og.load(source), loss=og.Output("y"), optimizer=optimizer)
    trainer.step({"x": np.float32([[size, size]])})
    assert trainer.nonfinite_steps == 1
    assert all(np.isfinite(value).all() for value in stored(trainer).values())


def test_a_statistic_that_overflows_is_not_written():
    trainer = og.Trainer(og.load(small_cnn()))
    trainer.step({**images(6), "x": 1e25 * images(6)["x"]})
    assert all(np.isfinite(value).all() for value in trainer.model.state.values())


def test_a_float16_export_holds_no_infinity():
    source = model(
        [node("Cast", "w", "c", to=1), node("MatMul", "x,c")], {"w": np.float16([[6e4]])}
    )
    trainer = og.Trainer(og.load(source), loss=og.Output("y"), optimizer=og.SGD(1e4), loss_scale=1)
    trainer.step({"x": [[-1.0]]})
    trainer.export("t.onnx")
    assert onnx.numpy_helper.to_array(onnx.load("t.onnx").graph.initializer[0]) == 65504


def test_a_few_such_steps_are_shown():
    history = og.Trainer(og.load(masked_root())).fit([GOOD, BAD, GOOD], epochs=2, progress=False)
    assert [each["nonfinite_steps"] for each in history] == [1, 2]


def test_a_run_in_which_they_persist_fails_and_names_the_node():
    np.savez("d.npz", **{name: value.repeat(40, 0) for name, value in BAD.items()})
    said = call(f"train {saved(masked_root())} --data d.npz -o t.onnx", 1).stderr
    assert 'in 5 of 5 steps: node "the_root" (Sqrt)' in said
    trainer = og.Trainer(og.load(masked_root()))
    with pytest.raises(og.Error, match='20 steps in a row: node "the_root"'):
        for _ in range(21):
            trainer.step(BAD)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([node("Mul", "x,x", "s"), node("ReduceSum", "s", "t"), node("Sqrt", "t")], [0, 0]),
        ([node("Abs", "x", "s"), node("ReduceSum", "s", "t"), node("Pow", "t,third")], [0, 0]),
        ([node("Div", "one,x", "q"), node("Atan", "q")], [-1, -1]),
    ],
)
def test_norms_and_angles_at_zero(nodes, expected):
    loaded = og.load(model(nodes, {"third": np.float32(1 / 3), "one": np.float32(1)}))
    x = {"x": 0 * ones(2)}
    assert_close(loaded.vjp(x, {"y": np.ones_like(loaded.run(x)["y"])}, wrt=["x"])["x"], expected)


@pytest.mark.parametrize("optimizer", [None, og.SGD(0.1), og.Adam(weight_decay=0.1)])
def test_a_run_without_any_gradient_is_an_error(optimizer):
    source = model([node("MatMul", "x,w", "z"), node("Relu", "z")], {"w": -ones(3, 2)})
    with pytest.raises(og.Error, match="no gradient was ever nonzero"):
        og.Trainer(og.load(source), optimizer=optimizer).fit(
            {"x": ones(20, 3), "labels": np.arange(20) % 2}, progress=False
        )


def test_a_run_whose_gradients_end_is_no_error():
    # The first step silences the ReLU, and the momentum has decayed to zero by the epoch's end.
    source = model([node("MatMul", "x,w", "z"), node("Relu", "z")], {"w": ones(3, 2)})
    trainer = og.Trainer(og.load(source), loss=og.MSE(), optimizer=og.SGD(1.0, momentum=0.01))
    data = {"x": ones(100, 3), "labels": 0 * ones(100, 2)}
    for _ in range(2):
        trainer.fit(data, epochs=1, batch_size=1, progress=False)
    assert not trainer.model.run({"x": ones(1, 3)})["y"].any()


def test_a_run_in_which_no_label_counts_is_an_error():
    trainer, data = og.Trainer(og.load(linear())), {"x": normal(8, 3), "labels": np.full(8, -100)}
    for work in trainer.fit, trainer.evaluate:
        with pytest.raises(og.Error, match="no label counts"):
            work(data)
