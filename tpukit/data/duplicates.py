"""Knows a text again by eight bytes, whatever its case, its spacing and its Unicode form."""

import dataclasses
import hashlib
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tpukit.data.chunk import Chunk
from tpukit.data.manifest import Records
from tpukit.data.tokenizing import Tokenizing

BLANK = 0  # the key of a row with no text, which is nobody's duplicate
MOST_COMPARED = 1_000_000  # training rows, so that a corpus does not hold up the start of a run
_BATCH = 4096
# By the form of the labels: rows that share a context, or a query, count as one text.
_SHARED = {"answers": slice(1, 2), "pairs": slice(1)}


@dataclasses.dataclass(frozen=True)
class Keys:
    """Sorting rows by their keys gives a random order, which `seed` decides."""

    tokenizing: Tokenizing
    seed: int = 0

    def of_chunk(self, chunk: Chunk) -> np.ndarray:
        if not chunk.texts:
            return self._of_ids(self.tokenizing.token_ids(chunk).unpadded()[0])
        columns = chunk.texts[_SHARED.get(chunk.columns.form, slice(None))]
        return self._hashed(
            "\n".join(map(plain, row)).encode() for row in zip(*columns, strict=True)
        )

    def of_records(self, records: Records) -> Iterator[np.ndarray]:
        rows = (record["input_ids"][:] for record in records)
        while batch := list(itertools.islice(rows, _BATCH)):
            yield self._of_ids(batch)

    def _of_ids(self, rows: Iterable[Sequence[int]]) -> np.ndarray:
        return self._hashed(np.array(row, "<i8").tobytes() for row in rows)

    def _hashed(self, rows: Iterable[bytes]) -> np.ndarray:
        salt = self.seed.to_bytes(8, "little")
        digests = (
            hashlib.blake2b(row, digest_size=8, salt=salt).digest()
            if row.strip(b"\n")
            else bytes(8)
            for row in rows
        )
        return np.frombuffer(b"".join(digests), "<u8")


@dataclasses.dataclass(frozen=True)
class Overlap:
    """`shared` of `total` rows also occur in training, or in as much of it as was compared."""

    shared: int
    total: int
    is_whole: bool = True

    @classmethod
    def between(cls, keys: np.ndarray, training: Iterable[np.ndarray]) -> "Overlap":
        distinct, sizes = np.unique(keys, return_counts=True)
        seen, compared, is_whole = np.zeros(len(distinct), bool), 0, True
        for batch in training:
            if compared >= MOST_COMPARED:
                is_whole = False
                break
            at = np.minimum(np.searchsorted(distinct, batch), len(distinct) - 1)
            seen[at[(distinct[at] == batch) & (batch != BLANK)]] = True
            compared += len(batch)
        return cls(int(sizes[seen].sum()), int(np.count_nonzero(keys)), is_whole)

    def describe(self, role: str) -> str:
        within = "training" if self.is_whole else f"the first {MOST_COMPARED:,} training rows"
        if not self.shared:
            return f"No {role} text also occurs in {within}"
        return f"{self.shared:,} of {self.total:,} {role} texts also occur in {within}"


def plain(text: str | Sequence[str]) -> str:
    text = text if isinstance(text, str) else " ".join(text)
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
