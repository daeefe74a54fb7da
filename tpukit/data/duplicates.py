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
# Of the training data, so that a corpus does not hold up the start of a run.
MOST_ROWS, MOST_BYTES = 1_000_000, 200 << 20
_BATCH = 4096
# By the form of the labels: rows that share a context, or a query, count as one text.
_SHARED = {"answers": slice(1, 2), "pairs": slice(1)}


@dataclasses.dataclass(frozen=True)
class Overlap:
    """`shared` of `total` rows have a `unit` that also occurs in training.

    Attributes:
        compared: How many training rows that is of, if not of all.
    """

    shared: int
    total: int
    compared: int | None = None
    unit: str = "text"

    def describe(self, role: str) -> str:
        within = f"the first {self.compared:,} training rows" if self.compared else "training"
        if not self.shared:
            return f"No {role} {self.unit} also occurs in {within}"
        what = (
            "texts also occur"
            if self.unit == "text"
            else f"rows have a {self.unit} that also occurs"
        )
        return f"{self.shared:,} of {self.total:,} {role} {what} in {within}"


class Keys:
    """Sorting rows by their keys gives a random order, which `seed` decides."""

    def __init__(self, tokenizing: Tokenizing, seed: int = 0) -> None:
        self.tokenizing, self.seed = tokenizing, seed
        self._bytes = 0  # hashed so far

    def of_chunk(self, chunk: Chunk) -> np.ndarray:
        """A pair has one key, in either order."""
        if not chunk.texts:
            return self._of_ids(self.tokenizing.token_ids(chunk).unpadded()[0])
        rows = zip(*chunk.texts[_SHARED.get(chunk.columns.form, slice(None))], strict=True)
        return self._hashed("\n".join(sorted(map(plain, row))).encode() for row in rows)

    def of_records(self, records: Records) -> Iterator[np.ndarray]:
        rows = (record["input_ids"][:] for record in records)
        while batch := list(itertools.islice(rows, _BATCH)):
            yield self._of_ids(batch)

    def overlap(
        self, keys: np.ndarray, training: Iterable[np.ndarray], unit: str = "text"
    ) -> Overlap:
        """`training` is made by this object as it is read, which is how its size is known."""
        distinct, sizes = np.unique(keys, return_counts=True)
        seen, rows, compared = np.zeros(len(distinct), bool), 0, None
        self._bytes, is_enough = 0, False
        for batch in training:
            if is_enough:
                compared = rows
                break
            at = np.minimum(np.searchsorted(distinct, batch), len(distinct) - 1)
            seen[at[(distinct[at] == batch) & (batch != BLANK)]] = True
            rows += len(batch)
            is_enough = rows >= MOST_ROWS or self._bytes >= MOST_BYTES
        return Overlap(int(sizes[seen].sum()), int(np.count_nonzero(keys)), compared, unit)

    def _of_ids(self, rows: Iterable[Sequence[int]]) -> np.ndarray:
        return self._hashed(np.array(row, "<i8").tobytes() for row in rows)

    def _hashed(self, rows: Iterable[bytes]) -> np.ndarray:
        salt, digests = self.seed.to_bytes(8, "little"), bytearray()
        for row in rows:
            self._bytes += len(row)
            is_blank = not row.strip(b"\n")
            digests += (
                bytes(8) if is_blank else hashlib.blake2b(row, digest_size=8, salt=salt).digest()
            )
        return np.frombuffer(digests, "<u8")


def plain(text: str | Sequence[str]) -> str:
    text = text if isinstance(text, str) else " ".join(text)
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
