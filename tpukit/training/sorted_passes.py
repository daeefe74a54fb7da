"""Passes of texts of like length, each cut to its longest, for a device that takes any shape.

Attention then costs what the texts need, where in a packed row it costs what the longest needs.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tpukit.data import pipeline
from tpukit.data.packing import pack
from tpukit.planner.layout import of_tier

_OF_SLOTS = ("picks", "labels", "slot_examples", "slot_owners", "slot_lengths")


def by_length(lengths: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """The indices of each pass, longest first. Padded, a pass has at most `tokens`, or one text."""
    order, start = sorted(range(len(lengths)), key=lambda index: -lengths[index]), 0
    while start < len(order):
        size = max(tokens // max(lengths[order[start]], 1), 1)
        yield order[start : start + size]
        start += size


@dataclasses.dataclass(frozen=True)
class SortedPasses:
    """What `Feed.inference` gives for one replica, but for the shapes. It traces nothing."""

    feed: pipeline.Feed
    tier: str = ""

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        layout = self.feed.layout.tiers[self.tier]
        for number, serialized in enumerate(self._windows()):
            rows = self._rows(serialized, number)
            lengths = np.count_nonzero(rows["example_ids"], axis=1)
            for chosen in by_length(
                lengths[lengths > 0].tolist(), layout.micro_batch_size * layout.row_length
            ):
                yield _trimmed(rows, chosen, first=number * layout.batch_size)

    def sample(self) -> dict[str, np.ndarray]:
        """A pass of one token, whose results mean nothing."""
        rows = self._rows(next(self._windows())[:1], 0)
        return _trimmed({name: np.zeros_like(x[:1, :1]) for name, x in rows.items()}, [0], 0)

    def _windows(self) -> Iterator[tf.Tensor]:
        payloads = self.feed.records.payloads()
        while window := list(itertools.islice(payloads, self.feed.layout.batch_size)):
            yield tf.constant(window)

    def _rows(self, serialized: tf.Tensor, window: int) -> dict[str, np.ndarray]:
        """A row for each text of the tier, and then perhaps empty ones."""
        feed, seed = self.feed, tf.constant([0, window], tf.int64)
        long = feed.layout.long and dataclasses.replace(feed.layout.long, packing=False)
        layout = dataclasses.replace(feed.layout, packing=False, long=long)
        with tf.device("CPU:0"):
            batch = feed.targets(pipeline.parse(feed.records, serialized), seed)
            packed = of_tier(pack(batch, layout, static=False), self.tier)
        return {name: x.numpy()[0] for name, x in packed.items() if name != "rows"}


def _trimmed(rows: dict[str, np.ndarray], chosen: list[int], first: int) -> dict[str, np.ndarray]:
    length, slots = (
        max(np.count_nonzero(rows[name][chosen], axis=1).max(), 1)
        for name in ("example_ids", "slot_examples")
    )
    cut = {name: x[chosen, : slots if name in _OF_SLOTS else length] for name, x in rows.items()}
    return {**{name: x[None] for name, x in cut.items()}, "first": np.array([first])}
