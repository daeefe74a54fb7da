import io

import pytest
import tensorflow as tf

from tpukit.data import tfrecord
from tpukit.errors import UsageError

PAYLOADS = [b"first", b"", bytes(range(256)) * 40]
FILE = b"".join(map(tfrecord.frame, PAYLOADS))


def read(data):
    return list(tfrecord.read_records(io.BytesIO(data), "shard"))


def test_frames_are_the_bytes_that_tensorflow_writes(tmp_path):
    path = tmp_path / "records"
    with tf.io.TFRecordWriter(str(path)) as writer:
        for payload in PAYLOADS:
            writer.write(payload)
    assert path.read_bytes() == FILE
    assert read(FILE) == PAYLOADS


def test_examples_pass_to_tensorflow_and_back():
    ours = tfrecord.Example()
    ours.features.feature["ids"].int64_list.value.extend([101, -1, 2**40])
    ours.features.feature["score"].float_list.value.append(0.5)
    ours.features.feature["name"].bytes_list.value.append(b"\xff")
    theirs = tf.train.Example.FromString(ours.SerializeToString())
    assert theirs.features.feature["ids"].int64_list.value == [101, -1, 2**40]
    assert theirs.features.feature["score"].float_list.value == [0.5]
    assert theirs.features.feature["name"].bytes_list.value == [b"\xff"]
    assert tfrecord.Example.FromString(theirs.SerializeToString()) == ours


@pytest.mark.parametrize("kept", range(1, len(tfrecord.frame(b"first"))))
def test_a_cut_anywhere_in_a_frame_is_named(kept):
    with pytest.raises(UsageError, match="shard, record 4: the file is cut off"):
        read(FILE + FILE[:kept])


@pytest.mark.parametrize("position", range(len(tfrecord.frame(b"first"))))
def test_a_flipped_bit_anywhere_in_a_frame_is_named(position):
    data = bytearray(FILE)
    data[position] ^= 1
    with pytest.raises(UsageError, match="shard, record 1: the file is corrupt"):
        read(data)


def test_a_record_over_the_limit_is_refused_from_its_header(monkeypatch):
    monkeypatch.setattr(tfrecord, "MAX_RECORD_BYTES", 4)
    with pytest.raises(UsageError, match="record 1: 5 bytes is over the limit"):
        read(FILE[: tfrecord.HEADER_BYTES])
