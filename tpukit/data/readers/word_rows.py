"""Tables with a word to a row, whose sentences an id or a blank row tells apart."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter, length_hint
from typing import Any, TypeVar

from tpukit.data import characters
from tpukit.data.chunk import Columns, Remark
from tpukit.data.readers import streams
from tpukit.data.readers.columns import select
from tpukit.data.readers.table import Row, Table
from tpukit.errors import UsageError

_ID = re.compile(r"sent(ence)?[\W_]*(#|id|idx|index|no|nr|num|number)\W*", re.IGNORECASE)
_WORD = re.compile(r"(word|token)s?", re.IGNORECASE)
_HEAD_ROWS = 200
_LONE_WORDS = {True: 5, False: 20}  # Too many to be sentences, with tags and without.
Numbered = TypeVar("Numbered", bound=tuple[int, Sequence[Any]])


def id_column(names: Sequence[str]) -> str | None:
    has_words = any(map(_WORD.fullmatch, names))
    ids = (
        name for name in names if _ID.fullmatch(name) or (has_words and name.lower() == "sentence")
    )
    return next(ids, None)


def by_sentence(table: Table, asked: Columns) -> Table:
    """`table` with a row for each sentence, which it may have already."""
    key = id_column(table.names)
    columns = select(table.source, table.names, dataclasses.replace(asked, kept=()))
    if not columns.text or key in columns.text:
        return table
    ids = [key] if key else []
    head = itertools.islice(table.rows([*columns.names, *ids]), _HEAD_ROWS)
    first = [row for row in head if not isinstance(row, Remark)]
    words = [cells for _, cells in first if all(map(_is_word, cells[: len(columns.names)]))]
    if not key and columns.label is None:  # Without spaces, a sentence looks like a word.
        words = [cells for cells in words if len(characters.split(str(cells[0]))) < 4]
    if len(first) < 2 or len(words) < 0.9 * len(first):
        return table
    if key:
        found = [cells[-1] for cells in words]
        if all(_is_new(id_, before) for before, id_ in itertools.pairwise(found)):
            if columns.label is None or len(set(map(str, found))) == len(found):
                return table
            raise UsageError(f"{table.source}: a sentence's words lie apart. Sort it by {key!r}.")
    elif first[-1][0] - first[0][0] < len(first):
        if len(first) < _LONE_WORDS[columns.label is not None]:
            return table
        raise UsageError(
            f"{table.source}: each of its first {len(first):,} sentences is one word. Give a row "
            "for each sentence, a blank row after each, or a column called sentence_id."
        )

    def rows(wanted: Sequence[str]) -> Iterator[Row]:
        for _, group in itertools.groupby(
            table.rows([*wanted, *ids]), _Sentences(bool(key)).number
        ):
            sentence: list[Any] = bounded(table.source, group)
            remarks = [row for row in sentence if isinstance(row, Remark)]
            yield from remarks
            good = [row for row in sentence if not isinstance(row, Remark)]
            if good and all(remark.kind != "bad" for remark in remarks):
                yield good[0][0], [[cells[at] for _, cells in good] for at in range(len(wanted))]

    return dataclasses.replace(table, rows=rows)


def bounded(source: str, words: Iterable[Numbered]) -> list[Numbered]:
    """The rows of one sentence, unless it never ends."""
    sentence: list[Numbered] = []
    size, words = 0, iter(words)
    while some := list(itertools.islice(words, 16)):
        sentence += some
        size += len(some) + sum(map(length_hint, itertools.chain(*map(itemgetter(1), some))))
        if size > streams.MAX_EXAMPLE_SIZE:
            raise streams.too_long(f"{source}, line {sentence[0][0]}")
    return sentence


class _Sentences:
    """Counts the sentences as their words go by. An id may stand at the first word only."""

    def __init__(self, has_ids: bool) -> None:
        self._has_ids, self._count = has_ids, 0
        self._last: Any = None

    def number(self, row: Row) -> int:
        if not self._has_ids:
            self._count += self._last is not None and row[0] > self._last + 1
            self._last = row[0]
        elif not isinstance(row, Remark) and _is_new(row[1][-1], self._last):
            self._count += 1
            self._last = row[1][-1]
        return self._count


def _is_new(id_: Any, last: Any) -> bool:
    return id_ not in (None, last) and id_ == id_  # NaN is an empty cell.


def _is_word(cell: Any) -> bool:
    if not isinstance(cell, str) or (len(cell) > 2 and cell[0] + cell[-1] == "[]"):
        return isinstance(cell, int | float | None)
    return len(cell.split()) == 1
