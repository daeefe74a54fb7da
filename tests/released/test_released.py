"""What tpukit 0.1.0 stored, as `make.py` had it write it, still opens."""

import json
from pathlib import Path

import pytest

import tpukit
from tpukit.config import Config
from tpukit.data.preparing import Request
from tpukit.errors import UsageError
from tpukit.jobs.job import Job

EXPECTED = json.loads((Path(__file__).with_name("0.1.0") / "expected.json").read_text())


def load(data, **flags):
    job = Job(Config.from_options(model="model", **flags))
    records = job.records(job.find("train_files", data), Request(shuffled=True, labelled=True))
    job.task = job.task.settled(records.manifest)
    return job.task, records


@pytest.mark.parametrize("task", EXPECTED["inputs"])
def test_records_open_and_are_made_again_to_the_byte(task):
    """A run knows its data by this digest, so it would not resume if that changed."""
    data, flags = EXPECTED["inputs"][task]
    (_, stored), (_, fresh) = load(f"records/{task}", **flags), load(data, **flags)
    assert len(list(stored)) == stored.examples >= 13
    assert fresh.manifest.digest == stored.manifest.digest


def test_records_from_which_minus_one_was_left_out():
    task, records = load("records/marked")
    assert (task.classes, records.examples) == (("0", "1"), 2)


@pytest.mark.both_engines
def test_an_unfinished_run_ends_as_it_would_have(capsys):
    results = tpukit.train(**EXPECTED["run"], output_dir="unfinished")
    assert "from step 2" in capsys.readouterr().err
    assert {name: results[name] for name in EXPECTED["results"]} == pytest.approx(
        EXPECTED["results"], rel=1e-4
    )


@pytest.mark.parametrize("data", ["named.parquet", "padded.tsv"])
def test_a_model_with_numbers_for_classes_evaluates_on_its_data(data):
    scores = tpukit.evaluate(model="numbered", test_files=data, device="cpu", precision="float32")
    assert scores == pytest.approx({name: EXPECTED["scores"][name] for name in scores}, rel=1e-4)


def test_a_run_whose_data_is_now_read_otherwise_says_how_to_go_on():
    data = Path("train.tsv")
    data.write_text(data.read_text().removesuffix("\n") + "\n\tpos\nw1\tneg\n")
    with pytest.raises(UsageError, match=r"0\.1\.0's `tpukit prepare`"):
        tpukit.train(**EXPECTED["run"], output_dir="unfinished")
