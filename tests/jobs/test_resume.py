import json
import random
import shutil
import signal
import time
from pathlib import Path

import keras
import numpy as np
import pytest

import tpukit
from tests import runs, tiny
from tests.hosts import ended, two_hosts
from tpukit import storage
from tpukit.errors import StoppedError, UsageError


class SignalAt(keras.callbacks.Callback):
    def __init__(self, step, number=signal.SIGTERM):
        super().__init__()
        self.step, self.number = step, number

    def on_train_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations.numpy()) == self.step:
            signal.raise_signal(self.number)


def stop_at(step, job, number=signal.SIGTERM):
    with pytest.raises(StoppedError) as stopped:
        tpukit.train(**job, callbacks=[SignalAt(step, number)])
    assert stopped.value.exit_status == 128 + number
    assert runs.checkpoints(job["output_dir"])[-1] == step


def undisturbed(job, tmp_path):
    folder = tmp_path / "undisturbed"
    tpukit.train(**{**job, "output_dir": folder})
    return folder


def assert_same_run(folder, expected):
    np.testing.assert_equal(runs.weights(folder), runs.weights(expected))
    state = f"checkpoints/step-{runs.checkpoints(expected)[-1]:09d}/state.safetensors"
    np.testing.assert_equal(runs.weights(folder, state), runs.weights(expected, state))
    found, wanted = (
        [(line["step"], line["loss"], line["learning_rate"]) for line in runs.lines(each)]
        for each in (folder, expected)
    )
    assert found == wanted


@pytest.mark.parametrize("extra", [{"task": "mlm", "line_by_line": True}, {"lora_rank": 2}])
def test_a_signal_saves_and_the_same_call_goes_on_exactly(job, tmp_path, extra):
    job.update(extra)
    stop_at(3, job, signal.SIGINT)
    tpukit.train(**job)
    assert_same_run(job["output_dir"], undisturbed(job, tmp_path))


def test_a_cut_off_checkpoint_is_passed_over_for_the_one_before(job, tmp_path, capsys):
    job.update(save_steps=2)
    stop_at(6, job)
    state = Path(job["output_dir"], "checkpoints/step-000000006/state.safetensors")
    state.write_bytes(state.read_bytes()[:5000])
    tpukit.train(**job, overwrite_output_dir=True)  # which must not cost an unfinished run its work
    said = capsys.readouterr().err
    assert "damaged checkpoint" in said and "from step 4" in said
    assert_same_run(job["output_dir"], undisturbed(job, tmp_path))


@pytest.mark.parametrize(("before", "after"), [(2, 1), pytest.param(8, 2, marks=pytest.mark.slow)])
def test_a_run_resumes_on_fewer_replicas(job, tiny_model, tmp_path, before, after):
    job.update(model=tiny_model(num_hidden_layers=1), adam_epsilon=1e-3)
    stop_at(4, {**job, "device": f"cpu:{before}"})
    mechanics = {"device": f"cpu:{after}", "micro_batch_size": 1, "recompute": "attention"}
    tpukit.train(**job | mechanics)
    found = runs.weights(job["output_dir"])
    for name, expected in runs.weights(undisturbed(job, tmp_path)).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5)


def test_what_a_used_folder_allows(job, tmp_path, capsys):
    job.update(lr_scheduler_type="constant", max_steps=4)
    results = tpukit.train(**job)
    model = Path(job["output_dir"], "model.safetensors")
    written = model.stat().st_mtime_ns
    assert tpukit.train(**job, packing=False) == results
    assert "already finished" in capsys.readouterr().err

    other_data = tiny.write_tsv(tmp_path / "other.tsv", tiny.reviews(100, seed=5))
    for change, message in [
        ({"learning_rate": 1e-3}, "--learning_rate was 0.005, and now is 0.001"),
        ({"batch_size": 8, "seed": 1}, "--batch_size was 16.*--seed was 42"),
        ({"train_files": other_data}, "the content of --train_files has changed"),
        ({"max_steps": 3}, "it had 4 updates, and now has 3"),
    ]:
        with pytest.raises(UsageError, match=message):
            tpukit.train(**{**job, **change})
    assert model.stat().st_mtime_ns == written

    job.update(max_steps=8, train_files=Path(job["train_files"]).rename(tmp_path / "moved.tsv"))
    tpukit.train(**job)
    assert "from step 4" in capsys.readouterr().err
    assert_same_run(job["output_dir"], undisturbed(job, tmp_path))

    tpukit.train(**{**job, "max_steps": 2, "overwrite_output_dir": True})
    assert runs.checkpoints(job["output_dir"]) == [2]
    assert [line["step"] for line in runs.lines(job["output_dir"])] == [2]


