"""Asks about a pair's label that may number its classes, and not say how well its texts match.

In QNLI, RTE and SNLI the pairs that match have a 0. Read as scores, they would teach the opposite.
"""

import itertools
import math
import re
from collections.abc import Iterable

import numpy as np

from tpukit.data import characters
from tpukit.data.chunk import Chunk
from tpukit.data.readers.columns import role_of, unlike_scores

_PAIRS = 4096  # that are looked at
_CHARACTERS = 4096  # of a text
_CERTAIN = 4  # standard errors of a correlation
_WORD = re.compile(r"\w+")


def refuse_classes(chunks: Iterable[Chunk]) -> None:
    """Goes by the names of the classes, or else by whether higher labels share fewer words.

    A document's negatives are often mined for the words that they share, so that says nothing.
    """
    first = next(chunks := iter(chunks))
    if "entailment" in map(str.casefold, first.classes) or (
        role_of(first.columns.text[1]) is None and _fall(itertools.chain([first], chunks))
    ):
        raise unlike_scores(first.source, first.columns.label)


def _fall(chunks: Iterable[Chunk]) -> bool:
    pairs = (
        (label, _shared(query, document))
        for chunk in chunks
        for query, documents, labels in zip(*chunk.texts, chunk.labels or (), strict=True)
        for document, label in zip(documents, labels, strict=False)
    )
    sample = np.array(list(itertools.islice(pairs, _PAIRS)))
    if not sample.size or not np.ptp(sample, axis=0).all():
        return False
    return np.corrcoef(sample.T)[0, 1] * math.sqrt(len(sample)) < -_CERTAIN


def _shared(*texts: str) -> float:
    """The share of the shorter text's words that the other has."""
    ours, theirs = (set(_WORD.findall(characters.spaced(x[:_CHARACTERS].lower()))) for x in texts)
    return len(ours & theirs) / max(min(len(ours), len(theirs)), 1)
