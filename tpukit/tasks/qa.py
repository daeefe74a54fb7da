"""Extractive question answering: the answer is a span of the context, or there is none."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import regex

from tpukit.console import count, say
from tpukit.data import characters, pieces
from tpukit.data.chunk import Chunk, Fault
from tpukit.data.labels import LabelSurvey
from tpukit.data.manifest import Manifest, Records
from tpukit.data.shards import Examples
from tpukit.errors import UsageError
from tpukit.models import heads
from tpukit.tasks import windows
from tpukit.tasks.base import Scored, Task, f1_score
from tpukit.tasks.findings import NOTHING, Findings, Mistake

if TYPE_CHECKING:
    import tensorflow as tf
    from typing_extensions import Self

    from tpukit.data.packing import Batch
    from tpukit.data.pipeline import Features, Targets

MAX_QUESTION_TOKENS = 64
USUAL_ANSWER_TOKENS = 30  # the limit of BERT's own script, which longer training answers raise
_FIELDS = ("input_ids", "token_type_ids", "labels", "input", "offsets", "question")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_WIDE_PUNCTUATION = r"(?=\p{P})[\p{ea=W}\p{ea=F}]"


class _Pair(NamedTuple):
    """Tokens, as rows of id, type, first character and end. Only the context has characters."""

    before: np.ndarray
    context: np.ndarray
    after: np.ndarray


@dataclasses.dataclass(frozen=True)
class QuestionAnswering(Task):
    """A window that does not hold the whole answer is labelled with its first token.

    If no answer is at its offset, the label is -1: the question has scores, but no loss.
    """

    head_class = heads.Span
    metric_names = ("exact_match", "f1")
    label_form = "answers"
    needs_order = True
    chooses_length = True
    kinds = Task.kinds | {"input": "int64", "offsets": "string", "question": "string"}

    may_abstain: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        return {**super().settings, "doc_stride": self.config.task.doc_stride}

    def faults(self, chunk: Chunk) -> Iterator[Fault]:
        yield from super().faults(chunk)
        for index, answers in enumerate(chunk.labels or ()):
            context = chunk.texts[1][index]
            if answers and _located(answers, context) is None:
                start, text = answers[0]
                there = context[start : start + len(text)] if start >= 0 else ""
                reason = f"the context has {there[:80]!r} at character {start}, not {text[:80]!r}"
                yield Fault(index, reason, "misplaced")

    def encode(
        self, chunks: Iterable[Chunk], labels: LabelSurvey | None, counts: Counter[str]
    ) -> Iterator[Examples]:
        numbers = itertools.count()
        for chunk in chunks:
            if len(chunk.texts) != 2:
                raise UsageError(f"{chunk.source} must hold questions and contexts as text.")
            questions = self.tokenizing.heads([each.lstrip() for each in chunk.texts[0]], set())
            contexts = list(map(pieces.cut, chunk.texts[1]))
            pairs = [[(q, piece) for piece in c] for q, c in zip(questions, contexts, strict=True)]
            encodings = pieces.encode(self.tokenizing.backend.encode_batch, pairs)
            rows = []
            for index, (context, encoded) in enumerate(zip(chunk.texts[1], encodings, strict=True)):
                answers = chunk.labels[index] if chunk.labels else ()
                counts["unanswerable"] += chunk.labels is not None and not answers
                about = {
                    "id": chunk.ids[index] if chunk.ids else None,
                    "context": context,
                    "answers": [text for _, text in answers],
                }
                number, note = [next(numbers)], [json.dumps(about).encode()]
                pair = self._pair(contexts[index], encoded, counts)
                span = _located(answers, context)
                for ids, types, label, offsets in self._windows(pair, span, counts):
                    label = [-1, -1] if answers and span is None else label
                    rows.append((ids, types, label, number, [offsets.tobytes()], note))
                    note = []
            examples = dict(zip(_FIELDS, zip(*rows, strict=True), strict=True))
            if chunk.labels is None:
                del examples["labels"]
            yield examples

    def _pair(self, context: list[str], encodings: Iterable[Any], counts: Counter[str]) -> _Pair:
        """Joins the encodings of a question with each piece of its context, and cuts it short."""
        tables, start = [], 0
        for piece, encoding in zip(context, encodings, strict=True):
            parts = np.array(encoding.sequence_ids, float)  # NaN for a special token
            table = np.column_stack(
                [encoding.ids, self.tokenizing.types(encoding), encoding.offsets]
            )
            tables.append((table[parts == 1] + [0, 0, start, start]).astype("<i4"))
            start += len(piece)
        room = self.window_length - int(np.isnan(parts).sum())
        cut = np.flatnonzero(parts == 0)[min(MAX_QUESTION_TOKENS, room // 2) :]
        counts["truncated"] += bool(cut.size)
        frame = np.setdiff1d(np.flatnonzero(parts != 1), cut, assume_unique=True)
        table[:, 2:] = -1
        before, after = np.split(table[frame], [len(frame) - len(self.tokenizing.frame[1])])
        return _Pair(before, np.concatenate(tables), after)

    def _windows(
        self, pair: _Pair, answer: tuple[int, int] | None, counts: Counter[str]
    ) -> Iterator[tuple[list[int], list[int], list[int], np.ndarray]]:
        """Each window's ids, types, answer positions, and characters."""
        before, context, after = pair
        first = last = -1
        if answer:
            first = int(np.searchsorted(context[:, 3], answer[0], side="right"))
            last = int(np.searchsorted(context[:, 2], answer[1])) - 1
        room = self.window_length - len(before) - len(after)
        overlap = windows.overlap_for(room, self.config.task.doc_stride)
        is_held = False
        for span in windows.windows(len(context), room, overlap):
            table = np.concatenate([before, context[span.start : span.stop], after], dtype="<i4")
            holds = first in span and last in span and first <= last
            is_held |= holds
            label = [len(before) + each - span.start if holds else 0 for each in (first, last)]
            yield table[:, 0].tolist(), table[:, 1].tolist(), label, table[:, 2:]
        if 0 <= first <= last and not is_held:
            counts["straddling"] += 1

    def settled(self, train: Manifest | None) -> Self:
        trained_so = bool(self.keep_head and self.spec.config.get("may_abstain"))
        trained_so = bool(train.counts.get("unanswerable")) if train else trained_so
        if train and (straddling := train.counts.get("straddling")):
            say(
                f"Warning    No one window holds {count(straddling, 'answer')} of the training "
                "data, so the model cannot learn them. Raise --doc_stride or --max_seq_length."
            )
        return dataclasses.replace(self, may_abstain=trained_so or self.config.task.may_abstain)

    def study(self, train: Records) -> dict[str, Any]:
        longest = max(record["labels"][1] - record["labels"][0] + 1 for record in train)
        return {"longest_answer": longest}

    @property
    def max_answer_length(self) -> int:
        own = self.keep_head and self.spec.config.get("max_answer_length")
        learnt = max(own or USUAL_ANSWER_TOKENS, self.studied.get("longest_answer", 0))
        return self.config.task.max_answer_length or learnt

    def head_config(self) -> dict[str, Any]:
        answers = {"may_abstain": self.may_abstain, "max_answer_length": self.max_answer_length}
        return {**super().head_config(), **answers}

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

    def metrics(self, scored: Scored, manifest: Manifest) -> dict[str, Any]:
        """As SQuAD's own script computes them: the best match with any of the true answers."""
        if manifest.counts.get("unanswerable") and not self.may_abstain:
            say("Some questions have no answer. To let the model say so, add --may_abstain.")
        questions, exact, f1, findings = 0, 0.0, 0.0, Findings()
        for group in windows.by_input(scored):
            about = json.loads(group[0][0]["question"][0])
            span = self._best_span(group, about["context"])
            guess = _words(span["prediction"])
            truths = list(filter(None, map(_words, about["answers"]))) or [[]]
            overlap = max(_overlap(guess, truth) for truth in truths)
            if guess not in truths:
                findings.add_mistake(_mistake(questions, overlap, about["answers"], span))
            questions += 1
            exact += guess in truths
            f1 += overlap
        scores = {"exact_match": exact / questions, "f1": f1 / questions}
        return {"examples": questions, **scores, "findings": findings}

    def decode(self, scored: Scored) -> Iterator[dict[str, Any]]:
        for group in windows.by_input(scored):
            about = json.loads(group[0][0]["question"][0])
            named = {} if about["id"] is None else {"id": about["id"]}
            yield {**named, **self._best_span(group, about["context"])}

    def _best_span(self, group: list[windows.Window], context: str) -> dict[str, Any]:
        """The span with the highest start and end logits, as text and as characters."""
        best, start, end = -np.inf, 0, 0
        if self.may_abstain:  # as sure as the window that is surest that there is an answer
            best = min(logits[0].sum() for _, logits in group)
        for record, logits in group:
            offsets = np.frombuffer(record["offsets"][0], "<i4").reshape(-1, 2)
            starts, ends = np.where(offsets[:, :1] >= 0, logits, -np.inf).T
            longest = min(self.max_answer_length, len(ends))
            ends = np.pad(ends, (0, longest - 1), constant_values=-np.inf)
            scores = starts[:, None] + np.lib.stride_tricks.sliding_window_view(ends, longest)
            first, more = np.unravel_index(scores.argmax(), scores.shape)
            if scores[first, more] > best:
                best, start, end = scores[first, more], offsets[first, 0], offsets[first + more, 1]
        ((start, end),) = characters.whole(context, np.array([[start, end]])).tolist()
        start, end = _stripped(start, context[start:end])
        return {"prediction": context[start:end], "start": start, "end": end}