@pytest.mark.parametrize("name", ["pytorch_model.bin", "vocab.txt", "tensorboard/old"])
def test_someone_elses_files_are_not_overwritten(job, name):
    storage.write_bytes(f"{job['output_dir']}/{name}", b"theirs")
    with pytest.raises(UsageError, match=r"already holds.*--overwrite_output_dir"):
        tpukit.train(**job)
    assert storage.walk(job["output_dir"]) == [f"{job['output_dir']}/{name}"]


def test_an_unfinished_run_is_not_mistaken_for_its_base_model(job, tiny_model, tmp_path, test_file):
    job.update(model=shutil.copytree(job["model"], str(tmp_path / "base")), max_steps=2)
    stop_at(1, job)
    with pytest.raises(UsageError, match="has not finished"):
        tpukit.evaluate(**job, test_files=test_file)

    assert "examples" not in tpukit.train(**job)
    assert tpukit.train(**job, test_files=test_file)["examples"] == 37
    other = tiny_model(initializer_range=0.5, num_hidden_layers=1)
    shutil.copy(f"{other}/model.safetensors", job["model"])
    with pytest.raises(UsageError, match="the content of --model has changed"):
        tpukit.train(**job)


def wait_for_a_step(process):
    for line in process.stderr:
        if line.startswith("step "):
            return
    pytest.fail(f"the run ended with {process.wait()} before it could be killed")


def is_saving(folder, bucket):
    if bucket:
        return any(m != "GET" and "state.safetensors" in path for m, path in bucket.requests[-1:])
    steps = sorted(Path(folder, "checkpoints").glob("step-*"))
    return bool(steps) and not (steps[-1] / "commit.json").exists()


@pytest.mark.parametrize(
    ("place", "kills"),
    [
        ("disk", 2),
        ("bucket", 2),
        *(pytest.param(p, 20, marks=pytest.mark.slow) for p in ("disk", "bucket")),
    ],
)
@pytest.mark.optimised  # as the killed processes are
def test_sigkill_at_any_moment_loses_nothing(job, tiny_model, tmp_path, request, place, kills):
    bucket = request.getfixturevalue("bucket") if place == "bucket" else None
    model = tiny_model(dropout=0.1, vocab_size=4000, num_hidden_layers=1)
    job.update(model=model, micro_batch_size=4)
    job.update(max_steps=20 + 12 * kills, save_steps=2, logging_steps=1)
    if bucket:
        job.update(output_dir=f"{bucket.url}/run")
    draw, reached = random.Random(0), set()
    for kill in range(kills):
        with runs.start(job) as process:
            try:
                if kill % 7 == 6:  # while it starts up and resumes
                    time.sleep(draw.uniform(0, 2))
                    continue
                for _ in range(draw.randint(3, 8)):
                    wait_for_a_step(process)
                time.sleep(draw.uniform(0, 0.02))
                while kill % 2 == 0 and not is_saving(job["output_dir"], bucket):
                    assert process.poll() is None
            finally:
                process.kill()
        reached.add(max(runs.checkpoints(job["output_dir"]), default=0))
    assert len(reached) > kills / 2

    tpukit.train(**job)
    assert_same_run(job["output_dir"], undisturbed(job, tmp_path))


def test_two_worker_processes_train_to_the_weights_of_one(job, tiny_model, test_file, tmp_path):
    """SIGTERM to the second stops both with 143, and both go on from the chief's checkpoint."""
    job.update(model=tiny_model(num_hidden_layers=1), adam_epsilon=1e-3, learning_rate=1e-3)
    job.update(max_steps=60, test_files=test_file)

    def run_workers(interrupt):
        with two_hosts(job) as workers:
            if interrupt:
                wait_for_a_step(workers[1])
                workers[1].terminate()
            return ended(workers, status=143 * interrupt)

    run_workers(interrupt=True)
    chief, other = run_workers(interrupt=False)
    assert "2 replicas on 2 hosts" in chief and "Resuming" in other
    assert "Saved" in chief and "Saved" not in other

    expected, found = undisturbed(job, tmp_path), runs.weights(job["output_dir"])
    for name, value in runs.weights(expected).items():
        np.testing.assert_allclose(found[name], value, atol=1e-5)
    scores = [
        json.loads(Path(x, "run_eval_res.json").read_text()) for x in (job["output_dir"], expected)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)
