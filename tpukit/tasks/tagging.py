"""One tag for each word, read from the word's first token."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tpukit.console import say
from tpukit.data import labels as labelling
from tpukit.data.chunk import Chunk
from tpukit.data.labels import LabelSurvey
from tpukit.data.manifest import Manifest
from tpukit.data.shards import Examples
from tpukit.errors import UsageError
from tpukit.models import heads
from tpukit.models.heads.token import UNKNOWN_TAG
from tpukit.models.spec import IGNORED
from tpukit.tasks import sentences, windows
from tpukit.tasks.base import Scored, TaskWithClasses, f1_score
from tpukit.tasks.entities import Entity, Scheme
from tpukit.tasks.findings import Findings

if TYPE_CHECKING:
    import tensorflow as tf
    from typing_extensions import Self

    from tpukit.data.packing import Batch
    from tpukit.data.pipeline import Features, Targets

_FIELDS = ("input_ids", "token_type_ids", "positions", "labels", "input", "words", "text")


class Tagging(TaskWithClasses):
    head_class = heads.Tagger
    metric_names = ("accuracy", "f1", "precision", "recall")
    label_form = "tags"
    needs_order = True
    chooses_length = True
    kinds = TaskWithClasses.kinds | {"input": "int64", "words": "string", "text": "string"}

    @property
    def settings(self) -> dict[str, Any]:
        return {**super().settings, "doc_stride": self.config.task.doc_stride}

    def survey(self, chunks: Iterable[Chunk]) -> LabelSurvey:
        return self.surveyed(labelling.survey(chunks, several=True, skip=[str(IGNORED)]))

    def encode(
        self, chunks: Iterable[Chunk], labels: LabelSurvey | None, counts: Counter[str]
    ) -> Iterator[Examples]:
        ids = labelling.LabelIds(labels) if labels else {}
        numbers = itertools.count()
        for chunk in chunks:
            rows = []
            for index, sentence in enumerate(sentences.encode(chunk, self.tokenizing)):
                starts, tags = sentence.starts, []
                if chunk.labels:
                    given = ((at, ids[chunk.labels[index][i]]) for i, at in starts.items())
                    scored = {at: tag for at, tag in given if tag is not None}
                    positions, tags = list(scored), list(scored.values())
                else:
                    positions = list(starts.values())
                number, note = [next(numbers)], [json.dumps(sentence.words).encode()]
                text = [] if sentence.text is None else [sentence.text.encode()]
                for *row, which in self._windows(sentence, positions):
                    rows.append((*row, tags[which], number, note, text))
                    note, text = [], []
            examples = dict(zip(_FIELDS, zip(*rows, strict=True), strict=True))
            if chunk.labels is None:
                del examples["labels"]
            if not self.predicting:
                del examples["text"]
            yield examples

    def _windows(
        self, sentence: sentences.Sentence, starts: list[int]
    ) -> Iterator[tuple[list[int], list[int], list[int], slice]]:
        """Each window's ids, types and scored positions, and which of `starts` those are.

        A word is scored once, in the window where it lies furthest from an edge.
        """
        ids, types, (first, end) = sentence.ids, sentence.types, sentence.body
        if len(ids) <= self.window_length:
            yield ids, types, starts, slice(None)
            return
        room = self.window_length - (len(ids) - (end - first))
        overlap = windows.overlap_for(room, self.config.task.doc_stride)
        spans = windows.windows(end - first, room, overlap)
        borders = [0, *(first + span.start + overlap // 2 for span in spans[1:]), len(ids)]
        cuts = np.searchsorted(starts, borders).tolist()
        for span, cut in zip(spans, itertools.pairwise(cuts), strict=True):
            kept = [*range(first), *(first + i for i in span), *range(end, len(ids))]
            positions = [start - span.start for start in starts[slice(*cut)]]
            yield [ids[i] for i in kept], [types[i] for i in kept], positions, slice(*cut)

    def settled(self, train: Manifest | None) -> Self:
        task = super().settled(train)
        if task._scheme is None and (train or task.keep_head):
            problem = "The tags follow no scheme that tpukit knows, so entities are not scored."
            if labelling.are_unnamed(task.classes):
                problem = "Numbered tags give no entities to score. Name them: --labels=O,B-PER,..."
            if self.config.output.best_metric not in (None, "loss", "accuracy"):
                raise UsageError(f"{problem} Until then, use --metric_for_best_model=accuracy.")
            say(problem)
        return task

    @property
    def _scheme(self) -> Scheme | None:
        return None if labelling.are_unnamed(self.classes) else Scheme.of(self.classes)

    def _truths(self, manifest: Manifest) -> dict[int, tuple[int, str]]:
        """The class and the name of each id in the records. A test set may have tags of its own."""
        found = manifest.labels
        if found is None:
            return {}
        classes = self.match(found)
        if all(each is None for each in classes):
            self.lookup_table(manifest)  # refuses data that shares no tag with the model
        return {
            stored: (UNKNOWN_TAG, name) if known is None else (known, self.classes[known])
            for stored, name, known in zip(found.stored_ids, found.names, classes, strict=True)
        }

    def targets(self, manifest: Manifest) -> Targets:
        import tensorflow as tf

        from tpukit.data.packing import Batch

        truths = self._truths(manifest)
        table = np.zeros(max(truths, default=0) + 1, np.int32)
        table[list(truths)] = [known for known, _ in truths.values()]

        def targets(features: Features, seed: tf.Tensor) -> Batch:
            positions = features["positions"]
            stored = features["labels"].values if "labels" in features else 0 * positions.values
            labels = tf.gather(table, stored)
            return Batch(features["input_ids"], features["token_type_ids"], positions, labels)

        return targets

    def metrics(self, scored: Scored, manifest: Manifest) -> dict[str, Any]:
        """`accuracy` is by word. The others count whole entities, so they need a known scheme."""
        truths, scheme, tally = self._truths(manifest), self._scheme, Counter[str]()
        if unknown := [name for known, name in truths.values() if known == UNKNOWN_TAG]:
            say(f"The model lacks these tags, so they count as misses: {', '.join(unknown[:20])}")
        true_tags, guessed_tags = set(), set()
        findings = Findings("entity type" if scheme else "tag")
        for index, sentence in enumerate(windows.by_input(scored)):
            truth = [truths[i][1] for record, _ in sentence for i in record["labels"]]
            guess = self._tags(sentence)
            true_tags.update(truth)
            guessed_tags.update(guess)
            tally.update(examples=1, words=len(truth), same=sum(map(str.__eq__, truth, guess)))
            true, guessed = (
                scheme.entities(tags) if scheme else {(tag, at, at) for at, tag in enumerate(tags)}
                for tags in (truth, guess)
            )
            tally.update(right=len(true & guessed), true=len(true), guessed=len(guessed))
            words = json.loads(sentence[0][0]["words"][0]) or ()
            findings.add_entities(index, true, guessed, words if len(words) == len(truth) else None)
        scores: dict[str, Any] = {"examples": tally["examples"], "findings": findings}
        scores["accuracy"] = tally["same"] / max(tally["words"], 1)
        if len(guessed_tags) == 1 < len(true_tags):
            scores["sole_answer"] = f"the tag {guessed_tags.pop()}"
        if scheme is None:
            return scores
        return {
            **scores,
            "f1": f1_score(tally["right"], tally["true"], tally["guessed"]),
            "precision": tally["right"] / max(tally["guessed"], 1),
            "recall": tally["right"] / max(tally["true"], 1),
        }

    def decode(self, scored: Scored) -> Iterator[dict[str, Any]]:
        scheme = self._scheme
        for sentence in windows.by_input(scored):
            record, tags = sentence[0][0], self._tags(sentence)
            answer: dict[str, Any] = {"prediction": tags}
            if (words := json.loads(record["words"][0])) is not None:
                answer["words"] = words
                if scheme:
                    raw = record["text"][0].decode() if record.get("text") else None
                    answer["entities"] = _described(scheme.entities(tags), sentence, words, raw)
            yield answer

    def _tags(self, sentence: list[windows.Window]) -> list[str]:
        return [self.classes[index] for _, logits in sentence for index in logits.argmax(-1)]


def _described(
    entities: set[Entity], sentence: list[windows.Window], words: list[str], raw: str | None
) -> list[dict[str, Any]]:
    """In order. A score is the mean probability of an entity's tags, as in transformers."""
    if not entities:
        return []
    logits = np.concatenate([logits for _, logits in sentence], dtype=np.float64)
    chances = 1 / np.exp(logits - logits.max(-1, keepdims=True)).sum(-1)
    text, spans = sentences.located(words, raw)
    found = []
    for kind, first, last in sorted(entities, key=lambda entity: entity[1]):
        start, end, score = spans[first][0], spans[last][1], float(chances[first : last + 1].mean())
        found.append(
            {"text": text[start:end], "type": kind, "start": start, "end": end, "score": score}
        )
    return found


TASK = Tagging
