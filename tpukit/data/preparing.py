"""Streams an input through a task's encoding into a folder of shards, with the manifest last."""

import dataclasses
import gc
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from tpukit.console import count, say
from tpukit.data import shards
from tpukit.data.chunk import Chunk, Columns
from tpukit.data.labels import LabelSurvey
from tpukit.data.manifest import Manifest
from tpukit.data.readers import Source
from tpukit.errors import UsageError

_REPORT_SECONDS = 30


class Encoding(Protocol):
    """The part of a task that preparing needs."""

    kinds: dict[str, str]  # the type of each feature that `encode` can give

    @property
    def settings(self) -> dict[str, Any]:
        """Everything but the input on which the records depend."""

    def survey(self, chunks: Iterable[Chunk]) -> LabelSurvey | None: ...

    def encode(
        self, chunks: Iterable[Chunk], labels: LabelSurvey | None, counts: Counter[str]
    ) -> Iterator[shards.Examples]: ...


@dataclasses.dataclass(frozen=True)
class Request:
    """Which records are wanted from an input."""

    shuffled: bool
    labelled: bool | None  # True: labels are required; False: ignored; None: kept if there are any
    limit: int | None = None


def write_records(
    source: Source, encoding: Encoding, request: Request, folder: str, scratch: str
) -> Manifest:
    first = next(source.chunks(), None)
    if first is None:
        raise UsageError(f"{source.name} holds no examples.")
    labelled = first.labels is not None if request.labelled is None else request.labelled

    def chunks() -> Iterator[Chunk]:
        for chunk in _first(source.chunks(), request.limit):
            if labelled and chunk.labels is None:
                raise UsageError(
                    f"{chunk.source} has no column that is plainly the label. Its columns are "
                    f"{source.describe_columns()}. Name one with --label_column."
                )
            yield chunk if labelled else dataclasses.replace(chunk, labels=None)

    labels = encoding.survey(chunks()) if labelled else None
    counts: Counter[str] = Counter()
    lengths: Counter[int] = Counter()
    positions: Counter[int] = Counter()
    features: dict[str, str] = {}

    def records() -> Iterator[list[bytes]]:
        reported = time.monotonic()
        for examples in encoding.encode(chunks(), labels, counts):
            lengths.update(map(len, examples["input_ids"]))
            positions.update(map(len, examples.get("positions", ())))
            features.update({name: encoding.kinds[name] for name in examples})
            yield shards.serialize(examples, features)
            if time.monotonic() - reported > _REPORT_SECONDS:
                say(f"Preparing {source.name}: {count(lengths.total(), 'example')} so far")
                reported = time.monotonic()

    stream = shards.shuffled(records(), scratch) if request.shuffled else records()
    # Millions of short lists make the collector sweep every imported module again and again.
    gc.freeze()
    try:
        written = shards.write_shards(stream, folder)
    finally:
        gc.unfreeze()
    if not written:
        reason = "all of them are marked as unlabelled" if counts["unlabelled"] else "it is empty"
        raise UsageError(f"{source.name} has no examples to use: {reason}.")
    manifest = Manifest(
        settings=encoding.settings,
        shuffled=request.shuffled,
        features={name: kind for name, kind in features.items() if kind != "string"},
        shards=written,
        lengths=dict(sorted(lengths.items())),
        positions=dict(sorted(positions.items())),
        labels=labels,
        columns=_as_json(first.columns),
        counts=dict(counts),
    )
    manifest.write(folder)
    return manifest


def _as_json(columns: Columns) -> dict[str, Any]:
    return {"text": list(columns.text), "label": columns.label, **dict(columns.feature_names)}


def remembered_columns(saved: dict[str, Any]) -> Columns:
    """The columns that a manifest or an exported model noted."""
    features = {ours: theirs for ours, theirs in saved.items() if ours not in ("text", "label")}
    return Columns(tuple(saved["text"]), saved["label"], tuple(features.items()))


def _first(chunks: Iterable[Chunk], limit: int | None) -> Iterator[Chunk]:
    for chunk in chunks:
        if limit is not None and len(chunk) >= limit:
            yield dataclasses.replace(
                chunk,
                numbers=chunk.numbers[:limit],
                texts=tuple(column[:limit] for column in chunk.texts),
                tokens={name: rows[:limit] for name, rows in chunk.tokens.items()},
                labels=None if chunk.labels is None else chunk.labels[:limit],
                ids=None if chunk.ids is None else chunk.ids[:limit],
            )
            return
        yield chunk
        limit = limit and limit - len(chunk)
