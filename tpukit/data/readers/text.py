"""Plain text: an example to a line, or an example to a file in a folder per class."""

import contextlib
from collections.abc import Iterator, Sequence

from tpukit import storage
from tpukit.data.chunk import Columns
from tpukit.data.readers import delimited, streams
from tpukit.data.readers.table import Row, Table


@contextlib.contextmanager
def open_lines(path: str, asked: Columns) -> Iterator[Table]:
    """Opens a .txt file, which may turn out to be a TSV."""
    with streams.open_text(path) as text:
        head, lines = delimited.peek(streams.read_lines(text, path))
        if delimited.is_tab_separated(head, asked):
            with delimited.open_delimited(path, asked, "\t") as table:
                yield table
        else:
            numbered = enumerate(lines, 1)
            rows = ((number, [line.rstrip("\n")]) for number, line in numbered if line.strip())
            yield Table(path, "line", ["text"], lambda _: rows)


def class_table(folder: str, name: str, documents: Sequence[str]) -> Table:
    """The `documents` of the class `name`, each a path below `folder`."""
    label = "-" if name == "unsup" else name  # IMDB keeps its unlabelled reviews there.

    def rows(wanted: Sequence[str]) -> Iterator[Row]:
        for number, document in enumerate(documents, 1):
            values = {"text": _read_document(storage.join(folder, document)), "label": label}
            yield number, [values[column] for column in wanted]

    return Table(storage.join(folder, name), "file", ["text", "label"], rows)


def _read_document(path: str) -> str:
    with streams.open_text(path) as text:
        document = text.read(streams.MAX_EXAMPLE_SIZE + 1)
    if len(document) > streams.MAX_EXAMPLE_SIZE:
        raise streams.too_long(path)
    return document.rstrip("\n")
