"""What every reader hands on: a bounded run of examples that knows where it came from."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Columns:
    """Which parts of the input to read. Whatever is left empty is recognised by its name."""

    text: tuple[str, ...] = ()
    label: str | None = None
    feature_names: tuple[tuple[str, str], ...] = ()  # (ours, theirs), for tokenized input
    remembered: "Columns | None" = None  # A trained model's: preferred where the input has them.

    @property
    def names(self) -> list[str]:
        """Each column that these name, once."""
        label = [] if self.label is None else [self.label]
        return list(dict.fromkeys([*self.text, *dict(self.feature_names).values(), *label]))


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Consecutive examples of one input, as either `texts` or `tokens`.

    Attributes:
        source: The file, or a description of data in memory.
        unit: What `numbers` count: "line", "row", "record" or "file".
        numbers: Each example's place in `source`, from 1.
        texts: One column of strings, or two for pairs.
        tokens: `input_ids` and, where the input has them, `attention_mask` and
            `token_type_ids`. Each is a 2-D array or a list of rows, unchecked and maybe padded.
        labels: The values as they were found, or None where the input has no labels.
        columns: The columns that were read, so that a trained model can ask for them again.
    """

    source: str
    unit: str
    numbers: Sequence[int]
    texts: tuple[list[str], ...] = ()
    tokens: Mapping[str, np.ndarray | list[Sequence[int]]] = dataclasses.field(default_factory=dict)
    labels: Sequence[Any] | None = None
    columns: Columns = Columns()

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, index: int) -> str:
        """Names the example at `index` for a message."""
        return f"{self.source}, {self.unit} {self.numbers[index]}"
