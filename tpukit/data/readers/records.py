"""Other people's TFRecords. The features of a file's first record are its columns."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tpukit.data import tfrecord
from tpukit.data.chunk import Columns
from tpukit.data.readers import streams
from tpukit.data.readers.table import Row, Table
from tpukit.errors import UsageError

IS_REAL = "is_real_example"  # google-research/bert sets it to 0 on what fills up the last batch.


@contextlib.contextmanager
def open_records(
    path: str, asked: Columns, start: int = 0, stop: int | None = None
) -> Iterator[Table]:
    with streams.open_bytes(path) as stream:
        payloads = itertools.islice(enumerate(tfrecord.read_records(stream, path), 1), start, stop)
        records = ((number, parse_features(payload, path, number)) for number, payload in payloads)
        head = list(itertools.islice(records, 1))

        def rows(wanted: Sequence[str]) -> Iterator[Row]:
            for number, features in itertools.chain(head, records):
                if IS_REAL in features and _value(features[IS_REAL]) == [0]:
                    continue
                try:
                    yield number, [_value(features[name]) for name in wanted]
                except UnicodeDecodeError as error:
                    raise streams.not_utf8(f"{path}, record {number}", error) from None

        yield Table(path, "record", sorted(head[0][1]) if head else [], rows)


def holds_records(path: str) -> bool:
    with streams.open_bytes(path) as stream:
        return tfrecord.is_header(stream.read(tfrecord.HEADER_BYTES))


def parse_features(payload: bytes, path: str, number: int) -> Any:
    with contextlib.suppress(DecodeError):
        if features := tfrecord.Example.FromString(payload).features.feature:
            return features
    raise UsageError(f"{path}, record {number}: it is not a tf.train.Example with features.")


def _value(feature: Any) -> Any:
    """A feature's list, its one string, or None where the record lacks it."""
    kind = feature.WhichOneof("kind")
    if kind is None:
        return None
    values = getattr(feature, kind).value[:]
    if kind == "bytes_list":
        return values[0].decode() if len(values) == 1 else [each.decode() for each in values]
    if kind == "int64_list" and len(values) > 1:
        return np.fromiter(values, np.int64, len(values))
    return values
