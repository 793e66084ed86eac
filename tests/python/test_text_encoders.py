"""Classes, quantities and embeddings of texts, and `predict`."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, call
from text_models import encoder, ids_of, runtime_outputs, token_losses, write_json, write_rows

import onnxgrad as og

pytestmark = pytest.mark.usefixtures("in_tmp")
LETTERS = {"early": "abcd", "late": "wxyz", "number": "0123"}


def labelled(count=240):
    pick = np.random.default_rng(0)
    return [
        {"text": "".join(pick.choice([*LETTERS[name], ",", " "], 3 + i % 9)) + LETTERS[name][0]}
        | {"label": name}
        for i, name in enumerate([*LETTERS] * (count // 3))
    ]


def vectors(folder, texts, pooling="mean"):
    pool = {"mean": lambda x: x.mean(0), "cls": lambda x: x[0], "last": lambda x: x[-1]}[pooling]
    outputs = [runtime_outputs(f"{folder}/model.onnx", ids_of(f"<s>{t}</s>")) for t in texts]
    rows = np.array([pool(each["last_hidden_state"][0]) for each in outputs])
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def metrics(line):
    return json.loads(call(f"eval {line} --json").stdout)


def write_csv(rows, path="rows.csv", encoding="utf-8", **dialect):
    with open(path, "w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return path


def test_one_command_gives_a_classifier():
    call(f"train {encoder()} --data {write_csv(labelled())} --epochs 3 -o tuned")
    config = json.loads(Path("tuned/config.json").read_text())
    assert config["id2label"] == {"0": "early", "1": "late", "2": "number"}
    assert config["architectures"] == ["TinyForSequenceClassification"]
    assert metrics("tuned --data rows.csv") | {"loss": 0} == {"loss": 0, "accuracy": 1, "f1": 1}

    texts = ["zzy xw, zz", "=1,2", "cab"]
    Path("new.txt").write_text("\n".join(texts).replace("=", ""))
    printed = call("predict tuned --data new.txt --json").stdout.splitlines()
    for text, label, row in zip(texts, ["late", "number", "early"], printed, strict=True):
        ids = ids_of(f"<s>{text.strip('=')}</s>")
        logits = runtime_outputs("tuned/model.onnx", ids)["logits"][0]
        score = pytest.approx(np.exp(logits).max() / np.exp(logits).sum(), rel=1e-5)
        assert json.loads(row) == {"input": text.strip("="), "label": label, "score": score}
    call(f"predict tuned --data {write_rows([{'text': t} for t in texts])} -o out.csv")
    with open("out.csv") as file:
        assert [row["input"] for row in csv.DictReader(file)] == [texts[0], "'=1,2", "cab"]
    assert "replace the data" in call("predict tuned --data rows.csv -o rows.csv", 1).stderr
    assert og.load("tuned").predict(texts)[0]["label"] == "late"


def test_the_same_rows_as_people_save_them():
    rows = [{"text": 'a "b",\nc; d', "label": 2}, {"text": "e f", "label": 5}] * 2
    loaded = og.load(encoder())
    expected = next(loaded.read(write_rows(rows), labels="y"))
    write_json("list.json", rows)
    Path("bom.jsonl").write_text(Path("rows.jsonl").read_text(), "utf-8-sig", newline="\r\n")
    renamed = [{"": i, "Text": r["text"], "Label": f"{r['label']}.0"} for i, r in enumerate(rows)]
    for data in [
        "list.json",
        "bom.jsonl",
        write_csv(rows),
        write_csv(rows, "semicolons.csv", "cp1252", delimiter=";"),
        write_csv(rows, "unicode.txt", "utf-16", delimiter="\t"),
        write_csv(renamed, "pandas.csv", "utf-8-sig"),
        og.Dataset(
            write_rows([{"s": r["text"], "k": r["label"]} for r in rows], "k.jsonl"), label="k"
        ),
    ]:
        found = next(loaded.read(data, labels="y"))
        assert {k: v.tolist() for k, v in found.items()} == {
            k: v.tolist() for k, v in expected.items()
        }, data


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a", "label": None}, 'line 7: "label" is empty'),
        ({"text": 4, "label": "late"}, 'line 7: "text" must be a text'),
        ({"text": "a", "text_pair": "b", "label": "late"}, 'line 7: it has a "text_pair"'),
    ],
)
def test_bad_rows(row, cause):
    data = write_rows([*labelled(6), row])
    assert cause in call(f"train {encoder()} --data {data} -o out", 1).stderr


def test_lines_lists_and_codes_are_read_as_meant():
    loaded = og.load(encoder())
    lines = ["text", "please call, text, or write", "score"]
    Path("lines.txt").write_text("\n".join(lines))
    assert [row["input"] for row in loaded.predict("lines.txt")] == lines
    for labels, task, classes in [
        ([["a", "b"], ["a"], []], "auto", ["a", "b"]),
        (["1.1", "1.10", "007"], "classification", ["007", "1.1", "1.10"]),
    ]:
        own = og.load("bert", task=task)
        own.fit_head(write_csv([{"text": "x", "label": each} for each in labels]))
        assert own.class_names == classes
    row = {"anchor": "a", "positive": "b", "negative_1": "c", "negative_2": "d"}
    assert next(loaded.read(write_rows([row]), labels="y"))["input_ids"].shape[0] == 4
    assert "at least 2" in call("train bert --data rows.jsonl --batch-size 1 -o o", 1).stderr


def test_a_classifier_keeps_the_classes_of_its_config():
    loaded = og.load(encoder())
    loaded.replace_head(3)
    loaded.save("named")
    write_json("named/config.json", {"id2label": {"0": "number", "1": "late", "2": "early"}})
    rows = labelled(30)
    assert og.load("named").class_names == ["number", "late", "early"]
    by_name = metrics(f"named --data {write_rows(rows)}")
    numbered = [row | {"label": 2 - i % 3} for i, row in enumerate(rows)]
    assert metrics(f"named --data {write_rows(numbered)}") == by_name
    assert "new last layer" not in call("train named --data rows.jsonl -o tuned").stderr


def test_a_pair_has_its_token_types():
    data = write_rows([{"text": "a", "text_pair": "bc", "label": i} for i in (0, 1)])
    batch = next(og.load(encoder()).read(data, labels="y"))
    assert batch["input_ids"][0].tolist() == ids_of("<s>a</s>bc</s>")
    assert batch["token_type_ids"][0].tolist() == [0, 0, 0, 1, 1, 1]


def test_quantities_and_sets_of_classes():
    rows = labelled()
    prices = {"early": 120.5, "late": 300, "number": 900}
    data = write_rows([row | {"label": prices[row["label"]]} for row in rows])
    own_rate = "--lr 0.01 --schedule linear --batch-size 8"
    call(f"train {encoder()} --data {data} --epochs 5 {own_rate} -o priced")
    values = np.array([row["value"] for row in og.load("priced").predict(data)])
    errors = values - [prices[row["label"]] for row in rows]
    found = metrics(f"priced --data {data}")
    assert found["mae"] == pytest.approx(abs(errors).mean(), rel=1e-3)
    assert found["r2"] > 0.95

    tags = {"early": ["first", "letter"], "late": ["letter"], "number": []}
    data = write_rows([row | {"label": tags[row["label"]]} for row in rows])
    call(f"train bert --data {data} --epochs 5 -o tagged")
    assert [row["label"] for row in og.load("tagged").predict(data)[:3]] == [*tags.values()]
    assert metrics(f"tagged --data {data}")["f1"] > 0.95
    config = json.loads(Path("tagged/config.json").read_text())
    assert config["problem_type"] == "multi_label_classification"


@pytest.mark.parametrize(
    ("key", "pooling"), [("mean_tokens", "mean"), ("cls_token", "cls"), ("lasttoken", "last")]
)
def test_in_batch_negatives_with_the_folders_pooling(key, pooling):
    write_json(f"{encoder()}/1_Pooling/config.json", {f"pooling_mode_{key}": True})
    rows = [("ab", "abc d", "x"), ("ef", "abc d", "yz"), ("ab", "ghi", "ef"), ("jk", "l", "m n")]
    anchors, positives, negatives = zip(*rows, strict=True)
    scores = vectors("bert", anchors, pooling) @ vectors("bert", positives + negatives, pooling).T
    for row, column in [(0, 1), (1, 0), (0, 2), (2, 0), (1, 6)]:  # Duplicates are no negatives.
        scores[row, column] = -99
    keys = ["anchor", "positive", "negative"]
    data = write_rows([dict(zip(keys, row, strict=True)) for row in rows])
    expected = token_losses(20 * scores, range(4)).mean()
    assert metrics(f"bert --data {data}")["loss"] == pytest.approx(expected, rel=1e-3)
    found = [row["embedding"] for row in og.load("bert").predict(["a longer text", "ab"])]
    assert_close(found, vectors("bert", ["a longer text", "ab"], pooling))


def test_pairs_improve_retrieval():
    pick, other = np.random.default_rng(0), str.maketrans("abcdefghij", "0123456789")
    words = sorted({"".join(sorted(pick.choice([*"abcdefghij"], 4))) for _ in range(600)})
    data = write_rows([{"anchor": each, "positive": each.translate(other)} for each in words])
    before = metrics(f"{encoder()} --data {data}")
    call(f"train bert --data {data} --epochs 6 -o tuned")
    after = metrics(f"tuned --data {data}")
    scores = vectors("tuned", words) @ vectors("tuned", [w.translate(other) for w in words]).T
    ranks = (scores > scores.diagonal()[:, None]).sum(1)
    assert after["recall@1"] == pytest.approx((ranks == 0).mean(), abs=0.01)
    assert after["ndcg@10"] == pytest.approx(((ranks < 10) / np.log2(ranks + 2)).mean(), abs=0.01)
    assert after["recall@1"] > 0.5 > 10 * before["recall@1"]


def test_pairs_with_scores():
    rows = [("ab", "abc", 5), ("de", "x", 0), ("fg", "gh i", 3), ("jk", "k", 3)]
    firsts, seconds, scores = zip(*rows, strict=True)
    cosines = 20 * (vectors(encoder(), firsts) * vectors("bert", seconds)).sum(1)
    is_below = np.less.outer(scores, scores)
    keys = ["sentence1", "sentence2", "score"]
    data = write_csv([dict(zip(keys, row, strict=True)) for row in rows])
    found = metrics(f"bert --data {data}")
    expected = np.log1p(np.exp(np.subtract.outer(cosines, cosines))[is_below].sum())
    assert found["loss"] == pytest.approx(expected, rel=1e-3)
    spearman = np.corrcoef(cosines.argsort().argsort(), [3, 0, 1.5, 1.5])[0, 1]
    assert found["spearman"] == pytest.approx(spearman)
    write_json("bert/modules.json", [{"type": "sentence_transformers.models.Dense"}])
    assert "Dense, which is not supported" in call(f"eval bert --data {data}", 1).stderr
