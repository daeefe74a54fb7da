"""Every row is used, or counted aloud; and every answer says which row it is for."""

import json
from collections import Counter

import pytest

import tpukit
from tests import tiny
from tpukit.config import Config
from tpukit.data.preparing import Request
from tpukit.errors import UsageError
from tpukit.jobs.job import Job

CPU = {"device": "cpu", "precision": "float32"}


@pytest.fixture
def tuned(tiny_model):
    return tiny_model("bert", "ForSequenceClassification", labels=("neg", "pos"))


def with_empty_texts(empty, total):
    return {"text": [" "] * empty + ["w1"] * (total - empty), "label": [0, 1] * (total // 2)}


def test_the_columns_the_classes_and_what_is_left_out_are_printed(load, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("id,Text,label\n1,w1,good\n2,,bad\n3,w2,bad\n4,w3,bad.\n")
    assert load(tmp_path / "a.csv", shuffled=True)[1].examples == 3
    data, columns, labels = capsys.readouterr().err.splitlines()
    assert data.endswith("; 1 with an empty text left out")
    assert columns == "Columns    --text_columns=Text --label_column=label"
    assert labels.endswith("'bad' 1, 'bad.' 1, 'good' 1; 'bad.' and 'bad' are two classes")
    assert load(tmp_path / "a.csv")[1].examples == 4  # to be scored


@pytest.mark.parametrize(("empty", "total"), [(50, 100), (20, 200)])
def test_a_few_empty_texts_are_left_out(load, empty, total):
    assert load(with_empty_texts(empty, total), shuffled=True)[1].examples == total - empty


def test_many_empty_texts_stop_training_but_not_of_a_corpus(load, tmp_path):
    data = with_empty_texts(21, 200)
    with pytest.raises(UsageError, match=r"21 of the 200 rows .*\n.*row 1: 'text' is empty"):
        load(data, shuffled=True)
    assert load(data, shuffled=True, skip_bad_rows=True, output_dir=tmp_path)[1].examples == 179
    assert load(data, shuffled=True, task="mlm", line_by_line=True)[1].examples == 179


def test_skipped_rows_are_listed(load, tiny_model, tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(
        '{"text": "w1", "label": 0}\n{"text\n{"text": "w2"}\n{"text": "w3", "label": 1}'
    )
    with pytest.raises(UsageError, match=r"has 2 bad rows:\n.*line 2.*\n.*line 3.*\n.*--skip_bad"):
        load(path)
    flags = {"skip_bad_rows": True, "output_dir": tmp_path / "out"}
    assert load(path, **flags)[1].examples == 2
    assert tpukit.prepare(model=tiny_model(), input_files=path, **flags)["bad"] == 2
    for name in ("skipped_train_rows.jsonl", "skipped_rows.jsonl"):
        rows = map(json.loads, (tmp_path / "out" / name).read_text().splitlines())
        assert [(row["file"], row["row"]) for row in rows] == [(str(path), 2), (str(path), 3)]


@pytest.mark.parametrize("labels", [["neg"] * 1500 + ["pos"] * 500, ["neg", "pos"] * 1000])
def test_max_eval_samples_draws_from_the_whole(tuned, labels):
    job = Job(Config.from_options(model=tuned))
    found = job.find("test_files", {"text": ["w1"] * 2000, "label": labels})
    records = job.records(found, Request(False, labelled=True, limit=100))
    drawn = Counter(record["labels"][0] for record in records)
    assert drawn.total() == 100
    assert drawn[1] == pytest.approx(labels.count("pos") / 20, abs=8)


def test_each_answer_has_its_file_and_row(tuned, tmp_path):
    first, second = tmp_path / "a.csv", tmp_path / "b.jsonl"
    first.write_text('text\nw1\n""\n\n"w2\nw3"\nw4\n')
    second.write_text('{"text": 5}\n{"text": null, "label": {"not": "read"}}\n')
    flags = {"skip_bad_rows": True, "output_file": tmp_path / "out" / "answers.jsonl"}
    answers = tpukit.predict(model=tuned, input_files=[first, second], **flags, **CPU)
    places = [*((str(first), row) for row in (2, 3, 5, 7)), (str(second), 2)]
    assert [(answer["file"], answer["row"]) for answer in answers] == places
    assert answers[1]["probabilities"] == pytest.approx(answers[4]["probabilities"])
    assert json.loads((tmp_path / "out/skipped_input_rows.jsonl").read_text())["row"] == 1


def test_a_model_trained_on_a_file_per_example_predicts_so(tiny_model, tmp_path):
    names = ["data/neg/1.txt", "data/pos/1.txt", "new/a.txt", "new/deep/er/b.txt"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("w1\nw2\n")
    run = tmp_path / "run"
    model = tiny_model(num_hidden_layers=1)
    tpukit.train(model=model, train_files=tmp_path / "data", output_dir=run, max_steps=1, **CPU)

    def places(files, **flags):
        config = Config.from_options(model=run, input_files=files, **flags)
        job = Job(config, trained=True, predicting=True)
        return [(place["file"], place["row"]) for place in job.places(job.find("input_files"))]

    files = [(str(tmp_path / name), 1) for name in names]
    assert places(tmp_path / "new") == files[2:]
    assert places(tmp_path / "*/*.txt") == files[2:3]
    assert len(places(tmp_path / "new", text_columns="text")) == 4


def test_a_flag_at_its_default_overrides_what_the_model_remembers(tmp_path):
    notes = {"task": "mlm", "line_by_line": True, "mlm_probability": 0.4}
    tiny.config(tpukit=notes).save_pretrained(tmp_path)

    def used(**flags):
        task = Job(Config.from_options(model=tmp_path, **flags), trained=True).config.task
        return task.line_by_line, task.mlm_probability

    assert used() == used(line_by_line=None) == (True, 0.4)
    assert used(line_by_line=False, mlm_probability=0.15) == (False, 0.15)
