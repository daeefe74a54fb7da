"""One number for each text, or pair of texts."""

from __future__ import annotations

import array
import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tpukit.console import say
from tpukit.data.chunk import Chunk, Fault
from tpukit.data.labels import LabelSurvey
from tpukit.data.manifest import Manifest, Records
from tpukit.data.shards import Examples
from tpukit.models import heads
from tpukit.models.heads.scale import CONFIG_KEY, TargetScale
from tpukit.tasks.base import Scored, Task, first_tokens
from tpukit.tasks.correlation import correlations
from tpukit.tasks.findings import Findings, Mistake

if TYPE_CHECKING:
    import tensorflow as tf
    from typing_extensions import Self

    from tpukit.data.packing import Batch
    from tpukit.data.pipeline import Features, Targets

_LARGEST = 1e15  # so that a squared error is still a float32
_FLAT = 0.02  # answers that spread less than this share of the labels' spread are one number


class Regression(Task):
    head_class = heads.Regressor
    metric_names = ("pearson", "spearman", "rmse", "mae")
    label_form = "number"
    kinds = Task.kinds | {"labels": "float32"}

    def faults(self, chunk: Chunk) -> Iterable[Fault]:
        yield from super().faults(chunk)
        for index, label in enumerate(chunk.labels or ()):
            if abs(label) >= _LARGEST:
                yield Fault(index, f"the label {label:g} is over the limit of {_LARGEST:g}")

    def encode(
        self, chunks: Iterable[Chunk], labels: LabelSurvey | None, counts: Counter[str]
    ) -> Iterator[Examples]:
        for chunk, examples in self.tokenized(chunks, counts):
            if chunk.labels is not None:
                examples["labels"] = [[label] for label in chunk.labels]
            yield examples

    def study(self, train: Records) -> dict[str, Any]:
        """A trained head keeps its units, and so its answers, unless the labels are far off."""
        scale = TargetScale.of_targets(np.array([label for (label,) in train.sampled_labels()]))
        if self.keep_head:
            if TargetScale.of_config(self.spec.config).reaches(scale):
                return {}
            units = f"their mean, {scale.offset:.4g}, and their spread, {scale.unit:.4g}"
            say(
                "The labels are on another scale than the model's answers, so its head is moved "
                f"to {units}."
                if CONFIG_KEY in self.spec.config
                else "The model does not record the scale of its answers, so these labels get a "
                f"new head, fitted to {units}."
            )
        return scale.as_config()

    def having_studied(self, studied: Mapping[str, Any]) -> Self:
        keep_head = self.keep_head and (not studied or CONFIG_KEY in self.spec.config)
        return dataclasses.replace(self, studied=studied, keep_head=keep_head)

    @property
    def head(self) -> heads.Regressor:
        config = {**self.spec.config, **self.studied}
        return heads.Regressor(dataclasses.replace(self.spec, config=config))

    def targets(self, manifest: Manifest) -> Targets:
        import tensorflow as tf

        def targets(features: Features, seed: tf.Tensor) -> Batch:
            if "labels" in features:
                return first_tokens(features, features["labels"].values)
            return first_tokens(features, tf.zeros([features["input_ids"].nrows()]))

        return targets

    def metrics(self, scored: Scored, manifest: Manifest) -> dict[str, Any]:
        truth, guess = array.array("d"), array.array("d")
        findings = Findings()
        for index, (record, logits) in enumerate(scored):
            truth.append(true := record["labels"][0])
            guess.append(guessed := logits.item())
            if true != guessed:
                findings.add_mistake(
                    Mistake(index, abs(guessed - true), f"{true:g}", f"{guessed:g}")
                )
        scores: dict[str, Any] = {"examples": len(truth), **correlations(truth, guess)}
        scores["findings"] = findings
        errors = np.subtract(guess, truth)
        scores.update(rmse=math.sqrt(np.square(errors).mean()), mae=float(np.abs(errors).mean()))
        if np.std(guess) < _FLAT * np.std(truth):
            scores["sole_answer"] = f"about {np.mean(guess):.4g}"
        return scores

    def decode(self, scored: Scored) -> Iterator[dict[str, Any]]:
        return ({"prediction": logits.item()} for _, logits in scored)


TASK = Regression
