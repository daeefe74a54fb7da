"""Whole runs on JAX: what they leave, and what they survive."""

import random
import time

import jax
import keras
import numpy as np
import pytest
from scipy.special import softmax

import tpukit
from tests import runs, tiny
from tests.hosts import ended, two_hosts
from tests.jobs.test_resume import assert_same_run, undisturbed, wait_for_a_step
from tests.pytorch import text_logits
from tpukit import storage
from tpukit.errors import DivergedError
from tpukit.training.step import TrainStep


@pytest.fixture
def job(job, tiny_model):
    return {**job, "model": tiny_model(dropout=0.1, num_hidden_layers=1), "packing": False}


def test_a_run_with_callbacks_learns_and_leaves_what_others_load(job, test_file, tmp_path):
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2 if epoch == 7 else rate),
        keras.callbacks.EarlyStopping("val_loss", patience=99, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(tmp_path / "last.keras"),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        tpukit.callbacks.Throughput(),
        tpukit.callbacks.Memory(),
        tpukit.callbacks.SavePretrained(tmp_path / "copy"),
    ]
    job.update(max_steps=56, lr_scheduler_type="constant", device="cpu:2", packing=True)
    results = tpukit.train(**job, test_files=test_file, callbacks=callbacks)
    folder = job["output_dir"]
    assert (results["examples"], results["accuracy"]) == (37, 1.0)
    assert runs.lines(folder)[-1]["learning_rate"] == pytest.approx(job["learning_rate"] / 2)
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 9
    np.testing.assert_equal(runs.weights(tmp_path / "copy"), runs.weights(folder))
    assert keras.saving.load_model(tmp_path / "last.keras").labels == ("neg", "pos")

    texts = tiny.reviews(37, seed=1)["text"]
    answers = tpukit.predict(model=folder, data={"text": texts}, precision="float32")
    ours = [[answer["probabilities"][name] for name in ("neg", "pos")] for answer in answers]
    np.testing.assert_allclose(ours, softmax(text_logits(folder, texts), -1), atol=1e-5)


def test_out_of_memory_steps_down_and_divergence_stops(job, tiny_model, tmp_path, monkeypatch):
    job.update(model=tiny_model(num_hidden_layers=1), adam_epsilon=1e-3)
    expected, real, layouts = runs.weights(undisturbed(job, tmp_path)), TrainStep.run.func, []

    def run(self):
        if self.layout not in layouts:
            layouts.append(self.layout)
            if len(layouts) == 1:  # a call that fails has still been given the state to keep
                for variable in self.variables.changed:
                    variable.value.delete()
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
            run.compiled = real(self)
        return run.compiled

    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "run", property(run))
        tpukit.train(**job)
    assert len(layouts) == 2
    for name, value in runs.weights(job["output_dir"]).items():
        np.testing.assert_allclose(value, expected[name], atol=1e-5)

    with pytest.raises(DivergedError, match="at step 2"):
        tpukit.train(**{**job, "learning_rate": 1e30, "output_dir": tmp_path / "wild"})


@pytest.mark.parametrize("kills", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_sigkill_loses_nothing_and_no_later_start_compiles(job, tmp_path, kills):
    job.update(max_steps=60 * kills, save_steps=2, logging_steps=1, micro_batch_size=4)
    job.update(cache_dir=tmp_path / "cache")
    draw, reached, compiled = random.Random(0), set(), []
    for _ in range(kills):
        with runs.start(job) as process:
            try:
                for _ in range(draw.randint(4, 9)):
                    wait_for_a_step(process)
                time.sleep(draw.uniform(0, 0.02))
            finally:
                process.kill()
        reached.add(max(runs.checkpoints(job["output_dir"]), default=0))
        compiled.append(sorted(tmp_path.glob("cache/jax-programs/*-cache")))
    assert len(reached) > kills / 2
    assert any("updates" in path.name for path in compiled[0])
    assert compiled[-1] == compiled[0]

    tpukit.train(**job)
    assert_same_run(job["output_dir"], undisturbed(job, tmp_path))


def test_the_runs_of_a_sweep_share_a_program_in_a_bucket(job, bucket, tmp_path):
    def programs(name, **flags):
        folders = {"cache_dir": f"{bucket.url}/cache", "output_dir": tmp_path / name}
        tpukit.train(**{**job, **flags, **folders})
        return [
            x for x in storage.list_folder(f"{bucket.url}/cache/jax-programs") if "updates" in x
        ]

    before = jax.config.jax_compilation_cache_dir
    first = programs("a", weight_decay=0.1)
    other = {"learning_rate": 1e-4, "seed": 7, "max_steps": 3, "warmup_steps": 2}
    assert len(first) == 1
    assert programs("b", weight_decay=0.01, **other) == first

    ours = storage.list_folder(f"{bucket.url}/cache/jax-programs")
    jax.jit(lambda x: x * 1.2345)(1.0)  # the caller's own
    assert storage.list_folder(f"{bucket.url}/cache/jax-programs") == ours
    assert jax.config.jax_compilation_cache_dir == before


@pytest.mark.slow  # tests/legacy/jax/test_hosts.py has a shorter run of two
def test_two_processes_match_one_and_end_the_same_whichever_is_killed(
    job, tiny_model, test_file, tmp_path
):
    """The other ends by itself when it misses a heartbeat, which takes 100 s."""
    job.update(model=tiny_model(num_hidden_layers=1), adam_epsilon=1e-3, learning_rate=1e-3)
    job.update(max_steps=80, save_steps=2, logging_steps=1, test_files=test_file)

    def run_hosts(folder, killed=None):
        with two_hosts({**job, "output_dir": folder, "shard_optimizer": "true"}) as hosts:
            if killed is None:
                return ended(hosts)
            for _ in range(6):
                wait_for_a_step(hosts[killed])
            hosts[killed].kill()
            assert hosts[1 - killed].wait(timeout=600) != 0

    run_hosts(job["output_dir"], killed=1)
    run_hosts(job["output_dir"], killed=0)
    chief, other = run_hosts(job["output_dir"])
    assert "2 replicas on 2 hosts" in chief and "Resuming" in other
    assert "Saved" in chief and "Saved" not in other
    run_hosts(tmp_path / "calm")
    assert_same_run(job["output_dir"], tmp_path / "calm")

    expected, found = undisturbed(job, tmp_path), runs.weights(job["output_dir"])
    for name, value in runs.weights(expected).items():
        np.testing.assert_allclose(found[name], value, atol=1e-5)
