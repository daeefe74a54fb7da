"""Streams an input through a task's encoding into a folder of shards, with the manifest last."""

import contextlib
import dataclasses
import gc
import itertools
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, Protocol

from tpukit import storage
from tpukit.console import count, say
from tpukit.data import sampling, shards
from tpukit.data.chunk import Chunk, Columns, Fault
from tpukit.data.labels import LabelSurvey
from tpukit.data.ledger import Ledger, describe
from tpukit.data.manifest import SKIPPED, Manifest
from tpukit.data.readers import Source
from tpukit.errors import UsageError

_REPORT_SECONDS = 30


class Encoding(Protocol):
    """The part of a task that preparing needs."""

    kinds: dict[str, str]  # the type of each feature that `encode` can give

    @property
    def settings(self) -> dict[str, Any]:
        """Everything but the input on which the records depend."""

    def faults(self, chunk: Chunk) -> Iterable[Fault]: ...

    def survey(self, chunks: Iterable[Chunk]) -> LabelSurvey | None: ...

    def encode(
        self, chunks: Iterable[Chunk], labels: LabelSurvey | None, counts: Counter[str]
    ) -> Iterator[shards.Examples]: ...


@dataclasses.dataclass(frozen=True)
class Request:
    """Which records are wanted from an input."""

    shuffled: bool  # to train on
    labelled: bool | None  # True: labels are required; False: ignored; None: kept if there are any
    limit: int | None = None
    spread: bool = True  # whether the `limit` is drawn from the whole input, or from its start


def usable_chunks(
    source: Source, encoding: Encoding, request: Request, listing: IO[str] | None = None
) -> tuple[Iterator[Chunk], Counter[str]]:
    """One pass over `source`, and the counts of what it left out, which are whole at its end."""
    ledger = Ledger(encoding.faults, request.shuffled, source.asked.skip_bad_rows, listing)
    return source.chunks(ledger, needs_label=bool(request.labelled)), ledger.counts


def write_records(
    source: Source, encoding: Encoding, request: Request, folder: str, scratch: str
) -> Manifest:
    chunks, left_out = usable_chunks(source, encoding, request)
    if (first := next(chunks, None)) is None:
        reasons = ", ".join(describe(left_out))
        raise UsageError(f"{source.name} holds no examples{f' to use: {reasons}' * bool(reasons)}.")
    chosen = None
    if request.limit:
        total = len(first) + sum(map(len, chunks))
        chosen = sampling.spread(total, request.limit) if request.spread else range(request.limit)

    labels = None
    if first.labels is not None:
        labels = encoding.survey(_only(usable_chunks(source, encoding, request)[0], chosen))
    with contextlib.ExitStack() as stack:
        listing = None
        if source.asked.skip_bad_rows:
            temporary = stack.enter_context(storage.writing(storage.join(folder, SKIPPED)))
            listing = stack.enter_context(open(temporary, "w", encoding="utf-8"))
        chunks, counts = usable_chunks(source, encoding, request, listing)
        counts["unlabelled"] += 0
        encoded = encoding.encode(_only(chunks, chosen), labels, counts)
        contents = _write_shards(source.name, encoded, encoding, request, folder, scratch)
    manifest = Manifest(
        settings=encoding.settings,
        shuffled=request.shuffled,
        labels=labels,
        columns=_as_json(first.columns),
        counts=dict(counts),
        **contents,
    )
    manifest.write(folder)
    return manifest


def _write_shards(
    name: str,
    encoded: Iterable[shards.Examples],
    encoding: Encoding,
    request: Request,
    folder: str,
    scratch: str,
) -> dict[str, Any]:
    """Returns what the manifest says of the shards."""
    lengths: Counter[int] = Counter()
    positions: Counter[int] = Counter()
    features: dict[str, str] = {}

    def records() -> Iterator[list[bytes]]:
        reported = time.monotonic()
        for examples in encoded:
            lengths.update(text_lengths(examples))
            positions.update(map(len, examples.get("positions", ())))
            features.update({key: encoding.kinds[key] for key in examples})
            yield shards.serialize(examples, features)
            if time.monotonic() - reported > _REPORT_SECONDS:
                say(f"Preparing {name}: {count(lengths.total(), 'example')} so far")
                reported = time.monotonic()

    stream = shards.shuffled(records(), scratch) if request.shuffled else records()
    # Millions of short lists make the collector sweep every imported module again and again.
    gc.freeze()
    try:
        written = shards.write_shards(stream, folder)
    finally:
        gc.unfreeze()
    if not written:
        raise UsageError(f"{name} has no examples to use: it is empty.")
    return {
        "features": {key: kind for key, kind in features.items() if kind != "string"},
        "shards": written,
        "lengths": dict(sorted(lengths.items())),
        "positions": dict(sorted(positions.items())),
    }


def text_lengths(examples: shards.Examples) -> Iterable[int]:
    """An example with several texts has them end to end, and lists their `lengths`."""
    if "lengths" in examples:
        return itertools.chain.from_iterable(examples["lengths"])
    return map(len, examples["input_ids"])


def _as_json(columns: Columns) -> dict[str, Any]:
    saved = {"text": list(columns.text), "label": columns.label, **dict(columns.feature_names)}
    return {**saved, "by_file": True} if columns.by_file else saved


def remembered_columns(saved: dict[str, Any], form: str = "class") -> Columns:
    """The columns that a manifest or an exported model noted."""
    rest = dict(saved)
    text, label, by_file = rest.pop("text"), rest.pop("label"), rest.pop("by_file", False)
    return Columns(tuple(text), label, tuple(rest.items()), form=form, by_file=by_file)


def _only(chunks: Iterable[Chunk], chosen: Sequence[int] | None) -> Iterator[Chunk]:
    """The examples whose indices in the whole input are `chosen`, which is sorted."""
    start = 0
    for chunk in chunks:
        end = start + len(chunk)
        if chosen is None:
            yield chunk
        elif inside := chosen[bisect_left(chosen, start) : bisect_left(chosen, end)]:
            yield chunk.take([index - start for index in inside])
        start = end