def _mistake(index: int, overlap: float, answers: list[str], span: dict[str, Any]) -> Mistake:
    truth = f"an answer of {count(len(answers[0]), 'character')}" if answers else NOTHING
    guess = f"characters {span['start']} to {span['end']}" if span["prediction"] else NOTHING
    quoted = " | ".join(dict.fromkeys(answers)) or NOTHING, span["prediction"] or NOTHING
    return Mistake(index, 1 - overlap, truth, guess, quoted=quoted)


def _located(answers: Sequence[tuple[int, str]], context: str) -> tuple[int, int] | None:
    """The characters of the first answer that is where it says it is."""
    for start, text in answers:
        if start >= 0 and context.startswith(text, start):
            return _stripped(start, text)
    return None


def _stripped(start: int, text: str) -> tuple[int, int]:
    start += len(text) - len(text.lstrip())
    return start, start + len(text.strip())


def _words(answer: str) -> list[str]:
    """As SQuAD's script has them; in a script without spaces, characters, as MLQA's has."""
    answer = answer.lower().translate(_NO_PUNCTUATION)
    if not answer.isascii():
        marks = r"\p{P}" if characters.has_unspaced(answer) else _WIDE_PUNCTUATION
        answer = regex.sub(marks, "", answer)
    return characters.split(re.sub(r"\b(a|an|the)\b", " ", answer))


def _overlap(guess: list[str], truth: list[str]) -> float:
    if not guess or not truth:
        return float(guess == truth)
    return f1_score((Counter(guess) & Counter(truth)).total(), len(truth), len(guess))


TASK = QuestionAnswering
