import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tpukit.data.packing import Batch, pack
from tpukit.planner.layout import LONG, Layout, of_tier
from tpukit.planner.workload import Workload


def batch_of(sizes):
    """Each token's id says which example it is from, and each label which position it scores."""
    ids = [[1000 * (i + 1) + p for p in range(length)] for i, (length, _) in enumerate(sizes)]
    positions = [list(range(length))[length - scored :] for length, scored in sizes]
    labels = [row[p] for row, picked in zip(ids, positions, strict=True) for p in picked]
    ragged = [tf.ragged.constant(x, tf.int64, ragged_rank=1) for x in (ids, positions)]
    return ids, labels, Batch(ragged[0], ragged[0] % 2, ragged[1], tf.constant(labels, tf.int32))


sizes = st.integers(1, 16).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, min(n, 4))))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(sizes, min_size=1, max_size=24), st.integers(1, 5), st.integers(1, 4), st.booleans()
)
def test_nothing_is_lost_or_repeated(sizes, replicas, micro_batch_size, packing):
    ids, labels, batch = batch_of(sizes)
    layout = Layout(24, replicas, 16, 4, micro_batch_size, packing=packing)
    packed = {name: x.numpy() for name, x in pack(batch, layout).items()}

    assert packed["input_ids"].shape == (replicas, layout.max_rows, 16)
    assert (packed["example_ids"] > 0).sum() == sum(map(len, ids))
    for number, expected in enumerate(ids, 1):
        own = packed["example_ids"] == number
        assert own.any(-1).sum() == 1
        assert packed["input_ids"][own].tolist() == expected
        assert packed["position_ids"][own].tolist() == list(range(len(expected)))
    np.testing.assert_array_equal(packed["token_type_ids"], packed["input_ids"] % 2)

    used = packed["slot_examples"] > 0
    picked = np.take_along_axis(packed["input_ids"], packed["picks"], -1)
    assert sorted(packed["labels"][used]) == sorted(labels)
    np.testing.assert_array_equal(picked[used], packed["labels"][used])
    np.testing.assert_array_equal(picked[used] // 1000, packed["slot_examples"][used])

    in_use = packed["example_ids"].any(-1)
    np.testing.assert_array_equal(in_use, np.arange(layout.max_rows) < packed["rows"][:, None])
    assert np.ptp(packed["rows"]) <= 1
    assert packing or packed["rows"].sum() == len(ids)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(sizes, min_size=1, max_size=12), st.integers(1, 3), st.booleans())
def test_each_text_is_in_the_tier_of_its_length(sizes, replicas, static):
    ids, labels, batch = batch_of(sizes)
    long = Layout(12, replicas, 16, 4, 1, most_texts=sum(len(x) > 6 for x in ids) or 1)
    packed = pack(batch, Layout(12, replicas, 6, 4, 2, long=long), static)
    found, scored = {}, []
    for tier in ("", LONG):
        own = {name: x.numpy() for name, x in of_tier(packed, tier).items()}
        for number in set(own["example_ids"].ravel()) - {0}:
            found[number] = tier, own["input_ids"][own["example_ids"] == number].tolist()
        used = own["slot_examples"] > 0
        picked = np.take_along_axis(own["input_ids"], own["picks"], -1)[used]
        np.testing.assert_array_equal(picked, own["labels"][used])
        np.testing.assert_array_equal(own["example_ids"].any(-1).sum(-1), own["rows"])
        scored += picked.tolist()
    assert found == {n: (LONG * (len(x) > 6), x) for n, x in enumerate(ids, 1)}
    assert sorted(scored) == sorted(labels)


@pytest.mark.parametrize("slots", [2, 6, 32])
def test_the_planner_predicts_the_rows(slots):
    random = np.random.default_rng(0)
    lengths = random.integers(3, 40, 2048)
    rows = pack(batch_of([(n, 1) for n in lengths])[2], Layout(2048, 1, 64, slots, 1))["rows"][0]
    workload = Workload(dict(zip(*np.unique(lengths, return_counts=True), strict=True)))
    assert workload.rows(2048, 64, slots).mean() == pytest.approx(int(rows), rel=0.02)
    assert slots < 32 or rows < 1.02 * lengths.sum() / 64
