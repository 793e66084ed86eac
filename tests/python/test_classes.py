"""Which class each output stands for, and the head that a model needs for them."""

import ast
import json

import numpy as np
import onnx
import pytest
from support import (
    RGB,
    accuracy,
    assert_close,
    by_colour,
    call,
    fresh_mlp,
    ints,
    linear,
    metadata_of,
    model,
    node,
    normal,
    ones,
    pictures,
    reference,
    saved,
    table,
)

import onnxgrad as og

pytestmark = pytest.mark.usefixtures("in_tmp")
X = normal(200, 3)


def logistic(**classes):
    """As skl2onnx writes it."""
    rows = (5 * np.eye(3)).ravel().tolist()
    each = node(
        "LinearClassifier",
        "x",
        "label,y",
        domain="ai.onnx.ml",
        post_transform="SOFTMAX",
        coefficients=rows,
        intercepts=[0.0] * 3,
        **classes,
    )
    return model(
        [each], inputs={"x": ["n", 3]}, outputs={"label": (np.int64, ["n"]), "y": ["n", 3]}
    )


@pytest.mark.parametrize("values", [[1, 2, 3], [30, -1, 7], [2, 0, 1]])
def test_the_files_own_class_values(values):
    path, labels = saved(logistic(classlabels_ints=values)), ints(*values)[X.argmax(1)]
    for written in labels, np.float64(labels):
        assert accuracy(f"{path} --data {table(X, written)}") == 1
    trainer = og.Trainer(og.load(path))
    assert trainer.evaluate({"x": X, "labels": labels})["accuracy"] == 1
    assert trainer.step({"x": X, "labels": labels}) < 0.3
    with pytest.raises(og.Error, match="label 5 is not one of the model's classes"):
        trainer.step({"x": X, "labels": 0 * labels + 5})


def test_new_class_names_are_written_where_the_file_had_its_own():
    path = saved(logistic(classlabels_strings=["a", "b", "c"]))
    call(f"train {path} --data {table(X, np.array(list('xyz'))[X.argmax(1)])} -o t.onnx")
    (names,) = (
        a for a in onnx.load("t.onnx").graph.node[0].attribute if a.strings and "class" in a.name
    )
    assert names.strings == [b"x", b"y", b"z"]


def test_the_names_of_ultralytics_give_the_order_and_are_kept_up_to_date():
    path = saved(by_colour(9 * np.eye(3)), names=str(dict(enumerate(RGB))), task="classify")
    assert accuracy(f"{path} --data {pictures()}") == 1
    pictures({"it's:grey": (99, 99, 99)})
    call(f"train {path} --data pictures -o t.onnx")
    assert ast.literal_eval(metadata_of("t.onnx")["names"]) == dict(enumerate([*RGB, "it's:grey"]))


@pytest.mark.parametrize(
    ("values", "outputs"), [([1, 2, 3], 3), ([-1, 1], 2), ([-1, 1], 1), ([1, 2], 1)]
)
@pytest.mark.parametrize("as_table", [False, True])
def test_labels_from_one_or_with_signs_are_renumbered(values, outputs, as_table):
    labels = ints(*values)[X[:, : len(values)].argmax(1)]
    data = table(X, labels) if as_table else {"x": X, "labels": labels}
    trainer = og.Trainer(og.load(fresh_mlp(3, outputs)))
    trainer.fit(data, epochs=20, progress=False)
    assert trainer.model.class_names == list(map(str, values))
    assert trainer.evaluate(data)["accuracy"] > 0.9


@pytest.mark.parametrize("values", [[1, 3, 3], [2, 3, 4], [-1, 0, 1]])
def test_other_labels_out_of_range_are_refused(values):
    with pytest.raises(og.Error, match="out of range"):
        og.Trainer(og.load(linear(3, 3))).fit(
            {"x": X, "labels": ints(*values)[X.argmax(1)]}, progress=False
        )


def test_an_order_that_the_model_contradicts_is_refused():
    source = model([node("MatMul", "x,w")], {"w": 5 * np.eye(3, dtype="f")}, inputs={"x": ["n", 3]})
    line = f"{saved(source)} --data {table(X, np.array(['sick', 'healthy', 'weak'])[X.argmax(1)])}"
    for command in f"eval {line}", f"train {line} -o t.onnx":
        assert "--class-names" in call(command, 1).stderr
    assert accuracy(f"{line} --class-names sick,healthy,weak") == 1
    call(f"train {line} --class-names sick,healthy,weak -o t.onnx")
    assert og.load("t.onnx").class_names == ["sick", "healthy", "weak"]
    with pytest.raises(og.Error, match="3 outputs, but 2 class names"):
        og.load(source, class_names=["a", "b"])


