"""Writes TFRecords as other people's scripts do."""

import keras as keras3
import pytest
import tensorflow as tf

import tpukit
from tests.keras_fit import cases


def write_records(path, rows, compression=""):
    def feature(values):
        if isinstance(values, str):
            return tf.train.Feature(bytes_list=tf.train.BytesList(value=[values.encode()]))
        return tf.train.Feature(int64_list=tf.train.Int64List(value=values))

    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            features = tf.train.Features(feature={name: feature(x) for name, x in row.items()})
            writer.write(tf.train.Example(features=features).SerializeToString())
    return str(path)


def numbered(numbers):
    """Example n has the tokens [n, 1, 0], under google-research/bert's names."""
    return [
        {"input_ids": [n, 1, 0], "input_mask": [1, 1, 0], "label_ids": [n % 2], "guid": f"e{n}"}
        for n in numbers
    ]


def check_any_model_reads_in_order(keras, folder):
    """The model answers with the example's number. As on a TPU, `fit` drops the last batch."""

    class Echo(keras.Model):
        def __init__(self):
            super().__init__()
            self.scale = self.add_weight(name="scale", shape=(), initializer="ones")

        def call(self, features):
            return self.scale * keras3.ops.cast(features["input_ids"][:, :1], "float32")

    def data():
        return tpukit.dataset(
            write_records(folder / "a", numbered(range(14))), 4, drop_remainder=True
        )

    with cases.replicas(2).scope():
        model = Echo()
        model.compile(keras.optimizers.SGD(0.0), "mse")
    assert model.predict(data(), verbose=0).ravel().tolist() == list(range(14))
    error = pytest.approx(sum((n - n % 2) ** 2 for n in range(14)) / 14)
    assert model.evaluate(data(), verbose=0) == error
    steps = []  # tf_keras's own count can include the call that finds the data at its end
    counter = keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: steps.append(batch))
    history = model.fit(data(), validation_data=data(), verbose=0, callbacks=[counter])
    assert history.history["val_loss"] == [error]
    assert steps == [0, 1, 2]
