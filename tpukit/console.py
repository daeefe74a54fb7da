"""Messages for the person running the job. They go to stderr, so stdout carries results only."""

import sys


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def count(number: int, noun: str, plural: str | None = None) -> str:
    """`count(1, "row")` is "1 row", and `count(1200, "row")` is "1,200 rows"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
