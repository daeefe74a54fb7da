"""One tag for each word, read from the word's first token."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tpukit.console import say
from tpukit.data import labels as labelling
from tpukit.data.chunk import Chunk
from tpukit.data.labels import LabelSurvey
from tpukit.data.manifest import Manifest
from tpukit.data.shards import Examples
from tpukit.errors import UsageError
from tpukit.models.spec import IGNORED, TOKEN
from tpukit.tasks import windows
from tpukit.tasks.base import Scored, TaskWithClasses, cross_entropy, f1_score

if TYPE_CHECKING:
    import tensorflow as tf

    from tpukit.data.packing import Batch
    from tpukit.data.pipeline import Features, Targets

_FIELDS = ("input_ids", "token_type_ids", "positions", "labels", "input", "words")
_UNSCORED = str(IGNORED)


class Tagging(TaskWithClasses):
    name = "tagging"
    head = TOKEN
    metric_names = ("accuracy", "f1", "precision", "recall")
    label_form = "tags"
    needs_order = True
    kinds = TaskWithClasses.kinds | {"input": "int64", "words": "string"}

    @property
    def settings(self) -> dict[str, Any]:
        return {**super().settings, "doc_stride": self.config.task.doc_stride}

    def survey(self, chunks: Iterable[Chunk]) -> LabelSurvey:
        return labelling.survey(chunks, several=True, skip=[_UNSCORED])

    def encode(
        self, chunks: Iterable[Chunk], labels: LabelSurvey | None, counts: Counter[str]
    ) -> Iterator[Examples]:
        ids = labelling.LabelIds(labels) if labels else {}
        numbers = itertools.count()
        for chunk in chunks:
            rows = []
            sentences = self._split_words(chunk) if chunk.texts else self._already_split(chunk)
            for index, (tokens, types, starts, kept) in enumerate(sentences):
                tags = [ids[chunk.labels[index][i]] for i in kept] if chunk.labels else []
                words = chunk.texts[0][index] if chunk.texts else None
                number, note = [next(numbers)], [json.dumps(words).encode()]
                for window, positions, scored in self._windows(len(tokens), starts):
                    row = [tokens[i] for i in window], [types[i] for i in window], positions
                    rows.append((*row, tags[scored], number, note))
                    note = []
            examples = dict(zip(_FIELDS, zip(*rows, strict=True), strict=True))
            if chunk.labels is None:
                del examples["labels"]
            yield examples

    def _split_words(self, chunk: Chunk) -> Iterator[tuple[Any, ...]]:
        """Each sentence's tokens and types, where its words start, and which tags those have."""
        backend, sentences = self.tokenizing.backend, chunk.texts[0]
        space = " " * self.tokenizing.marks_spaces
        unknown = getattr(self.tokenizing.tokenizer, "unk_token", None) or "?"
        spaced = [[space + word for word in words] for words in sentences]
        encodings = backend.encode_batch(spaced, is_pretokenized=True)
        for index, (words, encoding) in enumerate(zip(spaced, encodings, strict=True)):
            if lost := set(range(len(words))).difference(encoding.word_ids):
                # The normalizer deletes some characters, but their word still needs a tag.
                words = [unknown if i in lost else word for i, word in enumerate(words)]
                encoding = backend.encode(words, is_pretokenized=True)
            starts = dict(reversed([(word, i) for i, word in enumerate(encoding.word_ids)]))
            tags = chunk.labels[index] if chunk.labels else [None] * len(words)
            kept = [i for i, tag in enumerate(tags) if str(tag) != _UNSCORED]
            yield encoding.ids, [0] * len(encoding), [starts[i] for i in kept], kept

    def _already_split(self, chunk: Chunk) -> Iterator[tuple[Any, ...]]:
        for index, (tokens, types) in enumerate(zip(*self.tokenizing.unpadded(chunk), strict=True)):
            padded = list(chunk.tokens["input_ids"][index])
            first = self.tokenizing.padding_before(chunk, index)
            kept = range(first + 1, first + len(tokens) - 1)  # not the special tokens at its ends
            if chunk.labels:
                tags = chunk.labels[index]
                if len(tags) != len(padded):
                    raise UsageError(
                        f"{chunk.where(index)}: {len(tags)} labels for {len(padded)} tokens. "
                        "Give one for each, and -100 for those that are not scored."
                    )
                kept = [i for i in kept if str(tags[i]) != _UNSCORED]  # type: ignore[assignment]
            yield tokens, types, [i - first for i in kept], kept

    def _windows(
        self, length: int, starts: Sequence[int]
    ) -> Iterator[tuple[list[int], list[int], slice]]:
        """Each window's tokens, its scored positions, and which of `starts` those are.

        A word is scored once, in the window where it lies furthest from an edge.
        """
        room = self.tokenizing.max_length - 2
        if length - 2 <= room:
            yield list(range(length)), list(starts), slice(None)
            return
        overlap = windows.overlap_for(room, self.config.task.doc_stride)
        spans = windows.windows(length - 2, room, overlap)
        borders = [0, *(1 + span.start + overlap // 2 for span in spans[1:]), length]
        cuts = np.searchsorted(starts, borders).tolist()
        for span, (first, last) in zip(spans, itertools.pairwise(cuts), strict=True):
            positions = [start - span.start for start in starts[first:last]]
            yield [0, *(1 + i for i in span), length - 1], positions, slice(first, last)

    def settle(self, train: Manifest | None) -> None:
        super().settle(train)
        if labelling.are_unnamed(self.classes) and (train or self.keep_head):
            problem = (
                "Entities cannot be scored from numbered tags. Name them: --labels=O,B-PER,..."
            )
            if self.config.output.best_metric not in (None, "loss", "accuracy"):
                raise UsageError(problem)
            say(problem)

    def targets(self, manifest: Manifest) -> Targets:
        import tensorflow as tf

        from tpukit.data.packing import Batch

        table = self.lookup_table(manifest)

        def targets(features: Features, seed: tf.Tensor) -> Batch:
            positions = features["positions"]
            stored = features["labels"].values if "labels" in features else 0 * positions.values
            labels = tf.gather(table, stored)
            return Batch(features["input_ids"], features["token_type_ids"], positions, labels)

        return targets

    def loss(self, logits: tf.Tensor, rows: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, Any]:
        return cross_entropy(logits, rows["labels"]), 1.0

    def metrics(self, scored: Scored, manifest: Manifest) -> dict[str, float]:
        """`accuracy` is by word. The others count whole entities, so they need named tags."""
        table, tally = self.lookup_table(manifest), Counter[str]()
        for sentence in windows.by_input(scored):
            truth = [self.classes[table[i]] for record, _ in sentence for i in record["labels"]]
            guess = self._tags(sentence)
            tally.update(examples=1, words=len(truth), same=sum(map(str.__eq__, truth, guess)))
            true, guessed = entities(truth), entities(guess)
            tally.update(right=len(true & guessed), true=len(true), guessed=len(guessed))
        scores = {"examples": tally["examples"], "accuracy": tally["same"] / max(tally["words"], 1)}
        if labelling.are_unnamed(self.classes):
            return scores
        return {
            **scores,
            "f1": f1_score(tally["right"], tally["true"], tally["guessed"]),
            "precision": tally["right"] / max(tally["guessed"], 1),
            "recall": tally["right"] / max(tally["true"], 1),
        }

    def decode(self, scored: Scored) -> Iterator[dict[str, Any]]:
        for sentence in windows.by_input(scored):
            words = json.loads(sentence[0][0]["words"][0])
            yield {"prediction": self._tags(sentence), **({"words": words} if words else {})}

    def _tags(self, sentence: list[windows.Window]) -> list[str]:
        return [self.classes[index] for _, logits in sentence for index in logits.argmax(-1)]


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """(type, first word, last word) of each entity in BIO, BIOES or BILOU tags.

    A tag with no such prefix, like a part of speech, is an entity of one word.
    """
    found: list[tuple[str, int, int]] = []
    is_open = False
    for index, tag in enumerate(tags):
        has_prefix = tag in ("B", "I") or (tag[1:2] in ("-", "_") and tag[0].upper() in "BIESLU")
        prefix, kind = (tag[0].upper(), tag[2:]) if has_prefix else ("S", tag)
        if is_open and prefix in "IEL" and found[-1][0] == kind:
            found[-1] = (kind, found[-1][1], index)
        elif tag.upper() != "O":
            found.append((kind, index, index))
        is_open = prefix in "BI"
    return set(found)


TASK = Tagging
