import json
import resource
import signal

import numpy as np
import pytest
import tensorflow as tf

from tpukit import storage
from tpukit.errors import StorageError, UsageError
from tpukit.runs import store
from tpukit.runs.store import CheckpointStore


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(store, "RETRY_SECONDS", (0, 0))


def save(checkpoints, step, keep=None):
    variable = tf.Variable(tf.fill([50_000], float(step)))
    checkpoints.save(step, {"x": variable}, {"note": step}, keep)
    variable.assign(tf.zeros_like(variable))  # training goes on while the file is written
    checkpoints.wait()


def intact(checkpoints):
    """The steps that can be restored, each checked against what was saved."""
    variable, steps = tf.Variable(tf.zeros([50_000])), []
    for checkpoint in checkpoints.intact():
        checkpoint.restore({"x": variable})
        np.testing.assert_array_equal(variable, checkpoint.notes["note"])
        steps.append(checkpoint.step)
    return steps


def test_pruning_keeps_the_newest_and_the_best_and_clears_debris(tmp_path):
    checkpoints = CheckpointStore(str(tmp_path), limit=2)
    storage.write_bytes(f"{tmp_path}/step-000000002/state.safetensors", b"never committed")
    for step in (1, 3, 4, 5):
        save(checkpoints, step, keep=1)
    assert intact(checkpoints) == [5, 4, 1]
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("name", ["state.safetensors", "commit.json"])
@pytest.mark.parametrize(
    "damage", [lambda x: x[:-9], lambda x: x[:-9] + b"\0\1\2" * 3, lambda x: b""]
)
def test_a_damaged_checkpoint_is_passed_over(tmp_path, capsys, name, damage):
    checkpoints = CheckpointStore(str(tmp_path), limit=2)
    save(checkpoints, 1)
    save(checkpoints, 2)
    path = tmp_path / "step-000000002" / name
    path.write_bytes(damage(path.read_bytes()))
    assert intact(checkpoints) == [1]
    assert "damaged checkpoint" in capsys.readouterr().err


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    checkpoints = CheckpointStore(str(tmp_path), limit=2)
    storage.write_bytes(
        f"{tmp_path}/step-000000001/commit.json", json.dumps({"format": 2}).encode()
    )
    with pytest.raises(UsageError, match="newer tpukit"):
        intact(checkpoints)


def test_a_bucket_that_fails_for_a_while_is_retried_and_reported(bucket, capsys):
    checkpoints = CheckpointStore(f"{bucket.url}/checkpoints", limit=1)
    bucket.fail(503, times=9, writes_only=True)
    save(checkpoints, 1)
    assert "Trying the checkpoint of step 1 again" in capsys.readouterr().err
    assert intact(checkpoints) == [1]
    writes = [path for method, path in bucket.requests if method != "GET"]
    assert len(writes) > 10


def test_a_bucket_that_stays_down_costs_no_earlier_checkpoint(bucket):
    checkpoints = CheckpointStore(f"{bucket.url}/checkpoints", limit=1)
    save(checkpoints, 1)
    bucket.fail(503)
    with pytest.raises(StorageError, match="step 2 could not be saved"):
        save(checkpoints, 2)
    with pytest.raises(StorageError):  # an outage is not damage, so nothing is passed over
        intact(checkpoints)
    bucket.recover()
    assert intact(checkpoints) == [1]


def test_a_full_disk_costs_no_earlier_checkpoint(tmp_path):
    """A limit on file size makes the system refuse the write partway, as a full disk does."""
    checkpoints = CheckpointStore(str(tmp_path), limit=1)
    save(checkpoints, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(StorageError, match="Earlier ones are untouched"):
            save(checkpoints, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert intact(checkpoints) == [1]
    assert storage.walk(f"{tmp_path}/step-000000002") == []
