"""The TFRecord container and the `tf.train.Example` message, without TensorFlow.

A frame is a length, its checksum, the payload and its checksum, all little-endian.
"""

import itertools
import struct
from collections.abc import Iterator
from typing import IO, Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from tpukit.errors import UsageError

MAX_RECORD_BYTES = 64 << 20

_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
HEADER_BYTES = _LENGTH.size + _CHECKSUM.size

_SCHEMA = """
name: "tpukit/example.proto" package: "tpukit" syntax: "proto3"
message_type {
  name: "BytesList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES }
}
message_type {
  name: "FloatList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT }
}
message_type {
  name: "Int64List" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 }
}
message_type {
  name: "Feature"
  oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type_name: "BytesList" oneof_index: 0 }
  field { name: "float_list" number: 2 type_name: "FloatList" oneof_index: 0 }
  field { name: "int64_list" number: 3 type_name: "Int64List" oneof_index: 0 }
}
message_type {
  name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "FeatureEntry" }
  nested_type {
    name: "FeatureEntry"
    options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "Feature" }
  }
}
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""


def _example_class() -> Any:
    pool = descriptor_pool.DescriptorPool()  # Private, so that it cannot clash with TensorFlow's.
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("tpukit.Example"))


Example = _example_class()


def frame(payload: bytes) -> bytes:
    """Wraps one record as TensorFlow's writer does."""
    length = _LENGTH.pack(len(payload))
    return b"".join((length, _checksum(length), payload, _checksum(payload)))


def is_header(data: bytes) -> bool:
    """Whether `data` begins as a frame does. Other bytes pass once in four billion times."""
    return _checksum(data[: _LENGTH.size]) == data[_LENGTH.size : HEADER_BYTES]


def read_records(stream: IO[bytes], name: str) -> Iterator[bytes]:
    """Yields each payload of a buffered `stream`. `name` is the file to blame in a message."""

    def broken(problem: str) -> UsageError:
        return UsageError(f"{name}, record {number}: {problem}. Copy or write the file again.")

    for number in itertools.count(1):
        header = stream.read(HEADER_BYTES)
        if not header:
            return
        if len(header) < HEADER_BYTES:
            raise broken("the file is cut off")
        if not is_header(header):
            raise broken("the file is corrupt (its length has the wrong checksum)")
        (length,) = _LENGTH.unpack_from(header)
        if length > MAX_RECORD_BYTES:
            raise UsageError(
                f"{name}, record {number}: {length:,} bytes is over the limit of "
                f"{MAX_RECORD_BYTES >> 20} MiB for one record. Write one example to a record."
            )
        payload, checksum = stream.read(length), stream.read(_CHECKSUM.size)
        if len(checksum) < _CHECKSUM.size:
            raise broken("the file is cut off")
        if _checksum(payload) != checksum:
            raise broken("the file is corrupt (its data has the wrong checksum)")
        yield payload


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as the format requires."""
    crc = google_crc32c.value(data)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
