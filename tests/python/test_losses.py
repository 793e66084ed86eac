"""Losses, and how their axes and kinds are chosen."""

import numpy as np
import pytest
from support import assert_close, ints, linear, model, node, normal, ones

import onnxgrad as og


def passing(*tail, shape=None, **attributes):
    """A model whose logits are its input."""
    nodes = [
        node("Add", "x,b", "z" if tail else "y"),
        *(node(op, "z", **attributes) for op in tail),
    ]
    return og.load(model(nodes, {"b": np.float32([0])}, outputs={"y": shape}))


def loss_of(loaded, x, labels, loss="auto"):
    return og.Trainer(loaded, loss=loss).step({"x": x, "labels": labels})


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


@pytest.mark.parametrize(
    ("logits", "labels", "declared"),
    [
        ((2, 5, 4, 4), (2, 4, 4), None),
        ((2, 7, 5), (2, 7), None),
        ((5, 5), (5,), None),
        ((3, 5), (3, 1), None),
        ((2, 5, 5), (2, 5), ["batch", "time", 5]),
    ],
)
def test_the_class_axis_is_found(logits, labels, declared):
    loss = loss_of(passing(shape=declared), np.zeros(logits), np.zeros(labels, int))
    assert loss == pytest.approx(np.log(5))


def test_a_doubt_about_the_axis_is_an_error():
    x, labels = normal(2, 5, 5), np.zeros((2, 5), int)
    with pytest.raises(og.Error, match=r"axes \[1, 2\]: say which with `axis`"):
        loss_of(passing(), x, labels)
    expected = -log_softmax(x.swapaxes(1, 2))[..., 0].mean()
    assert loss_of(passing(), x, labels, og.CrossEntropy(axis=1)) == pytest.approx(expected)


def test_the_axis_is_settled_once():
    trainer = og.Trainer(passing(), optimizer=og.SGD(lr=0))
    trainer.step({"x": normal(2, 7, 5), "labels": np.zeros((2, 7), int)})
    loss = trainer.step({"x": normal(2, 5, 5), "labels": np.zeros((2, 5), int)})
    assert loss == pytest.approx(-log_softmax(normal(2, 5, 5))[..., 0].mean())


def test_ignored_labels():
    loaded = og.load(model([node("Add", "x,z")], {"z": np.zeros((3, 4), np.float32)}))
    trainer, x = og.Trainer(loaded, optimizer=og.SGD(lr=0)), np.zeros((3, 4))
    assert trainer.step({"x": x, "labels": [0, -100, 2]}) == pytest.approx(np.log(4))
    gradient = trainer.gradients({"x": x, "labels": [0, -100, 2]})["z"]
    assert gradient[:2].tolist() == [[-0.375, 0.125, 0.125, 0.125], [0, 0, 0, 0]]
    assert trainer.step({"x": x, "labels": [-100] * 3}) == 0
    assert not trainer.gradients({"x": x, "labels": [-100] * 3})["z"].any()


@pytest.mark.parametrize(
    ("labels", "loss", "message"),
    [
        ([0, 4, 2], "cross_entropy", "label 4 is out of range for 4 classes"),
        ([0, -1, 2], "cross_entropy", "label -1 is out of range"),
        ([0, 1.5, 2], "cross_entropy", "label 1.5 is not a class index"),
        ([0, 1], "cross_entropy", r"shape \[2\], which does not fit the output \[3, 4\]"),
        ([0, 1, 2, 0], "cross_entropy", "only if axis 0"),
        (2 * ones(3, 4), "cross_entropy", "2 is not a probability"),
        (ones(4), "mse", r"labels have the shape \[4\], but the output has \[3, 4\]"),
        (-ones(3, 4), "binary_cross_entropy", "label -1 is not between"),
    ],
)
def test_bad_labels(labels, loss, message):
    with pytest.raises(og.Error, match=message):
        loss_of(passing(), np.zeros((3, 4)), labels, loss)


