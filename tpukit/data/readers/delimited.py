"""CSV and TSV as people save them: finds the delimiter, the header and whether quotes quote."""

import collections
import contextlib
import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from tpukit.data.chunk import Columns
from tpukit.data.readers import streams
from tpukit.data.readers.columns import count_names, is_numbered
from tpukit.data.readers.table import CHUNK_SIZE, Row, Table
from tpukit.errors import UsageError

_DELIMITERS = "\t;|,"  # The rarer in prose, the more a steady count of it means.
_HEAD_LINES = 200
_MAX_TITLE_LINES = 20
_QUOTING = (
    'Put a text that holds a delimiter or a quote in quotes, with its own quotes doubled ("")'
)
_QUOTED_CELL = re.compile(r'(?<![^\t])"[^"]*(?:""[^"]*)*"(?![^\t\n])')
_NUMBER = re.compile(r"-?\d+(\.\d+)?")

# The limit is the whole process's, and 128 KiB by default.
csv.field_size_limit(max(csv.field_size_limit(), streams.MAX_EXAMPLE_SIZE))


@dataclasses.dataclass(frozen=True)
class _Layout:
    delimiter: str
    names: list[str]
    skip: int  # Lines before the first example.


@contextlib.contextmanager
def open_delimited(path: str, asked: Columns, delimiter: str) -> Iterator[Table]:
    """Opens a table whose name suggests `delimiter`. Its header has the last word."""
    with streams.open_text(path) as text:
        head, lines = peek(streams.read_lines(text, path))
        layout = _find_header(head, delimiter + _DELIMITERS, asked)
        layout = layout or _unnamed_layout(head, delimiter, asked)
        yield Table(path, "line", layout.names, functools.partial(_rows, path, head, lines, layout))


