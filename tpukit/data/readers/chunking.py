"""Turns the rows of a table into chunks of checked values."""

import dataclasses
import functools
import itertools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import length_hint
from typing import Any

import numpy as np

from tpukit.data.chunk import Chunk, Columns, Fault, Remark
from tpukit.data.labels import by_value
from tpukit.data.readers import annotations, label_sets, spans, values
from tpukit.data.readers.numbers import Numbers
from tpukit.data.readers.table import CHUNK_EXAMPLES, CHUNK_SIZE, Row, Table
from tpukit.data.readers.vocabulary import SPANS
from tpukit.models.spec import IGNORED


class _Batch:
    """The cells of some rows, by column, and what has been found wrong with them."""

    def __init__(self, names: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        self.cells = {name: [row[at] for row in rows] for at, name in enumerate(names)}
        self.faults: list[Fault] = []

    def convert(
        self,
        name: str,
        read: Callable[..., Any],
        *beside: Iterable,
        cells: Any = None,
        bad: Any = (),
    ) -> list[Any]:
        """Reads each cell of a column. A ValueError becomes a fault, and `bad` takes its place."""
        converted: list[Any] = []
        results = map(read, self.cells[name] if cells is None else cells, *beside)
        while len(converted) < len(self.cells[name]):
            try:
                converted.extend(results)
            except (ValueError, RecursionError) as error:
                value = self.cells[name][len(converted)]
                value = value.tolist() if isinstance(value, np.ndarray) else value
                found = "missing" if value is None else f"{reprlib.repr(value)}, but {error}"
                self.faults.append(Fault(len(converted), f"{name!r} is {found}"))
                converted.append(bad)
        return converted

    def leave_out(self, name: str, kind: str, marks: Callable[[Any], bool]) -> None:
        self.faults += [Fault(at, "", kind) for at, x in enumerate(self.cells[name]) if marks(x)]


class ChunkReader:
    """Reads the tables of one input. What their first rows settle holds for all of them."""

    def __init__(self, unlabelled: Iterable[str]) -> None:
        self._unlabelled = set(map(by_value, unlabelled))
        self._sets, self._numbers = label_sets.LabelSets(), Numbers()
        self._are_spans: bool | None = None

    def read(self, table: Table, columns: Columns) -> Iterator[Chunk]:
        is_judged = _is_judged(table, columns)
        wanted = [*columns.names, *[annotations.VERDICT] * is_judged]
        classes = table.classes.get(columns.label or "", ())
        first = values.words if columns.form == "tags" else values.text
        readers = [first, *[values.texts if columns.form == "pairs" else first] * len(columns.text)]
        for rows, remarks in _batches(table.rows(wanted)):
            batch = _Batch(wanted, [cells for _, cells in rows])
            if is_judged:
                batch.leave_out(annotations.VERDICT, "rejected", annotations.is_refusal)
            self._leave_out_unlabelled(batch, columns, classes)
            chunk = Chunk(
                table.source,
                table.unit,
                [number for number, _ in rows],
                texts=tuple(map(functools.partial(batch.convert, bad=""), columns.text, readers)),
                tokens={
                    ours: _stacked(batch.convert(theirs, values.ids))
                    for ours, theirs in columns.feature_names
                },
                columns=columns,
                ids=batch.convert(columns.ids, values.listed) if columns.ids else None,
                classes=classes,
                files=table.files,
                remarks=remarks,
                kept={name: batch.cells[name] for name in columns.kept},
            )
            if columns.label is not None:
                chunk = dataclasses.replace(chunk, labels=self._labels(batch, chunk))
            yield chunk.without(batch.faults)

    def _leave_out_unlabelled(
        self, batch: _Batch, columns: Columns, classes: Sequence[str]
    ) -> None:
        markers = self._unlabelled
        if classes:  # A ClassLabel has -1 for no label.
            markers = {"-1", *markers, *(str(i) for i, x in enumerate(classes) if x in markers)}
        if markers and columns.form != "tags":
            for name in columns.label_names:
                batch.leave_out(
                    name, "unlabelled", lambda x: by_value(values.unwrapped(x)) in markers
                )

    def _labels(self, batch: _Batch, chunk: Chunk) -> list[Any]:
        name, *others = names = chunk.columns.label_names
        if others:
            marks = [batch.convert(each, label_sets.is_on) for each in names]
            return [tuple(itertools.compress(names, row)) for row in zip(*marks, strict=True)]
        match chunk.columns.form:
            case "number":
                self._numbers.decide(batch.cells[name])
                return batch.convert(name, self._numbers.read)
            case "pairs":
                self._numbers.decide(batch.cells[name])
                return batch.convert(name, self._numbers.read_each, chunk.texts[1])
            case "answers":
                return batch.convert(name, values.answers)
            case "set":
                members = batch.convert(name, label_sets.members)
                self._sets.decide(members)
                labels = batch.convert(name, self._sets.read, cells=members)
            case "tags":
                labels = self._tags(batch, chunk, name)
            case _:
                labels = batch.convert(name, values.label)
        if chunk.classes:
            ids = {*range(len(chunk.classes)), *[IGNORED] * (chunk.columns.form == "tags")}
            batch.faults += [
                Fault(at, f"{name!r} is {label!r}, which its ClassLabel does not name")
                for at, label in enumerate(labels)
                if not ids.issuperset(label if isinstance(label, tuple) else [label])
            ]
        return labels

    def _tags(self, batch: _Batch, chunk: Chunk, name: str) -> list[Any]:
        if chunk.tokens:
            tags = batch.convert(name, values.token_tags, chunk.tokens["input_ids"])
        else:
            read = spans.tagged if self._holds_spans(name, batch.cells[name]) else values.tagged
            pairs = batch.convert(name, read, chunk.texts[0], bad=([], ()))
            chunk.texts[0][:], tags = [words for words, _ in pairs], [each for _, each in pairs]
        if markers := {*self._unlabelled, *["-1"] * bool(chunk.classes)}:
            return [tuple(IGNORED if by_value(x) in markers else x for x in row) for row in tags]
        return tags

    def _holds_spans(self, name: str, cells: Sequence[Any]) -> bool:
        """Until a cell has anything in it, empty lists beside texts can only be lists of spans."""
        if self._are_spans is None and any(map(length_hint, cells)):
            self._are_spans = any(map(spans.are_spans, cells))
        if self._are_spans is None:
            return name in SPANS or all(isinstance(cell, list) for cell in cells)
        return self._are_spans


def _is_judged(table: Table, columns: Columns) -> bool:
    """Whether a column says which of the labels an annotator accepted."""
    if not columns.label or annotations.VERDICT not in set(table.names) - set(columns.names):
        return False
    rows = itertools.islice(table.rows([annotations.VERDICT]), CHUNK_EXAMPLES)
    cells = [str(row[1][0]) for row in rows if not isinstance(row, Remark) and row[1][0]]
    return sum(x in (annotations.ACCEPTED, *annotations.REFUSED) for x in cells) > len(cells) / 2


def _batches(rows: Iterable[Row]) -> Iterator[tuple[list[Any], list[Remark]]]:
    batch: list[Row] = []
    remarks: list[Remark] = []
    total = 0
    for row in rows:
        size = sum(map(length_hint, row[1])) if len(row) == 2 else 0
        is_full = CHUNK_EXAMPLES in (len(batch), len(remarks))
        if is_full or (batch and total + size > CHUNK_SIZE):
            yield batch, remarks
            batch, remarks, total = [], [], 0
        (remarks if isinstance(row, Remark) else batch).append(row)  # type: ignore[arg-type]
        total += size
    if batch or remarks:
        yield batch, remarks


def _stacked(rows: list[Any]) -> np.ndarray | list[Sequence[int]]:
    return np.array(rows) if len(set(map(len, rows))) == 1 else rows
