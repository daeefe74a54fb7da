"""The one shape that every format is read into, and how its rows become checked chunks."""

import dataclasses
import itertools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import length_hint
from typing import Any

import numpy as np

from tpukit.data.chunk import Chunk, Columns
from tpukit.data.readers import label_sets, values
from tpukit.data.readers.columns import select
from tpukit.errors import UsageError

CHUNK_EXAMPLES = 1024
CHUNK_SIZE = 1 << 20  # Characters, words or token ids.
_TOO_MANY_LONE_WORDS = 20

Row = tuple[int, Sequence[Any]]  # Its place in the source, from 1, and the wanted values.
_Cells = Mapping[str, Sequence[Any]]  # The values of a chunk, by column.


@dataclasses.dataclass(frozen=True)
class Table:
    """An open input.

    Attributes:
        source: The file, or a description of data in memory.
        unit: What the rows' numbers count.
        names: Its columns. An empty file has none.
        rows: Streams the columns that it is given, once.
        classes: For a column whose cells are lists of ids, the name of each id, if it is known.
    """

    source: str
    unit: str
    names: Sequence[str]
    rows: Callable[[Sequence[str]], Iterable[Row]]
    classes: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)


def read_chunks(table: Table, asked: Columns) -> Iterator[Chunk]:
    if not table.names:
        return
    columns = select(table.source, table.names, asked)
    wanted = columns.names
    read_text = values.words if columns.form == "tags" else values.text
    read_labels = _Labels(table, columns).read
    for batch in _batches(table.rows(wanted)):
        numbers, rows = zip(*batch, strict=True)
        cells = dict(zip(wanted, zip(*rows, strict=True), strict=True))
        chunk = Chunk(table.source, table.unit, numbers, columns=columns)
        chunk = dataclasses.replace(
            chunk,
            texts=tuple(_convert(chunk, name, read_text, cells[name]) for name in columns.text),
            tokens={
                ours: _token_rows(chunk, theirs, cells[theirs])
                for ours, theirs in columns.feature_names
            },
            ids=None if columns.ids is None else list(map(values.listed, cells[columns.ids])),
        )
        yield dataclasses.replace(chunk, labels=read_labels(chunk, cells))


class _Labels:
    """Reads the labels of one table, in the form that the task wants."""

    def __init__(self, table: Table, columns: Columns) -> None:
        self._names = columns.label_names
        self._classes = dict(enumerate(table.classes.get(columns.label or "", ())))
        self._sets = label_sets.LabelSets()
        self._is_first = True

    def read(self, chunk: Chunk, cells: _Cells) -> list[Any] | None:
        if len(self._names) != 1:
            return self._from_several(chunk, cells) if self._names else None
        (name,) = self._names
        match chunk.columns.form:
            case "number":
                return _convert(chunk, name, values.number, cells[name])
            case "set":
                rows = _convert(chunk, name, label_sets.members, cells[name])
                self._sets.decide(rows)
                sets = _convert(chunk, name, self._sets.read, rows)
                return sets if self._sets.width else self._named(sets)
            case "tags" if chunk.tokens:
                input_ids = chunk.tokens["input_ids"]
                return _convert(chunk, name, values.token_tags, cells[name], input_ids)
            case "tags":
                self._refuse_lone_words(chunk)
                tags = _convert(chunk, name, values.word_tags, cells[name], chunk.texts[0])
                return self._named(tags)
            case "answers":
                questions, contexts = chunk.texts
                known_as = chunk.ids or questions
                return _convert(chunk, name, values.answers, cells[name], contexts, known_as)
            case _:
                return _convert(chunk, name, values.label, cells[name])

    def _from_several(self, chunk: Chunk, cells: _Cells) -> list[tuple[str, ...]]:
        columns = [_convert(chunk, name, label_sets.is_on, cells[name]) for name in self._names]
        return [tuple(itertools.compress(self._names, row)) for row in zip(*columns, strict=True)]

    def _named(self, rows: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
        return [tuple(map(self._classes.get, row, row)) for row in rows] if self._classes else rows

    def _refuse_lone_words(self, chunk: Chunk) -> None:
        is_first, self._is_first = self._is_first, False
        if is_first and len(chunk) >= _TOO_MANY_LONE_WORDS and max(map(len, chunk.texts[0])) == 1:
            raise UsageError(
                f"{chunk.source}: each of its first {len(chunk):,} sentences is one word. Give a "
                "row for each sentence, or CoNLL: a word to a line, a blank line after a sentence."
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
    chunk: Chunk, column: str, convert: Callable[..., Any], cells: Sequence[Any], *beside: Iterable
) -> list[Any]:
    """Converts each cell of a column. A ValueError becomes a message with its place and value."""
    converted = []
    try:
        for value in map(convert, cells, *beside):
            converted.append(value)
    except ValueError as error:
        value = cells[len(converted)]
        value = value.tolist() if isinstance(value, np.ndarray) else value
        found = "missing" if value is None else f"{reprlib.repr(value)}, but {error}"
        raise UsageError(
            f"{chunk.where(len(converted))}: {column!r} is {found}. Correct or remove that example."
        ) from None
    return converted


def _token_rows(
    chunk: Chunk, column: str, cells: Sequence[Any]
) -> np.ndarray | list[Sequence[int]]:
    rows = _convert(chunk, column, values.ids, cells)
    return np.array(rows) if len(set(map(len, rows))) == 1 else rows
