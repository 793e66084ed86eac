"""Attention as exporters spell it, against the same graph in float64, which has no kernel."""

import numpy as np
import pytest
from onnx import numpy_helper
from support import assert_close, model, node, normal

import onnxgrad as og

LOWEST = np.finfo(np.float32).min
SHAPES = {
    "q": (2, 3, 21, 10),
    "k": (2, 3, 10, 19),
    "v": (2, 3, 19, 7),
    "bias": (3, 21, 19),
    "heat": (3, 1, 1),
}
HIDDEN = np.triu(np.ones((21, 19), bool), 1)
HIDDEN[4] = True
CONSTANTS = {
    "hidden": HIDDEN,
    "shown": ~HIDDEN,
    "odd": np.arange(19) % 2 == 1,
    "padding": np.where(normal(2, 1, 1, 19) > 1, -1e4, 0),
    "causal": np.where(HIDDEN, -np.inf, 0),
    "lowest": np.float64(LOWEST),
    "three": np.float64(3),
    "zero": np.float64(0),
    "ratio": np.float32(0.25),
    "yes": np.bool_(True),
    "joined": np.array([6, 21, -1]),
    "joined_keys": np.array([6, -1, 19]),
    "apart": np.array([2, 3, 21, 19]),
    "windows": np.array([1, 2, 3, 21, 19]),
    "slopes": normal(6, 1, 19).astype(np.float64),
}
SCORES = "MatMul q,k s; "
BATCHED = "Reshape q,joined r; Reshape k,joined_keys t; MatMul r,t s; "
FORMS = {
    "batched products": BATCHED
    + "Reshape s,apart a; Add a,padding b; Add b,bias c; Reshape c,joined d; Softmax d e;"
    + "Dropout e,ratio,yes f; Reshape f,apart p",
    "batched with slopes": BATCHED
    + "Add slopes,s a; Reshape a,apart b; Add b,padding c; Softmax c d; Reshape d,joined e;"
    + "Dropout e,ratio,yes f; Reshape f,apart p",
    "selected apart": BATCHED
    + "Reshape s,apart a; Where shown,a,three b; Reshape b,joined c; Softmax c d;"
    + "Reshape d,apart p",
    "shifted windows": SCORES
    + "Add s,bias a; Reshape a,windows b; Add b,padding c; Reshape c,apart d; Softmax d p",
    "learned temperature": SCORES + "Mul s,heat a; Add a,bias b; Softmax b p",
    "divided by its temperature": BATCHED
    + "Reshape s,apart a; Exp heat b; Div a,b c; Mul c,three d; Softmax d p",
    "a factor for each key": SCORES + "Mul s,bias a; Softmax a p",
    "plain": SCORES + "Softmax s p",
    "scaled and padded": SCORES + "Div s,three a; Add a,padding b; Softmax b p",
    "scaled operands": "Mul q,three a; Div k,three b; MatMul a,b s; Softmax s p",
    "selected": SCORES + "Mul three,s a; Where shown,a,lowest b; Add padding,b c; Softmax c p",
    "filled": SCORES + "Where hidden,three,s a; Softmax a p",
    "learned bias": SCORES + "Add s,bias a; Add a,padding b; Softmax b p",
    "dropped": SCORES + "Add s,bias a; Softmax a b; Dropout b,ratio,yes p",
    "scaled after its mask": SCORES + "Add s,bias a; Div a,three b; Softmax b p",
    "selected after its bias": SCORES + "Add s,bias a; Where shown,a,lowest b; Softmax b p",
    "filled and scaled": SCORES
    + "Add bias,s a; Where hidden,three,a b; Mul b,three c; Softmax c p",
    "selected twice": SCORES
    + "Where odd,s,three a; Add a,bias b; Where hidden,three,b c; Softmax c p",
    "two fills": SCORES + "Where odd,s,three a; Where hidden,lowest,a b; Softmax b p",
}


