import numpy as np
import pytest
import tensorflow as tf

from tpukit.engines.tensorflow.compact import CompactPlaces, compact_size


@pytest.mark.parametrize("share", [0, 0.3, 1])
@pytest.mark.parametrize("shape", [(1, 8), (4, 8), (7, 72), (65, 128)])
def test_used_places_and_their_gradients_come_back_unchanged(shape, share):
    random = np.random.default_rng(0)
    used = random.random(shape) < share
    places = CompactPlaces(tf.constant(used.astype(np.int32)), None)
    x, upstream = random.normal(size=(2, *shape, 3)).astype(np.float32) * used[..., None]
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        line = places.squeeze(x)
        back = places.spread(2 * line)
    np.testing.assert_array_equal(line[0, : used.sum()], x.numpy()[used])
    np.testing.assert_array_equal(back.numpy()[used], 2 * x.numpy()[used])
    np.testing.assert_array_equal(tape.gradient(back, x, tf.constant(upstream)), 2 * upstream)


def test_a_pass_has_few_sizes_and_little_padding():
    used = np.arange(256, 4097, 7)
    sizes = np.array([int(compact_size(tf.range(4096) < number)) for number in used])
    assert (used <= sizes).all()
    assert (used / sizes).mean() > 0.97
    assert len(set(sizes)) < 60
