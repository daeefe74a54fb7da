"""Checks of the callbacks that either Keras line can run."""

import json
import signal
import time

import numpy as np
import pytest
import tensorflow as tf

import tpukit
from tests.keras_fit import cases
from tpukit import storage
from tpukit.errors import UsageError

X = np.random.default_rng(0).normal(size=(28, 4)).astype("float32")


def regressor(keras, dropout=0.0, replicas=1):
    layers = keras.layers
    with cases.replicas(replicas).scope():
        model = keras.Sequential(
            [keras.Input([4]), layers.Dropout(dropout, seed=0), layers.Dense(4)]
        )
        model.compile(keras.optimizers.Adam(0.1), "mse", metrics=["mae"])
    cases.set_weights(model)
    return model


def batches():
    return tf.data.Dataset.from_tensor_slices((X, X)).batch(4)


def check_resume_is_exact(keras, folder, dropout, stop=7):
    """Three epochs of five steps, with a rate that each epoch halves; SIGTERM comes in `stop`."""

    def run(folder, *others):
        model = regressor(keras, dropout, replicas=2)
        checkpoint = tpukit.callbacks.Checkpoint(folder)
        halve = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: model.optimizer.learning_rate.assign(
                model.optimizer.learning_rate * 0.5
            )
        )
        data = batches().repeat().skip(checkpoint.step)
        model.fit(
            data, epochs=3, steps_per_epoch=5, verbose=0, callbacks=[*others, halve, checkpoint]
        )
        return model

    class Preempt(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if self.model.optimizer.iterations.numpy() == stop:
                signal.raise_signal(signal.SIGTERM)

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as stopped:
        run(f"{folder}/stopped", Preempt())
    assert stopped.value.code == 143
    assert tpukit.callbacks.Checkpoint(f"{folder}/stopped").step == stop

    resumed, whole = run(f"{folder}/stopped"), run(f"{folder}/whole")
    assert resumed.optimizer.iterations.numpy() == 15
    assert resumed.history.epoch == [1, 2]
    for found, expected in zip(resumed.get_weights(), whole.get_weights(), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert storage.list_folder(f"{folder}/whole") == ["step-000000010", "step-000000015"]
    assert signal.getsignal(signal.SIGTERM) == handler


def unsized(data):
    return data.filter(lambda *_: True)


def endless():
    random = np.random.default_rng(0)
    while True:
        rows = X[random.integers(len(X), size=4)]
        yield rows, rows


def shuffled():
    options = tf.data.Options()
    options.autotune.enabled = False  # the tuner can take a minute to stop
    rows = tf.data.Dataset.from_tensor_slices((X, X)).with_options(options)
    return rows.shuffle(28, seed=1).batch(4)


PLAIN = {  # the arguments of `fit`, and the step in which the run is stopped; an epoch has 7
    "reshuffled": (lambda: {"x": shuffled()}, 10),
    "of unknown length": (lambda: {"x": unsized(shuffled())}, 10),
    "at the end of an epoch of unknown length": (lambda: {"x": unsized(shuffled())}, 14),
    "repeated": (lambda: {"x": shuffled().repeat(), "steps_per_epoch": 5}, 12),
    "arrays": (lambda: {"x": X, "y": X, "batch_size": 4, "shuffle": False}, 10),
    "a generator": (lambda: {"x": endless(), "steps_per_epoch": 7}, 10),
}


def check_plain_data_resumes(keras, folder, name, replicas=1, stop=None):
    """The script does nothing for its data, and lists the callback first."""
    arguments, stop = PLAIN[name][0], stop or PLAIN[name][1]
    heard = []

    class Listen(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.epoch = epoch

        def on_train_batch_end(self, batch, logs=None):
            heard.append((self.epoch, batch))
            if len(heard) == stop:
                signal.raise_signal(signal.SIGTERM)

        def on_epoch_end(self, epoch, logs=None):
            rate = self.model.optimizer.learning_rate
            rate.assign(rate * 0.5)

    def run(*callbacks):
        model = regressor(keras, replicas=replicas)
        model.fit(**arguments(), epochs=3, verbose=0, callbacks=[*callbacks, Listen()])
        return model.get_weights()

    with pytest.raises(SystemExit):
        run(tpukit.callbacks.Checkpoint(folder))
    resumed, in_two_parts = run(tpukit.callbacks.Checkpoint(folder)), list(heard)
    for found, expected in zip(resumed, run(), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert heard == 2 * in_two_parts


def check_another_run_is_refused(keras, folder):
    def fit(data=None, optimizer=None, loss="mse", dropout=0.25, epochs=2, **options):
        model = regressor(keras, dropout)
        model.compile(optimizer or keras.optimizers.Adam(0.1), loss, run_eagerly=True)
        checkpoint = tpukit.callbacks.Checkpoint(folder, **options)
        model.fit(data or batches(), epochs=epochs, verbose=0, callbacks=[checkpoint])
        return model

    fit()
    slices = tf.data.Dataset.from_tensor_slices
    others = {
        "the data has changed": {"data": slices((X, -X)).batch(4)},
        "the batch size was 4, and now is 7": {"data": slices((X, X)).batch(7)},
        "learning_rate was 0.1": {"optimizer": keras.optimizers.Adam(0.5)},
        "beta_1 was 0.9": {"optimizer": keras.optimizers.Adam(0.1, beta_1=0.5)},
        "was mse, and now is mae": {"loss": "mae"},
        "trained another model": {"dropout": 0.5},
        "has finished 2 epochs": {"epochs": 1},
    }
    for message, change in others.items():
        with pytest.raises(UsageError, match=message):
            fit(**change)
    assert fit(epochs=3).history.epoch == [2]

    changed = fit(optimizer=keras.optimizers.Adam(0.5), epochs=4, allow_changes=True)
    assert changed.optimizer.iterations.numpy() == 28
    assert changed.optimizer.learning_rate.numpy() == 0.5


def check_failed_resume_leaves_no_trace(keras, folder):
    model, checkpoint = regressor(keras), tpukit.callbacks.Checkpoint(folder)
    model.fit(batches(), verbose=0, callbacks=[checkpoint])
    fail = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(batches(), epochs=2, verbose=0, callbacks=[fail, checkpoint])
    try:
        assert model.fit(batches(), epochs=2, verbose=0).epoch == [0, 1]
    finally:
        checkpoint.on_train_end()


def check_real_tokens(keras, steps_per_execution=1):
    """Of two fits in a row, the second with micro-batches. Any two examples have 5 real tokens."""
    mask = np.tile(np.array([[1, 0, 0, 0], [1, 1, 1, 1]], "float32"), (11, 1))
    with cases.replicas(2).scope():
        inputs = {"attention_mask": keras.Input([4], name="attention_mask")}
        model = keras.Model(inputs, keras.layers.Dense(4)(inputs["attention_mask"]))
        model.compile("sgd", "mse", steps_per_execution=steps_per_execution)
    for change in (lambda: None, lambda: tpukit.accumulate(model, 1)):
        change()
        callbacks = [tpukit.callbacks.Throughput(sequence_length=4)]
        logs = model.fit({"attention_mask": mask}, mask, 4, 2, 0, callbacks, shuffle=False).history
        lengths = np.divide(logs["tokens_per_second"], logs["examples_per_second"])
        assert lengths.tolist() == pytest.approx([2.5, 2.5])


def check_logs(keras, folder, monkeypatch):
    """On a clock by which a step takes a second, the first a minute, and validation an hour."""
    now = [0.0]

    class Clock(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            now[0] += 1 if now[0] else 60

        def on_test_batch_begin(self, batch, logs=None):
            now[0] += 3600

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    ours = tpukit.callbacks
    callbacks = [
        ours.Throughput(sequence_length=10),
        ours.Memory(),
        ours.EvalResults(folder, "mine"),
    ]
    data = tf.data.Dataset.from_tensor_slices((X, X)).batch(8)  # 8, 8, 8 and 4
    model = regressor(keras)
    history = model.fit(
        data, validation_data=data, epochs=2, verbose=0, callbacks=[Clock(), *callbacks]
    ).history
    assert history["examples_per_second"] == pytest.approx([20 / 3, 28 / 4])
    assert history["tokens_per_second"] == pytest.approx([200 / 3, 280 / 4])
    assert "mfu" not in history
    assert 0.1 < history["host_peak_gib"][-1] < 100

    scores = model.evaluate(X[:8], X[:8], verbose=0, callbacks=callbacks, return_dict=True)
    written = json.loads(storage.read_bytes(f"{folder}/mine_eval_res.json"))
    assert written == pytest.approx(scores)
