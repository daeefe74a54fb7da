"""One vector for each text, such that texts which belong together lie close.

The data is of one of three kinds: "pairs" of a query and its positive, with any negatives; "scores"
for pairs of texts; or "classes" of single texts.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tpukit.data import labels as labelling
from tpukit.data.chunk import Chunk, Fault
from tpukit.data.labels import LabelSurvey
from tpukit.data.ledger import Ledger
from tpukit.data.manifest import Manifest, Records, unsuitable
from tpukit.data.readers import Source
from tpukit.data.readers.beir import titled
from tpukit.data.readers.columns import GRADE, role_of
from tpukit.errors import UsageError
from tpukit.models import heads
from tpukit.models.heads.batch_losses import MARKS, SCALE, CoSent
from tpukit.models.heads.modules import Modules
from tpukit.models.ops import Tensor, Tensors
from tpukit.options import label_name
from tpukit.tasks import prompts, retrieval
from tpukit.tasks.base import Scored, missing_labels
from tpukit.tasks.correlation import correlations
from tpukit.tasks.several_texts import (
    Example,
    SeveralTexts,
    Text,
    as_batch,
    id_key,
    key,
    known_by,
    rows,
)

if TYPE_CHECKING:
    import tensorflow as tf
    from typing_extensions import Self

    from tpukit.data.packing import Batch
    from tpukit.data.pipeline import Features, Targets

_CORRELATIONS = ("pearson", "spearman")


@dataclasses.dataclass(frozen=True)
class Embedding(SeveralTexts):
    """An example is a query and its documents, a scored pair, or two texts of one class.

    Attributes:
        trains_on: The kind of the training data, if there is any.
        corpus: Documents that are encoded after the examples, for those to search.
    """

    head_class = heads.Embedder
    metric_names = (*retrieval.METRICS, *_CORRELATIONS)
    label_form = "search"
    usual_texts = 2

    trains_on: str | None = None
    corpus: Source | None = None

    @functools.cached_property
    def modules(self) -> Modules:
        """The checkpoint's, as the flags change them."""
        own, asked = Modules.of_config(self.spec.config), self.config.task
        return dataclasses.replace(
            prompts.with_flags(own, asked),
            max_seq_length=self.tokenizing.max_length,
            truncate_dim=asked.truncate_dim or own.truncate_dim,
            similarity_fn_name="cosine" if own.cosine or self._loss == "cosent" else "dot",
        )

    @property
    def _loss(self) -> str:
        return self.config.task.loss or ("cosent" if self.trains_on == "scores" else "contrastive")

    # Encoding.

    @property
    def settings(self) -> dict[str, Any]:
        modules = self.modules
        prompting = [modules.prompts, modules.default_prompt_name, modules.include_prompt]
        corpus = self.corpus and self.corpus.fingerprint()
        return {
            **super().settings,
            "prompts": [*prompting, modules.do_lower_case],
            "corpus": corpus,
        }

    def check_prepared(self, folder: str, manifest: Manifest) -> None:
        super().check_prepared(folder, manifest)
        if manifest.settings["prompts"] != self.settings["prompts"]:
            raise unsuitable(folder, "was prepared with other prompts")

    def faults(self, chunk: Chunk) -> list[Fault]:
        has_classes = chunk.columns.form == "class"
        missing = missing_labels(chunk, self.config.task.labels) if has_classes else []
        return [*super().faults(chunk), *missing]

    def survey(self, chunks: Iterable[Chunk]) -> LabelSurvey | None:
        first = next(chunks := iter(chunks))
        chunks = itertools.chain([first], chunks)
        if first.columns.form != "class":
            return super().survey(chunks)
        found = labelling.survey(chunks, several=False)
        found.refuse_doubts(self.config.task.labels)
        return found

    def examples(self, chunks: Iterable[Chunk]) -> Iterator[Example]:
        first = next(chunks := iter(chunks), None)
        if first is None:
            return
        columns, chunks = first.columns, itertools.chain([first], chunks)
        kind = _kind(columns.text, columns.label)
        if self.corpus and kind != "pairs":
            raise UsageError(
                f"A corpus is for queries and their positives, and {first.source} has {kind}. "
                "Remove --corpus_files."
            )
        asked = self.config.task
        if kind != "pairs" and (asked.query_prompt or asked.document_prompt) and not asked.prompt:
            raise UsageError(f"Texts with {kind} are no queries or documents. Use --prompt.")
        corpus = self._corpus()
        if not (first.ids and all(each.ids for each in itertools.islice(self._corpus(), 1))):
            chunks, corpus = (_without_ids(each) for each in (chunks, corpus))
        if columns.form == "pairs":
            yield from self._pairs(chunks, are_alike=kind == "scores")
        elif columns.label:
            yield from self._within_classes(chunks)
        else:
            yield from self._alone(chunks, self._role(columns.text[0]))
        yield from self._alone(corpus, "document")

    def _corpus(self) -> Iterator[Chunk]:
        if self.corpus:
            yield from self.corpus.chunks(Ledger(skip_bad_rows=self.corpus.asked.skip_bad_rows))

    def _pairs(self, chunks: Iterable[Chunk], are_alike: bool) -> Iterator[Example]:
        query, document = map(self._prompt, (None, None) if are_alike else ("query", "document"))
        for row in itertools.chain.from_iterable(map(rows, chunks)):
            asking, group = query(row.query, id_=row.query_id), key(row.query)
            negatives = list(map(document, row.negatives))
            for positive, label in row.documents:
                yield Example(
                    [asking, document(positive, label, row.document_id), *negatives], group
                )

    def _within_classes(self, chunks: Iterable[Chunk]) -> Iterator[Example]:
        """A text's positive is the one before it in its class, and the first one's is the last."""
        prompt = self._prompt(None)
        firsts: dict[str, Text] = {}
        lasts: dict[str, Text] = {}
        for chunk in chunks:
            for written, label in zip(chunk.texts[0], chunk.labels or (), strict=True):
                text, name = prompt(written), label_name(label)
                if name in lasts:
                    yield Example([text, lasts[name]], key(name))
                firsts.setdefault(name, text)
                lasts[name] = text
        yield from (Example([text, lasts[name]], key(name)) for name, text in firsts.items())

    def _alone(self, chunks: Iterable[Chunk], role: str | None) -> Iterator[Example]:
        prompt = self._prompt(role)
        for chunk in chunks:
            ids = map(id_key, chunk.ids) if chunk.ids else [None] * len(chunk)
            for id_, *parts in zip(ids, *chunk.texts, strict=True):
                yield Example([prompt(titled(*parts), id_=id_)])

    def _role(self, column: str) -> str | None:
        """Whose prompt goes before a column that is embedded by itself."""
        trained = self.spec.config.get("tpukit", {}).get("columns", {"text": (), "label": None})
        asked = self.config.task
        if asked.prompt:
            return None
        if column not in trained["text"] or column == "text":
            flags = {"query": asked.query_prompt, "document": asked.document_prompt}
            given = [role for role, prompt in flags.items() if prompt]
            if len(given) == 2 and not role_of(column):
                raise UsageError(f"What is {column!r}? Add --prompt=query or --prompt=document.")
            return role_of(column) or next(iter(given), None)
        if _kind(trained["text"], trained["label"]) != "pairs":
            return None
        return "query" if column == trained["text"][0] else "document"

    def _prompt(self, role: str | None) -> prompts.Prompt:
        return prompts.Prompt(self.modules, role, self.tokenizing)

    # The model.

    def check_flags(self) -> None:
        super().check_flags()
        widest, width = max(self.config.task.matryoshka_dims or [0]), self.head.outputs
        if widest > width:
            raise UsageError(
                f"--matryoshka_dims has {widest}, and the vectors only {width} numbers."
            )

    def settled(self, train: Manifest | None) -> Self:
        if train is None:
            return self
        kind, asked = kind_of(train), self.config.task
        if asked.loss == "cosent" and kind != "scores":
            raise UsageError("--loss=cosent needs pairs with a score. Name it with --label_column.")
        if max(train.positions) < 2:
            raise UsageError("Single texts need classes to learn from. Give a --label_column.")
        if min(train.examples, self.config.maths.batch_size) < 2 and max(train.positions) < 3:
            raise UsageError("A batch supplies the negatives, so it needs more than one example.")
        if train.labels and len(train.labels.names) in (1, train.examples):
            raise UsageError(
                "The texts all have one class, or each has its own, so none belong together more "
                "than others. Check --label_column."
            )
        return dataclasses.replace(self, trains_on=kind)

    def study(self, train: Records) -> dict[str, Any]:
        """Refuses scores that would teach nothing, or that the loss would go against."""
        if self.trains_on == "scores":
            scores = {score for _, score in train.sampled_labels()}
            if len(scores) == 1 and self._loss == "cosent":
                raise UsageError(
                    f"Every pair has the score {min(scores):g}. If they all match, add "
                    "--loss=contrastive."
                )
            if len(scores) > 1 and self._loss != "cosent":
                raise UsageError(
                    f"--loss={self._loss} takes every pair to match, but these have scores from "
                    f"{min(scores):g} to {max(scores):g}. Remove it, or keep only those that match."
                )
        return {}

    @property
    def head(self) -> heads.Embedder:
        spec = dataclasses.replace(
            self.spec, config={**self.spec.config, **self.modules.as_config()}
        )
        widths = self.config.task.matryoshka_dims or ()
        return heads.Embedder(spec, loss_name=self._loss, widths=widths)

    def describe(self) -> str:
        loss = f", by the {self._loss} loss on {self.trains_on}" if self.trains_on else ""
        pooling = " and ".join(self.modules.pooling)
        return f"{self.name}, {self.head.outputs} numbers by {pooling} pooling{loss}"

    # In the pipeline and the step.

    def targets(self, manifest: Manifest) -> Targets:
        import tensorflow as tf

        kind, best = kind_of(manifest), self.config.output.best_metric
        given = ("loss", *(_CORRELATIONS if kind == "scores" else retrieval.METRICS))
        if self.trains_on and best not in (None, *given):
            raise UsageError(f"Data with {kind} is measured by {', '.join(given)}, and not {best}.")

        def targets(features: Features, seed: tf.Tensor) -> Batch:
            marks = tf.zeros([tf.size(features["keys"].values), MARKS])
            return as_batch(features, marks, only_first=kind == "classes")

        return targets

    def training_targets(self, manifest: Manifest) -> Targets:
        marks = _score_marks if self._loss == "cosent" else _match_marks
        return lambda features, seed: as_batch(features, marks(features))

    def output(self, logits: Tensor, rows: Tensors) -> Tensor:
        return logits[..., : self.modules.truncate_dim]

    # On the host.

    def metrics(self, scored: Scored, manifest: Manifest) -> dict[str, Any]:
        if kind_of(manifest) == "scores":
            return self._of_scores(scored)
        by_id = (({**record, "keys": known_by(record)}, x) for record, x in scored)
        found = self.collection(by_id, manifest)
        return {"examples": len(found.queries), **found.scores(SCALE if self.modules.cosine else 1)}

    def collection(self, scored: Scored, manifest: Manifest) -> retrieval.Collection:
        """Pairs give each query once, in order. With classes, each text searches all the others."""
        compared = ((record, _unit(x) if self.modules.cosine else x) for record, x in scored)
        if kind_of(manifest) == "classes":
            return retrieval.of_classes((record["group"][0], x[0]) for record, x in compared)
        return retrieval.of_pairs((record["keys"], record["labels"], x) for record, x in compared)

    def _of_scores(self, scored: Scored) -> dict[str, Any]:
        found = [(record["labels"][1], np.dot(*_unit(pair))) for record, pair in scored]
        truth, cosines = np.array(found, np.float32).T
        ranks = np.unique(truth, return_inverse=True)[1].astype(np.int32)
        loss = float(CoSent.of_cosines(cosines, ranks, np.ones_like(cosines)))
        return {"examples": len(truth), "loss": loss, **correlations(truth, cosines)}

    def decode(self, scored: Scored) -> Iterator[dict[str, Any]]:
        return ({"prediction": vector.tolist()} for _, (vector,) in scored)


def kind_of(manifest: Manifest) -> str:
    return _kind(manifest.columns["text"], manifest.columns["label"])


def _kind(text: Sequence[str], label: str | None) -> str:
    if label in (None, GRADE):
        return "pairs"
    return "classes" if len(text) == 1 else "scores"


def _without_ids(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Judgements and a corpus can only be matched by their texts, unless both have ids."""
    return (dataclasses.replace(chunk, ids=None) for chunk in chunks)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-10)


def _match_marks(features: Mapping[str, tf.RaggedTensor]) -> tf.Tensor:
    """For `Contrastive`."""
    import tensorflow as tf

    keys = features["keys"]
    groups = tf.gather(tf.unique(features["group"].values).idx, keys.value_rowids())
    return tf.cast(tf.stack([tf.unique(keys.values).idx, groups], 1) + 1, tf.float32)


def _score_marks(features: Mapping[str, tf.RaggedTensor]) -> tf.Tensor:
    """For `CoSent`."""
    import tensorflow as tf

    scores = features["labels"].values[1::2]
    ranks = tf.cast(tf.repeat(tf.searchsorted(tf.sort(scores), scores), 2), tf.float32)
    return tf.stack([tf.ones_like(ranks), ranks], 1)


TASK = Embedding
