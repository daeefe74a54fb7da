"""What the planner knows about the data, and how many rows an update of it fills."""

import dataclasses
import functools
import math
import statistics
from collections import Counter
from collections.abc import Mapping

import numpy as np

from tpukit.planner.layout import Layout

_QUANTILES = np.array([statistics.NormalDist().inv_cdf((n + 0.5) / 128) for n in range(128)])
_EXACT_LENGTHS = 512
_NEVER = 2.0**-64  # the odds of an update for which no room is kept


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """Attributes:
    lengths: How many texts have each length.
    scored_share: The share of an example's tokens that the head scores; 0 for just one token.
    most_scored: The most positions that any example has scored.
    texts: How many examples have each number of texts, which are packed one by one.
    most_share: The largest share of an example's tokens that is scored, rounded up.
    complete: Whether `lengths` counts every text that will come, and is no mere sample.
    """

    lengths: Mapping[int, int]
    scored_share: float = 0.0
    most_scored: int = 1
    texts: Mapping[int, int] = dataclasses.field(default_factory=lambda: {1: 1})
    most_share: float = 1.0
    complete: bool = False

    @functools.cached_property
    def longest(self) -> int:
        return max(self.lengths)

    @functools.cached_property
    def mean_length(self) -> float:
        return float(np.average(list(self.lengths), weights=list(self.lengths.values())))

    @functools.cached_property
    def mean_texts(self) -> float:
        return float(np.average(list(self.texts), weights=list(self.texts.values())))

    def most_texts(self, examples: int) -> int:
        """In any so many examples: those of the largest ones."""
        sizes, counts = np.array(sorted(self.texts.items(), reverse=True)).T
        return int(np.resize(np.repeat(sizes, np.minimum(counts, examples)), examples).sum())

    @functools.lru_cache(16)  # noqa: B019
    def room_for(self, examples: int) -> int:
        """The same for shuffled examples, of which the largest do not all meet in one update.

        Chernoff's bound holds for draws without replacement too (Hoeffding 1963).
        """
        sizes, counts = np.array(list(self.texts.items())).T
        tilts = np.geomspace(1e-5, 100, 64)
        moments = np.logaddexp.reduce(tilts[:, None] * sizes + np.log(counts / counts.sum()), 1)
        bound = np.min((examples * moments - math.log(_NEVER)) / tilts)
        return min(math.ceil(bound), self.most_texts(examples))

    def cut_to(self, limit: int) -> "Workload":
        lengths: Counter[int] = Counter()
        for length, examples in self.lengths.items():
            lengths[min(length, limit)] += examples
        most = math.ceil(self.most_scored * min(1, limit / self.longest))
        return dataclasses.replace(self, lengths=lengths, most_scored=most)

    @functools.lru_cache(16)  # noqa: B019
    def split_at(self, limit: int) -> tuple["Workload", "Workload"]:
        """The texts of at most this length, and the others, which a sample may have missed."""
        short = {length: n for length, n in self.lengths.items() if length <= limit}
        long = {length: n for length, n in self.lengths.items() if length > limit}
        most = min(self.most_scored, math.ceil(self.most_share * limit))
        return (
            dataclasses.replace(self, lengths=short, most_scored=most),
            dataclasses.replace(self, lengths=long if any(long.values()) else {self.longest: 1}),
        )

    def longer_than(self, limit: int) -> int:
        return sum(number for length, number in self.lengths.items() if length > limit)

    def most_longer_than(self, limit: int, examples: int) -> int | None:
        """The most such texts among so many shuffled examples, if that is known."""
        if not self.complete:
            return None
        longer, total = self.longer_than(limit), round(sum(self.lengths.values()) / self.mean_texts)
        if longer >= total:
            return longer
        marked = Workload(self.lengths, texts={1: total - longer, 2: longer})
        return min(longer, max(marked.room_for(examples) - examples, 1) * max(self.texts))

    def scored(self, length: float) -> int:
        return min(max(1, round(self.scored_share * length)), self.most_scored)

    def replica_rows(self, layout: Layout) -> np.ndarray:
        """The rows of the busiest replica, in equally likely updates from smallest to largest."""
        rows = texts = self._texts_in(layout.batch_size)
        if layout.packing:
            usual = int(np.median(texts))
            rows = self._spread(usual, layout.row_length, layout.slots) * (texts / usual)
        return np.ceil(rows / layout.replicas)

    def long_rows(self, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        """Each number of long rows that the busiest replica may have, and the odds of it."""
        assert layout.long is not None
        texts = int(np.median(self._texts_in(layout.batch_size)))
        shape = layout.row_length, layout.long.row_length, layout.long.slots
        rows, odds = self._long_rows(texts, *shape)
        return np.ceil(rows / layout.replicas), odds

    @functools.lru_cache(64)  # noqa: B019
    def _long_rows(self, texts: int, limit: int, length: int, slots: int) -> tuple[np.ndarray, ...]:
        """A sample would miss a rare length, so the number of long texts is binomial."""
        share = max(self.longer_than(limit) / sum(self.lengths.values()), _NEVER)
        numbers, usual = np.arange(texts + 1), max(round(texts * share), 1)
        ratios = (texts - numbers[:-1]) / numbers[1:] * share / (1 - share)
        logs = np.cumsum([0, *np.log(ratios)]) + texts * math.log1p(-share)
        rows = self.split_at(limit)[1].rows(usual, length, slots).mean()
        return np.ceil(numbers * rows / usual), np.exp(logs)

    @functools.lru_cache(16)  # noqa: B019
    def _texts_in(self, examples: int) -> np.ndarray:
        """The texts of equally likely updates, from the fewest to the most."""
        sizes, counts = np.array(list(self.texts.items())).T
        drawn = np.random.RandomState(0).multinomial(
            examples, counts / counts.sum(), size=8 * len(_QUANTILES)
        )
        return np.sort(drawn @ sizes)[4::8].clip(1, self.room_for(examples))

    @functools.lru_cache(256)  # noqa: B019  (a plan asks the same question for every candidate)
    def _spread(self, batch_size: int, row_length: int, slots: int) -> np.ndarray:
        """A few samples say little about rare updates, so a normal curve stands in for them."""
        sampled = self.rows(batch_size, row_length, slots)
        return np.rint(sampled.mean() + sampled.std(ddof=1) * _QUANTILES).clip(1, batch_size)

    def rows(self, batch_size: int, row_length: int, slots: int) -> np.ndarray:
        """The rows that each of a few sampled updates is packed into, if they can hold it."""
        counted: Counter[int] = Counter()
        for length, number in self.lengths.items():
            counted[self._rounded(length, row_length)] += number
        lengths = sorted(counted, reverse=True)
        shares = np.array([counted[length] for length in lengths], float)
        updates = np.random.RandomState(0).multinomial(
            batch_size, shares / shares.sum(), size=min(max(16384 // batch_size, 4), 64)
        )
        room = np.full((len(updates), batch_size), row_length)
        free_slots = np.full_like(room, slots)
        for length, counts in zip(lengths, updates.T, strict=True):
            if counts.any() and length <= row_length:
                # The rule of `data.packing`: longest first, each into the first row with room.
                fits = np.minimum(room // length, free_slots // self.scored(length))
                taken = np.clip(counts[:, None] - (fits.cumsum(axis=1) - fits), 0, fits)
                room -= taken * length
                free_slots -= taken * self.scored(length)
        return (room < row_length).sum(axis=1)

    def _rounded(self, length: int, row_length: int) -> int:
        """Packing takes a step for each length, so thousands of them are merged."""
        if length > row_length:
            return row_length + 1
        step = 1 << max(int(length).bit_length() - 4, 0) if self.longest > _EXACT_LENGTHS else 1
        return min(round(length / step) * step, row_length)
