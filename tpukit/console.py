"""Messages for the person running the job. They go to stderr, so stdout carries results only."""

import contextlib
import contextvars
import sys
from collections.abc import Iterator

_silent = contextvars.ContextVar("silent", default=False)


def say(message: str) -> None:
    if not is_silent():
        print(message, file=sys.stderr, flush=True)


def is_silent() -> bool:
    return _silent.get()


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Within this, nothing that this thread says is shown."""
    token = _silent.set(True)
    try:
        yield
    finally:
        _silent.reset(token)


def count(number: int, noun: str, plural: str | None = None) -> str:
    """`count(1, "row")` is "1 row", and `count(1200, "row")` is "1,200 rows"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
