import csv
import datetime
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tpukit
from tpukit.errors import UsageError
from tpukit.jobs import answer_files, answers

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\uff1d1+1", "-1e3+A1"]
HARMLESS = ["-5", "+4.5", "-1e-3", "-1,200.50", "-7%", "a=b", "-", "é\n=1", 'say "x", then']


def saved(path, rows):
    assert list(answer_files.saving(str(path), rows)) == rows
    return path


def cells(path, delimiter=","):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.TSV", "\t")])
def test_text_never_becomes_a_formula_and_numbers_stay_numbers(tmp_path, name, delimiter):
    rows = [{"=head": text, "prediction": -0.25} for text in FORMULAS + HARMLESS]
    found = cells(saved(tmp_path / name, rows), delimiter)
    assert [row["'=head"] for row in found] == [f"'{text}" for text in FORMULAS] + HARMLESS
    assert {row["prediction"] for row in found} == {"-0.25"}


def test_json_lines_and_parquet_are_exact_whenever_a_type_first_shows(tmp_path, monkeypatch):
    monkeypatch.setattr(answer_files, "_BATCH_BYTES", 1)
    entity = {"text": "=Zoë", "type": "PER", "start": 0, "end": 4, "score": 0.1 + 0.2}
    rows = [
        {"file": None, "id": None, "text": "=1+1", "entities": []},
        {"file": None, "id": 2**62 + 1, "text": "-A", "entities": [entity]},
    ]
    assert pq.read_table(saved(tmp_path / "a.parquet", rows)).to_pylist() == rows
    for name in ("a.jsonl", "a.txt", "a"):
        assert list(map(json.loads, saved(tmp_path / name, rows).read_text().splitlines())) == rows
    assert json.loads(cells(saved(tmp_path / "a.csv", rows))[1]["entities"]) == [entity]


def test_a_number_that_json_lacks_still_makes_json(tmp_path):
    kept = {"ratio": np.inf, "both": [-np.inf, np.nan, 2**62 + 1], "text": "Infinity é"}
    rows = [answers.placed({"kept": kept}, {"prediction": 0.1})]
    legal = {"ratio": "inf", "both": ["-inf", None, 2**62 + 1], "text": "Infinity é"}
    assert json.loads(saved(tmp_path / "a.jsonl", rows).read_bytes()) == legal | {"prediction": 0.1}
    assert json.loads(cells(saved(tmp_path / "a.csv", rows))[0]["both"]) == legal["both"]
    assert pq.read_table(saved(tmp_path / "a.parquet", [{"x": np.inf}]))["x"][0].as_py() == np.inf


def test_a_key_that_comes_late_gets_a_column(tmp_path):
    rows = [{"prediction": "a"}, {"id": "q2", "prediction": "b"}]
    assert [row["id"] for row in cells(saved(tmp_path / "a.csv", rows))] == ["", "q2"]
    assert pq.read_table(saved(tmp_path / "a.parquet", rows))["id"].to_pylist() == [None, "q2"]


@pytest.mark.parametrize("predictions", [[[0.5, -1.0], [2.0, 0.25], [0.0, 1.0]], [0.5, -1.0]])
def test_vectors_and_numbers_make_an_array(tmp_path, predictions):
    found = np.load(saved(tmp_path / "a.npy", [{"prediction": x} for x in predictions]))
    assert (found.dtype, found.tolist()) == (np.float32, predictions)


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("a.npy", [{"prediction": "1.5"}], "vectors or numbers"),
        ("a.xlsx", [{"prediction": 1}], "no .xlsx files"),
        ("a.parquet", [{"id": 1}, {"id": "x"}], "values of 'id'"),
    ],
)
def test_what_cannot_be_written_leaves_the_old_file(tmp_path, name, rows, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(UsageError, match=message):
        saved(tmp_path / name, rows)
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {name: "old"}


def test_only_the_first_host_writes(tmp_path):
    rows = [{"prediction": "a"}]
    assert list(answer_files.saving(str(tmp_path / "a.csv"), rows, lambda: False)) == rows
    assert list(tmp_path.iterdir()) == []


def test_a_kept_column_never_hides_another(tmp_path):
    kept = {"row": 7, "input_row": 8, "prediction": "old", "probability_a": float("nan")}
    own = {"prediction": "a", "probabilities": {"a": 1.0}}
    answer = answers.placed({"file": "f", "row": 1, "kept": kept}, own)
    assert cells(saved(tmp_path / "a.csv", [answer])) == [
        {
            "file": "f",
            "row": "1",
            "input_input_row": "7",
            "input_row": "8",
            "input_prediction": "old",
            "input_probability_a": "",
            "prediction": "a",
            "probability_a": "1.0",
        }
    ]


def test_answers_stay_with_their_rows_when_one_is_skipped(trained, tmp_path):
    source = tmp_path / "new.csv"
    source.write_text('ticket,text\n007,w1 w2\n008,w1, w2, w3\n-9,"=w3\nw4"\n')
    found = tpukit.predict(
        model=trained(),
        input_files=source,
        output_file=tmp_path / "out.csv",
        keep_columns="Ticket,text",
        top_k=2,
        skip_bad_rows=True,
        device="cpu",
    )
    table = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert list(table) == [
        *("file", "row", "ticket", "text", "prediction", "probability"),
        *("top_1", "top_1_probability", "top_2", "top_2_probability"),
    ]
    assert table[["row", "ticket", "text"]].values.tolist() == [
        ["2", "007", "w1 w2"],
        ["4", "-9", "'=w3\nw4"],
    ]
    for answer in found:
        first, second = answer["top"]
        assert first == {"label": answer["prediction"], "probability": answer["probability"]}
        assert first["probability"] > second["probability"] > 1 - 2 * first["probability"]


def test_parquet_keeps_the_types_of_kept_columns(trained, tmp_path):
    when = pa.array([datetime.datetime(2020, 1, 2), datetime.datetime(2021, 3, 4)], "timestamp[ns]")
    kept = {"id": [2**60 + 1, None], "when": when, "tags": [["a"], []], "weight": [0.1, -2.0]}
    source, target = tmp_path / "new.parquet", tmp_path / "out.parquet"
    pq.write_table(pa.table({"text": ["w1", "w2"], **kept}), source)
    flags = {"input_files": source, "output_file": target, "device": "cpu"}
    found = tpukit.predict(model=trained(), keep_columns=list(kept), **flags)
    assert pq.read_table(target).to_pylist() == found
    assert pq.read_table(target, columns=list(kept)).to_pydict() == pa.table(kept).to_pydict()
    with pytest.raises(UsageError, match="no column 'name', which --keep_columns names"):
        tpukit.predict(model=trained(), keep_columns="name", **flags)
