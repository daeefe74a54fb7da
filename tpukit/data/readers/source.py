"""Turns what a user gives as data into a `Source` of chunks."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tpukit import storage
from tpukit.data import run_files
from tpukit.data.chunk import SEARCH_FORMS, Chunk, Columns
from tpukit.data.ledger import Ledger
from tpukit.data.readers import arrays, beir, formats, memory, records, text, tfds, word_rows
from tpukit.data.readers.chunking import ChunkReader
from tpukit.data.readers.columns import are_alike, ask_for_label, select
from tpukit.data.readers.header import listed
from tpukit.data.readers.patterns import named_patterns
from tpukit.data.readers.table import Table
from tpukit.errors import UsageError


@dataclasses.dataclass(frozen=True)
class _Part:
    """One table of an input, not yet opened."""

    open: Callable[[], Table]
    identity: Callable[[], Iterable[object]]  # What its examples depend on, and nothing else.


class Source:
    """An input that can be read any number of times, in order, in flat memory."""

    def __init__(self, name: str, asked: Columns, parts: Callable[[], list[_Part]]) -> None:
        self.name, self.asked = name, asked
        self._parts = parts

    def chunks(self, ledger: Ledger | None = None, needs_label: bool = False) -> Iterator[Chunk]:
        """The examples that `ledger` lets through. By default, any bad row is an error."""
        ledger, reader = ledger or Ledger(), ChunkReader(self.asked.unlabelled)
        for table, columns in self._tables():
            if columns.label is None and self.asked.labelled and len(columns.text) <= 2:
                is_needed = needs_label and columns.form != "pairs"
                ask_for_label(table.source, table.names, columns, is_needed)
            yield from filter(None, map(ledger.sift, reader.read(table, columns)))
            ledger.end_file(table.source)
        ledger.end_input(self.name)

    def fingerprint(self) -> str:
        """A hash of the content, wherever it lies. A cache key needs the `Columns` as well."""
        digest = hashlib.sha256()
        if self.asked.skip_bad_rows:  # The list of those rows names their files.
            digest.update(repr(self.name).encode())
        for part in self._parts():
            for item in part.identity():
                digest.update(repr(item).encode())
        return digest.hexdigest()

    def _tables(self) -> Iterator[tuple[Table, Columns]]:
        """Each table with the columns to read, which the first settles for all."""
        first = None
        for part in self._parts():
            table = part.open()
            if table.names:
                schema = _resolved(table, self.asked)
                _refuse_unlike(first := first or schema, schema)
                yield schema


def open_source(data: Any, columns: Columns, default_split: str = "train") -> Source:
    """Finds `data` and checks its formats and the columns of its first table, but reads no more.

    Args:
        data: Paths as --train_files takes them, a DataFrame, a dict of columns or a Dataset.
        columns: What to read.
        default_split: The split that `tfds:NAME` means.
    """
    if isinstance(data, os.PathLike):
        data = os.fspath(data)
    if not isinstance(data, str):
        table = memory.memory_table(data)
        name, parts = table.source, [_memory_part(table, columns)]
    elif data.startswith(tfds.PREFIX):
        dataset = tfds.NamedDataset(data, default_split)
        return Source(
            dataset.name, columns, lambda: [_shard_part(each, columns) for each in dataset.shards()]
        )
    elif columns.form in SEARCH_FORMS and (judged := beir.find(data, columns, default_split)):
        name, parts = data, [_Part(judged.table, judged.identity)]
    else:
        name, parts = data, _path_parts(data, columns)
    if (first := parts[0].open()).names:
        _resolved(first, columns)
    return Source(name, columns, lambda: parts)


def _resolved(table: Table, asked: Columns) -> tuple[Table, Columns]:
    if asked.form == "tags":
        table = word_rows.by_sentence(table, asked)
    columns = select(table.source, table.names, asked)
    return table, dataclasses.replace(columns, by_file=bool(table.files))


def _refuse_unlike(*schemas: tuple[Table, Columns]) -> None:
    (first, ours), (other, theirs) = schemas
    if not are_alike(ours, theirs):
        raise UsageError(
            f"Files with other columns do not merge. {first.source} has {listed(first.names)}, "
            f"and {other.source} has {listed(other.names)}. Give them the same columns."
        )
    declared = [list(table.classes.get(columns.label or "", ())) for table, columns in schemas]
    if declared[0] != declared[1]:
        raise UsageError(
            f"{first.source} calls its class ids [{listed(declared[0])}], and {other.source} "
            f"[{listed(declared[1])}]. Give them the same ClassLabel."
        )


def _path_parts(spec: str, columns: Columns) -> list[_Part]:
    patterns = named_patterns(spec)
    if not patterns:
        raise UsageError(f"{spec!r} names no data. Give a file, a folder, a glob or a list.")
    named = {name: pattern for name, pattern in patterns if name}
    if named:
        if len(named) < len(patterns):
            raise UsageError(f"{spec}: give each array once, as NAME=FILE.npy, and no other files.")
        return _array_parts(named, columns)
    parts = []
    for path in [path for _, pattern in patterns for path in run_files.matches(pattern)]:
        parts += (
            _folder_parts(path, columns) if storage.is_folder(path) else [_file_part(path, columns)]
        )
    return parts


def _file_part(path: str, columns: Columns) -> _Part:
    if (
        _predicts_by_file(columns)
        and formats.are_documents([path])
        and not records.holds_records(path)
    ):
        return _documents_part(path, [path], columns, [])
    kind = formats.format_of(path, columns.form)
    read = formats.reader(kind, columns.form)
    return _Part(lambda: read(path, columns), lambda: [kind, storage.fingerprint(path)])


def _folder_parts(folder: str, columns: Columns) -> list[_Part]:
    files = formats.folder_contents(folder)
    paths = [storage.join(folder, name) for name in files]
    may_be_classes = columns.form in ("class", "set") and (
        columns.labelled or not (columns.text or _predicts_by_file(columns))
    )
    if may_be_classes and (classes := formats.classes_of(folder, files, columns.labelled)):
        return [_documents_part(folder, paths, columns, classes if columns.labelled else [])]
    return [_file_part(path, columns) for path in paths]


def _predicts_by_file(columns: Columns) -> bool:
    trained_so = columns.remembered is not None and columns.remembered.by_file
    return trained_so and not columns.labelled and not columns.text


def _documents_part(
    name: str, paths: list[str], columns: Columns, classes: list[str | None]
) -> _Part:
    return _Part(
        lambda: text.documents(name, paths, columns, classes),
        lambda: [classes, *map(storage.fingerprint, paths)],
    )


def _array_parts(patterns: dict[str, str], columns: Columns) -> list[_Part]:
    """Pairs up the files of each glob in sorted order."""
    files = {name: storage.glob(pattern) for name, pattern in patterns.items()}
    if len(set(map(len, files.values()))) > 1:
        counts = ", ".join(f"{patterns[name]} matches {len(each)}" for name, each in files.items())
        raise UsageError(f"Each array must be in the same number of files, but {counts}.")

    def part(paths: dict[str, str]) -> _Part:
        return _Part(
            lambda: arrays.read_arrays(paths, columns),
            lambda: sorted((name, storage.fingerprint(path)) for name, path in paths.items()),
        )

    groups = zip(*files.values(), strict=True)
    return [part(dict(zip(files, group, strict=True))) for group in groups]


def _shard_part(shard: tfds.Shard, columns: Columns) -> _Part:
    def read() -> Table:
        table = records.read_records(shard.path, columns, shard.start, shard.stop)
        return dataclasses.replace(table, classes=shard.classes)

    return _Part(read, lambda: [(storage.fingerprint(shard.path), *shard[1:])])


def _memory_part(table: Table, columns: Columns) -> _Part:
    def identity() -> Iterator[object]:
        reader = ChunkReader(columns.unlabelled)
        for chunk in reader.read(*_resolved(table, columns)) if table.names else ():
            yield chunk.columns, chunk.texts, chunk.labels, chunk.ids, chunk.classes, chunk.remarks
            for rows in chunk.tokens.values() if chunk else ():
                ids = np.concatenate(rows).astype(np.int64)
                yield list(map(len, rows)), hashlib.sha256(ids.tobytes()).digest()

    return _Part(lambda: table, identity)
