import itertools
import json
import socket
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpukit.data import pipeline, shards
from tpukit.data.manifest import Manifest, Records
from tpukit.planner.layout import Layout

KINDS = dict.fromkeys(("input_ids", "token_type_ids", "labels"), "int64")


def numbered(folder, number):
    """Shuffled shards of examples whose labels are 0, 1, 2, ... in the order they were given."""
    ids = [[5] * (1 + i % 7) for i in range(number)]
    columns = {"input_ids": ids, "token_type_ids": ids, "labels": [[i] for i in range(number)]}
    stream = shards.shuffled([shards.serialize(columns, KINDS)], str(folder))
    written = shards.write_shards(stream, str(folder))
    Manifest({}, True, KINDS, written, {}, {}, None, {}, {}).write(str(folder))
    return Records.open(str(folder), "numbers")


def feed(records, batch_size=32, replicas=2):
    from tpukit.tasks.base import first_tokens

    layout = Layout(batch_size, replicas, 16, 4, 2)
    return pipeline.Feed(
        records, layout, lambda found, _: first_tokens(found, found["labels"].values)
    )


def examples_of(packed):
    used = packed["slot_examples"].numpy() > 0
    return (
        packed["labels"].numpy()[used][np.argsort(packed["slot_examples"].numpy()[used])].tolist()
    )


def updates(records, count, seed=1, first_step=0, **layout):
    return [examples_of(x) for x in feed(records, **layout).training(seed, first_step).take(count)]


@pytest.fixture
def records(tmp_path, monkeypatch):
    """1,000 examples in 20 shards, which went through two levels of piles."""
    monkeypatch.setattr(shards, "SHARD_RECORDS", 50)
    monkeypatch.setattr(shards, "PILE_BYTES", 1500)
    return numbered(tmp_path, 1000)


def test_each_epoch_has_every_example_once_in_a_new_order(records):
    found = updates(records, 64)
    assert [len(update) for update in found] == 2 * ([32] * 31 + [8])
    epochs = [list(itertools.chain(*found[start : start + 32])) for start in (0, 32)]
    for epoch in epochs:
        assert sorted(epoch) == list(range(1000))
        assert abs(np.corrcoef(epoch, range(1000))[0, 1]) < 0.1  # sorted input does not show
        assert np.mean(np.abs(np.diff(epoch))) > 300
    assert max(len(set(a) & set(b)) for a in found[:32] for b in found[32:]) < 12


def test_the_order_depends_on_the_seed_and_not_on_the_layout(records):
    assert updates(records, 3) == updates(records, 3, replicas=8) != updates(records, 3, seed=2)


def test_a_resumed_feed_goes_on_where_the_first_was(records):
    whole = updates(records, 70)
    for step in (1, 25, 31, 32, 62):
        assert updates(records, 8, first_step=step) == whole[step : step + 8]


def test_inference_passes_cover_each_example_once(records):
    seen = [n for packed in feed(records, 300).inference() for n in examples_of(packed)]
    assert sorted(seen) == list(range(1000))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.binary(min_size=1, max_size=40), max_size=300), st.integers(1, 50))
def test_shuffling_keeps_every_record_however_they_arrive(tmp_path_factory, records, size):
    scratch = str(tmp_path_factory.getbasetemp())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "PILE_BYTES", 100)
        batches = [records[i : i + size] for i in range(0, len(records), size)]
        found, whole = (
            list(itertools.chain(*shards.shuffled(each, scratch))) for each in (batches, [records])
        )
    assert sorted(found) == sorted(records)
    assert found == whole


def test_the_pipeline_runs_on_a_remote_worker(records, tmp_path):
    """As on a pod: a worker with TensorFlow, and none of our Python, reads and packs."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    worker = f"import tensorflow as tf; tf.distribute.Server({{'worker': ['{address}']}}).join()"
    client = f"""
import json, tensorflow as tf
from tests.data.test_pipeline import *
from tpukit.engines.tensorflow.feeding import distribute
tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({{"worker": ["{address}"]}}))
strategy = tf.distribute.MirroredStrategy(["/job:worker/replica:0/task:0/device:CPU:0"])
source = feed(Records.open({str(tmp_path)!r}, ""), replicas=1)
found = iter(distribute(strategy, lambda: source.training(1, 30)))
batches = [next(found) for _ in range(4)]
print(json.dumps([batches[0]["labels"].backing_device, list(map(examples_of, batches))]))
"""
    server = subprocess.Popen([sys.executable, "-c", worker], stderr=subprocess.DEVNULL)
    try:
        done = subprocess.run(
            [sys.executable, "-c", client], capture_output=True, text=True, timeout=300
        )
    finally:
        server.kill()
    assert done.returncode == 0, done.stderr[-3000:]
    device, found = json.loads(done.stdout)
    assert device.startswith("/job:worker")
    assert found == updates(records, 4, first_step=30)