@pytest.mark.parametrize("last", ["Softmax", "LogSoftmax"])
def test_softmax_is_not_applied_twice(last):
    assert loss_of(passing(last), [[10, -10]], [0]) < 1e-6
    assert loss_of(passing(last), [[100, -100]], [1]) == pytest.approx(200)
    x = normal(2, 3, 3)
    loss = loss_of(passing(last, axis=1), x, np.zeros((2, 3), int))
    assert loss == pytest.approx(-log_softmax(x.swapaxes(1, 2))[..., 0].mean())


@pytest.mark.parametrize("tail", [(), ("Sigmoid",)])
def test_one_output_is_a_binary_classifier(tail):
    expected = np.mean([np.log1p(np.exp(2)), np.log1p(np.exp(-3))])
    assert loss_of(passing(*tail), [[2], [3]], [0, 1]) == pytest.approx(expected)
    metrics = og.Trainer(passing(*tail)).evaluate({"x": [[2], [3]], "labels": [0, 1]})
    assert metrics["accuracy"] == 0.5
    with pytest.raises(og.Error, match="binary_cross_entropy"):
        loss_of(passing(*tail), [[2], [3]], [0, 0], "cross_entropy")


def test_shift_predicts_the_next_label():
    x, labels = normal(2, 4, 6), ints([1, 2, 3, 4], [5, 0, 1, 2])
    expected = -np.take_along_axis(log_softmax(x[:, :-1]), labels[:, 1:, None], -1).mean()
    assert loss_of(passing(), x, labels, og.CrossEntropy(shift=1)) == pytest.approx(expected)


def test_probabilities_as_labels():
    x, shares = normal(3, 4), np.exp(log_softmax(normal(3, 4, seed=1)))
    expected = -(shares * log_softmax(x)).sum(1).mean()
    assert loss_of(passing(), x, shares, "cross_entropy") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("loss", "expected"), [("auto", 4.625), ("mse", 4.625), ("l1", 1.75), ("huber", 1.3125)]
)
def test_regression(loss, expected):
    assert loss_of(passing(), [[0.5], [4]], [0.0, 1.0], loss) == expected


def test_the_output_and_the_labels_can_be_named():
    loaded, x = og.load(linear(tail="Tanh")), normal(2, 3)
    z = loaded.run({"x": x}, outputs=["z"])["z"]
    loss = og.Trainer(loaded, loss=og.MSE(output="z", labels="goal")).step({"x": x, "goal": z + 2})
    assert loss == pytest.approx(4)
    with pytest.raises(og.Error, match='reads "nothing"'):
        og.Trainer(loaded, loss=og.Output("nothing"))


def test_a_loss_in_the_graph_equals_ours():
    nodes = [node("Gemm", "x,w,b", "z"), node("SoftmaxCrossEntropyLoss", "z,labels")]
    weights = {"w": normal(3, 4), "b": normal(4)}
    source = model(nodes, weights, inputs={"x": None, "labels": (int, None)})
    batch = {"x": normal(5, 3), "labels": ints(0, 1, 2, 3, 0)}
    inside = og.Trainer(og.load(source), loss=og.Output("y")).gradients(batch)
    for name, gradient in og.Trainer(og.load(linear())).gradients(batch).items():
        assert_close(inside[name], gradient)


SOFTMAXES = {
    "spelled out": "ReduceMax x m, Sub x,m d, Exp d e, ReduceSum e,axes s, Div e,s y",
    "with a reciprocal": "Exp x e, ReduceSum e,axes s, Reciprocal s r, Mul e,r y",
    "through its logarithm": "LogSoftmax x l, Exp l y",
    "quantized": "Softmax x p, QuantizeLinear p,step q, DequantizeLinear q,step y",
    "clipped": "Softmax x p, Clip p,low,high y",
}


