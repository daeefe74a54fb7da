"""Rows of cells, from a text file or a spreadsheet: finds the header, and checks each row."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from tpukit.data.chunk import Columns, Remark
from tpukit.data.labels import MAX_CLASSES
from tpukit.data.readers import vocabulary
from tpukit.data.readers.table import Row
from tpukit.errors import UsageError

Line = tuple[int, list[str]]  # Its number and its cells.
Split = tuple[int, list[str], str]  # The same, and how it was written.
_MAX_TITLE_LINES = 20
_TOTALS = {"Total", "TOTAL", "Totals", "Total:", "Grand Total", "Sum"}


@dataclasses.dataclass(frozen=True)
class Layout:
    """Attributes:
    header: The number of the line that has the names. It is 0 if they are the columns' numbers.
    room: The fields that a row may have, with those that the header leaves unnamed.
    familiar: How many of the names are known to be names.
    """

    names: list[str]
    header: int
    room: int
    familiar: int = 0


def find_header(head: Sequence[Line], asked: Columns) -> Layout | None:
    """Looks for a line of familiar names, under a title if need be. `head` has no blank lines."""
    found, widest_above = [], 0
    for number, cells in head[:_MAX_TITLE_LINES]:
        names = _trimmed(cells)
        familiar = vocabulary.count_names(names, asked)
        # One familiar word may be a value, unless nothing above it could be a row.
        if familiar > 1 or (
            familiar == 1 and len(names) > widest_above and not _is_data(names, head, asked)
        ):
            found.append(Layout(names, number, len(cells), familiar))
        widest_above = max(widest_above, len(names))
    return min(found, key=rank, default=None)


def rank(layout: Layout) -> tuple[bool, int]:
    return layout.familiar == 1, layout.header


def usual_width(head: Iterable[Line]) -> tuple[int, int]:
    """The commonest number of cells, and how many lines have it."""
    widths = collections.Counter(len(cells) for _, cells in head)
    return max(widths.items(), key=lambda item: (item[1], item[0] > 1, -item[0]), default=(0, 0))


def by_shape(head: Sequence[Line], asked: Columns) -> Layout:
    """Lays out a table with no header, or with one that means nothing to us."""
    width, _ = usual_width(head)
    if not width:
        return Layout([], 0, 0)
    number, cells = next(line for line in head if len(line[1]) == width)
    numbers = [str(position) for position in range(width)]
    if vocabulary.is_numbered(asked):
        is_header = _trimmed(cells) in (numbers, ["", *numbers[:-1]])  # As pandas writes one.
        return Layout(numbers, number * is_header, width)
    return Layout(_trimmed(cells), number, width)


def titles(head: Iterable[Line], layout: Layout) -> list[Remark]:
    return [Remark(number, "", "heading") for number, _ in head if number < layout.header]


class Picker:
    """Takes the wanted cells from each row, where no stray delimiter can have moved them."""

    def __init__(
        self, layout: Layout, chosen: Columns, wanted: Sequence[str], delimiter: str | None
    ) -> None:
        self._layout, self._delimiter = layout, delimiter
        self._positions = [layout.names.index(name) for name in wanted]
        self._last = max(self._positions)
        self._ends_in_label = layout.names[self._last] in chosen.label_names
        # The column whose values show whether a row has been pushed to the right.
        self._anchor = self._last if self._ends_in_label else len(layout.names) - 1
        is_scored = chosen.form in ("number", "pairs") and chosen.label is not None
        self._score = layout.names.index(chosen.label_names[0]) if is_scored else None
        self._are_numbers = self._score == self._anchor
        self._seen: set[str] = set()

    def study(self, path: str, head: Iterable[Line]) -> None:
        """Learns from the first whole rows what the anchor's values look like."""
        rows = [cells for number, cells in head if number > self._layout.header]
        if len(rows) > 1 and all(
            (cells[0], len(_trimmed(cells))) == (str(count), self._layout.room + 1)
            for count, cells in enumerate(rows, 1)
        ):
            raise UsageError(
                f"{path}: each row starts with its number and has one field more than the header, "
                "as R writes tables. Give the header a name for each column."
            )
        self._seen = {
            cells[self._anchor] for cells in rows if len(cells) == len(self._layout.names)
        }
        self._are_numbers |= bool(self._seen) and all(map(_is_number, self._seen))

    def rows(self, lines: Iterable[Split | Remark]) -> Iterator[Row]:
        names, width = self._layout.names, len(self._layout.names)
        filled = (line for line in lines if isinstance(line, Remark) or _is_row(line[1], width))
        for line, following in itertools.pairwise(itertools.chain(filled, [None])):
            if isinstance(line, Remark):
                yield line
                continue
            number, cells, written = line  # type: ignore[misc]
            if cells == names and width > 1:
                yield Remark(number, "", "heading")
                continue
            if following is None and cells[0] in _TOTALS and any(map(_is_number, cells)):
                yield Remark(
                    number, f"{cells[0]!r} ends the table as a sum does (if not, move it up)"
                )
                continue
            if len(cells) != width and not self._is_whole(cells):
                if len(cells) < width or not self._is_unmoved(_trimmed(cells), written):
                    found = f"expected {width} fields, found {len(cells)} in {written[:100]!r}"
                    advice = " (put a text that holds the delimiter in quotes)"
                    yield Remark(number, found + advice * (len(cells) > width))
                    continue
                yield Remark(number, "", "surplus")
            if self._ends_in_label and len(self._seen) < MAX_CLASSES:
                self._seen.add(cells[self._last])
            yield number, [cells[position] or None for position in self._positions]

    def _is_whole(self, cells: list[str]) -> bool:
        width = len(self._layout.names)
        if len(cells) < width:
            return not self._layout.header and len(cells) > self._last
        return not "".join(cells[width:]).strip()

    def _is_unmoved(self, cells: list[str], written: str) -> bool:
        """Whether the surplus of a row follows what is read, and is not the rest of a text."""
        layout, last = self._layout, self._last
        if self._delimiter is None:
            return True
        score = [] if self._score is None else cells[self._score : self._score + 2]
        if self._delimiter == "," and "".join(score).lstrip("-").isdecimal():
            return False  # A decimal comma may have split it.
        is_anchored = self._ends_in_label or self._anchor > last
        if is_anchored and self._fits_anchor(cells[self._anchor + len(cells) - len(layout.names)]):
            return False
        if self._ends_in_label:
            return self._delimiter == "\t" or self._fits_anchor(cells[last])
        if self._delimiter == "\t" or len(cells) <= layout.room:
            return True
        is_prose = any(f"{self._delimiter} {cell}" in written for cell in cells[1 : last + 2])
        return not is_prose and not (layout.header and last + 1 == len(layout.names))

    def _fits_anchor(self, cell: str) -> bool:
        return _is_number(cell) if self._are_numbers else cell in self._seen


def _is_row(cells: list[str], width: int) -> bool:
    return bool("".join(cells).strip()) or len(cells) == width == 1  # A lone "" is a text.


def _is_number(cell: str) -> bool:
    return cell.lstrip("-").replace(".", "", 1).isdecimal()


def _is_data(cells: list[str], head: Sequence[Line], asked: Columns) -> bool:
    """Whether a line with one familiar word has it in the wrong place, or has a row's value.

    It is also taken for data if most lines are narrower, as they are with the wrong delimiter.
    """
    if vocabulary.is_numbered(asked):
        labels = (asked if asked.names else asked.remembered or asked).label_names
        if any(vocabulary.names_a_text(cells[int(at)]) for at in labels if int(at) < len(cells)):
            return True
    rows = [row for _, row in head if _trimmed(row) != cells and len(row) >= len(cells)]
    return len(rows) < (len(head) - 1) / 3 or any(
        cell and any(row[position].strip() == cell for row in rows)
        for position, cell in enumerate(cells)
        if vocabulary.is_numbered(asked) or vocabulary.count_names([cell], asked)
    )


def _trimmed(cells: Sequence[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    return names
