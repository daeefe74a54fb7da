"""Declares an option once, for the command line, for Python calls and for the manual."""

import csv
import dataclasses
import io
import math
import numbers
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from tpukit.errors import UsageError

Reader = Callable[[Any], Any]
"""Turns a flag's text or a Python value into the typed value, or raises ValueError(expected)."""

_WHOLE = re.compile(r"([+-]?\d+)\.0?", re.ASCII)


def option(default: Any, read: Reader, help: str, tasks: Sequence[str] = ()) -> Any:
    """A field of an `OptionGroup`. A default of None means that it is unset.

    If only some `tasks` can use it, the others refuse it, and its help begins with their names.
    """
    help = f"{', '.join(tasks)}: {help}" if tasks else help
    return dataclasses.field(default=default, metadata={"read": read, "help": help, "tasks": tasks})


@dataclasses.dataclass(frozen=True)
class OptionGroup:
    """Related options, converted and checked when the group is built."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            try:
                typed = field.default if value is None else field.metadata["read"](value)
            except ValueError as expected:
                raise UsageError(f"--{field.name} must be {expected}, not {value!r}.") from None
            object.__setattr__(self, field.name, typed)


def text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or len(value.splitlines()) != 1 or not value.strip():
        raise ValueError("one line of text")
    return value


def path(value: Any) -> str:
    return os.path.expanduser(text(value))


def paths(value: Any) -> str:
    return ",".join(map(path, value)) if isinstance(value, list | tuple) else path(value)


def name(value: Any) -> str:
    return str(value) if isinstance(value, numbers.Integral) else text(value).strip()


def names(value: Any) -> tuple[str, ...]:
    """A sequence, or a comma list in which a name that holds a comma is quoted as in CSV."""
    if isinstance(value, str):
        value = next(csv.reader([text(value)], skipinitialspace=True))
    try:
        return tuple(map(name, value))
    except (TypeError, ValueError):
        raise ValueError("a comma list of names") from None


def label_name(value: Any) -> str:
    """A label as it is written, but with one spelling for 1 and 1.0, and for an accent."""
    text = "" if value is None else unicodedata.normalize("NFC", str(value).strip())
    return match[1] if (match := _WHOLE.fullmatch(text)) else text


def pairs(value: Any) -> tuple[str, ...]:
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    if not all(all(item.partition("=")) for item in names(value)):
        raise ValueError("a comma list of key=value")
    return names(value)


def split_pairs(items: tuple[str, ...]) -> dict[str, str]:
    return {key.strip(): value.strip() for key, value in (item.split("=", 1) for item in items)}


def switch(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("True or False")
    return bool(value)


def auto_switch(value: Any) -> str:
    """A switch that may also be `auto`, and so is given as a value."""
    return choice("auto", "true", "false")(str(value).lower())


def number(expected: str, accept: Callable[[float], bool], kind: type = float) -> Reader:
    def read(value: Any) -> Any:
        try:
            parsed = float(value)
        except (TypeError, ValueError):
            raise ValueError(expected) from None
        if not (math.isfinite(parsed) and accept(parsed) and kind(parsed) == parsed):
            raise ValueError(expected)
        return kind(parsed)

    return read


def whole(least: int, most: int = 2**31 - 1) -> Reader:
    return number(f"a whole number from {least} to {most:,}", lambda n: least <= n <= most, int)


positive = number("a number above 0", lambda x: x > 0)
not_negative = number("a number, 0 or more", lambda x: x >= 0)
fraction = number("a number from 0 up to, but not including, 1", lambda x: 0 <= x < 1)


def choice(*allowed: str) -> Reader:
    def read(value: Any) -> str:
        if value not in allowed:
            raise ValueError(f"one of {', '.join(allowed)}")
        return value

    return read


def or_auto(read: Reader) -> Reader:
    return lambda value: value if value == "auto" else read(value)


def as_flag(name: str, value: Any) -> str:
    """The flag that gives option `name` this value."""
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no{name}"
    if isinstance(value, tuple):
        line = io.StringIO()
        csv.writer(line, lineterminator="").writerow(value)
        value = line.getvalue()
    return f"--{name}={value}"
