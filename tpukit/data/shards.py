"""Writes a stream of records as small shards, shuffled as a whole, in bounded memory."""

import contextlib
import marshal
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tpukit import storage
from tpukit.data import tfrecord
from tpukit.data.manifest import SHARD_PREFIX, Shard

SHARD_BYTES = 4 << 20
SHARD_RECORDS = 16384
SHUFFLE_SHARDS = 8  # how many the training pipeline reads and permutes together
PILE_BYTES = 8 << 20  # the most that is shuffled in memory
_PILES = 64

Examples = Mapping[str, Sequence[Any]]
"""Examples as columns: for each feature, a list of values per example."""

_LISTS = {"int64": "int64_list", "float32": "float_list", "string": "bytes_list"}


def serialize(examples: Examples, kinds: Mapping[str, str]) -> list[bytes]:
    """Each example as a framed `tf.train.Example`."""
    message = tfrecord.Example()
    lists = []
    for name in examples:
        holder = getattr(message.features.feature[name], _LISTS[kinds[name]])
        holder.SetInParent()
        lists.append(holder.value)
    framed = []
    for row in zip(*examples.values(), strict=True):
        for target, values in zip(lists, row, strict=True):
            del target[:]
            target.extend(values)
        framed.append(tfrecord.frame(message.SerializeToString(deterministic=True)))
    return framed


def shuffled(batches: Iterable[list[bytes]], scratch: str) -> Iterator[list[bytes]]:
    """The same records in a uniformly random order, which is the same on every machine.

    Records are thrown onto random piles on disk, and each pile is shuffled in turn, by the same
    method if it is too large for memory (Sandelius 1962; Rao 1961).
    """
    os.makedirs(scratch, exist_ok=True)
    return _shuffled(iter(batches), scratch, np.random.RandomState(0))


def _shuffled(
    batches: Iterator[list[bytes]], scratch: str, random: np.random.RandomState
) -> Iterator[list[bytes]]:
    with contextlib.ExitStack() as stack:
        piles: list[Any] = []
        for block, is_last in _blocks(batches):
            records = [block[i] for i in random.permutation(len(block)).tolist()]
            if is_last and not piles:
                yield records
                return
            # These files have no names, so even a killed process leaves nothing behind.
            piles = piles or [
                stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in range(_PILES)
            ]
            ends = random.multinomial(len(records), [1 / _PILES] * _PILES).cumsum().tolist()
            for pile, start, end in zip(piles, [0, *ends], ends, strict=False):
                marshal.dump(records[start:end], pile)
        for pile in piles:
            yield from _shuffled(_read_pile(pile), scratch, random)


def _blocks(batches: Iterator[list[bytes]]) -> Iterator[tuple[list[bytes], bool]]:
    """Regroups records by size alone, so that how the input was read cannot change the order."""
    block: list[bytes] = []
    size = 0
    for batch in batches:
        for record in batch:
            if size >= PILE_BYTES:
                yield block, False
                block, size = [], 0
            block.append(record)
            size += len(record)
    yield block, True


def _read_pile(pile: Any) -> Iterator[list[bytes]]:
    pile.seek(0)
    with pile, contextlib.suppress(EOFError):
        while True:
            yield marshal.load(pile)


def write_shards(batches: Iterable[list[bytes]], folder: str) -> list[Shard]:
    shards: list[Shard] = []
    pending: list[bytes] = []
    size = 0

    def flush() -> None:
        name = f"{SHARD_PREFIX}{len(shards):05d}.tfrecord"
        with storage.writing(storage.join(folder, name)) as temporary:
            with open(temporary, "wb") as file:
                file.writelines(pending)
            shards.append(Shard(name, len(pending), storage.fingerprint(temporary)))
        pending.clear()

    for batch in batches:
        for record in batch:
            pending.append(record)
            size += len(record)
            if size >= SHARD_BYTES or len(pending) == SHARD_RECORDS:
                flush()
                size = 0
    if pending:
        flush()
    return shards
