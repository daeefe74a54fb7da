"""Cuts a sequence that is too long for a row into overlapping windows."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tpukit.errors import UsageError

Window = tuple[Mapping[str, Any], np.ndarray]


def overlap_for(room: int, doc_stride: int | None) -> int:
    if doc_stride is None:
        return min(room // 3, 128)
    if doc_stride >= room:
        raise UsageError(
            f"--doc_stride={doc_stride} leaves no new text in a window of {room} tokens. "
            "Lower it, or raise --max_seq_length."
        )
    return doc_stride


def windows(length: int, room: int, overlap: int) -> list[range]:
    """Ranges of at most `room` that cover `range(length)`. Neighbours share `overlap`."""
    starts = range(0, max(length - overlap, 1), room - overlap)
    return [range(start, min(start + room, length)) for start in starts]


def by_input(scored: Iterable[Window]) -> Iterator[list[Window]]:
    """Groups consecutive windows by the input that they were cut from."""
    for _, group in itertools.groupby(scored, lambda window: window[0]["input"][0]):
        yield list(group)
