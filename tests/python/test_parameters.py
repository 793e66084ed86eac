"""Which tensors of a file are trained."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import (
    assert_close,
    constant,
    constant_q,
    declare,
    dynamically_quantized,
    gradients_of_sum,
    images,
    ints,
    merged_norms,
    model,
    node,
    normal,
    ones,
    reference,
    shared_embedding,
    small_cnn,
)

import onnxgrad as og

W = normal(3, 3)


def also_an_input():
    source = model([node("MatMul", "x,w")], {"w": W})
    source.graph.input.extend(declare({"w": [3, 3]}))
    return source


@pytest.mark.parametrize(
    "source",
    [
        model([node("MatMul", "x,w")], {"w": W}),
        model([constant("w", W), node("MatMul", "x,w")]),
        model([constant("w", W), node("Transpose", "w", "t"), node("MatMul", "x,t")]),
        model([node("Cast", "w", "c", to=1), node("MatMul", "x,c")], {"w": W.astype(np.float16)}),
        also_an_input(),
    ],
)
def test_weights_are_found(source):
    assert [info.name for info in og.load(source).inputs] == ["x"]
    assert_close(gradients_of_sum(source, {"x": ones(2, 3)})["w"], 2 * ones(3, 3))


def test_other_constants_are_not_trained():
    angles = np.outer(np.arange(8), 100.0 ** -np.linspace(0, 1, 8)).astype(np.float32)
    constants = {
        "mean": normal(1, 3, 1, 1),
        "deviation": 2 * ones(1, 3, 1, 1),
        "divisor": np.float32([8]),
        "mask": np.triu(np.full((8, 8), -np.inf, np.float32), 1),
        "triangle": np.tril(ones(8, 8)),
        "cosines": np.cos(angles),
        "sines": np.sin(angles),
        "low": np.float32([-5]),
        "unused": normal(4),
    }
    nodes = [
        node("Sub", "x,mean", "a"),
        node("Div", "a,deviation", "b"),
        node("Conv", "b,w", "c"),
        node("Div", "c,divisor", "d"),
        node("Mul", "d,cosines", "e"),
        node("Mul", "e,sines", "f"),
        node("Add", "f,mask", "g"),
        node("Softmax", "g", "h"),
        node("Mul", "h,triangle", "i"),
        node("Clip", "i,low", "j"),
        node("Mul", "j,gain"),
    ]
    loaded = og.load(model(nodes, {**constants, "w": normal(2, 3, 1, 1), "gain": ones(2, 1, 1)}))
    assert list(loaded.parameters) == ["w", "gain"]
    og.Trainer(loaded, loss=og.Output("y")).step({"x": normal(2, 3, 8, 8)})
    for tensor in onnx.load_from_string(loaded.to_bytes()).graph.initializer:
        if tensor.name in constants:
            np.testing.assert_array_equal(
                onnx.numpy_helper.to_array(tensor), constants[tensor.name]
            )


def test_a_scale_and_offset_alone_are_a_layer():
    nodes = [node("Mul", "x,w", "a"), node("Add", "a,b")]
    assert list(og.load(model(nodes, {"w": normal(3), "b": normal(3)})).parameters) == ["w", "b"]


@pytest.mark.parametrize("fill", [ones, normal])
@pytest.mark.parametrize(
    "scaling",
    [
        [node("Div", "a,root", "n"), node("Mul", "n,scale", "s")],
        [node("Reciprocal", "root", "r"), node("Mul", "r,scale", "n"), node("Mul", "a,n", "s")],
    ],
)
def test_a_norm_that_is_spelled_out_has_parameters_in_constant_nodes(scaling, fill):
    nodes = [
        *(constant(name, fill(3)) for name in ("scale", "bias", "strides")),
        constant("half", np.float32([0.5])),
        node("MatMul", "x,w", "a"),
        node("Mul", "a,a", "squares"),
        node("ReduceMean", "squares", "mean"),
        node("Add", "mean,half", "variance"),
        node("Sqrt", "variance", "root"),
        *scaling,
        node("Mul", "s,half", "h"),
        node("Add", "h,bias", "b"),
        node("Mul", "b,strides"),
    ]
    assert set(og.load(model(nodes, {"w": W})).parameters) == {"w", "scale", "bias"}


@pytest.mark.parametrize(
    "lines",
    [
        ["Sqrt a root", "Mul root,fixed y"],
        ["Size a count", "Sqrt count root", "Div a,root b", "Add b,fixed y"],
        ["ReduceSumSquare a total", "Sqrt total root", "Div a,root b", "Mul b,fixed y"],
    ],
)
def test_other_square_roots_make_no_norm(lines):
    nodes = [node(*line.split()) for line in ["MatMul x,w a", *lines]]
    source = model([constant("fixed", normal(3)), *nodes], {"w": W})
    assert list(og.load(source).parameters) == ["w"]


def test_constant_nodes_with_the_names_of_paddlepaddle():
    parameters = {"embedding_0.w_0": W, "layer_norm_1.w_0": ones(3), "block_12.b_10": ones(1)}
    nodes = [
        *(constant(name, value) for name, value in parameters.items()),
        constant("const.0", np.float32([[0], [1], [1]]) * ones(3)),
        constant("helper.constant.0", ones(1)),
        node("Mul", "embedding_0.w_0,const.0", "table"),
        node("MatMul", "x,table", "a"),
        node("LayerNormalization", "a,layer_norm_1.w_0", "b"),
        node("Add", "b,block_12.b_10", "c"),
        node("Add", "c,helper.constant.0"),
    ]
    assert list(og.load(model(nodes)).parameters) == list(parameters)


@pytest.mark.parametrize(
    ("name", "canvas", "is_learned"),
    [("const_9", 0 * W, False), ("const_9", W, True), ("node_bias", 0 * W, True)],
)
def test_unnamed_zeros_that_are_scattered_into_are_not_trained(name, canvas, is_learned):
    nodes = [node("MatMul", "x,w", "a"), node("ScatterND", f"{name},rows,a", reduction="add")]
    source = model(nodes, {"w": W, name: canvas, "rows": np.int64([[2], [2]])})
    assert (name in og.load(source).parameters) == is_learned


TURNS = 2 * np.pi * np.outer(np.arange(33), np.arange(64)) / 64
PEAKS = np.geomspace(1, 32, 12)
TRIANGLES = np.stack([np.interp(np.arange(33), PEAKS, row) for row in np.eye(12)[1:-1]])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("weight", "is_learned"),
    [
        (np.cos(TURNS) * np.hanning(64), False),
        (np.vstack([np.cos(TURNS), -np.sin(TURNS)]) / 64, False),
        (np.sin(TURNS) * np.pad(np.hamming(48), 8), False),
        (TRIANGLES, False),
        (np.cos(TURNS) + normal(33, 64) / 20, True),
        (TRIANGLES + 0.01, True),
        (np.zeros((33, 10)), True),
        (np.ones((33, 10)), True),
        (np.eye(33, 10), True),
        (np.arange(330).reshape(33, 10), True),
    ],
)
def test_a_spectrogram_is_not_trained(weight, is_learned, is_transposed, dtype):
    weight = np.ascontiguousarray(weight.T if is_transposed else weight, dtype)
    nodes = [node("Cast", "w", "c", to=1), node("MatMul", "x,c")]
    assert ("w" in og.load(model(nodes, {"w": weight})).parameters) == is_learned


@pytest.mark.parametrize(
    ("patterns", "trained"),
    [(["*"], ["w"]), (["stft.*"], ["stft.basis"]), (["/stft", "w"], ["w", "stft.basis"])],
)
def test_a_pattern_that_matches_no_parameter_trains_what_is_left_out(patterns, trained):
    nodes = [node("MatMul", "x,stft.basis", "a", name="/stft"), node("MatMul", "a,w")]
    source = model(nodes, {"stft.basis": np.float32(np.cos(TURNS)), "w": normal(64, 2)})
    assert list(og.Trainer(og.load(source), loss="mse", trainable=patterns).trainable) == trained


@pytest.mark.parametrize(("before", "trained"), [("Softmax", []), ("Relu", ["bins"])])
def test_the_bins_of_a_box_are_not_trained(before, trained):
    nodes = [node(before, "x", "a"), node("Transpose", "a", "b"), node("Conv", "b,bins")]
    source = model(nodes, {"bins": np.arange(16, dtype=np.float32).reshape(1, 16, 1, 1)})
    assert list(og.load(source).parameters) == trained


@pytest.mark.parametrize("name", ["const_fold_opt__7", "helper.constant.0", "auto.cast.3", "gain"])
def test_an_exporters_scalar_with_axes_is_not_trained(name):
    nodes = [node("MatMul", "x,w", "a"), node("Mul", f"a,{name}")]
    loaded = og.load(model(nodes, {"w": W, name: 0.8 * ones(1, 1)}))
    assert (name in loaded.parameters) == (name == "gain")


def test_tensors_that_the_exporter_merged_are_parted():
    nodes = [node("Identity", "b1", "b2"), node("Gemm", "x,w,b1", "a"), node("Gemm", "a,w,b2")]
    loaded = og.load(model(nodes, {"w": W, "b1": 0 * ones(3)}))
    og.Trainer(loaded, loss=og.Output("y"), optimizer=og.SGD(lr=3)).step({"x": ones(2, 3)})
    saved = og.load(loaded.to_bytes()).parameters
    assert_close(saved["b2"], -ones(3))
    assert_close(saved["b1"], -W.sum(1))


def test_an_exact_name_makes_a_constant_trainable():
    loaded = og.load(model([node("Mul", "x,s")], {"s": np.float32(3)}))
    assert loaded.run({"x": [2]})["y"] == 6
    with pytest.raises(og.Error, match="nothing to train"):
        og.Trainer(loaded, loss=og.Output("y"))
    og.Trainer(loaded, loss=og.Output("y"), optimizer=og.SGD(lr=1), trainable=["s"]).step(
        {"x": [2]}
    )
    assert loaded.run({"x": [2]})["y"] == 2


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"frozen": ["conv.*"]}, ["bn.weight", "bn.bias", "fc.weight", "fc.bias"]),
        ({"trainable": ["/bn", "fc.*"], "frozen": ["*.bias"]}, ["bn.weight", "fc.weight"]),
    ],
)
def test_freezing_leaves_the_other_gradients_as_they_were(choice, names):
    whole = og.Trainer(og.load(small_cnn())).gradients(images(6))
    part = og.Trainer(og.load(small_cnn()), **choice).gradients(images(6))
    assert list(part) == names
    for name in names:
        assert_close(part[name], whole[name])


def test_a_frozen_norm_keeps_its_statistics():
    loaded = og.load(small_cnn(training_mode=1))
    before = dict(loaded.state)
    og.Trainer(loaded, trainable=["fc.*"]).step(images(6))
    changed = [name for name in before if (loaded.state[name] != before[name]).any()]
    assert changed == ["fc.weight", "fc.bias"]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"trainable": ["head.*"]}, r'trainable pattern "head\.\*" matches no'),
        ({"frozen": ["fc.*", "head"]}, 'frozen pattern "head" matches no'),
        ({"frozen": ["*"]}, "nothing to train"),
        ({"trainable": []}, "nothing to train"),
    ],
)
def test_bad_patterns(choice, message):
    with pytest.raises(og.Error, match=message):
        og.Trainer(og.load(small_cnn()), **choice)


def test_a_table_of_positions_that_has_passed_through_float16_is_not_trained():
    angles = np.outer(np.arange(50), 1e4 ** -np.linspace(0, 1, 16))
    positions = np.float32(np.float16(np.hstack([np.sin(angles), np.cos(angles)])))
    nodes = [node("MatMul", "x,w", "a"), node("Add", "a,embed_positions.weight")]
    source = model(nodes, {"w": normal(3, 32), "embed_positions.weight": positions})
    assert list(og.load(source).parameters) == ["w"]


def test_a_constant_q_front_end_is_not_trained_but_a_learned_one_is():
    assert list(og.load(constant_q()).parameters) == ["w"]
    learned = constant_q(normal(12, 64) + 1j * normal(12, 64, seed=1))
    assert list(og.load(learned).parameters) == ["re", "im", "w"]


def test_quantization_scales_are_not_trained():
    assert list(og.load(dynamically_quantized()).parameters) == ["bias", "head"]
    nodes = [
        node("Gather", "q,x", "r"),
        node("Cast", "r", "f", to=1),
        node("Mul", "f,steps", "e"),
        node("MatMul", "e,w"),
    ]
    source = model(
        nodes, {"q": np.int8(9 * W), "steps": normal(3), "w": W}, inputs={"x": (np.int64, None)}
    )
    assert list(og.load(source).parameters) == ["w"]


def test_tensors_that_a_simplifier_merged_are_parted(tmp_path):
    trainer = og.Trainer(og.load(merged_norms()), optimizer=og.SGD(0.05))
    assert (len(trainer.model.parameters), len(trainer.model.state)) == (6, 10)
    batch = {"x": 3 + 2 * normal(16, 4), "labels": np.arange(16) % 4}
    losses = [trainer.step(batch) for _ in range(150)]
    assert trainer.evaluate(batch)["loss"] == pytest.approx(losses[-1], 0.02)


def test_a_layer_that_is_applied_twice_keeps_its_one_bias():
    nodes = [node("Gemm", "x,w,b", "a"), node("Gemm", "a,w,b", "c"), node("Gemm", "c,other,b")]
    loaded = og.load(model(nodes, {"w": W, "other": -W, "b": 0 * ones(3)}))
    biases = [each.input[2] for each in onnx.load_from_string(loaded.to_bytes()).graph.node]
    assert biases == ["b", "b", "b_2"]


IDS = {"x": np.arange(6).reshape(2, 3), "labels": np.arange(6).reshape(2, 3) + 1}


def test_two_copies_of_an_embedding_are_trained_as_one(tmp_path):
    automatic, tied = (og.load(shared_embedding(normal(8, 4))) for _ in range(2))
    tied.tie("table", "copy")
    for loaded in tied, automatic:
        trainer = og.Trainer(loaded, optimizer=og.SGD(1))
        trainer.step(IDS)
    np.testing.assert_array_equal(automatic.state["copy"].T, tied.state["table"])
    trainer.export(tmp_path / "t.onnx")
    assert_close(reference(tmp_path / "t.onnx", {"x": IDS["x"]})[0], tied.run(IDS)["y"])
    automatic.tie("table", "copy")
    assert trainer.step(IDS) == og.Trainer(tied).step(IDS)


@pytest.mark.parametrize("choice", [{"frozen": ["table"]}, {"trainable": ["*", "copy"]}])
def test_the_copies_stay_apart_if_the_user_treats_them_so(choice):
    loaded = og.load(shared_embedding(normal(8, 4)))
    og.Trainer(loaded, **choice).step(IDS)
    assert (loaded.state["table"] != loaded.state["copy"].T).any()


def test_layers_that_only_start_out_equal_stay_apart():
    loaded = og.load(model([node("MatMul", "x,a", "h"), node("MatMul", "h,b")], {"a": W, "b": W}))
    assert og.Trainer(loaded).trainable == ["a", "b"]


def test_a_constant_that_is_trained_is_in_the_state_and_stays_trained(tmp_path):
    nodes = [node("Sub", "x,mean", "h"), node("MatMul", "h,w")]
    trainer = og.Trainer(
        og.load(model(nodes, {"mean": normal(3), "w": W})), trainable=["mean", "w"]
    )
    trainer.step({"x": normal(2, 3), "labels": [0, 1]})
    assert set(trainer.model.state) == {"mean", "w"}
    trainer.export(tmp_path / "t.onnx")
    assert set(og.load(tmp_path / "t.onnx").parameters) == {"mean", "w"}


def test_a_padding_row_stays_zero():
    rows = normal(5, 3) * (np.arange(5) != 2)[:, None]
    source = model([node("Gather", "table,x")], {"table": rows}, inputs={"x": (np.int64, None)})
    trainer = og.Trainer(og.load(source), loss=og.Output("y"))
    trainer.step({"x": np.arange(5)})
    assert (trainer.model.state["table"] != rows).all(1).tolist() == [1, 1, 0, 1, 1]


def test_the_settings_of_an_operator_are_not_trained():
    source = model(
        [node("Mul", "x,w", "a"), node("Resize", "a,,scales")],
        {"w": normal(1, 2, 2, 2), "scales": np.float32([1, 1, 2, 2])},
    )
    assert list(og.load(source).parameters) == ["w"]


def test_a_lookup_that_was_folded_for_each_position_is_not_trained():
    weights = {"w": normal(4, 4), "types": np.tile(normal(4), (2, 3, 1))}
    source = model([node("MatMul", "x,w", "a"), node("Add", "a,types")], weights)
    assert list(og.load(source).parameters) == ["w"]


def test_quantized_weights_stay_and_pass_the_gradient_on():
    packed = np.random.default_rng(0).integers(-128, 128, (3, 3)).astype(np.int8)
    weights = {"first": normal(3, 3), "packed": packed, "scale": ones(3) / 99, "head": normal(3, 2)}
    nodes = [
        node("MatMul", "x,first", "a"),
        node("DequantizeLinear", "packed,scale", "w"),
        node("MatMul", "a,w", "b"),
        node("MatMul", "b,head"),
    ]
    loaded = og.load(model(nodes, weights))
    og.Trainer(loaded).step({"x": normal(4, 3), "labels": ints(0, 1, 1, 0)})
    saved = onnx.load_from_string(loaded.to_bytes()).graph.initializer
    assert [t.name for t in saved if (numpy_helper.to_array(t) != weights[t.name]).any()] == [
        "first",
        "head",
    ]
