"""Any number of classes for each text, or pair of texts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tpukit.data import labels as labelling
from tpukit.data.chunk import Chunk
from tpukit.data.labels import LabelSurvey
from tpukit.data.manifest import Manifest
from tpukit.data.shards import Examples
from tpukit.models import heads
from tpukit.tasks.base import Scored, TaskWithClasses, f1_score, first_tokens
from tpukit.tasks.findings import NOTHING, Findings, Mistake

if TYPE_CHECKING:
    import tensorflow as tf

    from tpukit.data.packing import Batch
    from tpukit.data.pipeline import Features, Targets


class Multilabel(TaskWithClasses):
    head_class = heads.MultiLabel
    metric_names = ("accuracy", "f1")
    label_form = "set"

    def survey(self, chunks: Iterable[Chunk]) -> LabelSurvey:
        return self.surveyed(labelling.survey(chunks, several=True))

    def encode(
        self, chunks: Iterable[Chunk], labels: LabelSurvey | None, counts: Counter[str]
    ) -> Iterator[Examples]:
        ids = labelling.LabelIds(labels) if labels else {}
        for chunk, examples in self.tokenized(chunks, counts):
            if chunk.labels is not None:
                examples["labels"] = [sorted({ids[each] for each in row}) for row in chunk.labels]
            yield examples

    def targets(self, manifest: Manifest) -> Targets:
        import tensorflow as tf

        table = self.lookup_table(manifest).astype(np.int64)

        def targets(features: Features, seed: tf.Tensor) -> Batch:
            marks = tf.zeros([features["input_ids"].nrows(), self.head.outputs])
            if "labels" in features:
                labels = features["labels"]
                places = tf.stack([labels.value_rowids(), tf.gather(table, labels.values)], 1)
                marks = tf.tensor_scatter_nd_update(marks, places, tf.ones(tf.shape(places)[:1]))
            return first_tokens(features, marks)

        return targets

    def metrics(self, scored: Scored, manifest: Manifest) -> dict[str, Any]:
        """`accuracy` counts the examples with every class right, and `f1` is micro-averaged."""
        table, tally = self.lookup_table(manifest), Counter[str]()
        truths: set[frozenset[int]] = set()
        guesses: set[frozenset[int]] = set()
        findings = Findings("class", self.classes)
        for index, (record, (logits,)) in enumerate(scored):
            truth, guess = {table[i] for i in record["labels"]}, set(np.flatnonzero(logits > 0))
            tally.update(examples=1, exact=truth == guess)
            tally.update(right=len(truth & guess), true=len(truth), guessed=len(guess))
            named = [[self.classes[each] for each in sorted(side)] for side in (truth, guess)]
            findings.add_sets(*named)
            if truth != guess:
                severity = float(np.abs(logits[list(truth ^ guess)]).sum())
                true, guessed = (", ".join(side) or NOTHING for side in named)
                findings.add_mistake(Mistake(index, severity, true, guessed))
            for distinct, classes in ((truths, truth), (guesses, guess)):
                if len(distinct) < 2:
                    distinct.add(frozenset(classes))
        scores: dict[str, Any] = {
            "examples": tally["examples"],
            "findings": findings,
            "accuracy": tally["exact"] / tally["examples"],
            "f1": f1_score(tally["right"], tally["true"], tally["guessed"]),
        }
        if len(guesses) < len(truths):
            names = ", ".join(self.classes[index] for index in sorted(guesses.pop()))
            scores["sole_answer"] = f"the classes {names}" if names else "no class"
        return scores

    def decode(self, scored: Scored) -> Iterator[dict[str, Any]]:
        from scipy.special import expit

        for _, (logits,) in scored:
            yield {
                "prediction": [self.classes[index] for index in np.flatnonzero(logits > 0)],
                "probabilities": dict(zip(self.classes, expit(logits).tolist(), strict=True)),
            }


TASK = Multilabel