def test_a_fresh_model_has_no_order_to_contradict():
    source = fresh_mlp(3, 2)
    names = np.array(["b", "a"])[reference(source, {"x": X})[0].argmax(1)]
    call(f"train {saved(source)} --data {table(X, names)} --epochs 20 -o t.onnx")
    assert accuracy("t.onnx --data table.csv") > 0.9


@pytest.mark.parametrize("flags", ["", "--lora"])
def test_fit_gives_a_head_as_the_command_does(flags):
    path = saved(by_colour(normal(3, 1000), [node("Conv", "x,k", "s")], k=normal(3, 3, 1, 1)))
    call(f"train {path} --data {pictures()} {flags} -o command.onnx")
    first, second = (og.Trainer(og.load(path), lora=og.LoRA() if flags else None) for _ in range(2))
    first.fit("pictures", progress=False, checkpoint="run.safetensors")
    second.restore("run.safetensors")
    expected = reference("command.onnx", {"x": normal(2, 3, 8, 8)})[0]
    assert expected.shape == (2, 3)
    for trainer in first, second:
        assert_close(trainer.model.run({"x": normal(2, 3, 8, 8)})["y"], expected)


def test_a_refused_checkpoint_leaves_the_head():
    source = by_colour(normal(3, 10))
    og.Trainer(og.load(source)).fit(pictures(), progress=False, checkpoint="run.safetensors")
    trainer = og.Trainer(og.load(source), optimizer="sgd")
    with pytest.raises(og.Error, match="the optimizer adamw"):
        trainer.restore("run.safetensors")
    assert trainer.model.to_bytes() == og.load(source).to_bytes()
    trainer.step({"x": normal(2, 3, 8, 8), "labels": [8, 9]})


def test_an_added_class_keeps_the_rows_that_were_learned():
    loaded = og.load(by_colour(normal(3, 3)), class_names=list(RGB))
    before = loaded.parameters["w"]
    assert (
        loaded.fit_head(
            pictures(
                {"black": (0, 0, 0), "blue": RGB["blue"], "red": RGB["red"], "white": (255,) * 3}
            )
        )
        == 4
    )
    assert loaded.class_names == ["red", "blue", "black", "white"]
    np.testing.assert_array_equal(loaded.parameters["w"][:, :2], before[:, [0, 2]])


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize(
    "tail",
    [
        [node("Relu", "c")],
        [node("Relu", "c", "r"), node("GlobalAveragePool", "r", "p"), node("Flatten", "p")],
        [
            node("GlobalAveragePool", "c", "p"),
            node("Flatten", "p", "f"),
            node("LpNormalization", "f"),
        ],
        [
            node("Reshape", "c,tokens", "r"),
            node("Transpose", "r", "t", perm=[0, 2, 1]),
            node("Tanh", "t"),
        ],
    ],
)
def test_a_backbone_gets_a_pooled_head(tail, opset):
    weights = {"w": normal(16, 3, 3, 3) / 3, "tokens": ints(0, 16, -1)}
    source = model(
        [node("Conv", "x,w", "c"), *tail], weights, inputs={"x": ["n", 3, 8, 8]}, opset=opset
    )
    call(f"train {saved(source)} --data {pictures()} --epochs 30 -o t.onnx")
    assert reference("t.onnx", {"x": normal(2, 3, 8, 8)})[0].shape == (2, 3)
    assert accuracy("t.onnx --data pictures") == 1
    assert json.loads(metadata_of("t.onnx")["class_names"]) == sorted(RGB)


