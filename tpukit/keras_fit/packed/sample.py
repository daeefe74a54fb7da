"""What the planner is told of data that comes one batch at a time."""

import dataclasses
import math
from collections import Counter

from tpukit.keras_fit.packed.batch import Padded
from tpukit.planner.layout import round_up
from tpukit.planner.workload import Workload

# Room over what has been seen, as a batch that outgrows the plan costs a compilation. A longer row
# is filled with more examples, but a spare slot is wasted.
_FOR_TOKENS, _FOR_SLOTS = 2, 1.5
_SEEN = 100  # how much likelier a length that was seen is, than the longest that there is room for
_FEWEST_EXAMPLES, _NARROWEST = 32, 64  # less would not repay a program of its own


@dataclasses.dataclass(frozen=True)
class Sample:
    """The first batch, and each later one that the plan had no room for."""

    lengths: tuple[int, ...] = ()
    scored: int = 0  # of all their tokens
    longest: int = 0  # these three are what there is room for
    most_scored: int = 0
    examples: int = _FEWEST_EXAMPLES

    def having(self, batch: Padded) -> "Sample":
        """This sample, grown if `batch` needs more room."""
        lengths, scored = batch.tokens.sum(axis=1), batch.scored.sum(axis=1)
        examples, width = max(self.examples, len(lengths)), batch.tokens.shape[1]
        if lengths.max() <= self.longest and scored.max() <= self.most_scored:
            return dataclasses.replace(self, examples=examples)
        if (lengths == width).sum() == 1:  # it was padded to its longest, so the next may be wider
            width = min(round_up(width, 128), batch.head.spec.max_length)
        longest = max(self.longest, min(_FOR_TOKENS * int(lengths.max()), width))
        most_scored = 1 if batch.head.reads == "first" else longest
        if batch.head.scores_words:
            most_scored = min(
                max(self.most_scored, math.ceil(_FOR_SLOTS * scored.max()), 1), longest
            )
        seen = *self.lengths, *lengths.tolist()
        return Sample(seen, self.scored + int(scored.sum()), longest, most_scored, examples)

    def narrowed(self, width: int) -> "Sample":
        """For a batch of this width: its room is halved for as long as that leaves enough."""
        longest = self.longest
        while longest // 2 >= max(width, _NARROWEST):
            longest //= 2
        if longest == self.longest:
            return self
        lengths = tuple(min(length, longest) for length in self.lengths)
        scored = self.scored * sum(lengths) // sum(self.lengths)
        return Sample(lengths, scored, longest, min(self.most_scored, longest), self.examples)

    @property
    def workload(self) -> Workload:
        counts = {length: _SEEN * count for length, count in Counter(self.lengths).items()}
        share = self.scored / sum(self.lengths) if self.most_scored > 1 else 0.0
        return Workload({self.longest: 1, **counts}, share, self.most_scored)