def spelled(form, dtype, shapes=SHAPES):
    nodes = [node(*words.split()) for words in f"{form}; MatMul p,v y".split(";")]
    constants = {k: v.astype(dtype) if v.dtype == np.float64 else v for k, v in CONSTANTS.items()}
    return model(nodes, constants, inputs=dict.fromkeys(shapes, (dtype, None)))


@pytest.mark.parametrize("name", FORMS)
def test_results_and_gradients(name):
    inputs = {key: normal(*shape) for key, shape in SHAPES.items()}
    seed = {"y": normal(2, 3, 21, 7)}
    ours, exact = (og.load(spelled(FORMS[name], dtype)) for dtype in (np.float32, np.float64))
    assert_close(ours.run(inputs)["y"], exact.run(inputs)["y"])
    wanted = exact.vjp(inputs, seed, wrt=list(SHAPES))
    for key, found in ours.vjp(inputs, seed, wrt=list(SHAPES)).items():
        assert_close(found, wanted[key])


@pytest.mark.parametrize("name", sorted(FORMS.keys() - {"two fills", "a factor for each key"}))
def test_no_scores_are_kept(name):
    source = spelled(FORMS[name], np.float32, ["q", "k", "bias", "heat"])
    source.graph.initializer.append(numpy_helper.from_array(normal(2, 3, 19, 1), "v"))
    trainer = og.Trainer(og.load(source), loss="mse", trainable=["v"])
    inputs = {"q": normal(2, 3, 21, 1), "k": normal(2, 3, 1, 19), "bias": normal(1, 19)}
    trainer.step({**inputs, "heat": normal(3, 1, 1), "labels": normal(2, 3, 21, 1)})
    assert trainer.activation_bytes < 2 * 3 * 21 * 19 * 4


@pytest.mark.parametrize("name", ["learned bias", "dropped", "filled"])
@pytest.mark.filterwarnings("ignore:overflow")
def test_in_a_float16_file(name):
    inputs = {key: normal(*shape).astype(np.float16) for key, shape in SHAPES.items()}
    seed = {"y": normal(2, 3, 21, 7).astype(np.float16)}
    ours, exact = (
        og.load(spelled(FORMS[name], dtype)).vjp(inputs, seed, wrt=list(SHAPES))
        for dtype in (np.float16, np.float64)
    )
    for key, found in ours.items():
        assert_close(found, exact[key], 4e-3)


def test_a_float16_query_does_not_take_a_factor_that_would_overflow_it():
    lines = ["MatMul q,k s", "Mul s,heat a", "Softmax a p", "MatMul p,v y"]
    inputs = {"q": [[700]], "k": [[1e-3, 2e-3]], "v": [[1], [2]], "heat": [[100]]}
    source = model(
        [node(*line.split()) for line in lines], inputs=dict.fromkeys(inputs, (np.float16, None))
    )
    assert og.load(source).run({k: np.float16(v) for k, v in inputs.items()})["y"] == 2


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
def test_a_model_with_no_other_product_trains_in_any_precision(precision):
    source = spelled(FORMS["learned temperature"], np.float32, ["q", "k", "bias"])
    for key in ("v", "heat"):
        source.graph.initializer.append(numpy_helper.from_array(normal(*SHAPES[key]), key))
    batch = {key: normal(*SHAPES[key]) for key in ("q", "k", "bias")}
    losses = []
    for each in ("fp32", precision):
        trainer = og.Trainer(
            og.load(source), loss="mse", optimizer=og.SGD(30), trainable=["v"], precision=each
        )
        losses.append([trainer.step({**batch, "labels": normal(2, 3, 21, 7)}) for _ in range(4)])
    assert losses[0][-1] < 0.9 * losses[0][0]
    np.testing.assert_allclose(losses[1], losses[0], rtol=0.01)