def test_an_encoder_is_pooled_under_its_mask():
    nodes = [node("Gather", "e,input_ids", "h"), node("LayerNormalization", "h,g")]
    inputs = dict.fromkeys(["input_ids", "attention_mask"], (np.int64, ["n", "length"]))
    source = model(
        nodes,
        {"e": normal(9, 16), "g": ones(16)},
        inputs=inputs,
        outputs={"y": ["n", "length", 16]},
    )
    ids = np.random.default_rng(0).integers(0, 9, (64, 5))
    data = {
        "input_ids": ids,
        "attention_mask": np.eye(1, 5, dtype=int).repeat(64, 0),
        "labels": ids[:, 0] % 3,
    }
    trainer = og.Trainer(og.load(source))
    trainer.fit(data, epochs=30, progress=False)
    assert trainer.evaluate(data)["accuracy"] == 1
    trainer.export("t.onnx")
    onnx.checker.check_model("t.onnx", full_check=True)
    logits, _ = reference("t.onnx", {"input_ids": ids[:, :1], "attention_mask": ids[:, :1] * 0 + 1})
    np.testing.assert_array_equal(logits.argmax(1), data["labels"])


ROWS = normal(200, 6)
KINDS = ROWS[:, :3].argmax(1)


def features(*tail, width=32):
    nodes = [node("MatMul", "x,w", "z"), *(tail or [node("Relu", "z")])]
    weights = {"w": normal(6, width) / 3, "cap": np.float32(30), "one": ints(1)}
    return model(nodes, weights, inputs={"x": ["n", 6]}, outputs={"y": ["n", width]})


@pytest.mark.parametrize(
    ("labels", "outputs"),
    [
        (KINDS, 3),
        (np.arange(200) % 20, 20),
        (ints(0, 4, 9)[KINDS], 10),
        (np.eye(3, dtype="f")[KINDS], 3),
        (ROWS[:, :4] > 0, 4),
        (ROWS[:, :2], 2),
        (ROWS[:, 0], 1),
        (np.round(3 * ROWS[:, 0] + 15), 1),
    ],
)
def test_a_backbones_head_suits_labels_that_are_numbers(labels, outputs):
    np.savez("d.npz", x=ROWS, labels=labels)
    for data in ["d.npz", table(ROWS, labels)] if labels.ndim == 1 else ["d.npz"]:
        call(f"train {saved(features())} --data {data} -o t.onnx")
        assert reference("t.onnx", {"x": ROWS})[0].shape == (200, outputs)


@pytest.mark.parametrize(
    "tail",
    [
        [node("Exp", "z", "e"), node("ReduceSum", "e,one", "s"), node("Div", "e,s")],
        [node("ReduceLogSumExp", "z", "s", axes=[1]), node("Sub", "z,s")],
        [node("Softmax", "z", "p"), node("Log", "p")],
        [node("Div", "z,cap", "d"), node("Tanh", "d", "t"), node("Mul", "t,cap")],
    ],
)
def test_a_classifier_is_no_backbone_though_the_data_lacks_most_classes(tail):
    trainer = og.Trainer(og.load(features(*tail)))
    trainer.fit({"x": ROWS, "labels": KINDS}, progress=False)
    assert list(trainer.model.run({"x": ROWS})) == ["y"]


def test_an_encoder_gets_a_head_for_each_position_if_its_labels_are():
    nodes = [node("Gather", "e,input_ids", "h"), node("LayerNormalization", "h,g")]
    source = model(
        nodes,
        {"e": normal(9, 16), "g": ones(16)},
        inputs={"input_ids": (np.int64, ["n", "length"])},
        outputs={"y": ["n", "length", 16]},
    )
    ids = np.random.default_rng(0).integers(0, 9, (64, 5))
    np.savez("d.npz", input_ids=ids, labels=ids % 3)
    line = f"train {saved(source)} --data d.npz --checkpoint c.safetensors --resume -o t.onnx"
    call(f"{line} --epochs 20")
    call(f"{line} --epochs 30")
    assert (reference("t.onnx", {"input_ids": ids})[0].argmax(2) == ids % 3).all()


def test_channels_are_found_behind_a_gate():
    nodes = [
        node("Conv", "x,k", "c"),
        node("ReduceMean", "c", "m", axes=[2], keepdims=0),
        node("MatMul", "m,w", "g"),
        node("Unsqueeze", "g,last", "gate"),
        node("Mul", "c,gate", "h"),
        node("Relu", "h"),
    ]
    weights = {"k": normal(16, 2, 3), "w": normal(16, 16), "last": ints(2)}
    loaded = og.load(model(nodes, weights, inputs={"x": ["n", 2, 50]}))
    loaded.replace_head(3)
    assert loaded.parameters["head.weight"].shape == (16, 3)
