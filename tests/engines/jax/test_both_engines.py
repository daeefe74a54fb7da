"""JAX against TensorFlow, which runs in another process."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import tpukit
from tests import runs, samples
from tests.jobs.test_resume import undisturbed, wait_for_a_step
from tests.tpu_harness import ROOT
from tests.training.rig import Rig, relative_error

EVERY = [(task, replicas) for task in samples.HEADS for replicas in (1, 8)]


@pytest.mark.slow  # the next test needs the same masks too, on one replica
def test_they_draw_the_same_dropout(tiny_model, tmp_path):
    jobs = []
    for task, replicas in EVERY:
        flags = {
            "data": samples.data(task, 40),
            "model": tiny_model(dropout=0.3, num_hidden_layers=1),
            "batch_size": 40,
        }
        flags.update(
            samples.flags(task), device=f"cpu:{replicas}", micro_batch_size=2, seed=2**31 - 1
        )
        rig = Rig(**flags, shard_optimizer=False)
        jobs.append(({**flags, "layout": vars(rig.layout)}, rig.gradients()))
    given = json.dumps([flags for flags, _ in jobs])
    command = [sys.executable, "-m", "tests.engines.jax.on_tensorflow", given, str(tmp_path)]
    subprocess.run(command, cwd=ROOT, check=True)
    for index, (_, (loss, gradients)) in enumerate(jobs):
        expected = dict(np.load(tmp_path / f"{index}.npz"))
        assert loss == pytest.approx(expected.pop("loss"), rel=1e-5)
        assert relative_error(gradients, expected) < 1e-5


def test_a_run_begun_on_tensorflow_finishes_on_jax(job, tmp_path, capsys):
    job.update(max_steps=120, learning_rate=1e-3, adam_epsilon=1e-3, weight_decay=0.1)
    job.update(packing=False, micro_batch_size=8)  # so that dropout falls on the same tokens
    with runs.start({**job, "backend": "tensorflow"}) as process:
        wait_for_a_step(process)
        process.terminate()
        process.communicate()
    assert process.returncode == 128 + signal.SIGTERM
    (step,) = runs.checkpoints(job["output_dir"])
    state = "checkpoints/step-{:09d}/state.safetensors".format
    theirs = runs.weights(job["output_dir"], state(step))

    tpukit.train(**job)
    said = capsys.readouterr().err
    assert step < 120 and "with JAX" in said and f"from step {step}" in said
    ours = runs.weights(job["output_dir"], state(120))
    assert {k: (x.shape, x.dtype) for k, x in ours.items()} == {
        k: (x.shape, x.dtype) for k, x in theirs.items()
    }
    found = runs.weights(job["output_dir"])
    for name, expected in runs.weights(undisturbed(job, tmp_path)).items():
        np.testing.assert_allclose(found[name], expected, atol=2e-5)
