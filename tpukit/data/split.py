"""Holds out a share of an input for validation, as a second input.

Rows are parted before they are encoded, so the windows of one text stay together, and by the keys
of their texts, so duplicates do too and the order of the rows makes no difference.
"""

import functools
from collections.abc import Iterator

import numpy as np

from tpukit.console import count
from tpukit.data.chunk import Chunk
from tpukit.data.duplicates import BLANK, Keys
from tpukit.data.ledger import Ledger
from tpukit.data.manifest import digest
from tpukit.data.preparing import Encoding
from tpukit.data.readers import Source
from tpukit.errors import UsageError
from tpukit.options import label_name


class Split:
    """The draw is made when a side is first read, so a run whose records are cached makes none."""

    def __init__(self, whole: Source, encoding: Encoding, keys: Keys, share: float) -> None:
        self.whole, self.keys, self.share = whole, keys, share
        self._encoding = encoding

    def usable(self, needs_label: bool = False) -> Iterator[Chunk]:
        """The rows that training would use."""
        ledger = Ledger(self._encoding.faults, True, self.whole.asked.skip_bad_rows)
        return self.whole.chunks(ledger, needs_label)

    def holds(self, chunk: Chunk) -> np.ndarray:
        keys, held = self.keys.of_chunk(chunk), self._held
        return held[np.minimum(np.searchsorted(held, keys), len(held) - 1)] == keys

    @functools.cached_property
    def _held(self) -> np.ndarray:
        """The sorted keys of the texts that are held out."""
        keys, strata, staying = self._rows()
        held = _draw(keys, strata, staying, self.share)
        if not held.size:
            raise UsageError(
                f"--validation_split={self.share} holds out none of the {count(len(keys), 'row')} "
                f"of {self.whole.name}, with {count(len(np.unique(keys)), 'different text')}: "
                "duplicates stay together, and each class keeps a text to train on. Raise the "
                "share, or give --validation_files."
            )
        return held

    def _rows(self) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """Each row's key and its rarest class, and for each class, a key that stays in training."""
        found = self._encoding.survey(self.usable())
        by_rarity = sorted(zip(found.counts, found.names, strict=True)) if found else []
        ranks = {name: rank for rank, (_, name) in enumerate(by_rarity)}
        classless = len(ranks)
        rank_of = functools.cache(lambda label: ranks.get(label_name(label), classless))
        keys, strata, staying = (
            [np.zeros(0, "<u8")],
            [np.zeros(0, np.int32)],
            [BLANK] * (classless + 1),
        )
        for chunk in self.usable():
            keys.append(self.keys.of_chunk(chunk))
            strata.append(np.zeros(len(chunk), np.int32))
            if found is None or chunk.labels is None:
                staying[classless] = max(staying[classless], int(keys[-1].max()))
                continue
            for at, (key, labels) in enumerate(zip(keys[-1].tolist(), chunk.labels, strict=True)):
                own = set(map(rank_of, labels if isinstance(labels, tuple) else [labels]))
                strata[-1][at] = min(own, default=classless)
                for rank in own:
                    staying[rank] = max(staying[rank], key)
        return np.concatenate(keys), np.concatenate(strata), staying


class Side(Source):
    """What a split holds out, or else the rest."""

    def __init__(self, split: Split, held_out: bool) -> None:
        self.name = f"{split.whole.name} ({'held out' if held_out else 'to train on'})"
        self.asked = split.whole.asked
        self._split, self._held_out = split, held_out

    def chunks(self, ledger: Ledger | None = None, needs_label: bool = False) -> Iterator[Chunk]:
        """Only the training side accounts for the rows that are left out."""
        split = self._split
        whole = (
            split.usable(needs_label) if self._held_out else split.whole.chunks(ledger, needs_label)
        )
        for chunk in whole:
            if kept := np.flatnonzero(split.holds(chunk) == self._held_out).tolist():
                yield chunk.take(kept)

    def fingerprint(self) -> str:
        split = self._split
        return digest([split.whole.fingerprint(), split.share, split.keys.seed, self._held_out])


def _draw(keys: np.ndarray, strata: np.ndarray, staying: list[int], share: float) -> np.ndarray:
    """Takes each stratum's share of rows in whole texts. What rounding leaves goes to the next."""
    order = np.lexsort((strata, keys))
    texts, firsts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
    strata = strata[order[firsts]]
    sizes[texts == BLANK] = 0
    is_free = ~np.isin(texts, np.array([BLANK, *staying], "<u8"))
    is_held, owed = np.zeros(len(texts), bool), 0.0
    order = np.argsort(strata, kind="stable")
    for stratum in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        free = stratum[is_free[stratum]]
        owed += min(share * sizes[stratum].sum(), sizes[free].sum())
        for text in free:
            if owed < 0.5:
                break
            if sizes[text] <= owed + 0.5:
                is_held[text], owed = True, owed - sizes[text]
        if (rest := free[~is_held[free]]).size:
            smallest = rest[sizes[rest].argmin()]
            if sizes[smallest] <= 2 * owed:  # Too many, but nearer than too few.
                is_held[smallest], owed = True, owed - sizes[smallest]
    return texts[is_held]
