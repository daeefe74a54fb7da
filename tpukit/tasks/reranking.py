"""One score for a query and a document, which the model reads together."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tpukit.data.chunk import Chunk, Fault
from tpukit.data.manifest import Manifest, Records, unsuitable
from tpukit.errors import UsageError
from tpukit.models import heads
from tpukit.models.heads.modules import Modules
from tpukit.tasks import retrieval
from tpukit.tasks.base import Scored
from tpukit.tasks.several_texts import (
    MOST_TEXTS,
    Example,
    SeveralTexts,
    Text,
    as_batch,
    key,
    known_by,
    rows,
)

if TYPE_CHECKING:
    from tpukit.data.pipeline import Targets

_NOTHING_TO_RANK = (
    "has both a better and a worse document. Give labels, or negatives: `tpukit mine` can find "
    "them."
)


class Reranking(SeveralTexts):
    """An example is one pair, or for the listwise loss, all of a query's."""

    head_class = heads.Reranker
    metric_names = retrieval.METRICS
    label_form = "pairs"
    usual_texts = 4

    @property
    def listwise(self) -> bool:
        return self.config.task.loss == "listwise" and not self.predicting

    @property
    def settings(self) -> dict[str, Any]:
        return {**super().settings, "listwise": self.listwise}

    def check_prepared(self, folder: str, manifest: Manifest) -> None:
        super().check_prepared(folder, manifest)
        if manifest.settings["listwise"] != self.listwise:
            raise unsuitable(folder, "was prepared for another --loss")

    def faults(self, chunk: Chunk) -> list[Fault]:
        most, allowed = 1.0, "from 0 to 1 (for grades use --loss=listwise, or --task=regression)"
        if self.listwise:
            most, allowed = 1e6, "from 0 to a million"
        return super().faults(chunk) + [
            Fault(at, f"the label {label:g} is not {allowed}")
            for at, labels in enumerate(chunk.labels or ())
            for label in labels
            if not 0 <= label <= most
        ]

    def examples(self, chunks: Iterable[Chunk]) -> Iterator[Example]:
        if self.predicting:
            pairs = (pair for chunk in chunks for pair in zip(*chunk.texts, strict=True))
            return (Example([Text(pair, "")]) for pair in pairs)
        lists = (each for chunk in chunks for each in _candidates(chunk))
        if self.listwise:
            return _by_query(lists)
        return (Example([text], each.group) for each, _ in lists for text in each.texts)

    def study(self, train: Records) -> dict[str, Any]:
        """Refuses data that has nothing to tell apart."""
        labels = train.sampled_labels()
        lists = labels if self.listwise else [list(itertools.chain(*labels))]
        if all(len(set(each)) == 1 for each in lists):
            raise UsageError(f"No query of {train.name} {_NOTHING_TO_RANK}")
        return {}

    @property
    def head(self) -> heads.Reranker:
        spec = self.spec
        if not self.keep_head:  # so that a new one has no other head's scale
            spec = dataclasses.replace(spec, config={**spec.config, "problem_type": None})
        return heads.Reranker(spec, listwise=self.listwise)

    def describe(self) -> str:
        return f"{self.name}, by the {'listwise' if self.listwise else 'binary'} loss"

    def targets(self, manifest: Manifest) -> Targets:
        return lambda features, seed: as_batch(features, features["labels"].values)

    def metrics(self, scored: Scored, manifest: Manifest) -> dict[str, Any]:
        """Each query ranks its own candidates, wherever they are in the data."""
        from scipy import special

        queries: dict[int, dict[int, tuple[float, float]]] = defaultdict(dict)
        losses, examples = [], 0
        for record, logits in scored:
            examples += 1
            labels, own = np.array(record["labels"]), queries[record["group"][0]]
            for document, *found in zip(known_by(record), labels, logits[:, 0], strict=True):
                own[document] = max(own.get(document, (-1.0, 0.0)), tuple(found))
            if self.listwise:
                losses.append(-labels @ special.log_softmax(logits[:, 0]) / (labels.sum() or 1))

        ranked, ideal, totals = [], [], []
        for own in queries.values():
            gains, scores = np.array(list(own.values())).T
            ranked.append(retrieval.padded(gains[np.lexsort((gains, -scores))], retrieval.DEPTH))
            ideal.append(retrieval.padded(np.sort(gains)[::-1], retrieval.CUTOFF))
            totals.append(np.count_nonzero(gains >= retrieval.RELEVANT))
        measures = retrieval.measures(*map(np.array, (ranked, ideal, totals)))
        if all(len({label for label, _ in own.values()}) == 1 for own in queries.values()):
            measures = {}  # any order would be perfect
            if self.config.output.best_metric in retrieval.METRICS:
                raise UsageError(f"No query to score {_NOTHING_TO_RANK}")
        loss = {"loss": float(np.mean(losses))} if losses else {}
        return {"examples": examples, **loss, **measures}

    def decode(self, scored: Scored) -> Iterator[dict[str, Any]]:
        sigmoid = Modules.of_config(self.spec.config).sigmoid
        for _, logits in scored:
            logit = logits.item()
            yield {"prediction": float(np.exp(-np.logaddexp(0, -logit))) if sigmoid else logit}


def _candidates(chunk: Chunk) -> Iterator[tuple[Example, str | None]]:
    """Each row's pairs, and its place if it is only one of its query's labelled rows."""
    for index, row in enumerate(rows(chunk)):
        pairs = row.documents + [(each, 0.0) for each in row.negatives]
        texts = [Text((row.query, x), x, label=label, id=row.document_id) for x, label in pairs]
        is_part = chunk.labels is not None and len(texts) == 1
        yield (
            Example(texts, row.query_id or key(row.query)),
            chunk.where(index) if is_part else None,
        )


def _by_query(lists: Iterable[tuple[Example, str | None]]) -> Iterator[Example]:
    """Joins the rows of a query that each have one labelled document."""
    seen: set[int] = set()
    for query, run in itertools.groupby(lists, lambda x: x[0].group if x[1] else None):
        if query is None:
            yield from (example for example, _ in run)
            continue
        examples, places = zip(*itertools.islice(run, MOST_TEXTS + 1), strict=True)
        if query in seen or len(examples) > MOST_TEXTS:
            raise UsageError(
                f"{places[0]}: for --loss=listwise, a query's rows must follow each other, and be "
                f"at most {MOST_TEXTS:,}. Sort the data by its query."
            )
        seen.add(query)
        yield Example([each.texts[0] for each in examples], examples[0].group)


TASK = Reranking
