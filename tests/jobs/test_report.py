"""report.html, the scores by class and the model card."""

import dataclasses
import html.parser
import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from sklearn import metrics

import tpukit
from tests import samples, tiny
from tpukit import storage
from tpukit.config import Config
from tpukit.data import run_files
from tpukit.data.manifest import Manifest, Shard
from tpukit.data.preparing import Request
from tpukit.errors import UsageError
from tpukit.jobs import report
from tpukit.jobs.held_out import HeldOut, Row, find_to_evaluate
from tpukit.jobs.job import Job
from tpukit.runs.report import pages
from tpukit.runs.report.summary import Data, Error, Evaluation, Summary
from tpukit.tasks.findings import MOST_MISTAKES, Findings, Mistake

MARKUP = "<script>alert(1)</script> <img src=x> {{7*7}} [a](b) | *c*"
MISLABELLED = 17  # from 0


class Page(html.parser.HTMLParser):
    """The elements of a page, and the cells of its tables' rows."""

    def __init__(self, page):
        super().__init__()
        self.source = page.read_text() if isinstance(page, Path) else page
        self.tags, self.attributes, self.rows, self.text, self._in_cell = [], set(), [], "", False
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data

    @property
    def errors(self):
        return self.rows[[row[0] for row in self.rows].index("Where") + 1 :]

    @property
    def is_inert(self):
        return (
            not {"script", "img", "a", "link"} & {*self.tags}
            and not {"src", "href"} & self.attributes
        )


def tickets():
    data = tiny.reviews(80)
    data["text"] = [f"{text} secret{number}" for number, text in enumerate(data["text"])]
    data["text"][MISLABELLED], data["label"][MISLABELLED] = f"good good {MARKUP} secret", "neg"
    return data


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    """The flags of a finished run, whose test file has one wrong label."""
    home, data = tmp_path_factory.mktemp("private"), tickets()
    clean = {
        name: column[:MISLABELLED] + column[MISLABELLED + 1 :] for name, column in data.items()
    }
    flags = {
        "model": tiny_model(num_hidden_layers=1),
        "train_files": tiny.write_tsv(home / "train.tsv", clean),
        "test_files": tiny.write_tsv(home / "test.tsv", data),
        "output_dir": home / "run",
        "validation_split": 0.2,
        "learning_rate": 5e-3,
        "batch_size": 16,
        "max_steps": 60,
        "device": "cpu",
        "precision": "float32",
        "cache_dir": home / "cache",
    }
    tpukit.train(**flags)
    return flags


@pytest.fixture
def run(trained, tmp_path):
    """The same, with a copy of its folder."""
    return {**trained, "output_dir": shutil.copytree(trained["output_dir"], tmp_path / "run")}


