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
        filled = [line for line in _split(head) if line[1]]
        skip = filled.pop(0)[0] if filled and _is_header(filled[0][1], asked) else 0
        widths = collections.Counter(len(fields) for _, fields in filled)
        width = widths.most_common(1)[0][0] if widths else 0

        def rows(wanted: Sequence[str]) -> Iterator[Row]:
            body = itertools.islice(_split(lines), skip, None)
            for number, sentence in _sentences(body, width, path):
                yield number, [sentence[name] for name in wanted]

        yield Table(path, "line", ["tokens", "tags"][:width], rows)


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


def _is_header(fields: Sequence[str], asked: Columns) -> bool:
    return count_names([fields[0], fields[-1]], asked) == 2


def _split(lines: Iterable[str]) -> Iterator[_Line]:
    """Splits at tabs, or else at spaces. Any other white space may be a word."""
    for number, line in enumerate(lines, 1):
        line = line.rstrip(" \t\n")
        fields = line.split("\t") if "\t" in line else list(filter(None, line.split(" ")))
        yield number, [] if line.startswith("-DOCSTART-") else fields


def _sentences(
    lines: Iterable[_Line], width: int, path: str
) -> Iterator[tuple[int, dict[str, list[str]]]]:
    for is_sentence, group in itertools.groupby(lines, lambda line: bool(line[1])):
        if not is_sentence:
            continue
        words, tags, first, size = [], [], 0, 0
        for number, fields in group:
            first = first or number
            if len(fields) != width:
                raise UsageError(
                    f"{path}, line {number}: expected {width} fields, found {len(fields)} in "
                    f"{' '.join(fields)[:100]!r}. Give every word the same columns, or remove it."
                )
            if (size := size + len(fields[0]) + len(fields[-1])) > streams.MAX_EXAMPLE_SIZE:
                raise streams.too_long(f"{path}, line {first}")
            words.append(fields[0].strip(" "))
            tags.append(fields[-1])
        yield first, {"tokens": words, "tags": tags}
