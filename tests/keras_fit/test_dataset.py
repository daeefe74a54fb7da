import pytest
import tensorflow as tf

import tpukit
from tests import tiny
from tests.keras_fit import cases
from tests.keras_fit.records import numbered, write_records
from tpukit import storage
from tpukit.errors import UsageError


@pytest.fixture
def files(tmp_path):
    for shard in range(3):
        write_records(tmp_path / f"train-{shard}", numbered(range(10 * shard, 10 * shard + 10)))
    return f"{tmp_path}/train-*"


def order(batches):
    return [int(ids[0]) for features, _ in batches for ids in features["input_ids"]]


def test_features_take_the_usual_names_and_static_shapes(files):
    features, labels = tpukit.dataset(files, 4, drop_remainder=True).element_spec
    assert features == dict.fromkeys(
        ("input_ids", "attention_mask"), tf.TensorSpec([4, 3], "int32")
    )
    assert labels == tf.TensorSpec([4], tf.int32)


def test_each_epoch_has_every_example_in_a_new_order(files):
    batches = tpukit.dataset(files, 4)
    first, second = order(batches), order(batches)
    assert sorted(first) == sorted(second) == order(tpukit.dataset(files, 4, shuffle=False))
    assert sorted(first) == list(range(30))
    assert first != second
    assert first == order(tpukit.dataset(files, 4)) != order(tpukit.dataset(files, 4, seed=1))


def test_the_scripts_global_seed_does_not_change_the_stream(files):
    orders = []
    for seed in (0, 7, None):
        tf.random.set_seed(seed)
        orders.append(order(tpukit.dataset(files, 4, repeat=True).take(10)))
    assert orders[0] == orders[1] == orders[2]


def test_a_strategy_reshuffles_too(files):
    strategy = cases.replicas(2)
    spread = strategy.experimental_distribute_dataset(tpukit.dataset(files, 6))
    first, second = (
        order(part for x in spread for part in strategy.experimental_local_results(x))
        for _ in range(2)
    )
    assert first != second
    assert sorted(first) == sorted(second)


def test_skipping_continues_the_same_stream(files):
    whole = order(tpukit.dataset(files, 4, repeat=True).take(12))
    assert order(tpukit.dataset(files, 4, repeat=True, skip=9).take(3)) == whole[36:]
    assert whole[:18] != whole[30:]


def test_records_of_different_lengths_are_padded(tmp_path):
    rows = [
        {"input_ids": [5] * n, "labels": [1] * n, "is_real_example": [n < 3]} for n in (1, 2, 3)
    ]
    path = write_records(tmp_path / "a.gz", rows, "GZIP")
    ((features, labels),) = tpukit.dataset(path, 4, shuffle=False, max_seq_length=3)
    assert features["attention_mask"].numpy().tolist() == [[1, 0, 0], [1, 1, 0]]
    assert labels.numpy().tolist() == [[1, -100, -100], [1, 1, -100]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="longer than max_seq_length"):
        list(tpukit.dataset(path, 4, max_seq_length=1))


def test_a_prepared_folder(tiny_model, tmp_path):
    tpukit.prepare(data=tiny.reviews(20), model=tiny_model(), output_dir=str(tmp_path / "ready"))
    batches = tpukit.dataset(tmp_path / "ready", 8, labels=["pos", "neg"])
    assert len(batches) == 3
    good = tiny.VOCABULARY.index("good")
    for features, labels in batches:
        assert (labels.numpy() == 0).tolist() == (
            features["input_ids"][:, 1].numpy() == good
        ).tolist()

    def stream(skip):
        batches = tpukit.dataset(tmp_path / "ready", 8, repeat=True, skip=skip)
        return [features["input_ids"].numpy().tolist() for features, _ in batches.take(6 - skip)]

    assert stream(4) == stream(0)[4:]


def test_records_in_a_bucket(files, bucket):
    for path in storage.glob(files):
        storage.write_bytes(f"{bucket.url}/train-{path[-1]}", storage.read_bytes(path))
    assert sorted(order(tpukit.dataset(f"{bucket.url}/train-*", 8))) == list(range(30))


def test_mistakes_are_named(files, tmp_path):
    with pytest.raises(UsageError, match="No file matches"):
        tpukit.dataset(tmp_path / "absent-*", 4)
    with pytest.raises(UsageError, match="repeat=True"):
        tpukit.dataset(files, 4, skip=2)
    (tmp_path / "text").write_text("These are words, and not records.")
    with pytest.raises(UsageError, match="text is not TFRecords"):
        tpukit.dataset(tmp_path / "text", 4)
