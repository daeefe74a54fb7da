"""Finds the labels that an input uses, and matches them to a model's classes."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tpukit.data.chunk import Chunk
from tpukit.errors import UsageError

MAX_CLASSES = 100_000
UNLABELLED = frozenset({"-1", "-100", "-"})  # in GLUE, PyTorch and SNLI
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)


@dataclasses.dataclass(frozen=True)
class LabelSurvey:
    """The labels of an input. A record holds a whole number as it is, and a name as its index.

    Attributes:
        names: The distinct labels, sorted.
        counts: How often each occurs.
        places: Where each first occurs.
        unlabelled: How often a marker from `UNLABELLED` stands in place of a label.
    """

    names: list[str]
    counts: list[int]
    places: list[str]
    unlabelled: int = 0

    @property
    def numeric(self) -> bool:
        return all(map(_is_id, self.names))

    @property
    def stored_ids(self) -> list[int]:
        return list(map(int, self.names) if self.numeric else range(len(self.names)))

    def classes(self) -> tuple[str, ...]:
        """The classes of a new head for this input."""
        if not self.names:
            raise UsageError("No training example has a label. Check --label_column.")
        for name, place in zip(self.names, self.places, strict=True):
            if _NUMBER.fullmatch(name) and not float(name).is_integer():
                raise UsageError(
                    f"{place}: the label {name} is not a whole number or a name. To predict a "
                    "number, use --task=regression. If it is a class, list them all in --labels."
                )
        if not self.numeric:
            strays = [i for i, name in enumerate(self.names) if not _is_id(name)]
            if len(strays) == 1 and len(self.names) > 2 and self.counts[strays[0]] == 1:
                raise UsageError(
                    f"{self.places[strays[0]]}: the label {self.names[strays[0]]!r} stands alone "
                    "among class ids. Correct it, or list every class in --labels."
                )
            return tuple(self.names)
        largest = int(self.names[-1])
        if largest >= 2 * len(self.names):
            raise UsageError(
                f"{self.places[-1]}: the label {largest} would make {largest + 1:,} classes, of "
                f"which the data uses {len(self.names)}. Correct it, or list them all in --labels."
            )
        return tuple(map(str, range(largest + 1)))

    def match(self, classes: Sequence[str]) -> list[int | None]:
        """The class of each label: by name whatever its case, or for whole numbers, by id."""
        classes = [label_name(name) or name for name in classes]
        ids = {name.casefold(): index for index, name in enumerate(classes)}
        if self.numeric and not any(map(_is_id, classes)):
            ids = {str(index): index for index in range(len(classes))}
        if {name.casefold() for name in self.names} <= {"false", "true"} and len(classes) == 2:
            ids = ids if {"false", "true"} & ids.keys() else {"false": 0, "true": 1}
        return [ids.get(name.casefold()) for name in self.names]

    def lookup_table(self, classes: Sequence[str], remedy: str) -> list[int]:
        """For each id that a record can hold, the model's class."""
        table = [0] * (max(self.stored_ids, default=0) + 1)
        for index, (stored, found) in enumerate(
            zip(self.stored_ids, self.match(classes), strict=True)
        ):
            if found is None:
                raise UsageError(
                    f"{self.places[index]}: the label {self.names[index]!r} is not one of the "
                    f"model's {len(classes)} classes, which are {describe(classes)}. {remedy}"
                )
            table[stored] = found
        return table


def survey(chunks: Iterable[Chunk], several: bool, skip: Iterable[str]) -> LabelSurvey:
    """Reads every label but those in `skip`. With `several`, each example has a tuple of them."""
    counts: Counter[str] = Counter()
    first: dict[str, tuple[str, str]] = {}
    for chunk in chunks:
        rows = [labels if several else (labels,) for labels in chunk.labels or ()]
        for value, number in Counter(value for row in rows for value in row).items():
            name = label_name(value)
            if name is None or name.casefold() not in first:
                place = chunk.where(next(i for i, row in enumerate(rows) if value in row))
                if name is None:
                    raise UsageError(_unusable(place, value))
                first[name.casefold()] = name, place
            counts[name.casefold()] += number
        if len(first) > MAX_CLASSES:
            raise UsageError(
                f"{chunk.source} has over {MAX_CLASSES:,} different labels. Check --label_column "
                "or, to predict a number, use --task=regression."
            )
    unlabelled = sum(counts.pop(marker, 0) for marker in skip)
    keys = sorted(counts, key=lambda key: (0, int(key), "") if _is_id(key) else (1, 0, key))
    names, places = [first[key][0] for key in keys], [first[key][1] for key in keys]
    return LabelSurvey(names, [counts[key] for key in keys], places, unlabelled)


class LabelIds(dict):
    """Maps a label as it is written to the id that a record holds, or to None if unlabelled."""

    def __init__(self, found: LabelSurvey) -> None:
        super().__init__()
        self._ids = dict(zip(map(str.casefold, found.names), found.stored_ids, strict=True))

    def __missing__(self, value: Any) -> int | None:
        self[value] = self._ids.get(str(label_name(value)).casefold())
        return self[value]


def label_name(value: Any) -> str | None:
    """One spelling for 1, 1.0 and "01", and for True and "true". None for no label at all."""
    text = str(value).strip()
    if _NUMBER.fullmatch(text) and float(text).is_integer():
        return str(int(float(text)))
    return None if value is None or text.casefold() in ("", "nan", "inf", "-inf") else text


def are_unnamed(classes: Sequence[str]) -> bool:
    return all(re.fullmatch(r"(LABEL_)?\d+", name) for name in classes)


def describe(classes: Sequence[str]) -> str:
    if list(classes) == list(map(str, range(len(classes)))):
        return f"0 to {len(classes) - 1}"
    shown = ", ".join(f"{index}={name}" for index, name in enumerate(classes[:20]))
    return shown + (", ..." if len(classes) > 20 else "")


def _is_id(name: str) -> bool:
    return name.isascii() and name.isdecimal() and int(name) < MAX_CLASSES


def _unusable(place: str, value: Any) -> str:
    shown = "missing" if value in (None, "") else repr(value)
    return f"{place}: the label is {shown}. Correct it, or write -1 to leave the example out."
