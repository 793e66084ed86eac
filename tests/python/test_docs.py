"""Runs the snippets in the docs. Those that build and install are in tests/packages."""

import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support import MPIRUN, ROOT, model, node, normal, shell, snippets
from text_models import language_model

import onnxgrad as og

BATCH = {"x": normal(80, 3), "labels": np.arange(80) % 4, "targets": normal(80, 3)}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """What the snippets speak of."""
    monkeypatch.chdir(tmp_path)
    layers = [
        node("MatMul", "x,embedding", "a"),
        node("Relu", "a", "relu_3"),
        node("Gemm", "relu_3,fc.weight,fc.bias", "logits"),
        node("MatMul", "relu_3,onnx::MatMul_5", "boxes"),
    ]
    weights = {"embedding": normal(3, 8), "onnx::MatMul_5": normal(3, 8).T}
    weights |= {"fc.weight": normal(8, 4), "fc.bias": normal(4)}
    outputs = {"logits": ["n", 4], "boxes": ["n", 3]}
    for name in "model.onnx", "mlp.onnx", "cnn.onnx":
        onnx.save(model(layers, weights, inputs={"x": ["n", 3]}, outputs=outputs), name)
    layers[:0] = [node("GlobalAveragePool", "image", "p"), node("Flatten", "p", "x")]
    onnx.save(
        model(layers, weights, inputs={"image": ["n", 3, 8, 8]}, outputs=outputs), "resnet.onnx"
    )
    for name in "train.npz", "test.npz":
        np.savez(name, **BATCH)
    Path("table.csv").write_text("id,a,b,c,species\n" + "1,2,3,4,cat\n2,4,3,2,dog\n" * 5)
    language_model("chat")
    Image.new("RGB", (9, 9)).save("new.jpg")
    for colour in "red", "blue":
        Path("photos", colour).mkdir(parents=True)
        Image.new("RGB", (9, 9), colour).save(f"photos/{colour}/1.jpg")


GIVEN = """
import numpy as np, onnxgrad as og
model, data = og.load("model.onnx"), dict(np.load("train.npz"))
x, y, dy, held_out = data["x"], data["labels"], np.ones((80, 4)), data
"""


@pytest.mark.parametrize("code", snippets("python"))
def test_python(code):
    """In a process of its own, since one that has started MPI can no longer call mpirun."""
    Path("snippet.py").write_text(GIVEN + code)
    shell(f"{sys.executable} snippet.py")


@pytest.mark.parametrize("code", [each for each in snippets("sh") if "onnxgrad " in each])
def test_commands(code):
    shell(code.replace("mpirun", MPIRUN))
    assert og.load("tuned.onnx").outputs[0].name == "logits"


@pytest.mark.parametrize(("language", "compiler"), [("c", "cc"), ("cpp", "c++ -std=c++20")])
def test_native(language, compiler, installed):
    ahead = re.compile(r"^(?:#include|namespace).*", re.MULTILINE)
    head = ["#include <math.h>", *ahead.findall("".join(snippets(language)))]
    blocks = [f"{{{ahead.sub('', each)}}}" for each in snippets(language)]
    Path(f"all.{language}").write_text("\n".join([*head, "int main() {", *blocks, "}"]))
    shell(f"{compiler} all.{language} $(pkg-config --cflags --libs onnxgrad) -o all && ./all")
    assert og.load("tuned.onnx").outputs[0].name == "logits"


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\w]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                assert f"# {anchor}\n" in re.sub(r"(?<=\w) ", "-", target.read_text().lower())