def peek(lines: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """Returns the first lines, enough to judge a file by, and all the lines."""
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if size > CHUNK_SIZE or (len(head) >= _HEAD_LINES and line.strip()):
            break
    return head, itertools.chain(head, lines)


def is_tab_separated(head: Sequence[str], asked: Columns) -> bool:
    """Whether lines that might be prose are a table: by their header, or by their steady tabs."""
    tabs = {line.strip().count("\t") for line in head if line.strip()}
    if tabs <= {0}:
        return False
    layout = _find_header(head, "\t", asked)
    return len(tabs) == 1 or (layout is not None and len(layout.names) > 1)


def _find_header(head: Sequence[str], delimiters: str, asked: Columns) -> _Layout | None:
    """Looks for a line of familiar names, under a title if need be."""
    candidates = []
    for delimiter in delimiters:
        widest_above = 0
        for number, cells in itertools.islice(_split_each(head, delimiter), _MAX_TITLE_LINES):
            names = _trimmed(cells)
            familiar = count_names(names, asked)
            # One familiar word may be a value, unless nothing above it could be a row.
            if familiar > 1 or (familiar == 1 and len(names) > widest_above):
                candidates.append(((familiar == 1, number), _Layout(delimiter, names, number)))
            widest_above = max(widest_above, len(names))
    return min(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _unnamed_layout(head: Sequence[str], delimiter: str, asked: Columns) -> _Layout:
    """Lays out a table with no header, or with one that means nothing to us, by its shape."""

    def steadiness(delimiter: str) -> tuple[int, int]:
        widths = collections.Counter(len(cells) for _, cells in _split_each(head, delimiter))
        width, count = widths.most_common(1)[0] if widths else (0, 0)
        return (count if width > 1 else 0), width

    if delimiter != "\t":
        steadiest = max(_DELIMITERS, key=lambda each: steadiness(each)[0])
        delimiter = steadiest if steadiness(steadiest)[0] else delimiter
    _, width = steadiness(delimiter)
    rows = [row for row in _split_each(head, delimiter) if len(row[1]) == width]
    if not rows:
        return _Layout(delimiter, [], 0)
    number, names = rows[0][0], _trimmed(rows[0][1])
    numbers = [str(position) for position in range(width)]
    if is_numbered(asked) and names != numbers:  # pandas writes such numbers as a header.
        return _Layout(delimiter, numbers, 0)
    return _Layout(delimiter, names, number)


def _split_each(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Splits each line that is not blank by itself, so that one stray quote hides no others."""
    for number, line in enumerate(lines, 1):
        line = line.replace("\0", "")  # Python 3.10's csv refuses it.
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if "".join(cells).strip():
            yield number, cells


def _trimmed(cells: Sequence[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    return names


def _rows(
    path: str, head: list[str], lines: Iterator[str], layout: _Layout, wanted: Sequence[str]
) -> Iterator[Row]:
    lines = itertools.islice(lines, layout.skip, None)
    split = _split_tsv if layout.delimiter == "\t" else _split_quoted
    names, width = layout.names, len(layout.names)
    positions = [names.index(name) for name in wanted]
    for number, cells in split(path, head, lines, layout):
        if not "".join(cells).strip() or (cells == names and width > 1):
            continue  # A blank row, or the header of a file that was appended.
        if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
            line = layout.delimiter.join(cells)[:100]
            raise UsageError(
                f"{path}, line {number}: expected {width} fields, found {len(cells)} in {line!r}. "
                f"{_QUOTING}; remove a line that is not an example."
            )
        yield number, [cells[position] or None for position in positions]


def _split_tsv(
    path: str, head: list[str], lines: Iterator[str], layout: _Layout
) -> Iterator[tuple[int, list[str]]]:
    """Splits at every tab, unless the first quote turns out to be one of a quoted file."""
    quote_met = False
    for number, line in enumerate(lines, layout.skip + 1):
        if not quote_met and '"' in line:
            quote_met = True
            rest = dataclasses.replace(layout, skip=number - 1)
            if _is_quoted_tsv(path, rest):
                yield from _split_quoted(path, head, itertools.chain([line], lines), rest)
                return
        yield number, line.rstrip("\n").split("\t")


def _is_quoted_tsv(path: str, layout: _Layout) -> bool:
    """Whether every quote in the file is where a CSV writer would have put it.

    Most TSVs know no quoting, but those of pandas and spreadsheets do, and one line cannot tell.
    """
    tabs = len(layout.names) - 1
    with streams.open_text(path) as text:
        lines = itertools.islice(streams.read_lines(text, path), layout.skip, None)
        for line in lines:
            if '"' not in line:
                continue
            row, quotes, size = [line], line.count('"'), len(line)
            while quotes % 2 and size <= streams.MAX_EXAMPLE_SIZE and (more := next(lines, "")):
                row.append(more)
                quotes += more.count('"')
                size += len(more)
            rest = _QUOTED_CELL.sub("", "".join(row))
            if '"' in rest or rest.count("\t") < tabs:
                return False
            filled = [each for each in row if each.strip()]
            if tabs and len(filled) > 1 and all(each.count("\t") >= tabs for each in filled):
                return False  # Whole rows, between two quotes that only happen to pair up.
    return True


def _split_quoted(
    path: str, head: list[str], lines: Iterator[str], layout: _Layout
) -> Iterator[tuple[int, list[str]]]:
    """Splits by the rules of CSV, and numbers each row by the line on which it starts."""
    delimiter = layout.delimiter
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    first = layout.skip + 1
    try:
        seen = {cell.strip() for cells in csv.reader(head, delimiter=delimiter) for cell in cells}
        for cells in reader:
            last = layout.skip + reader.line_num
            if last > first and _holds_rows(cells, delimiter, seen):
                raise csv.Error(f"lines {first} to {last} look like separate rows")
            yield first, cells
            first = last + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {first}: a quote opens and is not properly closed ({error}). {_QUOTING}."
        ) from None


def _holds_rows(cells: list[str], delimiter: str, seen: set[str]) -> bool:
    """Whether a row of several lines is really several rows, which two stray quotes have joined.

    It is if each line has every field, and one field is a number or a seen value in all of them.
    """
    rows = [line.split(delimiter) for line in delimiter.join(cells).split("\n") if line.strip()]
    if len(cells) < 2 or len(rows) < 2 or any(len(row) != len(cells) for row in rows):
        return False
    return any(
        all(cell and (cell in seen or _NUMBER.fullmatch(cell)) for cell in map(str.strip, column))
        for column in zip(*rows, strict=True)
    )
