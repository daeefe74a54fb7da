"""fastText's lines: a text, and each of its labels as a word that starts with `__label__`."""

import re
from collections.abc import Iterator, Sequence

from tpukit.data.chunk import Columns
from tpukit.data.readers import streams
from tpukit.data.readers.table import Row, Table
from tpukit.data.readers.vocabulary import is_numbered

PREFIX = "__label__"
_LABEL = re.compile(rf"(?<!\S){PREFIX}(\S+?),?(?!\S)\s*(?:, )?")  # A comma may follow it.


def is_fasttext(head: Sequence[str], asked: Columns) -> bool:
    """Not if columns are given by number, or if a comma joins each label to its text."""
    found = [_LABEL.search(line) for line in head if line.strip()]
    labels = [match[1] for match in found if match]
    is_table = is_numbered(asked) or all("," in label for label in labels)
    return len(labels) > len(found) / 2 and not is_table


def read_fasttext(path: str, asked: Columns) -> Table:
    def rows(wanted: Sequence[str]) -> Iterator[Row]:
        for number, line in enumerate(streams.read_lines(path, asked.encoding), 1):
            if line.strip():
                values = {
                    "text": _LABEL.sub("", line).strip(),
                    "label": _LABEL.findall(line) or None,
                }
                yield number, [values[column] for column in wanted]

    return Table(path, "line", ["text", "label"], rows)
