"""Numbers as spreadsheets write them, with a decimal point or comma and marks for thousands."""

import collections
import math
import re
import unicodedata
from collections.abc import Iterable, Sized
from typing import Any

from tpukit.console import count
from tpukit.data.readers import values

_FORMS = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?", re.ASCII
    )
    for mark, other in (".,", ",.")
}
_WHOLE, _DECIMAL = re.compile(r"-?\d+"), re.compile(r"-?\d+\.\d+")
_NAMES = {".": "point", ",": "comma"}


class Stored(str):
    """A number that its file holds as one. Its decimal point says nothing of the other cells."""


class Numbers:
    """Reads one input. 1,234 may be about one or about a thousand, and other rows say which."""

    def __init__(self) -> None:
        self._mark: str | None = None

    def decide(self, cells: Iterable[Any]) -> None:
        """Settles the decimal mark on the first cells that can be read in only one way."""
        if self._mark is None:
            typed = (x for x in cells if isinstance(x, str) and not isinstance(x, Stored))
            readings = [_marks(_plain(cell)) for cell in typed if not cell.isdecimal()]
            votes = collections.Counter(marks[0] for marks in readings if len(marks) == 1)
            self._mark = max(votes, key=votes.__getitem__, default=None)

    def read(self, value: Any) -> float:
        value = float(value) if isinstance(value, Stored) else values.unwrapped(value)
        if isinstance(value, str):
            value = self._parse(_plain(value))
        if not isinstance(value, int | float) or not abs(value) < math.inf:
            raise ValueError("it must be one finite number, such as 3.5")
        return float(min(max(value, -1e300), 1e300))  # JSON's whole numbers have no limit.

    def read_each(self, value: Any, documents: Sized) -> tuple[float, ...]:
        """A number, or a list with one for each of the documents."""
        is_printed = isinstance(value, str) and value.lstrip().startswith("[")
        value = values.listed(values.literal(value) if is_printed else value)
        numbers = value if isinstance(value, list) else [value]
        if len(numbers) != max(len(documents), 1):
            raise ValueError(f"the row has {count(len(documents), 'document')} to label")
        return tuple(map(self.read, numbers))

    def _parse(self, text: str) -> float | None:
        if _WHOLE.fullmatch(text) or (self._mark == "." and _DECIMAL.fullmatch(text)):
            return float(text)
        marks = _marks(text)
        if not marks:
            return None
        if self._mark is None and "," in text:
            raise ValueError(
                f"that may be {text.replace(',', '.')} or {text.replace(',', '')}: write a decimal "
                "point, and no commas"
            )
        if self._mark is None and "." in text:
            self._mark = "."
        mark = self._mark or "."
        if mark not in marks:
            raise ValueError(f"other rows have a decimal {_NAMES[mark]}")
        return float(re.sub(rf"[^\d{mark}eE+-]", "", text).replace(",", "."))


def _plain(text: str) -> str:
    """With ASCII's digits, spaces and minus."""
    return unicodedata.normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")


def _marks(text: str) -> list[str]:
    """The decimal marks with which `text` is a number."""
    if not re.match(r"[+-]?[.,]?\d", text):
        return []
    return [mark for mark, form in _FORMS.items() if form.fullmatch(text)]
