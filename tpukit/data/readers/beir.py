"""BEIR's layout, as a table of the pairs that match: corpus.jsonl, queries.jsonl and qrels/."""

import dataclasses
import functools
import os
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

from tpukit import storage
from tpukit.data.chunk import Columns, Remark
from tpukit.data.readers import json_rows, streams, values
from tpukit.data.readers.columns import GRADE, JUDGED
from tpukit.data.readers.table import Row, Table
from tpukit.errors import UsageError

_NAMES = ("query", "positive", GRADE, JUDGED)


@dataclasses.dataclass(frozen=True)
class Judged:
    folder: str
    qrels: str
    encoding: str | None
    keeps_misses: bool  # those with a score of 0, which only a reranker can use

    @property
    def corpus(self) -> str:
        return file_in(self.folder, "corpus")

    def identity(self) -> list[str]:
        return list(
            map(storage.fingerprint, (self.qrels, file_in(self.folder, "queries"), self.corpus))
        )

    def table(self) -> Table:
        def rows(wanted: Sequence[str]) -> Iterator[Row]:
            for row in self._rows:
                if not isinstance(row, Remark):
                    row = row[0], [row[1][_NAMES.index(name)] for name in wanted]
                yield row

        return Table(self.qrels, "line", _NAMES, rows)

    @functools.cached_property
    def _rows(self) -> list[Row]:
        """Of the corpus, only the documents that match some query are held."""
        found: list[Row] = []
        matches = []
        for number, line in enumerate(streams.read_lines(self.qrels, self.encoding), 1):
            match line.strip().split("\t"):
                case [query, document, grade] if grade.lstrip("-").replace(".", "", 1).isdecimal():
                    matches += [(number, query, document, float(grade))] * (
                        self.keeps_misses or float(grade) > 0
                    )
                case cells if number > 1 and any(cells):
                    found.append(Remark(number, "it must be a query-id, a corpus-id and a score"))
        queries = self._texts("queries", {query for _, query, _, _ in matches})
        documents = self._texts("corpus", {document for _, _, document, _ in matches})
        for number, query, document, score in matches:
            if query not in queries:
                found.append(
                    Remark(number, f"{file_in(self.folder, 'queries')} has no _id {query!r}")
                )
            elif document not in documents:
                found.append(Remark(number, f"{self.corpus} has no _id {document!r}"))
            else:
                texts = queries[query], [documents[document]]
                found.append((number, (*texts, score, (query, document))))
        return found

    def _texts(self, kind: str, ids: set[str]) -> dict[str, str]:
        table = json_rows.read_json(
            file_in(self.folder, kind), Columns(("text",), encoding=self.encoding)
        )
        texts = {}
        for row in table.rows(["_id", "title", "text"]):
            if isinstance(row, Remark):
                raise UsageError(f"{table.source}, {table.unit} {row.number}: {row.reason}.")
            id_, title, text = row[1]
            if str(id_) in ids:
                texts[str(id_)] = titled(_text(title), _text(text))
        return texts


def file_in(folder: str, kind: str) -> str:
    path = storage.join(folder, f"{kind}.jsonl")
    return f"{path}.gz" if storage.exists(f"{path}.gz") else path


def find(path: Any, asked: Columns, split: str) -> Judged | None:
    """If `path` is a file in qrels/, or stands for one: the set's folder, or its queries.jsonl."""
    if not isinstance(path, str | os.PathLike) or not asked.labelled:
        return None
    path = os.fspath(path).rstrip("/")
    parent, name = posixpath.split(path)
    if posixpath.basename(parent) == "qrels":
        folder, qrels = posixpath.dirname(parent) or ".", path
    else:
        folder = (parent or ".") if name.removesuffix(".gz") == "queries.jsonl" else path
        qrels = storage.join(folder, "qrels", f"{'dev' if split == 'validation' else split}.tsv")
    if not storage.is_folder(posixpath.dirname(qrels)):
        return None
    if not storage.exists(qrels):
        raise UsageError(f"There is no {qrels}. Name the file of judgements to use.")
    return Judged(folder, qrels, asked.encoding, asked.form == "pairs")


def titled(*parts: str) -> str:
    return " ".join(filter(None, parts))


def _text(value: Any) -> str:
    return values.text(value if value is None else str(value))
