"""The tasks that answer for a whole text, as --doc_stride has them read one of any length.

A document is one example, and its windows are the texts of that, as in `several_texts`. Its logits
are the mean of theirs, by their lengths. From there on, all is as for a text of one window.
"""

from __future__ import annotations

import abc
import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tpukit.data.chunk import Chunk, Fault
from tpukit.data.manifest import Manifest
from tpukit.data.threads import map_ahead
from tpukit.data.tokenizing import Tokens
from tpukit.errors import UsageError
from tpukit.models import ops
from tpukit.models.ops import Tensor, Tensors
from tpukit.planner.workload import Workload
from tpukit.tasks.base import Record, Scored, Task
from tpukit.tasks.classification import Classification
from tpukit.tasks.document_windows import DocumentWindows
from tpukit.tasks.multilabel import Multilabel
from tpukit.tasks.regression import Regression
from tpukit.tasks.several_texts import as_batch

if TYPE_CHECKING:
    import tensorflow as tf

    from tpukit.data.packing import Batch
    from tpukit.data.pipeline import Features, Targets

_USUAL_WINDOWS = 2  # in a document, for a plan without data
_GROUP = 64  # documents that the host scores at a time


class ByWindows(Task):
    """Goes before the task that it changes, among the bases of a class."""

    reads_whole = True

    @abc.abstractmethod
    def truths(self, records: Sequence[Record], manifest: Manifest) -> np.ndarray:
        """On the host, the labels that `targets` gives these documents."""

    # Encoding.

    @property
    def _windows(self) -> DocumentWindows:
        return DocumentWindows(self.tokenizing, self.config.task.doc_stride)

    @property
    def settings(self) -> dict[str, Any]:
        return {**super().settings, "doc_stride": self.config.task.doc_stride, "pooled": True}

    def check_prepared(self, folder: str, manifest: Manifest) -> None:
        super().check_prepared(folder, manifest)
        if (length := manifest.settings["max_seq_length"]) != self.tokenizing.max_length:
            raise UsageError(
                f"{folder} has windows of another size. Add --max_seq_length={length}."
            )

    def faults(self, chunk: Chunk) -> Iterable[Fault]:
        return [*super().faults(chunk), *self._windows.faults(chunk)]

    def tokenized(
        self, chunks: Iterable[Chunk], counts: Counter[str]
    ) -> Iterator[tuple[Chunk, Tokens]]:
        return map_ahead(lambda chunk: (chunk, self._windows.encode(chunk)), chunks)

    # The model.

    @property
    def head(self) -> Any:
        return dataclasses.replace(super().head, by_windows=True)  # type: ignore[call-arg]

    def describe(self) -> str:
        return f"{super().describe()}, pooled over windows of {self.tokenizing.max_length} tokens"

    def workload(self, lengths: Mapping[int, int], positions: Mapping[int, int]) -> Workload:
        return Workload(lengths, texts=positions or {_USUAL_WINDOWS: 1})

    # In the pipeline and the step.

    def targets(self, manifest: Manifest) -> Targets:
        import tensorflow as tf

        of_documents = super().targets(manifest)  # type: ignore[safe-super]

        def targets(features: Features, seed: tf.Tensor) -> Batch:
            labels = of_documents(features, seed).labels
            return as_batch(features, tf.gather(labels, features["lengths"].value_rowids()))

        return targets

    def output(self, logits: Tensor, rows: Tensors) -> Tensor:
        return logits

    # On the host.

    def scored_by(
        self, score: Callable[[Iterable[Record]], Scored], records: Iterable[Record]
    ) -> Scored:
        documents, ahead = itertools.tee(records)
        logits = (x for _, x in score(itertools.chain.from_iterable(map(_apart, ahead))))
        for record in documents:
            yield record, np.concatenate(list(itertools.islice(logits, len(record["lengths"]))))

    def metrics(self, scored: Scored, manifest: Manifest) -> dict[str, Any]:
        head, output, pooled, losses = self.head, super().output, _pooled(scored), []

        def as_one_window() -> Scored:
            while group := list(itertools.islice(pooled, _GROUP)):
                records, logits = zip(*group, strict=True)
                logits = ops.convert_to_tensor(np.stack(logits))
                rows = {"labels": ops.convert_to_tensor(self.truths(records, manifest)[:, None])}
                losses.append(float(ops.sum(head.loss(logits, rows)[0])))
                yield from zip(records, ops.convert_to_numpy(output(logits, rows)), strict=True)

        scores = super().metrics(as_one_window(), manifest)  # type: ignore[safe-super]
        return {**scores, "loss": sum(losses) / scores["examples"]}

    def decode(self, scored: Scored) -> Iterator[dict[str, Any]]:
        return super().decode(_pooled(scored))  # type: ignore[safe-super]


class ClassificationByWindows(ByWindows, Classification):
    def truths(self, records: Sequence[Record], manifest: Manifest) -> np.ndarray:
        return self.lookup_table(manifest)[[record["labels"][0] for record in records]]


class RegressionByWindows(ByWindows, Regression):
    def truths(self, records: Sequence[Record], manifest: Manifest) -> np.ndarray:
        return np.array([record["labels"][0] for record in records], np.float32)


class MultilabelByWindows(ByWindows, Multilabel):
    def truths(self, records: Sequence[Record], manifest: Manifest) -> np.ndarray:
        table = self.lookup_table(manifest)
        marks = np.zeros((len(records), len(self.classes)), np.float32)
        for own, record in zip(marks, records, strict=True):
            own[table[list(record["labels"])]] = 1
        return marks


BY_WINDOWS: dict[type[Task], type[Task]] = {
    Classification: ClassificationByWindows,
    Regression: RegressionByWindows,
    Multilabel: MultilabelByWindows,
}


def _pooled(scored: Scored) -> Iterator[tuple[Record, np.ndarray]]:
    for record, logits in scored:
        mean = np.average(logits, axis=0, weights=list(record["lengths"]), keepdims=True)
        yield record, mean.astype(np.float32)


def _apart(document: Record) -> Iterator[Record]:
    for start, end in itertools.pairwise([0, *itertools.accumulate(document["lengths"])]):
        yield {name: document[name][start:end] for name in ("input_ids", "token_type_ids")}
