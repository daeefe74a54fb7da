"""Keeps libraries from importing what they can do without, which takes most of a command's start.

A library then lacks those features until the process ends, so a user's script is left alone.
"""

import contextlib
import sys
from collections.abc import Iterator

_is_command = False


def own_process() -> None:
    """Says that this process runs one of tpukit's commands, and nothing else."""
    global _is_command
    _is_command = True


@contextlib.contextmanager
def without(*modules: str) -> Iterator[None]:
    """Within this, `modules` seem not to be installed, unless they are imported already."""
    hidden = [name for name in modules if _is_command and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
