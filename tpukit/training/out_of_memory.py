"""Reads what a device says when it runs out of memory."""

import contextlib
import re
from collections.abc import Callable, Iterator

from tpukit.devices.table import GIB
from tpukit.errors import OutOfMemoryError

_UNITS = {"K": 2**10, "M": 2**20, "G": GIB}


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a smaller pass could help. A TPU's vmem is on-chip scratch, which it cannot."""
    return _is_exhausted(error) and "memory space vmem" not in str(error)


@contextlib.contextmanager
def explaining(message: Callable[[], str]) -> Iterator[None]:
    """For where there is no smaller layout to try."""
    try:
        yield
    except Exception as error:
        if not _is_exhausted(error):
            raise
        raise OutOfMemoryError(message()) from None


def excess_bytes(error: BaseException) -> float | None:
    """By how much the program was too large, if the compiler said."""
    found = re.search(r"Exceeded hbm capacity by ([\d.]+)([KMG])", str(error))
    return float(found[1]) * _UNITS[found[2]] if found else None


def _is_exhausted(error: BaseException) -> bool:
    """XLA's status, which one framework makes a class and the other leaves in the message."""
    return type(error).__name__ == "ResourceExhaustedError" or "RESOURCE_EXHAUSTED" in str(error)
