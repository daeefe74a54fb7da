import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tpukit
from tests import runs, tiny
from tests.pytorch import text_logits
from tpukit import storage
from tpukit.cli import flags
from tpukit.config import Config
from tpukit.errors import DivergedError, OutOfMemoryError, UsageError
from tpukit.training import step
from tpukit.training.inference import Inference


@pytest.mark.optimised
def test_a_run_learns_and_leaves_what_pytorch_loads(job, test_file, capsys):
    job.update(max_steps=None, num_train_epochs=8, test_files=test_file, run_name="r")
    results = tpukit.train(**job)
    folder = Path(job["output_dir"])
    assert capsys.readouterr().err.startswith("Device     CPU, 1 replica, with TensorFlow\n")
    assert (results["steps"], results["examples"], results["accuracy"]) == (56, 37, 1.0)
    scores = json.loads((folder / "r_eval_res.json").read_text())
    assert scores == {k: results[k] for k in ("examples", "loss", "accuracy", "f1", "matthews")}

    lines = runs.lines(folder)
    assert [line["step"] for line in lines] == list(range(2, 57, 2))
    speeds = {"examples_per_second", "tokens_per_second", "padding"}
    assert lines[0].keys() == {"step", "loss", "learning_rate", "grad_norm", *speeds}
    curves = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train/loss")
    assert [x.value for x in curves] == pytest.approx([line["loss"] for line in lines])
    assert flags.parse("train", [f"--flagfile={folder}/flags.txt"]) == Config.from_options(**job)
    assert "--micro_batch_size=auto\n" in (folder / "flags.txt").read_text()

    test = tiny.reviews(37, seed=1)
    answers = tpukit.predict(model=folder, data={"text": test["text"]}, precision="float32")
    assert [answer["prediction"] for answer in answers] == test["label"]
    ours = [[answer["probabilities"][name] for name in ("neg", "pos")] for answer in answers]
    np.testing.assert_allclose(ours, softmax(text_logits(folder, test["text"]), -1), atol=1e-5)
    assert tpukit.evaluate(**job) == pytest.approx(scores)  # a training flagfile means its result


