"""CSV files as people have them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, call, linear, model, node, normal, reference

import onnxgrad as og

CLEAN = "width,height,weight,species\n1.5,-2,1200.25,dog\n3,4e-2,5,cat\n0.5,7,8,émeu\n"
X = [[1.5, -2, 1200.25], [3, 0.04, 5], [0.5, 7, 8]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, source=None, **options):
    Path("t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    data = og.Dataset("t.csv", **{"label": "species"} | options)
    return next(og.load(source or linear(3, 3)).read(data, labels="labels"))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        GERMAN,
        GERMAN.replace("1200", "1.200"),
        GERMAN.replace("1200", "1\u202f200"),
        CLEAN.replace("1200.25", '"1,200.25"'),
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", ", ", "  ")),
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "cp1252")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",,\n", "\n,,,\n")),
        CLEAN.rstrip(),
        CLEAN.replace("1200.25", '"$1,200.25"').replace("4e-2", "4%").replace("-2", "($2.00)"),
        GERMAN.replace("1200,25", "1.200,25 €").replace("0,5", "50 %"),
        CLEAN.replace("species\n", "species\ncm,cm,kg,\n"),
        "\n".join(f"{i * 7 or 'AnimalId'},{line}" for i, line in enumerate(CLEAN.split())),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("species", " SPECIES "),
        CLEAN.replace("-2", "\u22122"),
        CLEAN.replace("width", '"the ""width"",\nin cm"'),
        "Animals of 2024\nSource: a zoo, in May\n\n" + CLEAN,
        "Animals;;;\n;;;\n" + GERMAN,
        "sep=;\n" + GERMAN,
        "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.split()),
        "\n".join(f"{i - 1 if i else ''},{line}" for i, line in enumerate(CLEAN.split())),
        "\n".join(",".join(np.roll(line.split(","), 1)) for line in CLEAN.split()),
        CLEAN.replace("\n3,", f"\n{CLEAN.split()[0]}\n3,"),
    ],
)
def test_an_ordinary_file_reads_as_the_clean_one(text):
    batch = read(text)
    np.testing.assert_array_equal(batch["x"], np.float32(X))
    assert batch["labels"].tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("4e-2", ""), 'row 3, column "height": it is empty'),
        (CLEAN.replace("4e-2", "tall"), 'row 3, column "height": "tall" is not a finite number'),
        (CLEAN.replace("4e-2", "NaN"), 'row 3, column "height": "NaN" is not a finite'),
        (CLEAN.replace("4e-2", "1e60"), 'row 3, column "height": 1e60 does not fit float32'),
        (CLEAN.replace("cat", ""), 'row 3, column "species": the label is missing'),
        (CLEAN.replace("cat", '"cat'), "row 3, column 4: its quote is never closed"),
        (CLEAN.replace("3,4e-2", "3,4,2"), "row 3 has 5 cells, but there are 4 columns"),
        (GERMAN.replace("0,5", "0.5"), 'row 4, column "width": "0.5" does not go with the decimal'),
        ("a;b;c;species\n1.200;2;3;x\n1;2;3;y\n1;2;3;z", '"1.200" could be 1.2 or 1200'),
        (CLEAN.replace("species", "specis"), 'Did you mean "specis"'),
        (CLEAN.replace("width", "species"), 'columns 1 and 4 are both called "species"'),
        (CLEAN.replace("\n", ",1\n"), "there are 4 columns for it.*--ignore"),
        (CLEAN + "1,2,3,owl", "it has 4 classes.*--classes 4"),
        ("a,b,c,species\n1,2,3,0\n1,2,3,3", 'row 3, column "species": the label is 3'),
        ("a,b,c,species\n", "no rows under it"),
        (CLEAN + "".join(f"1,2,3,{i} kg\n" for i in range(30)), "nearly each row has its own"),
        (CLEAN + "9,9,9,Total", 'row 5, column "species": "Total" seems to be no sample'),
        ("", "it is empty"),
        (b"PK\3\4" + bytes(26) + b"xl/workbook.xml", "an Excel or Office file"),
    ],
)
def test_a_bad_file_names_the_place_and_the_cause(text, message):
    with pytest.raises(og.Error, match=f"^t.csv: .*{message}"):
        read(text)


def test_options_settle_doubts():
    text = "id;a;b;c;species\n7;1.200;2;3;0\n"
    assert read(text, decimal=",", ignore="ID")["x"].tolist() == [[1200, 2, 3]]
    assert read("1~2~3~1\n", separator="~", label="last")["labels"].tolist() == [1]


def test_quantities_and_several_inputs():
    assert read("a,y,b,c\n1,2.5,3,4\n", linear(3, 1), label="y")["labels"].tolist() == [2.5]
    both = read("a,y,z\n1,2,3\n", linear(1, 2), label=["z", "y"])
    assert both["labels"].tolist() == [[3, 2]]
    inputs = {"a": ["n", 1], "b": (np.int64, ["n"])}
    batch = read("b,species,a\n7,0,0.5\n", model([node("Neg", "a")], inputs=inputs))
    assert (batch["a"].tolist(), batch["b"].tolist()) == ([[0.5]], [7])


def test_a_model_remembers_its_classes_and_columns():
    names = np.array(["cat", "dog", "emu"])[np.arange(90) % 3]
    x = (normal(90, 3) * 0.2 + np.eye(3)[np.arange(90) % 3]).astype(np.float32)
    rows = [[str(i), *map(str, x[i]), names[i]] for i in range(90)]
    table = np.array([["id", "a", "b", "c", "kind"], *rows])
    np.savetxt("train.csv", table, "%s", ",")
    np.savetxt("test.csv", table[table[:, 4] != "cat", ::-1], "%s", ";")
    onnx.save(linear(3, 7), "m.onnx")
    done = call(
        "train m.onnx --data train.csv --label kind --ignore id --validation test.csv --lr 0.1 "
        "--epochs 30 -o t.onnx"
    )
    assert "a new last layer, for the data's 3 classes" in done.stderr
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load("t.onnx").metadata_props}
    assert metadata["class_names"] == ["cat", "dog", "emu"]
    assert metadata["column_names"] == ["a", "b", "c"]
    logits = reference("t.onnx", {"x": x})[0]
    assert (logits.argmax(1) == np.arange(90) % 3).all()
    found = json.loads(call("eval t.onnx --data test.csv --label kind --json").stdout)
    assert found["accuracy"] == 1
    call("run t.onnx --data train.csv -o out.npz")
    assert_close(np.load("out.npz")["y"], logits)
    Path("other.csv").write_text("a,b,c,kind\n1,2,3,dgo\n")
    error = call("eval t.onnx --data other.csv --label kind", 1).stderr
    assert 'row 2, column "kind": the class "dgo" is not one of the model' in error


def test_a_header_of_numbers_is_no_sample():
    text = "2020,2021,2022,kind\n" + "1,2,3,a\n3,2,1,b\n" * 9
    assert len(read(text, linear(3, 2), label="kind")["x"]) == 18
    with pytest.raises(og.Error, match="If this is the header"):
        read(text, label="last")


def test_known_classes_may_look_like_numbers_and_known_columns_keep_their_places():
    read("a,b,c,label\n1,2,3,1\n1,2,3,2\n" + "1,2,3,3+\n" * 3, label="label")
    trainer = og.Trainer(og.load(linear(3, 3)))
    trainer.fit("t.csv")
    assert read("a,b,c,species\n1,2,3,1\n1,2,3,2\n", trainer.model.to_bytes())[
        "labels"
    ].tolist() == [0, 1]
    Path("t.csv").write_text("c,b,a_cm,label\n1,2,3,1\n")
    with pytest.raises(og.Error, match='was trained on the column "a"'):
        trainer.fit("t.csv")
