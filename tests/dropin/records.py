"""Writes TFRecords as other people's scripts do."""

import tensorflow as tf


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
