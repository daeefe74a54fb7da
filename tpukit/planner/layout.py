"""The mechanics of an update: everything that changes its memory and speed but not its result."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

LONG = "long_"  # starts the names of the arrays of long rows

_Array = TypeVar("_Array")


def round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def of_tier(packed: Mapping[str, _Array], tier: str) -> dict[str, _Array]:
    """The arrays of one of `Layout.tiers`, under their plain names."""
    return {k.removeprefix(tier): x for k, x in packed.items() if k.startswith(LONG) == bool(tier)}


@dataclasses.dataclass(frozen=True)
class Stage:
    """Passes of one size. Those that no row reaches are not run."""

    start: int  # the first row
    size: int
    passes: int
    tier: str = ""

    @property
    def end(self) -> int:
        return self.start + self.passes * self.size


@dataclasses.dataclass(frozen=True)
class Layout:
    batch_size: int  # examples in an update, over all replicas
    replicas: int
    row_length: int  # tokens in a row
    slots: int  # positions in a row that the head can score
    micro_batch_size: int  # rows that a replica computes in one pass
    recompute: str = "none"
    precision: str = "float32"
    packing: bool = True
    # Packed updates differ by a few rows. With these set, `full_passes` passes take the usual
    # update, and the rows that are left over go in small passes of `spill_rows`.
    full_passes: int = 0
    spill_rows: int = 0
    sharded: bool = False  # whether the replicas deal out the optimizer's state and gradient sums
    brief: bool = False  # whether the work is too little to repay compiling, where that is a choice
    extra_texts: int = 0  # the most that an update has, beyond the first of each example
    may_hold: bool = True  # whether a pass can stay in memory while the replicas exchange outputs
    trimmed: bool = False  # whether each forward pass comes as arrays of a shape of its own
    long: "Layout | None" = None  # for the texts that are too long for a row
    most_texts: int | None = None  # that such long rows get in one update, if not all

    @property
    def tiers(self) -> dict[str, "Layout"]:
        """The layout of each length of row, by what the names of its arrays start with."""
        return {"": self, LONG: self.long} if self.long else {"": self}

    def sharded_axis(self, shape: Sequence[int]) -> int | None:
        """Along which a weight's state is dealt out. Vectors are too small to be worth it."""
        if not self.sharded or len(shape) < 2:
            return None
        return next((axis for axis, size in enumerate(shape) if size % self.replicas == 0), None)

    @property
    def texts(self) -> int:
        return self.batch_size + self.extra_texts

    @property
    def unpacked_rows(self) -> int:
        return math.ceil(min(self.texts, self.most_texts or self.texts) / self.replicas)

    @property
    def stages(self) -> list[Stage]:
        """The passes of one replica when every text takes a row of its own."""
        long = self.long.own_stages if self.long else []
        return [*self.own_stages, *(dataclasses.replace(each, tier=LONG) for each in long)]

    @property
    def own_stages(self) -> list[Stage]:
        rows, size = self.unpacked_rows, self.micro_batch_size
        if not self.spill_rows:
            return [Stage(0, size, math.ceil(rows / size))]
        full = Stage(0, size, self.full_passes)
        spilled = math.ceil((rows - full.end) / self.spill_rows)
        return [full, Stage(full.end, self.spill_rows, spilled)]

    @property
    def holds(self) -> bool:
        """For a loss over the whole batch: whether the first pass is kept, and not run twice."""
        return self.may_hold and self.stages[0].passes == 1

    @property
    def max_passes(self) -> int:
        return sum(stage.passes for stage in self.stages)

    @property
    def max_rows(self) -> int:
        return self.own_stages[-1].end

    @property
    def casts_once(self) -> bool:
        """Whether all passes share 16-bit copies of the matrices.

        A pass would hold as much for its backward half anyway, unless it recomputes everything.
        """
        policies = [tier.recompute for tier in self.tiers.values()]
        return self.precision != "float32" and "full" not in policies
