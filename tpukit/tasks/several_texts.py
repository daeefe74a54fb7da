"""What the tasks of search share: an example is several texts, each with a slot of its own.

A record has its texts' tokens end to end, and a `length`, a `position`, a `key` and a `label` for
each. Its `group` is the key of its query, or of its class. Where the input gives its texts ids, as
BEIR's does, the record has the keys of those too, as `ids`.
"""

from __future__ import annotations

import abc
import dataclasses
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from tpukit.data.chunk import Chunk, Fault
from tpukit.data.duplicates import plain
from tpukit.data.labels import LabelSurvey
from tpukit.data.readers.table import CHUNK_EXAMPLES, CHUNK_SIZE
from tpukit.data.shards import Examples
from tpukit.planner.workload import Workload
from tpukit.tasks import pair_labels
from tpukit.tasks.base import Record, Task

if TYPE_CHECKING:
    import tensorflow as tf

    from tpukit.data.packing import Batch
    from tpukit.data.pipeline import Features

MOST_TEXTS = 4096  # in an example


class Text(NamedTuple):
    """What the model reads at once.

    Attributes:
        parts: What is tokenized: one string, or a pair.
        written: What the input has, which makes its key.
        position: Its first token that is pooled, which may follow a prompt.
        id: The key of its id, if it has one.
    """

    parts: tuple[str, ...]
    written: str
    position: int = 0
    label: float = 0.0
    id: int | None = None


class Example(NamedTuple):
    texts: list[Text]
    group: int = 0


class Row(NamedTuple):
    """A row of the form "pairs". Without labels, each document has a 1, and is no negative."""

    query: str
    documents: list[tuple[str, float]]
    negatives: list[str]
    query_id: int | None
    document_id: int | None


class SeveralTexts(Task):
    usual_texts: ClassVar[int]  # in an example, for a plan without data
    kinds = Task.kinds | {"labels": "float32"} | dict.fromkeys(("keys", "ids", "group"), "int64")

    def faults(self, chunk: Chunk) -> list[Fault]:
        if chunk.columns.form != "pairs":
            return list(super().faults(chunk))
        found = list(super().faults(dataclasses.replace(_first_two(chunk), labels=None)))
        for at, (_, *lists) in enumerate(zip(*chunk.texts, strict=True)):
            if sum(map(len, lists)) >= MOST_TEXTS:
                found.append(Fault(at, f"it has over the limit of {MOST_TEXTS - 1:,} documents"))
        return found

    def survey(self, chunks: Iterable[Chunk]) -> LabelSurvey | None:
        """Pairs have no classes. Their labels are doubted unless a flag or the model names them."""
        first = next(chunks := iter(chunks))
        trained = self.spec.config.get("tpukit", {})
        columns = {"text": list(first.columns.text), "label": first.columns.label}
        is_own = (trained.get("task"), trained.get("columns")) == (self.name, columns)
        if not (self.config.data.label_column or is_own):
            pair_labels.refuse_classes(itertools.chain([first], chunks))
        return None

    @abc.abstractmethod
    def examples(self, chunks: Iterable[Chunk]) -> Iterator[Example]: ...

    def encode(
        self, chunks: Iterable[Chunk], labels: LabelSurvey | None, counts: Counter[str]
    ) -> Iterator[Examples]:
        for chunk, tokens in self.tokenized(_chunks(self.examples(chunks)), counts):
            examples: list[Example] = list(chunk.labels or ())
            ends = [0, *itertools.accumulate(len(example.texts) for example in examples)]
            ids, types = (
                [tokens[name][start:end] for start, end in itertools.pairwise(ends)]
                for name in ("input_ids", "token_type_ids")
            )
            has_ids = examples[0].texts[0].id is not None
            yield {
                "input_ids": [list(itertools.chain(*each)) for each in ids],
                "token_type_ids": [list(itertools.chain(*each)) for each in types],
                "lengths": [list(map(len, each)) for each in ids],
                "positions": [
                    [min(x.position, len(own) - 1) for x, own in zip(e.texts, each, strict=True)]
                    for e, each in zip(examples, ids, strict=True)
                ],
                "keys": [[key(text.written) for text in each.texts] for each in examples],
                "labels": [[text.label for text in each.texts] for each in examples],
                "group": [[each.group] for each in examples],
                **({"ids": [[x.id for x in each.texts] for each in examples]} if has_ids else {}),
            }

    def workload(self, lengths: Mapping[int, int], positions: Mapping[int, int]) -> Workload:
        usual = self.usual_texts if self.head.batch_loss else 1
        return Workload(lengths, texts=positions or {usual: 1})


def key(text: str) -> int:
    """The same for texts that differ only in case, spacing and Unicode form."""
    return id_key(plain(text))


def id_key(id_: object) -> int:
    digest = hashlib.blake2b(str(id_).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def known_by(record: Record) -> Sequence[int]:
    """What tells its texts from others, in a score. Equal texts may have different ids."""
    return record.get("ids") or record["keys"]


def rows(chunk: Chunk) -> Iterator[Row]:
    for index, (query, documents, *negatives) in enumerate(zip(*chunk.texts, strict=True)):
        labels = chunk.labels[index] if chunk.labels else itertools.repeat(1.0)
        labelled = list(zip(documents or [""], labels, strict=False))
        given = list(itertools.chain(*negatives))
        known = {plain(document) for document in documents} if given else ()
        ids = map(id_key, chunk.ids[index]) if chunk.ids else (None, None)
        yield Row(query, labelled, [each for each in given if plain(each) not in known], *ids)


def as_batch(features: Features, labels: tf.Tensor, only_first: bool = False) -> Batch:
    """`labels` has an entry for each text. `only_first` leaves out all but one of an example's."""
    import tensorflow as tf

    from tpukit.data.packing import Batch

    lengths = features["lengths"]
    ids, types = (
        tf.RaggedTensor.from_row_lengths(features[name].values, lengths.values, validate=False)
        for name in ("input_ids", "token_type_ids")
    )
    positions = tf.RaggedTensor.from_tensor(features["positions"].values[:, None])
    parts, texts = [ids, types, positions, labels], lengths.row_lengths()
    if only_first:
        parts, texts = [tf.gather(x, lengths.row_starts()) for x in parts], tf.ones_like(texts)
    return Batch(*parts, texts=texts)  # type: ignore[misc]


def _first_two(chunk: Chunk) -> Chunk:
    columns = dataclasses.replace(chunk.columns, text=chunk.columns.text[:2])
    return dataclasses.replace(chunk, columns=columns, texts=chunk.texts[:2])


def _chunks(examples: Iterator[Example]) -> Iterator[Chunk]:
    """The texts of some examples at a time, for the tokenizer. The examples go as their labels."""
    while True:
        taken, texts, size = [], [], 0
        for example in examples:
            taken.append(example)
            texts += [text.parts for text in example.texts]
            size += sum(len(part) for text in example.texts for part in text.parts)
            if len(texts) >= CHUNK_EXAMPLES or size >= CHUNK_SIZE:
                break
        if not taken:
            return
        columns = tuple(map(list, zip(*texts, strict=True)))
        yield Chunk("", "", range(len(texts)), columns, labels=taken)