def holds_texts(folder):
    return any(b"secret" in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_runs_report_names_errors_by_row_and_its_folder_holds_no_text(trained):
    folder = trained["output_dir"]
    page = Page(folder / "report.html")
    place = f"{trained['test_files']}, row {MISLABELLED + 2}"
    assert [row[:3] for row in page.errors] == [[place, "neg", "pos"]]
    assert "63 of 80 test texts also occur in training" in page.text
    assert page.tags.count("svg") == 5  # the losses, the scores, and three sets' lengths
    assert page.is_inert and not holds_texts(folder)

    truth = tickets()["label"]
    guess = [*truth[:MISLABELLED], "pos", *truth[MISLABELLED + 1 :]]
    expected = metrics.classification_report(truth, guess, output_dict=True)
    found = json.loads((folder / "run_class_scores.json").read_text())
    assert sum(each["support"] for each in found["validation"].values()) == 16
    for name, own in found["test"].items():
        own["f1-score"] = own.pop("f1")
        assert own == pytest.approx({**expected[name], "predicted": guess.count(name)})
    assert ["neg", str(truth.count("neg") - 1), "1"] in page.rows


def test_the_card_is_the_hubs_and_holds_no_path(trained):
    card = ModelCard.load(trained["output_dir"] / "README.md")
    assert (card.data.pipeline_tag, card.data.base_model) == ("text-classification", None)
    assert "| accuracy | 1.0000 | 0.9875 |" in card.text
    assert not [part for part in ("private", ".tsv", trained["model"]) if part in card.content]


def test_evaluate_shows_texts_as_text_and_only_outside_a_model(run, tmp_path):
    folder, before = run["output_dir"], (run["output_dir"] / "report.html").read_bytes()
    flags = {"model": folder, "test_files": run["test_files"], "precision": "float32"}
    tpukit.evaluate(**flags, output_dir=tmp_path / "errors")
    page = Page(tmp_path / "errors/report.html")
    assert page.errors[0][1:4] == [tickets()["text"][MISLABELLED], "neg", "pos"]
    assert page.is_inert and page.tags.count("svg") == 3

    (folder / "below").mkdir()
    (tmp_path / "link").symlink_to(folder / "below")
    (folder / "below/run_eval_res.json").write_text("{}")
    tpukit.evaluate(**flags, output_dir=tmp_path / "link", train_files="since removed.tsv")
    scores = tpukit.evaluate(**{**run, "test_files": None})
    assert scores["examples"] == 16  # a run's flags mean what it held out
    assert json.loads((folder / "run_class_scores.json").read_text()).keys() == {
        "validation",
        "test",
    }
    assert (folder / "run_eval_class_scores.json").exists()
    with pytest.raises(UsageError, match=r"errors/report\.html shows texts"):
        tpukit.train(**{**run, "output_dir": tmp_path})
    assert len(Page(folder / "below/report.html").errors) == 1
    assert (folder / "run_report.html").exists() and not holds_texts(folder)
    assert (folder / "report.html").read_bytes() == before


def test_evaluate_takes_only_the_rows_that_the_run_held_out(trained, tiny_model, tmp_path):
    def held_out(**changes):
        flags = {**trained, "model": trained["output_dir"], "test_files": None, **changes}
        return find_to_evaluate(Job(Config.from_options(**flags), trained=True), None).source

    rows = [chunk.numbers for chunk in held_out().chunks()]
    assert [chunk.numbers for chunk in held_out(seed=7, validation_split=0.5).chunks()] == rows
    with pytest.raises(UsageError, match="not as it was when this model was trained"):
        held_out(train_files=tiny.write_tsv(tmp_path / "mended.tsv", tickets()))
    with pytest.raises(UsageError, match="no rows are known to have been held out"):
        held_out(model=tiny_model(), task="classification")


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx", "saved_model.pb"])
def test_an_exports_folder_is_a_models_too(tmp_path, name):
    assert not report._is_within_a_model(str(tmp_path / "below"))
    (tmp_path / name).touch()
    assert report._is_within_a_model(str(tmp_path / "below"))


def test_a_card_lists_the_metrics_of_either_set():
    made = summary(["a", "b"])
    other = dataclasses.replace(made.evaluations[0], scores={"pearson": 0.25})
    card = pages.card(dataclasses.replace(made, evaluations=[*made.evaluations, other]))
    assert "| f1 | 0.5000 |  |\n| pearson |  | 0.2500 |\n" in card


def test_pages_that_are_someone_elses_or_edited_are_kept(run, capsys):
    folder = run["output_dir"]
    edited = (folder / "README.md").read_text().replace("# A model", "# Our model")
    (folder / "README.md").write_text(edited)
    (folder / "report.html").write_text("mine")
    tpukit.train(**{**run, "max_steps": 1}, overwrite_output_dir=True)
    assert (folder / "README.md").read_text() == edited
    assert (folder / "report.html").read_text() == "mine"
    assert "updates 1 " in Page(folder / "run_report.html").text
    assert capsys.readouterr().err.count("Kept ") == 2
    assert run_files.files_in(str(folder)) == [str(folder / "report.html")]


def test_a_report_that_fails_costs_no_model_and_leaves_no_stale_page(run, monkeypatch, capsys):
    monkeypatch.setattr(pages, "report", lambda summary: 1 / 0)
    monkeypatch.delattr(HeldOut, "compared_with")  # a resumed run has its counts already
    assert tpukit.train(**{**run, "max_steps": 61})["steps"] == 61
    folder = run["output_dir"]
    said = capsys.readouterr().err
    assert "The report was not written: ZeroDivisionError" in said and "63 of 80 test" in said
    assert run_files.has_finished(str(folder)) and not (folder / "report.html").exists()
    assert "| Updates | 61 |" in (folder / "README.md").read_text()


def test_rows_are_not_named_from_a_file_that_has_changed_or_gone(tiny_model, tmp_path):
    path, request = tmp_path / "test.tsv", Request(False, labelled=True)
    job = Job(Config.from_options(model=tiny_model(), test_files=tiny.write_tsv(path, tickets())))
    found = job.find("test_files")
    records = job.records(found, request)
    held = HeldOut("test", found.source, request, records, found.source.fingerprint())
    assert held.rows(job.task, [3]) == {3: Row(str(path), 5, (tickets()["text"][3],))}
    tiny.write_tsv(path, tiny.reviews(80, seed=5))
    assert held.rows(job.task, [3]) == {}
    path.unlink()
    assert held.rows(job.task, [3]) == {}


def test_the_list_of_skipped_rows_quotes_none_of_them(tiny_model, tmp_path):
    good, path = '{"text": "w1", "label": 1.5}\n', tmp_path / "train.jsonl"
    bad = [
        '{"text": "it\'s \\"secret\\"',
        '["secret", "it\'s secret"]',
        '{"text": "w2", "label": "secret"}',
    ]
    path.write_text(good + "\n".join(bad) + "\n" + good)
    flags = {"train_files": path, "output_dir": tmp_path / "run", "skip_bad_rows": True}
    job = Job(Config.from_options(model=tiny_model(), task="regression", **flags))
    job.records(job.find("train_files"), Request(True, labelled=True))
    listed = (tmp_path / "run/skipped_train_rows.jsonl").read_text().splitlines()
    assert [json.loads(line)["row"] for line in listed] == [2, 3, 4]
    assert "'label' is '...'" in listed[2] and not holds_texts(tmp_path / "run")


@pytest.mark.parametrize("task", ["regression", "multilabel", "tagging", "qa"])
def test_every_tasks_errors_lead_to_their_rows(tiny_model, tmp_path, task):
    """A sample is scored, and in tagging and qa a row has several windows."""
    labels = {"multilabel": tuple("abc"), "tagging": ("O", "B-x", "I-x"), "regression": ("y",)}
    kind = {"problem_type": "multi_label_classification"} if task == "multilabel" else {}
    model = tiny_model(
        "bert", samples.HEADS[task], labels=labels.get(task), num_hidden_layers=1, **kind
    )
    data = samples.data(task, 30)
    flags = {"model": model, "data": data, "max_eval_samples": 10, **samples.flags(task)}
    tpukit.evaluate(**flags, output_dir=tmp_path, device="cpu", precision="float32")
    errors = Page(tmp_path / "report.html").errors
    assert 5 < len(errors) <= 10
    for place, text, truth, _ in errors:
        row = {name: column[int(place.split()[-1]) - 1] for name, column in data.items()}
        if task == "tagging":
            assert text == " ".join(row["tokens"])
            assert all(each.rstrip("), ") in text for each in truth.split("x (")[1:])
        elif task == "qa":
            assert (text, truth) == (row["question"] + row["context"], "good bad")
        elif task == "regression":
            assert (text, float(truth)) == (row["text"], pytest.approx(row["label"], rel=1e-4))
        else:
            assert (text, truth) == (row["text"], ", ".join(sorted(row["labels"])) or "(none)")


def test_entities_are_scored_by_type_and_their_words_are_kept_apart():
    findings, words = Findings("entity type"), ["Ada", "Lovelace", "met", "Paris", "today"]
    true, guessed = {("PER", 0, 1), ("PER", 3, 3)}, {("PER", 0, 1), ("LOC", 3, 3), ("LOC", 4, 4)}
    findings.add_entities(0, true, guessed, words)
    assert findings.by_class() == {
        "LOC": {"precision": 0, "recall": 0, "f1": 0, "support": 0, "predicted": 2},
        "PER": {"precision": 1, "recall": 0.5, "f1": 2 / 3, "support": 2, "predicted": 1},
    }
    assert findings.confusions == {("PER", "LOC"): 1, ("(none)", "LOC"): 1}
    quoted = "PER (Paris)", "LOC (Paris), LOC (today)"
    assert findings.worst == [
        Mistake(0, 3, "PER (word 4)", "LOC (word 4), LOC (word 5)", None, quoted)
    ]


def test_only_the_worst_errors_are_kept():
    findings = Findings()
    for index in range(1000):
        findings.add_mistake(Mistake(index, index * 7 % 1000, "a", "b"))
    assert findings.wrong == 1000
    assert [each.severity for each in findings.worst] == list(range(1000))[::-1][:MOST_MISTAKES]


def summary(classes, losses=(1.0,)):
    findings = Findings("class", classes)
    for index, name in enumerate(classes):
        findings.add_class(name, classes[index - index % 2])
    manifest = Manifest(
        {"max_seq_length": 8},
        False,
        {},
        [Shard("", 4, "")],
        {3: 1, 8: 3},
        {},
        None,
        {},
        {"truncated": 2},
    )
    data, errors = (
        Data("test", MARKUP, manifest),
        [Error(MARKUP, MARKUP, MARKUP, 0.5, (MARKUP * 999,))],
    )
    evaluation = Evaluation(
        data, {"f1": 0.5}, "class", findings.by_class(), findings.confusions, 1, errors
    )
    lines = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    return Summary(MARKUP, "classification", [evaluation], data, lines, "org/base", classes)


@pytest.mark.parametrize("number", [2, 77, 5000])
def test_a_page_stays_small_and_names_stay_text(number):
    made = summary([f"{MARKUP}{index}" for index in range(number)], [1 / n for n in range(1, 9999)])
    page = Page(pages.report(made))
    assert page.is_inert and len(page.source) < 250_000
    assert page.rows[1][:2] == [f"{MARKUP}1", "0.000"]
    assert "2 (50.0%) cut to fit 8" in page.text
    card = ModelCard(pages.card(made))
    shown = Page(MarkdownIt().enable("table").render(card.text))
    assert card.data.base_model == "org/base" and shown.is_inert and f"{MARKUP}1" in shown.text


@pytest.mark.parametrize("losses", [[0.0], [3.0, 3.0], [1e-12, 0.0], [1e30, 1.0], [-2.0, -1.0]])
def test_any_finite_curve_can_be_drawn(losses):
    assert Page(pages.report(summary(["a", "b"], losses))).tags.count("svg") == 3


def test_a_stamped_page_is_known_in_a_bucket(bucket):
    path = f"{bucket.url}/run/README.md"
    assert run_files.may_replace(path)
    storage.write_bytes(path, run_files.stamped("ours"))
    assert run_files.may_replace(path)
    storage.write_bytes(path, run_files.stamped("ours") + b"and a line of theirs")
    assert not run_files.may_replace(path)
