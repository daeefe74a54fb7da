"""The mechanics of an update: everything that changes its memory and speed but not its result."""

import dataclasses
import math


def round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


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

    @property
    def max_passes(self) -> int:
        """Passes per replica when every example takes a row of its own."""
        return math.ceil(math.ceil(self.batch_size / self.replicas) / self.micro_batch_size)

    @property
    def max_rows(self) -> int:
        return self.max_passes * self.micro_batch_size
