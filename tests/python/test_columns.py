"""Tables with categories, dates, gaps and ids, and series in time."""

import csv
import datetime
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, call, fresh_mlp, metadata_of, model, node, normal, reference

import onnxgrad as og

pytestmark = pytest.mark.usefixtures("in_tmp")
TOWNS = ["Bern", "Oslo", "São Paulo"]
START = datetime.date(2021, 1, 1)


def customers(count=240):
    """They leave if they are members, unless they live in Oslo. Some ages are missing."""
    generator = np.random.default_rng(0)
    for i in range(count):
        town, member = TOWNS[generator.integers(3)], bool(generator.integers(2))
        yield {
            "customer_id": 1000 + 3 * i,
            "name": f"Customer {i}",
            "age": "" if i % 7 == 3 else int(generator.integers(18, 80)),
            "town": town,
            "member": member,
            "spent": round(generator.uniform(500, 3000), 2),
            "joined": START + datetime.timedelta(int(generator.integers(900))),
            "label": "leaves" if member != (town == "Oslo") else "stays",
        }


def written(rows, path="t.csv", **changes):
    rows = [row | {key: change(row[key]) for key, change in changes.items()} for row in rows]
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def trained(path, source=None, **options):
    trainer = og.Trainer(og.load(source or fresh_mlp(7, 32, 2)))
    trainer.fit(path, progress=False, **({"epochs": 4} | options))
    return trainer


def test_one_command_and_then_onnx_runtime_alone():
    onnx.save(fresh_mlp(7, 32, 2), "m.onnx")
    done = call(f"train m.onnx --data {written(customers())} --validation 0.2 --json -o t.onnx")
    assert 'Left out: "customer_id" (an id), "name" (free text)' in done.stderr
    assert json.loads(done.stdout)["val_accuracy"] == 1
    onnx.checker.check_model("t.onnx", full_check=True)
    known = {key: json.loads(value) for key, value in metadata_of("t.onnx").items()}
    assert known["column_names"] == ["age", "town", "member", "spent", "joined"]
    new = [*customers(20), next(customers()) | {"town": "Rome"}]
    towns = known["column_encodings"][1]["categories"]
    x = [
        [
            row["age"] or np.nan,
            towns.index(row["town"]) if row["town"] in towns else np.nan,
            row["member"],
            row["spent"],
            (row["joined"] - datetime.date(1970, 1, 1)).days,
        ]
        for row in new
    ]
    shares = np.exp(reference("t.onnx", {"x": np.float32(x)})[0])
    reordered = [dict(list(row.items())[-2::-1]) for row in new]
    done = call(f"predict t.onnx --data {written(reordered, 'new.csv')} --json")
    assert '"Rome" is not among the model\'s categories' in done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [row["input"] for row in rows] == [str(row["customer_id"]) for row in new]
    assert [row["label"] for row in rows[:20]] == [row["label"] for row in new[:20]]
    assert_close(np.array([row["score"] for row in rows]), shares.max(1) / shares.sum(1))


def now_and_then(change):
    turns = iter(range(10**6))
    return lambda cell: change(cell) if next(turns) % 5 == 4 else cell


@pytest.mark.parametrize(
    "changes",
    [
        *({"age": lambda age, gap=gap: age or gap} for gap in ["NA", "n/a", "?", "-", "NULL"]),
        {"member": lambda member: "yes" if member else "no"},
        {"member": lambda member: "Y" if member else "N"},
        {"member": int},
        {"spent": "${:,.2f}".format},
        {"spent": "{} kg".format},
        {"label": now_and_then("{}.".format)},
        {"town": now_and_then(str.upper)},
        {"label": now_and_then(str.title)},
        {"customer_id": "C-{}".format},
        *(
            {"joined": lambda day, form=form: day.strftime(form)}
            for form in ["%d.%m.%Y", "%d/%m/%Y", "%-m/%-d/%y", "%b %d, %Y", "%Y-%m-%dT00:00:00Z"]
        ),
    ],
)
def test_other_spellings_give_the_same_weights(changes):
    clean = trained(written(customers())).model.state
    other = trained(written(customers(), **changes)).model.state
    assert all((other[name] == values).all() for name, values in clean.items())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"joined": lambda day: f"{day.month}/01/{day.year}"}, "the day or the month first"),
        ({"spent": now_and_then(lambda _: "n.d.")}, 'row 6, column "spent": "n.d." is not a'),
        ({"spent": lambda spent: f"{spent} {'kg' if spent > 900 else 'g'}"}, 'g" is not a'),
        ({"joined": lambda day: "soon" if day.toordinal() % 50 == 0 else day}, '"soon" is not a'),
    ],
)
def test_doubts_name_their_cause(changes, cause):
    with pytest.raises(og.Error, match=cause):
        trained(written(customers(), **changes))


