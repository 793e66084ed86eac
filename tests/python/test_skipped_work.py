"""Work that is left out changes no result: padding, shared prefixes, zeros and frozen layers."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, model, node, normal, pictures, reference
from text_models import chat, encoder, language_model, write_rows

import onnxgrad as og

pytestmark = pytest.mark.usefixtures("in_tmp")


def words(count, seed):
    generator = np.random.default_rng(seed)
    return ["".join(generator.choice(list("abc"), generator.integers(1, 14))) for _ in range(count)]


def packed_and_padded(folder, rows, monkeypatch, **options):
    """Compares the weights after both, and returns the dump of the packed step, if there is one."""
    states = []
    for name, value in ("ONNXGRAD_DUMP", "dump"), ("ONNXGRAD_SKIP", "pack-tokens"):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            trainer = og.Trainer(og.load(folder), optimizer=og.SGD(0.05), **options)
            trainer.fit(write_rows(rows), batch_size=5, epochs=1, progress=False)
            states.append(trainer.model.state)
    for name, value in states[0].items():
        np.testing.assert_allclose(value, states[1][name], atol=1e-5)
    return "".join(file.read_text() for file in Path("dump").glob("*pack-tokens.txt"))


@pytest.mark.parametrize("options", [{}, {"lora": og.LoRA(rank=2)}, {"accumulate": 2}])
def test_chats_share_their_start(options, monkeypatch):
    rows = [chat("abcabcabc" + a, b, b, a) for a, b in zip(words(13, 0), words(13, 1), strict=True)]
    dump = packed_and_padded(language_model(), rows, monkeypatch, **options)
    assert all(", 1]" in line for line in dump.splitlines() if "CrossEntropy" in line)
    assert "CrossEntropy" in dump


@pytest.mark.parametrize(
    "loss",
    [og.CrossEntropy(), og.CrossEntropy(label_smoothing=0.1), [(0.5, og.CrossEntropy())] * 2],
)
def test_labels_within_a_shared_start(loss, monkeypatch):
    rows = [{"text": "abcabcabcabc" + each} for each in words(12, 0)]
    assert packed_and_padded(language_model(), rows, monkeypatch, loss=loss)


@pytest.mark.parametrize("head_scale", [None, 0, 1])
def test_an_encoder_is_packed_unless_it_sees_its_padding(head_scale, monkeypatch):
    sees_padding = head_scale is not None
    path = Path(encoder(), "model.onnx")
    if sees_padding:
        proto = onnx.load(path)
        proto.graph.node.append(node("ReduceMax", "last_hidden_state,axes", "pooled", keepdims=0))
        proto.graph.node.append(node("MatMul", "pooled,head", "logits"))
        width = proto.graph.output[0].type.tensor_type.shape.dim[2].dim_value
        for name, value in ("axes", np.int64([1])), ("head", head_scale * normal(width, 2)):
            proto.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
        proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("logits", 1, ["n", 2]))
        onnx.save(proto, path)
    rows = [{"text": each, "label": "xy"[i % 2]} for i, each in enumerate(words(23, 0))]
    assert bool(packed_and_padded(path.parent, rows, monkeypatch)) != sees_padding


def test_rows_of_zeros_are_multiplied_unless_they_are_spare():
    a, b = normal(64, 48), normal(48, 70)
    a[40:], b[3, 5], b[40:], a[7, 45] = 0, np.nan, 0, np.inf
    loaded = og.load(model([node("MatMul", "a,b")], {}, inputs={"a": [64, 48], "b": [48, 70]}))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(loaded.run({"a": a, "b": b})["y"], a @ b, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 3, 70])
@pytest.mark.parametrize(("block", "has_zeros"), [(32, False), (64, True), (128, False)])
def test_weights_of_four_bits_are_read_as_they_are(rows, block, has_zeros):
    k, n, generator = 7 * 128, 203, np.random.default_rng(0)
    weights = {
        "codes": generator.integers(256, size=(n, k // block, block // 2), dtype=np.uint8),
        "scales": 0.01 * normal(n * k // block),
    }
    if has_zeros:
        weights["zeros"] = generator.integers(256, size=n * k // block // 2, dtype=np.uint8)
    form = {"K": k, "N": n, "bits": 4, "block_size": block, "domain": "com.microsoft"}
    proto = model(
        [node("MatMulNBits", ",".join(["x", *weights]), **form)], weights, inputs={"x": ["m", k]}
    )
    if all(each.domain != "com.microsoft" for each in proto.opset_import):
        proto.opset_import.add(domain="com.microsoft", version=1)
    matrix = reference(proto, {"x": np.eye(k, dtype=np.float32)})[0]
    loaded, x, gradient = og.load(proto), normal(rows, k), normal(rows, n)
    np.testing.assert_allclose(loaded.run({"x": x})["y"], x @ matrix, atol=1e-4)
    found = loaded.vjp({"x": x}, {"y": gradient}, wrt=["x", "scales"])
    np.testing.assert_allclose(found["x"], gradient @ matrix.T, atol=1e-4)
    by_block = (matrix * (x.T @ gradient)).T.reshape(-1, block).sum(1)
    np.testing.assert_allclose(found["scales"] * weights["scales"], by_block, atol=1e-3)


def backbone(first):
    nodes = [
        node(first, "x", "kept"),
        node("Conv", "kept,frozen", "maps"),
        node("GlobalAveragePool", "maps", "pooled"),
        node("Flatten", "pooled", "features"),
        node("MatMul", "features,head"),
    ]
    weights = {
        "frozen": np.float32(np.arange(108).reshape(4, 3, 3, 3) % 7 - 3) / 9,
        "head": np.eye(4, 3, dtype=np.float32),
    }
    return model(nodes, weights, inputs={"x": ["n", 3, 8, 8]}, outputs={"y": ["n", 3]})


@pytest.mark.parametrize("case", ["plain", "crops", "dropout", "changed"])
def test_frozen_layers_run_once_if_they_would_give_the_same(case, monkeypatch):
    source = backbone("Dropout" if case == "dropout" else "Identity")
    data = og.Dataset(pictures(), crop=case == "crops", mean=0.5, std=0.5)
    found = []
    for runs, epochs in (3, 1), (1, 3):
        trainer = og.Trainer(og.load(source), optimizer=og.SGD(0.1), trainable=["head"])

        def change(metrics, own=trainer.model.parameters):
            if case == "changed":
                own["frozen"] = own["frozen"] * 0.5

        monkeypatch.setenv("ONNXGRAD_DUMP", f"dump{epochs}")
        options = {"batch_size": 5, "validation": data, "on_epoch": change, "progress": False}
        last = [trainer.fit(data, epochs=epochs, **options)[-1] for _ in range(runs)][-1]
        found.append(np.append(trainer.model.parameters["head"], last["val_loss"]))
    assert_close(found[1], found[0])
    programs = [file.read_text() for file in Path("dump3").glob("*kernels.txt")]
    convolves = ["(Conv)" in text for text in programs if "# backward" in text]
    assert set(convolves) == {case in ("crops", "dropout")}


@pytest.mark.parametrize("case", ["labels are the input", "time comes first"])
def test_features_that_cannot_be_kept_by_row(case):
    order = [1, 0, 2] if case == "time comes first" else [0, 1, 2]
    nodes = [
        node("Transpose", "x", "steps", perm=order),
        node("MatMul", "steps,frozen", "features"),
        node("MatMul", "features,head", "each"),
        node("Transpose", "each", perm=order),
    ]
    source = model(nodes, {"frozen": normal(3, 5), "head": normal(5, 3)}, inputs={"x": ["n", 8, 3]})
    data = {"x": normal(32, 8, 3), "labels": normal(32, 8, 3, seed=1)}
    loss = og.MSE(labels="x" if case == "labels are the input" else "labels")
    found = []
    for runs, epochs in (3, 1), (1, 3):
        trainer = og.Trainer(og.load(source), loss=loss, optimizer=og.SGD(0.01), trainable=["head"])
        for _ in range(runs):
            trainer.fit(data, epochs=epochs, batch_size=8, progress=False)
        found.append(trainer.model.parameters["head"])
    assert_close(*found)
