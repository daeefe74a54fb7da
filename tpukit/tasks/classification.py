"""One class for each text, or pair of texts."""

from __future__ import annotations

import itertools
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tpukit.data import labels as labelling
from tpukit.data.chunk import Chunk
from tpukit.data.labels import LabelSurvey
from tpukit.data.manifest import Manifest
from tpukit.data.shards import Examples
from tpukit.errors import UsageError
from tpukit.models.spec import SEQUENCE
from tpukit.tasks.base import Scored, TaskWithClasses, cross_entropy, first_tokens

if TYPE_CHECKING:
    import tensorflow as tf

    from tpukit.data.packing import Batch
    from tpukit.data.pipeline import Features, Targets

_MOST_UNLABELLED = 0.1  # beyond this share, -1 is as likely to be a class as a marker


class Classification(TaskWithClasses):
    name = "classification"
    head = SEQUENCE
    metric_names = ("accuracy", "f1", "matthews")
    class_weights: list[float] | None = None

    def survey(self, chunks: Iterable[Chunk]) -> LabelSurvey:
        return labelling.survey(chunks, several=False, skip=self.unlabelled_markers)

    def encode(
        self, chunks: Iterable[Chunk], labels: LabelSurvey | None, counts: Counter[str]
    ) -> Iterator[Examples]:
        ids = labelling.LabelIds(labels) if labels else {}
        for chunk, examples in self.tokenizing.encode_all(chunks, counts):
            if chunk.labels is not None:
                examples["labels"] = [[ids[label]] for label in chunk.labels]
                keep = [label != [None] for label in examples["labels"]]
                counts["unlabelled"] += keep.count(False)
                examples = {k: list(itertools.compress(v, keep)) for k, v in examples.items()}
            yield examples

    def fits_checkpoint(self) -> bool:
        return super().fits_checkpoint() and self.spec.problem_type == "single_label_classification"

    def settle(self, train: Manifest | None) -> None:
        super().settle(train)
        if train is None or train.labels is None:
            return
        left_out = train.labels.unlabelled
        named = self.config.task.labels or self.keep_head
        if left_out > max(1, _MOST_UNLABELLED * (left_out + train.examples)) and not named:
            names = ",".join(self.classes)
            raise UsageError(
                f"{left_out:,} training examples have the label -1 (or -100, or -), which usually "
                f"means unlabelled. To leave them out, pass --labels={names}. "
                f"If it is a class, pass --labels=-1,{','.join(train.labels.names)}."
            )
        if len(self.classes if named else train.labels.names) < 2:
            raise UsageError(
                f"{train.labels.places[0]}: every example has the label {train.labels.names[0]!r}. "
                "Check --label_column, or list every class in --labels."
            )
        self.class_weights = self._class_weights(train.labels)

    def head_config(self) -> dict[str, Any]:
        return {**super().head_config(), "problem_type": "single_label_classification"}

    def targets(self, manifest: Manifest) -> Targets:
        import tensorflow as tf

        table = self.lookup_table(manifest)

        def targets(features: Features, seed: tf.Tensor) -> Batch:
            if "labels" in features:
                return first_tokens(features, tf.gather(table, features["labels"].values))
            return first_tokens(features, tf.zeros([features["input_ids"].nrows()], tf.int32))

        return targets

    def loss(self, logits: tf.Tensor, rows: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, Any]:
        return cross_entropy(logits, rows["labels"]), 1.0

    def emphasis(self, rows: Mapping[str, tf.Tensor]) -> Any:
        import tensorflow as tf

        return tf.gather(self.class_weights, rows["labels"]) if self.class_weights else 1.0

    def metrics(self, scored: Scored, manifest: Manifest) -> dict[str, float]:
        """`f1` is that of class 1 where there are two, and otherwise the mean over the classes."""
        from sklearn import metrics

        table = self.lookup_table(manifest)
        pairs = Counter((int(table[record["labels"][0]]), int(x.argmax())) for record, x in scored)
        truth, guess = zip(*pairs, strict=True)
        counts = {"sample_weight": list(pairs.values())}
        average = "binary" if self.outputs == 2 else "macro"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about classes that never occur
            return {
                "examples": pairs.total(),
                "accuracy": float(metrics.accuracy_score(truth, guess, **counts)),
                "f1": float(metrics.f1_score(truth, guess, average=average, **counts)),
                "matthews": float(metrics.matthews_corrcoef(truth, guess, **counts)),
            }

    def decode(self, scored: Scored) -> Iterator[dict[str, Any]]:
        for _, (logits,) in scored:
            odds = np.exp(logits - logits.max(), dtype=np.float64)
            yield {
                "prediction": self.classes[logits.argmax()],
                "probabilities": dict(zip(self.classes, (odds / odds.sum()).tolist(), strict=True)),
            }

    def _class_weights(self, found: LabelSurvey) -> list[float] | None:
        asked = self.config.task.class_weights
        if asked == ("balanced",):
            counts = dict(zip(found.match(self.classes), found.counts, strict=True))
            even = sum(found.counts) / len(counts)
            return [even / counts.get(index, even) for index in range(self.outputs)]
        try:
            weights = [float(weight) for weight in asked]
        except ValueError:
            weights = [math.nan]
        if asked and (len(weights) != self.outputs or not all(0 < w < math.inf for w in weights)):
            raise UsageError(
                f"--class_weights must be `balanced`, or {self.outputs} numbers above 0, for the "
                f"classes {labelling.describe(self.classes)}."
            )
        return weights or None


TASK = Classification
