"""Dropout's masks against what true coin tosses would give."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from tests import tiny
from tpukit.engines.tensorflow.compilers import OpByOp
from tpukit.models import kernels, noise
from tpukit.models.mode import Mode
from tpukit.models.spec import ModelSpec

SIZE = 1024


def dropped(rate, seed=(1, 2), part=0, site=0):
    spec = ModelSpec.from_config(tiny.config("bert", hidden_size=SIZE).to_dict())
    ids = tf.zeros([SIZE // 32, 32])
    mode = Mode(OpByOp(), tf.constant(seed, tf.int64)).drawn_for(ids, spec)
    words = mode.lines(ids)[:, 0], mode.columns(part)[site]
    values = kernels.dropout(tf.ones([*ids.shape, SIZE]), *words, rate).numpy()
    assert set(np.unique(values)) == {0, np.float32(1 / (1 - rate))}
    return values.reshape(SIZE, SIZE) == 0


def standardised(mask, rate):
    return (mask - rate) / np.sqrt(rate * (1 - rate))


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.5])
def test_lines_and_columns_vary_as_independent_draws_do(rate):
    tosses = standardised(dropped(rate), rate)
    assert abs(tosses.mean()) * SIZE < 4
    for each in (tosses, tosses.T):
        assert each.sum(1).var() / SIZE == pytest.approx(1, abs=0.2)
        correlations = (each @ each.T / SIZE)[np.triu_indices(SIZE, 1)]
        assert correlations.var() * SIZE == pytest.approx(1, abs=0.1)
        assert np.abs(correlations).max() < 0.3


def test_the_corners_of_a_rectangle_are_independent():
    """The products along its two diagonals are equal, which the high bits have to hide."""
    tosses = standardised(dropped(0.5), 0.5)
    corners = tosses[::2, ::2] * tosses[1::2, ::2] * tosses[::2, 1::2] * tosses[1::2, 1::2]
    assert abs(corners.mean()) * SIZE / 2 < 4


def test_sites_parts_and_neighbouring_seeds_draw_independently():
    changes = [{}, {"site": 1}, {"part": 1}, {"seed": (2, 2)}, {"seed": (1, 3)}, {"seed": (2, 1)}]
    masks = [standardised(dropped(0.1, **change), 0.1) for change in changes]
    masks += [np.roll(masks[0], by, axis) for axis in (0, 1) for by in (1, 32)]
    for one, other in itertools.combinations(masks, 2):
        assert abs((one * other).mean()) * SIZE < 4.5


def test_every_place_in_a_run_has_a_seed_of_its_own_and_another_in_the_next_run():
    places = np.indices((4000, 8, 16)).reshape(3, -1)
    seeds, others = (noise.seed_of(run, *places).numpy() for run in (42, 43))
    assert np.unique(seeds, axis=1).shape == (2, places.shape[1])
    assert (seeds != others).any(axis=0).all()