@pytest.mark.slow
def test_from_a_bucket_with_a_model_from_it_into_it(job, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in Path(job["model"]).iterdir():
        storage.write_bytes(f"{bucket.url}/model/{path.name}", path.read_bytes())
    storage.write_bytes(f"{bucket.url}/data/train.tsv", Path(job["train_files"]).read_bytes())
    model, prepared, output = (f"{bucket.url}/{name}" for name in ("model", "prepared", "run"))
    tpukit.prepare(model=model, input_files=f"{bucket.url}/data/*.tsv", output_dir=prepared)
    tpukit.train(**{**job, "model": model, "train_files": prepared, "output_dir": output})

    tpukit.train(**job)
    np.testing.assert_equal(runs.weights(output), runs.weights(job["output_dir"]))
    assert len(runs.lines(output)) == 5
    assert runs.checkpoints(output) == [10]
    assert storage.list_folder(f"{output}/tensorboard")
    assert (
        tpukit.evaluate(model=output, test_files=f"{bucket.url}/data/train.tsv")["examples"] == 100
    )
    assert not [name for name in os.listdir() if name.startswith("gs")]


def test_a_bucket_that_refuses_writes_fails_before_anything_else(job, bucket, capsys):
    bucket.fail(403, writes_only=True)
    with pytest.raises(UsageError, match="permission denied"):
        tpukit.train(**{**job, "output_dir": f"{bucket.url}/run"})
    assert not capsys.readouterr().err


def test_the_best_model_is_kept_and_patience_ends_the_run(job, test_file, tmp_path, monkeypatch):
    job.update(lr_scheduler_type="constant")
    tpukit.train(**{**job, "max_steps": 4, "output_dir": tmp_path / "four"})
    scores = iter([0.5, 0.9, 0.7, 0.9, 0.9, 1.0])
    monkeypatch.setattr(Inference, "evaluate", lambda *_, **__: {"accuracy": next(scores)})
    best = {"metric_for_best_model": "accuracy", "early_stopping_patience": 2, "eval_steps": 2}
    results = tpukit.train(**job, **best, test_files=test_file, save_steps=1, save_total_limit=1)

    assert results["steps"] == 8
    assert runs.checkpoints(job["output_dir"]) == [4, 8]
    assert [line["eval_accuracy"] for line in runs.lines(job["output_dir"])] == [0.5, 0.9, 0.7, 0.9]
    np.testing.assert_equal(runs.weights(job["output_dir"]), runs.weights(tmp_path / "four"))

    best.update(early_stopping_patience=3)
    assert tpukit.train(**job, **best, test_files=test_file)["steps"] == 10


def test_divergence_reaches_no_checkpoint_and_no_export(job):
    with pytest.raises(DivergedError, match="at step 2"):
        tpukit.train(**{**job, "learning_rate": 1e30, "save_steps": 1})
    folder = job["output_dir"]
    assert runs.checkpoints(folder) == [1]
    state = runs.weights(folder, "checkpoints/step-000000001/state.safetensors")
    assert all(np.isfinite(value).all() for value in state.values())
    assert not os.path.exists(f"{folder}/config.json")


WORDINGS = [
    "XLA:TPU compile permanent error. Ran out of memory in memory space hbm. Used 21.95G of 15.48G "
    "hbm. Exceeded hbm capacity by 6.47G.",
    "Compilation failure: Ran out of memory in memory space hbm. Used 15.49G of 15.48G hbm. "
    "Exceeded hbm capacity by 0.02M.",
    "Attempting to reserve 3.95G at the bottom of memory. That was not possible.",
    "Error allocating device buffer: Attempting to allocate 1.00G. That was not possible.",
]


def exhaust(monkeypatch, messages):
    """Each new layout fails with the next message, after it has spoilt all the state."""
    messages, real, layouts = iter(messages), step.TrainStep.run.func, []

    def run(self):
        if self.layout not in layouts:
            layouts.append(self.layout)
            if message := next(messages, None):
                for variable in (*self.network.weights, *self.optimizer.state().values()):
                    variable.assign(tf.fill(variable.shape, tf.cast(7, variable.dtype)))
                raise tf.errors.ResourceExhaustedError(None, None, message)
            run.compiled = real(self)
        return run.compiled

    monkeypatch.setattr(step.TrainStep, "run", property(run))
    return layouts


@pytest.mark.parametrize("wordings", [WORDINGS[:1], WORDINGS[1:]], ids=["far over", "thrice"])
def test_out_of_memory_steps_down_to_the_same_weights(
    job, tiny_model, tmp_path, monkeypatch, capsys, wordings
):
    job.update(model=tiny_model(num_hidden_layers=1), adam_epsilon=1e-3)
    tpukit.train(**{**job, "output_dir": tmp_path / "calm"})
    layouts = exhaust(monkeypatch, wordings)
    tpukit.train(**job)

    assert len(layouts) == len(wordings) + 1
    assert capsys.readouterr().err.count("Going on with") == len(wordings)
    for name, expected in runs.weights(tmp_path / "calm").items():
        np.testing.assert_allclose(runs.weights(job["output_dir"])[name], expected, atol=1e-5)


def test_when_nothing_fits_the_run_says_by_how_much(job, monkeypatch):
    exhaust(monkeypatch, WORDINGS[:1] * 9)
    with pytest.raises(OutOfMemoryError, match=r"6\.47 GiB over.*What would fit"):
        tpukit.train(**job)


def test_running_out_of_vmem_is_not_answered_with_smaller_passes(job, monkeypatch):
    exhaust(monkeypatch, ["Ran out of memory in memory space vmem."])
    with pytest.raises(tf.errors.ResourceExhaustedError):
        tpukit.train(**job)