def test_a_query_that_sees_nothing_gives_zeros_behind_the_exporters_guard():
    form = SCORES + "Add s,causal a; Softmax a b; IsNaN b c; Where c,zero,b p"
    inputs = {key: normal(*shape) for key, shape in SHAPES.items()}
    ours = og.load(spelled(form, np.float32))
    y = ours.run(inputs)["y"]
    assert_close(y, og.load(spelled(form, np.float64)).run(inputs)["y"])
    assert not y[:, :, 4].any()
    assert np.isfinite(ours.vjp(inputs, {"y": y}, wrt=["k"])["k"]).all()


@pytest.mark.parametrize(
    ("scoring", "weighing"),
    [
        (("q,k", "bthd,bshd->bhts"), ("p,v", "bhts,bshd->bthd")),
        (("k,q", "aecd,abcd->acbe"), ("p,v", "acbe,aecd->abcd")),
        (("q,k", "bthd,bshd->hbts"), ("p,v", "hbts,bshd->bthd")),
        (("q,k", "...qhd,...khd->...hqk"), ("v,p", "...khd,...hqk->...qhd")),
    ],
)
def test_spelled_with_einsum(scoring, weighing):
    nodes = [
        node("Mul", "k,w", "v"),
        node("Einsum", scoring[0], "s", equation=scoring[1]),
        node("Softmax", "s", "p"),
        node("Einsum", weighing[0], equation=weighing[1]),
    ]
    ours, exact = (
        og.load(
            model(nodes, {"w": normal(8).astype(dtype)}, inputs=dict.fromkeys("qk", (dtype, None)))
        )
        for dtype in (np.float32, np.float64)
    )
    inputs = {"q": normal(2, 500, 3, 8), "k": normal(2, 400, 3, 8)}
    seed = {"y": normal(2, 500, 3, 8, seed=1)}
    wanted = exact.vjp(inputs, seed, wrt=["q", "k"])
    for key, found in ours.vjp(inputs, seed, wrt=["q", "k"]).items():
        assert_close(found, wanted[key])
    trainer = og.Trainer(ours, loss="mse")
    trainer.step({**inputs, "labels": seed["y"]})
    assert trainer.activation_bytes < 500 * 400 * 4


@pytest.mark.parametrize(("samples", "heads"), [(1, 1), (1, 3), (2, 3)])
def test_heads_that_share_their_keys_and_values(samples, heads):
    lines = ["Mul x,w v", "MatMul q,k s", "Softmax s p", "MatMul p,v y"]
    ours, exact = (
        og.load(
            model(
                [node(*line.split()) for line in lines],
                {"w": normal(4).astype(dtype)},
                inputs=dict.fromkeys("qkx", (dtype, None)),
            )
        )
        for dtype in (np.float32, np.float64)
    )
    inputs = {
        "q": normal(samples, heads, 200, 4),
        "k": normal(samples, 1, 4, 300),
        "x": normal(samples, 1, 300, 4),
    }
    seed = {"y": normal(samples, heads, 200, 4, seed=1)}
    wanted = exact.vjp(inputs, seed, wrt=list(inputs))
    for key, found in ours.vjp(inputs, seed, wrt=list(inputs)).items():
        assert_close(found, wanted[key])
    trainer = og.Trainer(ours, loss="mse", trainable=["w"])
    trainer.step({**inputs, "labels": seed["y"]})
    assert trainer.activation_bytes < 200 * 300 * 4


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "fp8"])
def test_memory_is_linear_in_length(precision):
    lines = ["MatMul x,w q", "MatMul q,k s", "Softmax s a", "Dropout a,ratio p", "MatMul p,q y"]
    nodes = [node(*line.split()) for line in lines]
    nodes.insert(1, node("Transpose", "q", "k", perm=[0, 2, 1]))
    source = model(nodes, {"w": normal(16, 16) / 8, "ratio": np.float32(0.1)})
    trainer = og.Trainer(og.load(source), loss="mse", precision=precision)
    kept = []
    for length in (256, 2048):
        trainer.step({"x": normal(2, length, 16), "labels": normal(2, length, 16)})
        kept.append(trainer.activation_bytes)
    assert kept[1] <= 8.1 * kept[0]
