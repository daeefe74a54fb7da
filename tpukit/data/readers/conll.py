"""CoNLL: a word to a line, its tag in the last column, and a blank line after each sentence."""

import collections
import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from tpukit.data.chunk import Columns
from tpukit.data.readers import delimited, streams, text
from tpukit.data.readers.columns import count_names
from tpukit.data.readers.table import Row, Table
from tpukit.errors import UsageError

_TAG = re.compile(r"[BIESLU][-_]\S+|[A-Z][A-Z$]*|\d+")
_Line = tuple[int, list[str]]  # Its number and its fields, of which a blank line has none.


@contextlib.contextmanager
def open_conll(path: str, asked: Columns) -> Iterator[Table]:
    if asked.form != "tags":
        raise UsageError(f"{path} holds a word to a line, which only --task=tagging reads.")
    with streams.open_text(path) as stream:
        head, lines = delimited.peek(streams.read_lines(stream, path))
        skip, names = _header([line for line in _split(head) if line[1]], asked, path)

        def rows(wanted: Sequence[str]) -> Iterator[Row]:
            body = itertools.islice(_split(lines), skip, None)
            positions = [names.index(name) for name in wanted]
            for number, sentence in _sentences(body, len(names), path):
                yield number, [[fields[at].strip(" ") for fields in sentence] for at in positions]

        yield Table(path, "line", names, rows)


def open_tagged(path: str, asked: Columns) -> contextlib.AbstractContextManager[Table]:
    """Opens a file whose name says little: CoNLL, unless each of its lines is a whole sentence."""
    with streams.open_text(path) as stream:
        head, _ = delimited.peek(streams.read_lines(stream, path))
    filled = [line for line in head if line.strip()]
    is_by_sentence = sum(map(_is_sentence, filled)) > len(filled) / 3
    return (text.open_lines if is_by_sentence else open_conll)(path, asked)


def _is_sentence(line: str) -> bool:
    if "\t" in line:
        return any(len(cell.split()) > 2 or "', '" in cell for cell in line.split("\t"))
    fields = line.split()
    return len(fields) > 1 and not _TAG.fullmatch(fields[-1])


def _header(filled: Sequence[_Line], asked: Columns, path: str) -> tuple[int, list[str]]:
    """The number of lines to skip, and the names of the columns, which few files give."""
    if not filled:
        return 0, []
    number, first = filled[0]
    if count_names(first, asked) > 1:
        if first[0].startswith('"'):
            raise UsageError(
                f"{path}: quotes in CoNLL are part of a word. Save it without quoting."
            )
        return number, first
    width = collections.Counter(len(fields) for _, fields in filled).most_common(1)[0][0]
    return 0, ["tokens", *map(str, range(1, width - 1)), "tags"][:width]


def _split(lines: Iterable[str]) -> Iterator[_Line]:
    """Splits at tabs, or else at spaces. Any other white space may be a word."""
    for number, line in enumerate(lines, 1):
        line = line.rstrip(" \t\n")
        fields = line.split("\t") if "\t" in line else list(filter(None, line.split(" ")))
        yield number, [] if line.startswith("-DOCSTART-") else fields


def _sentences(
    lines: Iterable[_Line], width: int, path: str
) -> Iterator[tuple[int, list[list[str]]]]:
    for is_sentence, group in itertools.groupby(lines, lambda line: bool(line[1])):
        if not is_sentence:
            continue
        sentence, first, size = [], 0, 0
        for number, fields in group:
            first = first or number
            if len(fields) != width:
                raise UsageError(
                    f"{path}, line {number}: expected {width} fields, found {len(fields)} in "
                    f"{' '.join(fields)[:100]!r}. Give every word the same columns, or remove it."
                )
            if (size := size + sum(map(len, fields))) > streams.MAX_EXAMPLE_SIZE:
                raise streams.too_long(f"{path}, line {first}")
            sentence.append(fields)
        yield first, sentence
