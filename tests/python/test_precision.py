"""Training in bf16, fp16 and fp8."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import (
    assert_close,
    constant,
    graph,
    graphcore,
    images,
    ints,
    model,
    node,
    normal,
    ones,
    small_cnn,
)

import onnxgrad as og

# How far a gradient may be from float32's, as a share of its norm.
ERRORS = {"bf16": 0.1, "fp16": 0.03, "fp8": 0.35}
precisions = pytest.mark.parametrize("precision", ERRORS)


def assert_like_float32(source, batch, precision, loss="mse"):
    trainers = [og.Trainer(og.load(source), loss=loss, precision=p) for p in ("fp32", precision)]
    wanted, found = (trainer.gradients(batch) for trainer in trainers)
    for name, gradient in wanted.items():
        assert found[name].dtype == np.float32
        assert np.linalg.norm(found[name] - gradient) <= ERRORS[precision] * np.linalg.norm(
            gradient
        ), name
    losses = [trainer.step(batch) for trainer in trainers]
    assert losses[1] == pytest.approx(losses[0], rel=ERRORS[precision] / 3)
    assert trainers[1].skipped_steps == 0


def around(nodes, constants):
    """`nodes` lead from h to g, between two products."""
    weights = {"w": normal(8, 8) / 3, "v": normal(8, 8, seed=1) / 3, **constants}
    nodes = [node("MatMul", "x,w", "h"), *nodes, node("MatMul", "g,v")]
    return model(nodes, weights)


BATCH = {"x": normal(4, 8, 8), "labels": normal(4, 8, 8, seed=1)}
NORM = [
    node("ReduceMean", "big", "mean", axes=[-1]),
    node("Sub", "big,mean", "d"),
    node("Pow", "d,two", "p"),
    node("ReduceMean", "p", "variance", axes=[-1]),
    node("Sqrt", "variance", "s"),
    node("Div", "d,s", "g"),
]
LARGE = {"large": np.float32(300), "two": np.float32(2), "one": ones(8)}
MASK = np.triu(np.full((8, 8), np.finfo(np.float32).min), 1)
MASK[3] = MASK.min()
MIDDLES = {
    "mask": ([node("Add", "h,mask", "m"), node("Softmax", "m", "g")], {"mask": MASK}),
    "learned bias and mask": (
        [node("Add", "bias,mask", "b"), node("Add", "h,b", "m"), node("Softmax", "m", "g")],
        {"mask": MASK, "bias": normal(8, 8)},
    ),
    "where": (
        [node("Where", "hide,low,h", "m"), node("Softmax", "m", "g")],
        {"hide": MASK < 0, "low": MASK.min()},
    ),
    "norm": ([node("Mul", "h,large", "big"), node("LayerNormalization", "big,one", "g")], LARGE),
    "spelled norm": ([node("Mul", "h,large", "big"), *NORM], LARGE),
    "clip": ([node("Exp", "h", "e"), node("Clip", "e,,large", "g")], LARGE),
    "maximum": ([node("ReduceMax", "h", "m", axes=[-1]), node("Add", "m,h", "g")], {}),
    "moves": (
        [
            node("Split", "h", "a,b", axis=2),
            node("Gather", "a,i", "c", axis=2),
            node("Concat", "b,c", "g", axis=2),
        ],
        {"i": ints(3, 0, 0, 1)},
    ),
    "lstm": (
        [node("LSTM", "h,lw,lr", "all", hidden_size=8), node("Squeeze", "all,axis", "g")],
        {"lw": normal(1, 32, 8) / 3, "lr": normal(1, 32, 8, seed=1) / 3, "axis": ints(1)},
    ),
    "gru": (
        [
            node("GRU", "h,gw,gr", "all", hidden_size=8, linear_before_reset=1),
            node("Squeeze", "all,axis", "g"),
        ],
        {"gw": normal(1, 24, 8) / 3, "gr": normal(1, 24, 8, seed=1) / 3, "axis": ints(1)},
    ),
    "turns that share a weight": (
        [
            node("Reshape", "h,flat", "s0"),
            *(node("MatMul", f"s{i},shared", f"s{i + 1}") for i in range(4)),
            node("Reshape", "s4,back", "g"),
        ],
        {"flat": ints(4, 64), "back": ints(4, 8, 8), "shared": normal(64, 64) / 8},
    ),
    "pools": (
        [
            node("AveragePool", "h", "a", kernel_shape=[3], pads=[1, 1]),
            node("ConvTranspose", "a,filters", "g", pads=[1, 1]),
        ],
        {"filters": normal(8, 8, 3) / 5},
    ),
    "branch": (
        [
            node("ReduceSum", "h", "total", keepdims=0),
            node("Less", "total,large", "small"),
            node(
                "If",
                "small",
                "g",
                then_branch=graph([node("Tanh", "h", "t")], {}, {"t": None}),
                else_branch=graph([node("Neg", "h", "n")], {}, {"n": None}),
            ),
        ],
        LARGE,
    ),
}


@precisions
@pytest.mark.parametrize("name", MIDDLES)
def test_gradients_are_near_float32s(precision, name):
    assert_like_float32(around(*MIDDLES[name]), BATCH, precision)


@precisions
def test_a_cnn_learns_the_same_bits_each_time(precision):
    assert_like_float32(small_cnn(), images(64), precision, "cross_entropy")
    histories = []
    for _ in range(2):
        trainer = og.Trainer(og.load(small_cnn()), optimizer=og.AdamW(1e-2), precision=precision)
        histories.append(trainer.fit(images(300), epochs=4, batch_size=32, progress=False))
    assert histories[0] == histories[1]
    assert trainer.evaluate(images(100, seed=1))["accuracy"] > 0.95
    assert (trainer.loss_scale > 1) == (precision == "fp16")


def test_probabilities_under_a_loss_in_the_graph_do_not_underflow():
    nodes = [node("MatMul", "x,w", "z"), node("Softmax", "z", "p"), graphcore("Nll", "p,labels")]
    source = model(
        nodes, {"w": np.float32([[30, 0]])}, inputs={"x": None, "labels": (np.int64, None)}
    )
    trainer = og.Trainer(og.load(source), loss=og.Output("y"), precision="fp16")
    assert trainer.step({"x": ones(1, 1), "labels": [1]}) == pytest.approx(30)
    assert (trainer.skipped_steps, trainer.loss_scale) == (0, 2)


def test_an_index_from_a_product_leaves_that_narrow_and_is_still_checked():
    nodes = [node("MatMul", "x,w", "h"), node("Cast", "h", "i", to=7), node("Gather", "table,i")]
    source = model(nodes, {"w": ones(1, 1), "table": np.arange(4, dtype=np.float32)})
    assert loss_of(source, {"x": [[1.999]]}, "fp32") == 1
    assert loss_of(source, {"x": [[1.999]]}, "bf16", trainable=["w", "table"]) == 2
    with pytest.raises(og.Error, match=r"Gather.*4"):
        loss_of(source, {"x": [[3.999]]}, "bf16", trainable=["w", "table"])


def loss_of(source, batch, precision, **options):
    return og.Trainer(og.load(source), loss=og.Output("y"), precision=precision, **options).step(
        batch
    )


@pytest.mark.parametrize(
    ("precision", "operands", "result"),
    [
        ("bf16", ml_dtypes.bfloat16, ml_dtypes.bfloat16),
        ("fp16", np.float16, np.float16),
        ("fp8", ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16),
    ],
)
def test_operands_are_rounded_and_sums_are_not(precision, operands, result):
    def rounded(a):
        scale = 2 ** np.floor(np.log2(448 / np.abs(a).max())) if precision == "fp8" else 1
        return (a * scale).astype(operands).astype(np.float64) / scale

    x, w = 1e-3 * np.abs(normal(1, 5000)), 100 * np.abs(normal(5000, 1))
    source = model([node("MatMul", "x,w")], {"w": w})
    wanted = (rounded(x) @ rounded(w)).item()
    assert loss_of(source, {"x": x}, precision) == pytest.approx(
        wanted, rel=float(ml_dtypes.finfo(result).eps) / 2
    )
    trainer = og.Trainer(og.load(source), loss=og.Output("y"), precision=precision)
    assert_close(trainer.gradients({"x": x})["w"], rounded(x).T, 1e-7)


@precisions
def test_small_updates_add_up_in_the_master_weights(precision):
    loaded = og.load(model([node("MatMul", "x,w")], {"w": ones(1, 1)}))
    trainer = og.Trainer(loaded, loss=og.Output("y"), optimizer=og.SGD(2**-16), precision=precision)
    for _ in range(4):
        trainer.step({"x": ones(1, 1)})
    assert loaded.parameters["w"].item() == 1 - 2**-14


@precisions
def test_positions_and_angles_stay_exact(precision):
    nodes = [
        constant("period", ones(1, 1)),
        node("Reciprocal", "period", "frequency"),
        node("Cast", "position", "p", to=1),
        node("MatMul", "p,frequency", "angle"),
        node("Sin", "angle", "wave"),
        node("MatMul", "wave,w"),
    ]
    source = model(nodes, {"w": ones(1, 1)}, inputs={"position": (np.int64, None)})
    found = loss_of(source, {"position": [[1001]]}, precision)
    assert found == pytest.approx(np.sin(1001), rel=0.05)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_finite_constant_saturates(precision):
    nodes = [
        constant("low", MASK[:1, 1:2]),
        node("Abs", "low", "high"),
        node("Mul", "x,w", "h"),
        node("MatMul", "h,high"),
    ]
    largest = ml_dtypes.finfo(np.float16 if precision == "fp16" else ml_dtypes.bfloat16).max
    trainer = og.Trainer(
        og.load(model(nodes, {"w": ones(1, 1)})),
        loss=og.Output("y"),
        precision=precision,
        trainable=["w"],
    )
    assert trainer.step({"x": ones(1, 1) / 4}) == float(largest) / 4


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("precision", ["fp32", *ERRORS])
def test_a_narrow_file_trains_and_keeps_its_type(dtype, precision, tmp_path):
    source = small_cnn()
    number = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    for tensor in source.graph.initializer:
        if tensor.dims:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(dtype), tensor.name)
            )
    for info in (*source.graph.input, *source.graph.output):
        info.type.tensor_type.elem_type = number
    trainer = og.Trainer(og.load(source), optimizer=og.AdamW(1e-2), precision=precision)
    trainer.fit(images(300), epochs=4, batch_size=32, progress=False)
    assert (trainer.loss_scale > 1) == (
        precision == "fp16" or (precision, dtype) == ("fp32", np.float16)
    )
    assert trainer.model.parameters["fc.weight"].dtype == np.float32
    trainer.export(tmp_path / "out.onnx")
    assert {t.data_type for t in onnx.load(tmp_path / "out.onnx").graph.initializer if t.dims} == {
        number
    }
    assert (
        og.Trainer(og.load(tmp_path / "out.onnx")).evaluate(images(100, seed=1))["accuracy"] > 0.95
    )


def test_an_unknown_precision():
    with pytest.raises(og.Error, match=r'no precision "int4".*"bf16"'):
        og.Trainer(og.load(small_cnn()), precision="int4")
