"""`model.fit` on the oldest JAX, with Keras 3.12, whose trainer reads batches in another way."""

import importlib.util

import keras
import pytest

import tpukit
from tests.callbacks import runs
from tests.keras_fit import blocks, cases
from tests.keras_fit.conftest import no_distribution_is_left  # noqa: F401

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("tf_keras"), reason="`make test-legacy` has Keras 3.12"
)


def test_eight_devices_with_a_short_last_batch_make_the_updates_of_one():
    def change(model):
        tpukit.recompute(tpukit.accumulate(model, 1), layers=model.layers[:1])

    cases.Case(cases.convnet, (cases.IMAGES, cases.CLASS)).check(keras, 8, change)


@pytest.mark.slow
def test_resuming_counting_and_moving_statistics(tmp_path):
    runs.check_plain_data_resumes(keras, tmp_path, "at the end of an epoch of unknown length")
    runs.check_real_tokens(keras, steps_per_execution=2)
    keras.distribution.set_distribution(None)
    blocks.check_statistics_move_once(keras)
