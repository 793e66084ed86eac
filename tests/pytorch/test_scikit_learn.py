"""Files from skl2onnx, against the estimators that they were made from."""

import numpy as np
import onnxruntime
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import onnxgrad as og

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(3, 2, (90, 4)).astype(np.float32)


def labels_of(classes):
    return X[:, :classes].argmax(1)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "estimator", [LogisticRegression(C=0.01), MLPClassifier(8, max_iter=5, random_state=0)]
)
def test_the_probabilities_train(estimator, classes, tmp_path):
    labels = labels_of(classes)
    pipeline = make_pipeline(StandardScaler(), estimator).fit(X, labels)
    loaded = og.load(to_onnx(pipeline, X[:1]))
    predicted, probabilities = loaded.run({"X": X}).values()
    np.testing.assert_array_equal(predicted, pipeline.predict(X))
    np.testing.assert_allclose(probabilities, pipeline.predict_proba(X), atol=1e-5)
    trainer, batch = og.Trainer(loaded, optimizer=og.Adam(0.05)), {"X": X, "labels": labels}
    losses = [trainer.step(batch) for _ in range(40)]
    assert losses[0] == pytest.approx(log_loss(labels, pipeline.predict_proba(X)), rel=1e-4)
    assert losses[-1] < losses[0] / 2
    trainer.export(tmp_path / "tuned.onnx")
    maps = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"X": X})[1]
    tuned = np.array([list(each.values()) for each in maps])
    np.testing.assert_allclose(tuned.sum(1), 1, atol=1e-5)
    assert log_loss(labels, tuned) == pytest.approx(trainer.evaluate(batch)["loss"], rel=1e-3)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_step_is_scikit_learns(classes):
    labels = labels_of(classes)
    network = MLPClassifier(
        (8, 5),
        solver="sgd",
        momentum=0,
        alpha=0,
        learning_rate_init=1,
        batch_size=len(X),
        random_state=0,
    )
    network.set_params(learning_rate_init=0.01).partial_fit(X, labels, classes=range(classes))
    found = og.Trainer(og.load(to_onnx(network, X[:1]))).gradients({"X": X, "labels": labels})
    before = [weight.copy() for weight in network.coefs_]
    network.partial_fit(X, labels)
    for suffix, old, new in zip(["", "1", "2"], before, network.coefs_, strict=True):
        np.testing.assert_allclose(found["coefficient" + suffix], (old - new) / 0.01, atol=1e-4)


def test_a_regressor_trains():
    loaded = og.load(to_onnx(LinearRegression().fit(X, X[:, 0]), X[:1]))
    history = og.Trainer(loaded, optimizer=og.Adam(0.1)).fit({"X": X, "labels": X[:, 1]}, epochs=60)
    assert history[-1]["loss"] < history[0]["loss"] / 100


def test_trees_are_refused_by_name():
    loaded = og.load(to_onnx(RandomForestClassifier(2).fit(X, labels_of(2)), X[:1]))
    with pytest.raises(og.Error, match="TreeEnsembleClassifier"):
        og.Trainer(loaded)


@pytest.mark.parametrize("classes", [[3, 5, 9], ["c", "d", "e"]])
@pytest.mark.parametrize("estimator", [LogisticRegression(), MLPClassifier(8, random_state=0)])
def test_its_own_classes_are_used(estimator, classes, tmp_path):
    labels = np.array(classes)[labels_of(3)]
    estimator.fit(X, labels)
    rows = [f"{a},{b},{c},{d},{label}\n" for (a, b, c, d), label in zip(X, labels, strict=True)]
    (tmp_path / "t.csv").write_text("a,b,c,d,label\n" + "".join(rows))
    trainer = og.Trainer(og.load(to_onnx(estimator, X[:1], options={"zipmap": False})))
    assert trainer.model.class_names == list(map(str, classes))
    assert trainer.evaluate(tmp_path / "t.csv")["accuracy"] == estimator.score(X, labels)
    trainer.fit(tmp_path / "t.csv", epochs=5, progress=False)
    trainer.export(tmp_path / "t.onnx")
    predicted = onnxruntime.InferenceSession(tmp_path / "t.onnx").run(None, {"X": X})[0]
    assert np.mean(predicted == labels) >= estimator.score(X, labels) - 0.03
