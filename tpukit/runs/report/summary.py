"""All that a page may show. A text that is not put here cannot reach it."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tpukit.data.duplicates import Overlap
from tpukit.data.manifest import Manifest


@dataclasses.dataclass(frozen=True)
class Data:
    role: str
    name: str
    manifest: Manifest
    overlap: Overlap | None = None


@dataclasses.dataclass(frozen=True)
class Error:
    place: str
    truth: str
    guess: str
    probability: float | None
    texts: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Attributes:
    unit: What the keys of `classes` are, such as "entity type".
    confusions: By truth and guess.
    wrong: How many inputs had an error, of which `errors` are the worst.
    """

    data: Data
    scores: Mapping[str, float]
    unit: str
    classes: Mapping[str, Mapping[str, Any]]
    confusions: Counter[tuple[str, str]]
    wrong: int
    errors: Sequence[Error]


@dataclasses.dataclass(frozen=True)
class Summary:
    """Attributes:
    base_model: The Hub id of the model that training began with, if it has one.
    settings: What a reader would want to know of the run, by its name. Never a path.
    lines: metrics.jsonl.
    """

    model: str
    task: str
    evaluations: Sequence[Evaluation]
    training: Data | None = None
    lines: Sequence[Mapping[str, Any]] = ()
    base_model: str | None = None
    classes: Sequence[str] = ()
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)
    shows_texts: bool = False
