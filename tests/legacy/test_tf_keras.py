import functools

import keras as keras3
import pytest
import tensorflow as tf

import tpukit
from tests.callbacks import runs
from tests.keras_fit import blocks, cases, records

keras = pytest.importorskip("tf_keras")
pytestmark = pytest.mark.filterwarnings("error::tpukit.InexactWarning")


@pytest.mark.parametrize("name", cases.CASES)
def test_updates_and_logs_are_those_of_one_device(name):
    cases.CASES[name].check(keras)


def test_a_legacy_optimizer():
    def build(keras):
        return cases.convnet(keras, keras.optimizers.legacy.SGD(0.1, global_clipnorm=0.5))

    cases.Case(build, (cases.IMAGES, cases.CLASS)).check(keras)


def test_the_keras_3_of_python_3_10():
    def build(keras):
        return cases.convnet(keras, keras.optimizers.SGD(0.1, global_clipnorm=0.5))

    cases.Case(build, (cases.IMAGES, cases.CLASS), static=True).check(keras3)


def test_the_users_layers_keep_autograph():
    class Branching(keras.layers.Layer):
        def call(self, x):
            if tf.reduce_sum(x * x) > -1:
                x = x * 2
            return x

    def build(keras):
        model = keras.Sequential(
            [keras.Input([6, 6, 2]), *cases.convnet(keras).layers, Branching()]
        )
        model.compile(keras.optimizers.SGD(0.1), cases.entropy(keras))
        return model

    def change(model):
        tpukit.recompute(tpukit.accumulate(model, 2), layers=model.layers[-1:])

    cases.Case(build, (cases.IMAGES, cases.CLASS)).check(keras, 1, change)


@pytest.mark.parametrize("wrap", [tf.function, functools.partial(tf.function, jit_compile=True)])
def test_the_second_run_drops_what_the_first_did(wrap):
    blocks.check_masks_repeat(keras, wrap)


def test_moving_statistics_take_each_batch_once():
    blocks.check_statistics_move_once(keras)


def test_a_run_stopped_by_sigterm_resumes_to_the_same_weights(tmp_path):
    runs.check_resume_is_exact(keras, tmp_path, dropout=0.0)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        pytest.param(line, x, marks=[pytest.mark.slow] * (line == "keras" and x != "reshuffled"))
        for line in ("tf_keras", "keras")
        for x in runs.PLAIN
    ],
)
def test_plain_data_resumes_exactly_and_callbacks_hear_each_step_once(tmp_path, line, name):
    runs.check_plain_data_resumes(keras3 if line == "keras" else keras, tmp_path, name)


def test_a_run_stopped_in_the_last_step_of_its_first_epoch_of_unknown_length(tmp_path):
    runs.check_plain_data_resumes(keras, tmp_path, "of unknown length", stop=7)


def test_another_run_is_refused(tmp_path):
    runs.check_another_run_is_refused(keras, tmp_path)


@pytest.mark.parametrize("line", ["tf_keras", "keras"])
def test_each_replica_and_micro_batch_has_its_own_dropout_mask(line):
    blocks.check_masks_differ(keras3 if line == "keras" else keras)


def test_any_model_evaluates_and_predicts_each_example_once_in_order(tmp_path):
    records.check_any_model_reads_in_order(keras, tmp_path)


def test_a_resumed_fit_that_fails_leaves_the_model_as_it_was(tmp_path):
    runs.check_failed_resume_leaves_no_trace(keras, tmp_path)


def test_throughput_memory_and_results(tmp_path, monkeypatch):
    runs.check_logs(keras, tmp_path, monkeypatch)


@pytest.mark.slow
def test_throughput_counts_real_tokens():
    runs.check_real_tokens(keras)


def test_connect_sets_the_policy_of_tf_keras():
    try:
        tpukit.connect("cpu", precision="bfloat16")
        assert keras.mixed_precision.global_policy().name == "mixed_bfloat16"
    finally:
        tpukit.connect("cpu", precision="float32")