def test_a_row_that_is_cut_short_is_no_row_of_gaps():
    rows = [{"label": row["label"]} | row for row in customers()]
    text = Path(written(rows)).read_text()
    Path("t.csv").write_text(text[: text.rindex(",")])
    with pytest.raises(og.Error, match='row 241, column "joined": the row ends before it'):
        trained("t.csv")


def test_held_out_rows_take_no_part_in_the_statistics():
    rows = [{"a": i if i % 10 else "", "label": i / 7} for i in range(200)]
    trainer = trained(written(rows), fresh_mlp(1, 32, 1), validation="last:0.5")
    trainer.export("t.onnx")
    assert json.loads(metadata_of("t.onnx")["column_encodings"])[0]["mean"] == 50
    gap, mean = reference("t.onnx", {"x": np.float32([[np.nan], [50]])})[0]
    assert gap == mean


def test_a_trained_model_keeps_its_first_layer():
    source = fresh_mlp(40, 64, 2)
    alike = np.outer(normal(40), normal(64)) + 0.1 * normal(40, 64)
    source.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32(alike), "w0"))
    source.graph.initializer[2].CopyFrom(onnx.numpy_helper.from_array(normal(64, 2), "w1"))
    with pytest.raises(og.Error, match=r'column "town": .* only an untrained model'):
        trained(written(customers()), source)


def test_a_run_resumes_with_its_encoding():
    whole = trained(written(customers()))

    def stop(metrics):
        if metrics["epoch"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained("t.csv", checkpoint="c.safetensors", on_epoch=stop)
    resumed = trained("t.csv", checkpoint="c.safetensors", resume=True)
    assert resumed.model.to_bytes() == whole.model.to_bytes()


def days(count=400):
    for i in range(count):
        yield {"day": START + datetime.timedelta(i), "sales": round(50 + 20 * np.sin(i / 3), 3)}


def over_windows(shape, outputs):
    source = fresh_mlp(int(np.prod(shape)), 32, outputs)
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in source.graph.initializer}
    source.graph.node[0].input[0] = "flat"
    nodes = [node("Flatten", "x", "flat"), *source.graph.node]
    return model(nodes, weights, inputs={"x": ["n", *shape]}, outputs={"y": ["n", outputs]})


@pytest.mark.parametrize(("shape", "ahead"), [((12, 1), 1), ((1, 12), 3), ((12,), 1)])
def test_a_series_is_forecast_from_its_windows(shape, ahead):
    onnx.save(over_windows(shape, ahead), "m.onnx")
    written(list(days())[::-1])
    done = call("train m.onnx --data t.csv --label sales --validation 0.2 --json -o t.onnx")
    assert f"in {389 - ahead} windows of 12" in done.stderr
    assert "the latest are held out" in done.stderr
    assert json.loads(done.stdout)["val_r2"] > 0.98
    last = og.load("t.onnx").predict("t.csv")[-1]
    future = list(days(400 + ahead))
    assert last["input"] == f"after {future[399]['day']}"
    written([*future[:400], *({"day": row["day"], "sales": ""} for row in future[400:])])
    assert og.load("t.onnx").predict("t.csv")[-1] == last | {"input": str(future[400]["day"])}
    assert np.ravel(last["value"]) == pytest.approx([row["sales"] for row in future[400:]], abs=3)


def test_a_window_has_the_label_of_its_last_row():
    rows = [{"a": 2 * i, "b": -i if i != 5 else "", "label": i % 2} for i in range(30)]
    batch = next(og.load(over_windows((4, 2), 2)).read(written(rows), labels="labels"))
    assert batch["x"][3].tolist() == [[6, -3], [8, -4], [10, -4], [12, -6]]
    assert batch["labels"].tolist() == [i % 2 for i in range(3, 30)]


@pytest.mark.parametrize("step", [1, -1])
def test_rows_in_order_of_time_are_validated_on_their_end(step):
    rows = [row | {"label": 1.5 if i < 320 else 101.5} for i, row in enumerate(days())]
    trainer = og.Trainer(og.load(fresh_mlp(1, 32, 1)))
    found = trainer.fit(written(rows[::step]), validation=0.2, progress=False)[-1]
    assert found["val_mae"] == pytest.approx(100, abs=1)


def test_several_series_in_one_table_are_refused():
    with pytest.raises(og.Error, match='400 of the dates in "day" come again'):
        trained(og.Dataset(written([*days(), *days()]), label="sales"), over_windows((12, 1), 1))
