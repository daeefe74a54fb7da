"""One line of the doctor's report."""

import dataclasses
from collections.abc import Callable

from tpukit.errors import TpukitError


@dataclasses.dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    fix: str | None = None  # None if all is well

    def __str__(self) -> str:
        line = f"{'FAIL' if self.fix is not None else 'ok':5}{self.subject:12} {self.found}"
        return "\n     ".join([*line.splitlines(), *([self.fix] if self.fix else [])])


def attempt(subject: str, check: Callable[[], str]) -> Finding:
    """tpukit's own errors already say what to do."""
    try:
        return Finding(subject, check())
    except TpukitError as error:
        return Finding(subject, str(error), fix="")