@pytest.mark.parametrize("lines", SOFTMAXES.values(), ids=SOFTMAXES)
def test_a_softmax_in_other_forms(lines):
    nodes = [node("Add", "z,b", "x"), *(node(*line.split()) for line in lines.split(", "))]
    constants = {"step": 1 / 255, "low": 1e-7, "high": 1 - 1e-7, "b": [0]}
    weights = {name: np.float32(value) for name, value in constants.items()} | {"axes": ints(1)}
    z, labels = 5 * normal(8, 4), np.arange(8) % 4
    loss = og.Trainer(og.load(model(nodes, weights, inputs={"z": None}))).step(
        {"z": z, "labels": labels}
    )
    assert loss == pytest.approx(-log_softmax(z)[np.arange(8), labels].mean(), 1e-5)


@pytest.mark.parametrize("dtype", [np.int64, bool, np.float32])
def test_several_labels_for_a_sample_and_one_hot_labels(dtype):
    x, several, one = normal(8, 4), normal(8, 4, seed=1) > 0, np.eye(4)[np.arange(8) % 4]
    assert loss_of(passing(), x, several.astype(dtype)) == pytest.approx(
        np.mean(np.log1p(np.exp(x)) - x * several)
    )
    assert loss_of(passing(), x, one.astype(dtype)) == pytest.approx(
        -(one * log_softmax(x)).sum(1).mean()
    )


def test_the_loss_goes_by_all_labels_and_not_by_the_first_batch():
    x, hot = normal(8, 4), np.eye(4, dtype=int)[np.arange(8) % 4]
    hot[-1] = 1
    found = og.Trainer(passing()).evaluate({"x": x, "labels": hot}, batch_size=2)["loss"]
    assert found == pytest.approx(np.mean(np.log1p(np.exp(x)) - x * hot))
    counts = {"x": x[:, :1], "labels": np.arange(8)}
    found = og.Trainer(passing()).evaluate(counts, batch_size=2)["loss"]
    assert found == pytest.approx(np.mean((x[:, 0] - np.arange(8)) ** 2))


def test_a_language_model_predicts_the_next_token_unless_its_labels_are_others():
    ids, e, w = np.arange(20).reshape(4, 5), normal(50, 8), normal(8, 50)
    nodes = [node("Gather", "e,input_ids", "h"), node("MatMul", "h,w")]
    source = model(nodes, {"e": e, "w": w}, inputs={"input_ids": (np.int64, ["n", "length"])})
    trainer = og.Trainer(og.load(source))

    def loss(**labels):
        return trainer.evaluate({"input_ids": ids, **labels})["loss"]

    losses = -np.take_along_axis(log_softmax(e[ids] @ w), ids[..., None] + 1, -1)[..., 0]
    assert loss() == loss(labels=ids) == pytest.approx(losses[:, :-1].mean())
    assert loss(labels=np.where(ids % 5 < 3, -100, ids)) == pytest.approx(losses[:, 2:-1].mean())
    assert loss(labels=ids + 1) == pytest.approx(losses.mean())


def test_a_language_model_with_its_tokens_on_axis_1_predicts_the_next():
    ids, e, w = np.arange(20).reshape(4, 5), normal(50, 8), normal(8, 50)
    nodes = [
        node("Gather", "e,input_ids", "h"),
        node("MatMul", "h,w", "z"),
        node("Transpose", "z", perm=[0, 2, 1]),
    ]
    inputs, outputs = {"input_ids": (np.int64, ["n", 5])}, {"y": ["n", 50, 5]}
    trainer = og.Trainer(og.load(model(nodes, {"e": e, "w": w}, inputs=inputs, outputs=outputs)))
    losses = -np.take_along_axis(log_softmax(e[ids] @ w), ids[..., None] + 1, -1)[..., 0]
    found = trainer.evaluate({"input_ids": ids, "labels": ids})["loss"]
    assert found == pytest.approx(losses[:, :-1].mean())
