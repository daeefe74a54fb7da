"""Validation steers a run, and the test data is scored once."""

import json
import signal
from pathlib import Path

import keras
import numpy as np
import pytest

import tpukit
from tests import runs, tiny
from tpukit.errors import StoppedError, UsageError
from tpukit.training.inference import Inference


class StopAfterAnEpoch(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        signal.raise_signal(signal.SIGTERM)


def test_validation_picks_the_model_and_the_test_is_scored_once(job, test_file, monkeypatch):
    accuracies, scored = iter([0.5, 0.9, 0.7, 0.9, 0.3]), []

    def evaluate(self, **_):
        scored.append((self.records.examples, self.step.network.weights[-1].numpy()))
        return {"accuracy": next(accuracies)}

    monkeypatch.setattr(Inference, "evaluate", evaluate)
    job.update(metric_for_best_model="accuracy", early_stopping_patience=1, eval_steps=2)
    results = tpukit.train(**job, validation_data=tiny.reviews(11, seed=2), test_files=test_file)

    assert [examples for examples, _ in scored] == [11, 11, 11, 11, 37]
    assert [np.array_equal(each, scored[1][1]) for _, each in scored] == [0, 1, 0, 1, 1]
    assert (results["steps"], results["validation_accuracy"], results["accuracy"]) == (6, 0.9, 0.3)
    for other in ({"validation_data": tiny.reviews(11, seed=3)}, {}):
        with pytest.raises(UsageError, match=r"holds another run: .*(validation|test)_files"):
            tpukit.train(**job, **other, test_files=test_file)


def test_a_split_run_resumes_exactly_and_knows_itself(
    job, test_file, tmp_path, monkeypatch, capsys
):
    job.update(validation_split=0.2)
    folder, calm = Path(job["output_dir"]), tmp_path / "calm"
    expected = tpukit.train(**{**job, "output_dir": calm})
    assert expected["examples"] == expected["validation_examples"] == 20
    assert [line["step"] for line in runs.lines(calm) if "eval_loss" in line] == [5, 10]

    with pytest.raises(StoppedError):
        tpukit.train(**job, callbacks=[StopAfterAnEpoch()])
    with pytest.raises(UsageError, match=r"--validation_split was 0\.2, and now is 0\.3"):
        tpukit.train(**{**job, "validation_split": 0.3})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    assert tpukit.train(**job) == expected
    np.testing.assert_equal(runs.weights(folder), runs.weights(calm))

    capsys.readouterr()
    results = tpukit.train(**job, test_files=test_file)
    assert "Resuming   from step 10" in capsys.readouterr().err
    assert (results["examples"], results["validation_loss"]) == (37, expected["loss"])
    saved = json.loads((folder / "run_eval_res.json").read_text())
    assert saved == {k: x for k, x in results.items() if k not in ("steps", "train_loss")}


def test_validation_data_is_checked_before_training(job, tmp_path):
    with pytest.raises(UsageError, match="not both"):
        tpukit.train(**job, validation_data=tiny.reviews(5), validation_split=0.1)
    with pytest.raises(UsageError, match="'other' is not one of the model's 2 classes"):
        tpukit.train(**job, validation_data={"text": ["w1"], "label": ["other"]})
    Path(job["output_dir"]).mkdir(exist_ok=True)
    inside = Path(job["output_dir"], "metrics.jsonl")
    inside.write_text('{"text": "w1", "label": "pos"}\n')
    with pytest.raises(UsageError, match=r"one of the inputs \(--validation_files\)"):
        tpukit.train(**job, validation_files=inside, overwrite_output_dir=True)
