"""One class for each text, or pair of texts."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tpukit import options
from tpukit.data import labels as labelling
from tpukit.data.chunk import Chunk
from tpukit.data.labels import LabelSurvey
from tpukit.data.manifest import Manifest
from tpukit.data.shards import Examples
from tpukit.errors import UsageError
from tpukit.models import heads, ops
from tpukit.models.heads.base import cross_entropy
from tpukit.models.ops import Tensor, Tensors
from tpukit.tasks.base import Scored, TaskWithClasses, first_tokens
from tpukit.tasks.findings import Findings, Mistake

if TYPE_CHECKING:
    import tensorflow as tf
    from typing_extensions import Self

    from tpukit.data.packing import Batch
    from tpukit.data.pipeline import Features, Targets


@dataclasses.dataclass(frozen=True)
class Classification(TaskWithClasses):
    head_class = heads.Classifier
    metric_names = ("accuracy", "f1", "matthews")

    class_weights: tuple[float, ...] = ()

    def survey(self, chunks: Iterable[Chunk]) -> LabelSurvey:
        return self.surveyed(labelling.survey(chunks, several=False))

    def encode(
        self, chunks: Iterable[Chunk], labels: LabelSurvey | None, counts: Counter[str]
    ) -> Iterator[Examples]:
        ids = labelling.LabelIds(labels) if labels else {}
        for chunk, examples in self.tokenized(chunks, counts):
            if chunk.labels is not None:
                examples["labels"] = [[ids[label]] for label in chunk.labels]
            yield examples

    def settled(self, train: Manifest | None) -> Self:
        task = super().settled(train)
        if train and train.labels:
            return dataclasses.replace(task, class_weights=task._class_weights(train.labels))
        return task

    @property
    def head(self) -> heads.Classifier:
        return heads.Classifier(self.spec, self.classes, self.class_weights)

    def targets(self, manifest: Manifest) -> Targets:
        import tensorflow as tf

        table = self.lookup_table(manifest)

        def targets(features: Features, seed: tf.Tensor) -> Batch:
            if "labels" in features:
                return first_tokens(features, tf.gather(table, features["labels"].values))
            return first_tokens(features, tf.zeros([features["input_ids"].nrows()], tf.int32))

        return targets

    def output(self, logits: Tensor, rows: Tensors) -> Tensor:
        """To score, the likeliest class, its probability and the loss: there may be very many."""
        if self.predicting:
            return logits
        likeliest = ops.cast(ops.argmax(logits, -1), "float32")
        likeliest += 0 * ops.sum(logits, -1)  # NaN if any logit is
        probability = ops.max(ops.softmax(logits), -1)
        return ops.stack([likeliest, probability, cross_entropy(logits, rows["labels"])], -1)

    def metrics(self, scored: Scored, manifest: Manifest) -> dict[str, Any]:
        """`f1` is that of class 1 where there are two, or else the mean over those that occur.

        `matthews` is Gorodkin's (2004). None of them needs the square matrix of confusions.
        """
        table, findings = self.lookup_table(manifest), Findings("class", self.classes)
        true, guessed, right = np.zeros((3, len(self.classes)))
        for index, (record, output) in enumerate(scored):
            likeliest, probability, loss = output.ravel().tolist()
            truth, guess = table[record["labels"][0]], int(likeliest)
            true[truth] += 1
            guessed[guess] += 1
            right[truth] += truth == guess
            names = self.classes[truth], self.classes[guess]
            findings.add_class(*names)
            if truth != guess:
                findings.add_mistake(Mistake(index, loss, *names, probability))
        total = true.sum()
        f1 = 2 * right / np.maximum(true + guessed, 1)
        spread = math.sqrt((total**2 - true @ true) * (total**2 - guessed @ guessed))
        scores: dict[str, Any] = {
            "examples": int(total),
            "findings": findings,
            "accuracy": float(right.sum() / total),
            "f1": float(f1[1] if len(self.classes) == 2 else f1[true + guessed > 0].mean()),
            "matthews": float((right.sum() * total - true @ guessed) / spread) if spread else 0.0,
        }
        if np.count_nonzero(guessed) == 1 < np.count_nonzero(true):
            scores["sole_answer"] = f"the class {self.classes[guessed.argmax()]}"
        return scores

    def decode(self, scored: Scored) -> Iterator[dict[str, Any]]:
        for _, (logits,) in scored:
            odds = np.exp(logits - logits.max(), dtype=np.float64)
            yield {
                "prediction": self.classes[logits.argmax()],
                "probabilities": dict(zip(self.classes, (odds / odds.sum()).tolist(), strict=True)),
            }

    def _class_weights(self, found: LabelSurvey) -> tuple[float, ...]:
        asked = self.config.task.class_weights
        if asked == ("balanced",):
            counts: Counter[int | None] = Counter()
            for index, number in zip(self.match(found), found.counts, strict=True):
                counts[index] += number
            even = sum(found.counts) / len(counts)
            return tuple(even / counts.get(index, even) for index in range(len(self.classes)))
        if len(asked) in (0, len(self.classes)):
            with contextlib.suppress(ValueError):
                return tuple(map(options.positive, asked))
        raise UsageError(
            f"--class_weights must be `balanced`, or {len(self.classes)} numbers above 0, for "
            f"the classes {labelling.describe(self.classes)}."
        )


TASK = Classification
