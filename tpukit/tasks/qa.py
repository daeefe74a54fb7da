"""Extractive question answering: the answer is a span of the context, or there is none."""

from __future__ import annotations

import bisect
import itertools
import json
import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tpukit.console import say
from tpukit.data.chunk import Chunk
from tpukit.data.labels import LabelSurvey
from tpukit.data.manifest import Manifest
from tpukit.data.shards import Examples
from tpukit.errors import UsageError
from tpukit.models.spec import SPAN
from tpukit.tasks import windows
from tpukit.tasks.base import Scored, Task, f1_score

if TYPE_CHECKING:
    import tensorflow as tf

    from tpukit.data.packing import Batch
    from tpukit.data.pipeline import Features, Targets

MAX_QUESTION_TOKENS = 64
MAX_ANSWER_TOKENS = 30
_FIELDS = ("input_ids", "token_type_ids", "labels", "input", "offsets", "question")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class QuestionAnswering(Task):
    """A window that does not hold the whole answer is labelled with its first token."""

    name = "qa"
    head = SPAN
    metric_names = ("exact_match", "f1")
    label_form = "answers"
    needs_order = True
    kinds = Task.kinds | {"input": "int64", "offsets": "string", "question": "string"}
    outputs = 2
    may_abstain = False

    @property
    def settings(self) -> dict[str, Any]:
        return {**super().settings, "doc_stride": self.config.task.doc_stride}

    def encode(
        self, chunks: Iterable[Chunk], labels: LabelSurvey | None, counts: Counter[str]
    ) -> Iterator[Examples]:
        numbers = itertools.count()
        for chunk in chunks:
            if len(chunk.texts) != 2:
                raise UsageError(f"{chunk.source} must hold questions and contexts as text.")
            questions = [question.lstrip() for question in chunk.texts[0]]
            pairs = list(zip(questions, chunk.texts[1], strict=True))
            rows = []
            for index, encoding in enumerate(self.tokenizing.backend.encode_batch(pairs)):
                answers = chunk.labels[index] if chunk.labels else ()
                counts["unanswerable"] += chunk.labels is not None and not answers
                about = {
                    "id": chunk.ids[index] if chunk.ids else None,
                    "context": pairs[index][1],
                    "answers": [text for _, text in answers],
                }
                number, note = [next(numbers)], [json.dumps(about).encode()]
                for *window, offsets in self._windows(encoding, answers, counts):
                    rows.append((*window, number, [offsets.tobytes()], note))
                    note = []
            examples = dict(zip(_FIELDS, zip(*rows, strict=True), strict=True))
            if chunk.labels is None:
                del examples["labels"]
            yield examples

    def _windows(
        self, encoding: Any, answers: Sequence[tuple[int, str]], counts: Counter[str]
    ) -> Iterator[tuple[Any, ...]]:
        """Each window's ids, types, answer positions, and characters (-1 outside the context)."""
        parts, limit = encoding.sequence_ids, self.tokenizing.max_length
        question = [i for i, part in enumerate(parts) if part == 0]
        context = [i for i, part in enumerate(parts) if part == 1]
        cut = set(question[min(MAX_QUESTION_TOKENS, (limit - parts.count(None)) // 2) :])
        counts["truncated"] += bool(cut)
        frame = [i for i, part in enumerate(parts) if part != 1 and i not in cut]
        inside = bisect.bisect(frame, context[0]) if context else len(frame) - 1
        offsets = np.full((len(parts), 2), -1, "<i4")
        offsets[context] = np.array(encoding.offsets)[context]

        first = last = -1
        if answers:
            start, text = answers[0]
            start += len(text) - len(text.lstrip())
            first = int(np.searchsorted(offsets[context, 1], start, side="right"))
            last = int(np.searchsorted(offsets[context, 0], start + len(text.strip()))) - 1

        ids, types, room = encoding.ids, self.tokenizing.types(encoding), limit - len(frame)
        overlap = windows.overlap_for(room, self.config.task.doc_stride)
        for span in windows.windows(len(context), room, overlap):
            kept = [*frame[:inside], *context[span.start : span.stop], *frame[inside:]]
            holds = first in span and last in span and first <= last
            label = [inside + each - span.start if holds else 0 for each in (first, last)]
            yield [ids[i] for i in kept], [types[i] for i in kept], label, offsets[kept]

    def settle(self, train: Manifest | None) -> None:
        trained_so = bool(self.keep_head and self.spec.config.get("may_abstain"))
        trained_so = bool(train.counts.get("unanswerable")) if train else trained_so
        self.may_abstain = trained_so or self.config.task.may_abstain

    def head_config(self) -> dict[str, Any]:
        names = {"id2label": {0: "start", 1: "end"}, "label2id": {"start": 0, "end": 1}}
        return {**super().head_config(), **names, "may_abstain": self.may_abstain}

    def targets(self, manifest: Manifest) -> Targets:
        import tensorflow as tf

        from tpukit.data.packing import Batch

        def targets(features: Features, seed: tf.Tensor) -> Batch:
            ids = features["input_ids"]
            positions = tf.ragged.range(ids.row_lengths())
            spans = features["labels"].values if "labels" in features else tf.zeros(2 * ids.nrows())
            spans = tf.gather(tf.reshape(tf.cast(spans, tf.int64), [-1, 2]), ids.value_rowids())
            marks = tf.cast(positions.values[:, None] == spans, tf.float32)
            return Batch(ids, features["token_type_ids"], positions, marks)

        return targets

    def loss(self, logits: tf.Tensor, rows: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, Any]:
        """Each marked token's share of a softmax over its own example. Start and end weigh half."""
        import tensorflow as tf

        examples, marks = rows["slot_examples"], rows["labels"]
        same = tf.equal(examples[:, None, :, None], examples[:, None, None, :])
        rivals = tf.transpose(logits, [0, 2, 1])[:, :, None, :] + tf.where(same, 0.0, -1e9)
        surprise = tf.transpose(tf.reduce_logsumexp(rivals, -1), [0, 2, 1]) - logits
        weights = tf.reduce_sum(marks, -1)
        return tf.reduce_sum(marks * surprise, -1) / tf.maximum(weights, 1.0), weights / 2

    def metrics(self, scored: Scored, manifest: Manifest) -> dict[str, float]:
        """As SQuAD's own script computes them: the best match with any of the true answers."""
        if manifest.counts.get("unanswerable") and not self.may_abstain:
            say("Some questions have no answer. To let the model say so, add --may_abstain.")
        questions, exact, f1 = 0, 0.0, 0.0
        for group in windows.by_input(scored):
            about = json.loads(group[0][0]["question"][0])
            guess = _words(_best_span(group, about["context"], self.may_abstain)["prediction"])
            truths = list(filter(None, map(_words, about["answers"]))) or [[]]
            questions += 1
            exact += guess in truths
            f1 += max(_overlap(guess, truth) for truth in truths)
        return {"examples": questions, "exact_match": exact / questions, "f1": f1 / questions}

    def decode(self, scored: Scored) -> Iterator[dict[str, Any]]:
        for group in windows.by_input(scored):
            about = json.loads(group[0][0]["question"][0])
            named = {} if about["id"] is None else {"id": about["id"]}
            yield {**named, **_best_span(group, about["context"], self.may_abstain)}


def _best_span(group: list[windows.Window], context: str, may_abstain: bool) -> dict[str, Any]:
    """The span with the highest start and end logits, as text and as characters of `context`."""
    best, start, end = -np.inf, 0, 0
    if may_abstain:  # as sure as the window that is surest that there is an answer
        best = min(logits[0].sum() for _, logits in group)
    for record, logits in group:
        offsets = np.frombuffer(record["offsets"][0], "<i4").reshape(-1, 2)
        starts, ends = np.where(offsets[:, :1] >= 0, logits, -np.inf).T
        ends = np.pad(ends, (0, MAX_ANSWER_TOKENS - 1), constant_values=-np.inf)
        scores = starts[:, None] + np.lib.stride_tricks.sliding_window_view(ends, MAX_ANSWER_TOKENS)
        first, more = np.unravel_index(scores.argmax(), scores.shape)
        if scores[first, more] > best:
            best, start, end = scores[first, more], offsets[first, 0], offsets[first + more, 1]
    start += len(context[start:end]) - len(context[start:end].lstrip())
    return {"prediction": context[start:end], "start": int(start), "end": int(end)}


def _words(answer: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _overlap(guess: list[str], truth: list[str]) -> float:
    if not guess or not truth:
        return float(guess == truth)
    return f1_score((Counter(guess) & Counter(truth)).total(), len(truth), len(guess))


TASK = QuestionAnswering
