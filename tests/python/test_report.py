"""What a run shows: progress, the report, and names that must stay text."""

import json
import os
import pty
import re
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import call, images, model, normal, reference, small_cnn

import onnxgrad as og

HOSTILE = '"><script>alert(1)</script>\x1b[2J\x9b\\'


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_cnn(), "model.onnx")
    np.savez("train.npz", **images(200))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text, self.tables, self.cell = set(), set(), "", [], False
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}
        self.cell = tag in ("td", "th")
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif self.cell:
            self.tables[-1][-1].append("")

    def handle_data(self, data):
        self.text += data
        if self.cell:
            self.tables[-1][-1][-1] += data.strip()


def test_the_report_stands_alone_and_counts_as_onnx_runtime_does():
    test = images(60, seed=1)
    trainer = og.Trainer(og.load("model.onnx"))
    trainer.fit("train.npz", epochs=2, validation=test, report="run.html", progress=False)
    trainer.export("t.onnx")
    page = Page("run.html")
    assert not page.attributes & {"src", "href"}
    for title in (
        "Loss by update",
        "Accuracy",
        "Learning rate",
        "Recipe for",
        "Worst samples",
        "by kernel",
    ):
        assert title in page.text
    assert "Loss scale" not in page.text
    counts = np.zeros((3, 3), int)
    np.add.at(counts, (test["labels"], reference("t.onnx", {"x": test["x"]})[0].argmax(1)), 1)
    assert [[int(cell or 0) for cell in row[1:4]] for row in page.tables[3][1:]] == counts.tolist()
    recalls = [float(row[3]) for row in page.tables[2][1:]]
    assert recalls == pytest.approx(counts.diagonal() / counts.sum(1), abs=1e-3)
    logits = reference("t.onnx", {"x": test["x"]})[0]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(60), test["labels"]]
    worst = np.argsort(-losses)[:12]
    shown = [(int(row[0]) - 1, int(row[1]), int(row[2].split()[0])) for row in page.tables[4][1:]]
    assert shown == [(i, test["labels"][i], logits[i].argmax()) for i in worst]


def test_a_report_changes_no_bit():
    for name, more in ("a", ""), ("b", "--report run.html"):
        call(f"train model.onnx --data train.npz --epochs 2 --precision fp16 -o {name}.onnx {more}")
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()


def test_names_stay_text():
    nodes = [onnx.helper.make_node("MatMul", ["x", HOSTILE], ["y"], name=HOSTILE)]
    onnx.save(model(nodes, {HOSTILE: normal(1, 2)}, inputs={"x": ["n", 1]}), "m.onnx")
    Path("t.csv").write_text(f"a,label\n1,{HOSTILE[1:]}\n2,b\n")
    outputs = [
        call("train m.onnx --data t.csv --report run.html -o t.onnx").stderr,
        call("train m.onnx --data t.csv --frozen other -o u.onnx", 1).stderr,
        *(call(f"inspect t.onnx {form}").stdout for form in ("", "--dot", "--json")),
        Path("run.html").read_text(),
    ]
    assert not any(re.search("[\x1b\x9b]", text) for text in outputs)
    assert not re.sub(r'"(\\.|[^"\\])*"', "", outputs[3]).count("script")
    assert json.loads(outputs[4])["parameters"][0]["name"] == HOSTILE
    assert "script" not in Page("run.html").tags
    assert "<script>alert(1)" in Page("run.html").text


def test_a_bar_is_only_for_a_terminal():
    line = "train model.onnx --data train.npz -o t.onnx"
    plain = call(line).stderr
    assert re.search(r"epoch 1/1  loss [\d.]+ .* samples/s\n", plain)
    assert "\x1b" not in plain
    np.savez("train.npz", **images(20000))
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        ["onnxgrad", *line.split(), "--epochs=99", "--batch-size=1"], stderr=theirs
    ) as run:
        os.close(theirs)
        shown = b""
        while not re.search(rb"\[=* *\] \d+/20000  \d+ \w+ left  [\d.]+ samples/s  loss", shown):
            shown += os.read(ours, 1000)
        run.kill()
    os.close(ours)


@pytest.mark.parametrize(
    ("line", "status", "meant"),
    [
        ("trian model.onnx", 2, "train"),
        ("train model.onnx --data train.npz -o t.onnx --epoch 3", 2, "--epochs"),
        ("train model.onnx --dta train.npz -o t.onnx", 2, "--data"),
        ("train model.onnx --data train.npz -o t.onnx --batch_size=3", 2, "--batch-size"),
        ("train model.onnx --data train.npz -o t.onnx --learning-rate 3", 2, "--lr"),
        ("train model.onnx --data train.npz -o t.onnx --optimizer adamm", 2, "adamw"),
        ("train model.onnx --data train.npz -o t.onnx --frozen fc.wieght", 1, "fc.weight"),
        ("eval model.onnx --data train.npz --labels lables", 1, "labels"),
    ],
)
def test_a_slip_gets_a_suggestion(line, status, meant):
    assert f'Did you mean "{meant}"?' in call(line, status).stderr


@pytest.mark.parametrize("command", ["inspect", "train", "eval", "run", "bench"])
def test_help_has_examples(command):
    assert f"Examples:\n  onnxgrad {command} model.onnx" in call(f"{command} --help").stdout
