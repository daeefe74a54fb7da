"""The one shape that every format is read into, and how its rows become checked chunks."""

import dataclasses
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import length_hint
from typing import Any

import numpy as np

from tpukit.data.chunk import Chunk, Columns
from tpukit.data.readers.columns import select
from tpukit.errors import UsageError

CHUNK_EXAMPLES = 1024
CHUNK_SIZE = 1 << 20  # Characters or token ids.

Row = tuple[int, Sequence[Any]]  # Its place in the source, from 1, and the wanted values.


@dataclasses.dataclass(frozen=True)
class Table:
    """An open input.

    Attributes:
        source: The file, or a description of data in memory.
        unit: What the rows' numbers count.
        names: Its columns. An empty file has none.
        rows: Streams the columns that it is given, once.
    """

    source: str
    unit: str
    names: Sequence[str]
    rows: Callable[[Sequence[str]], Iterable[Row]]


def read_chunks(table: Table, asked: Columns) -> Iterator[Chunk]:
    if not table.names:
        return
    columns = select(table.source, table.names, asked)
    wanted, label = columns.names, columns.label
    for batch in _batches(table.rows(wanted)):
        numbers, rows = zip(*batch, strict=True)
        values = dict(zip(wanted, zip(*rows, strict=True), strict=True))
        chunk = Chunk(table.source, table.unit, numbers, columns=columns)
        yield dataclasses.replace(
            chunk,
            texts=tuple(_convert(chunk, name, values[name], _text) for name in columns.text),
            tokens={
                ours: _token_rows(chunk, theirs, values[theirs])
                for ours, theirs in columns.feature_names
            },
            labels=None if label is None else _convert(chunk, label, values[label], _label),
        )


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    total = 0
    for row in rows:
        size = sum(map(length_hint, row[1]))
        if batch and (len(batch) == CHUNK_EXAMPLES or total + size > CHUNK_SIZE):
            yield batch
            batch, total = [], 0
        batch.append(row)
        total += size
    if batch:
        yield batch


def _convert(
    chunk: Chunk, column: str, values: Sequence[Any], convert: Callable[[Any], Any]
) -> list[Any]:
    """Converts each value of a column. A ValueError becomes a message with its place and value."""
    converted = []
    try:
        for value in values:
            converted.append(convert(value))
    except ValueError as error:
        value = value.tolist() if isinstance(value, np.ndarray) else value
        found = "missing" if value is None else f"{reprlib.repr(value)}, but {error}"
        raise UsageError(
            f"{chunk.where(len(converted))}: {column!r} is {found}. Correct or remove that example."
        ) from None
    return converted


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("it must be text")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError("text cannot hold half of a surrogate pair") from None
    return value


def _ids(value: Any) -> np.ndarray:
    try:
        if isinstance(value, str):  # A list, as it is printed into a CSV cell.
            value = [int(item) for item in value.strip("[] ").replace(",", " ").split()]
        ids = np.asarray(value)
    except ValueError:
        ids = np.asarray(None)
    if ids.ndim == 2 and len(ids) == 1:  # A tokenizer's batch of one.
        ids = ids[0]
    kind = ids.dtype.kind if ids.ndim == 1 else None
    if kind in ("i", "u"):
        return ids
    if kind in ("b", "f"):
        with np.errstate(invalid="ignore"):
            whole = ids.astype(np.int32)
        if (whole == ids).all():
            return whole
    raise ValueError("it must be a list of whole numbers")


def _token_rows(
    chunk: Chunk, column: str, values: Sequence[Any]
) -> np.ndarray | list[Sequence[int]]:
    rows = _convert(chunk, column, values, _ids)
    return np.array(rows) if len(set(map(len, rows))) == 1 else rows


def _label(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip()
    if value is None or isinstance(value, int | float):
        return value
    if hasattr(value, "tolist"):
        return _label(value.tolist())
    if isinstance(value, list | tuple):
        if len(value) == 1:
            return _label(value[0])
        if value.count(1) == 1 and value.count(0) == len(value) - 1:
            return value.index(1)
    raise ValueError("a label must be a name, a number or a one-hot row")
