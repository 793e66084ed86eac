"""ONNXGRAD_DUMP and ONNXGRAD_SKIP, and the names of kernels."""

import re

import numpy as np
import onnx
import pytest
from support import DEVICE, assert_close, call, images, model, node, normal, small_cnn

import onnxgrad as og

pytestmark = pytest.mark.usefixtures("in_tmp")


def dumps_of(work, monkeypatch, folder):
    """The text after each pass, by its name, in their order."""
    monkeypatch.setenv("ONNXGRAD_DUMP", str(folder))
    work()
    monkeypatch.delenv("ONNXGRAD_DUMP")
    return {path.stem.split("-", 1)[1]: path.read_text() for path in sorted(folder.iterdir())}


def gradients():
    return og.Trainer(og.load(small_cnn())).gradients(images(8))


def optional_passes(monkeypatch):
    monkeypatch.setenv("ONNXGRAD_SKIP", "nonsense")
    with pytest.raises(og.Error, match='"nonsense", which is no pass') as raised:
        gradients()
    return re.search(r"can be skipped: ([a-z, -]*)", str(raised.value))[1].split(", ")


def test_each_pass_leaves_a_file_and_no_bit_changes(monkeypatch, tmp_path):
    plain, found = gradients(), {}
    dumps = dumps_of(lambda: found.update(gradients()), monkeypatch, tmp_path / "new" / "folder")
    assert all(np.array_equal(plain[name], found[name]) for name in plain)
    order = [name for name in dumps if name in ("lower", "autodiff", "layout", "merge", "kernels")]
    assert order == ["lower", "autodiff", "layout", "merge", "kernels"]
    assert "ConvWeightGrad" not in dumps["lower"]
    assert "ConvWeightGrad" in dumps["autodiff"]
    assert dumps["merge"].count("Elementwise") < dumps["layout"].count("Elementwise") / 2
    reasons = "  # not depthwise: " if DEVICE == "cpu" else ""  # Only the CPU gives them.
    assert re.search(rf"\(Conv\)\n\d+: Conv .*?kernel im2col\n{reasons}", dumps["kernels"], re.S)
    assert dumps_of(gradients, monkeypatch, tmp_path / "again") == dumps


def test_skipping_any_optional_pass_changes_only_the_rounding(monkeypatch, tmp_path):
    plain, names = gradients(), optional_passes(monkeypatch)
    assert {"attention", "inline", "merge"} < set(names)
    for number, skipped in enumerate([*names, " , ".join(names)]):
        monkeypatch.setenv("ONNXGRAD_SKIP", skipped)
        found = {}
        # A dump has the verifier check each schedule.
        dumps = dumps_of(lambda: found.update(gradients()), monkeypatch, tmp_path / str(number))  # noqa: B023
        assert not set(dumps) & set(skipped.split(" , "))
        for name in plain:
            assert_close(found[name], plain[name])


def test_attention_stays_spelled_out_if_its_pass_is_skipped(monkeypatch, tmp_path):
    inputs = {"q": normal(2, 9, 8), "k": normal(2, 8, 9), "v": normal(2, 9, 8)}
    nodes = [node("MatMul", "q,k", "s"), node("Softmax", "s", "p"), node("MatMul", "p,v")]
    source = model(nodes, inputs=dict.fromkeys(inputs))
    for skipped, is_fused in ("", True), ("attention", False):
        monkeypatch.setenv("ONNXGRAD_SKIP", skipped)
        dumps = dumps_of(lambda: og.load(source).run(inputs), monkeypatch, tmp_path / f"a{skipped}")
        assert ("kernel attention" in dumps["kernels"]) == is_fused


def test_a_required_pass_and_a_folder_that_cannot_be_made_are_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXGRAD_SKIP", "layout")
    with pytest.raises(og.Error, match='"layout", which is required'):
        gradients()
    monkeypatch.delenv("ONNXGRAD_SKIP")
    (tmp_path / "file").write_text("mine")
    with pytest.raises(og.Error, match="ONNXGRAD_DUMP: cannot make the folder"):
        dumps_of(gradients, monkeypatch, tmp_path / "file")
    assert (tmp_path / "file").read_text() == "mine"


def test_a_name_in_a_dump_stays_text(monkeypatch, tmp_path):
    source = model([node("Relu", "x", name="a\x1b[2J\n%9 = Evil")])
    dumps = dumps_of(lambda: og.load(source).run({"x": normal(3)}), monkeypatch, tmp_path / "dump")
    assert all("\x1b" not in text and "\n%9" not in text for text in dumps.values())


def test_bench_and_the_report_show_each_kernel_beside_its_node(tmp_path):
    source = small_cnn()
    next(each for each in source.graph.node if each.op_type == "Conv").name = "stem"
    onnx.save(source, "model.onnx")
    np.savez("data.npz", **images(8))
    assert re.search(
        r'im2col +node "stem" \(Conv\)', call("bench model.onnx --data data.npz").stdout
    )
    call("train model.onnx --data data.npz -o tuned.onnx --report run.html")
    assert re.search(r"im2col<[^\n]{,60}stem", (tmp_path / "run.html").read_text())
