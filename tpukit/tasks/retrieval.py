"""Exact search, a block of scores at a time, and trec_eval's measures of a ranking."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

CUTOFF, _RECALLS = 10, (1, 10, 100)
RELEVANT = 0.5  # the least gain of a relevant document, as a label may be a probability
DEPTH = max(_RECALLS)
METRICS = (f"ndcg@{CUTOFF}", f"mrr@{CUTOFF}", *(f"recall@{k}" for k in _RECALLS))
_QUERIES, _DOCUMENTS = 512, 4096  # in a block

Vectors = Iterator[tuple[int, np.ndarray]]
"""Documents, each by its key."""


@dataclasses.dataclass(frozen=True)
class Collection:
    """Queries, and the documents that they search. It can be searched once.

    Attributes:
        own: For each query, the key of a document that is the query itself, and so is never found.
        groups: For each query, its row of `gains`.
        gains: A sparse matrix of how relevant each of the `judged` is, in their order.
        others: More documents, of any number, which are relevant to no query.
    """

    queries: np.ndarray
    own: np.ndarray
    groups: np.ndarray
    gains: Any
    judged: Mapping[int, np.ndarray]
    others: Vectors

    def scores(self, scale: float) -> dict[str, float]:
        """The `METRICS`, and a loss: -log of the relevant documents' share of a softmax."""
        best = _Best(len(self.queries), DEPTH, np.float32)
        everything, relevant = np.full((2, len(self.queries)), -np.inf)
        for rows, _, scores, gains in self._blocks():
            best.add(rows, scores, gains)
            everything[rows] = np.logaddexp(everything[rows], _log_sum(scale * scores))
            if gains.any():
                found = _log_sum(np.where(gains > 0, scale * scores, -np.inf))
                relevant[rows] = np.logaddexp(relevant[rows], found)
        ideal, totals = self._ideal()
        losses = (everything[totals > 0] - relevant[totals > 0]).tolist() or [0.0]
        return {"loss": float(np.mean(losses)), **measures(best.ranked()[1], ideal, totals)}

    def hardest(self, number: int, margin: float) -> list[list[int]]:
        """The keys of each query's best documents that score `margin` below all relevant ones."""
        pairs, vectors = self.gains[self.groups].tocoo(), list(self.judged.values())
        ceilings = np.full(len(self.queries), np.inf, np.float32)
        for query, document in zip(pairs.row, pairs.col, strict=True):
            score = self.queries[query] @ vectors[document]
            ceilings[query] = min(ceilings[query], score - margin * abs(score))
        best = _Best(len(self.queries), number, np.int64)
        for rows, keys, scores, gains in self._blocks():
            scores[(gains > 0) | (scores >= ceilings[rows, None])] = -np.inf
            best.add(rows, scores, np.broadcast_to(keys, scores.shape))
        return [
            keys[scores > -np.inf].tolist() for scores, keys in zip(*best.ranked(), strict=True)
        ]

    def _blocks(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
        """Some queries, the keys of some documents, and the scores and the gains between them."""
        others = (each for each in self.others if each[0] not in self.judged)
        documents, done = itertools.chain(self.judged.items(), others), 0
        while block := list(itertools.islice(documents, _DOCUMENTS)):
            keys, vectors = map(np.array, zip(*block, strict=True))
            judged = self.gains[:, min(done, len(self.judged)) : done + len(block)]
            judged.resize((judged.shape[0], len(block)))
            done += len(block)
            for start in range(0, len(self.queries), _QUERIES):
                rows = slice(start, start + _QUERIES)
                scores = self.queries[rows] @ vectors.T
                scores[self.own[rows, None] == keys] = -np.inf
                yield rows, keys, scores, judged[self.groups[rows]].toarray()

    def _ideal(self) -> tuple[np.ndarray, np.ndarray]:
        """Each query's highest gains, and its number of relevant documents."""
        gains, places = self.gains, {key: index for index, key in enumerate(self.judged)}
        by_group = np.split(gains.data, gains.indptr[1:-1])
        ideal = np.array([padded(np.sort(each)[::-1], CUTOFF + 1) for each in by_group])[
            self.groups
        ]
        own = np.array([places.get(key, -1) for key in self.own.tolist()])
        is_less = (own >= 0) & (gains[self.groups, own] > 0)  # in a class, where all gains are 1
        ideal = np.where(is_less[:, None], ideal[:, 1:], ideal[:, :-1])
        return ideal, np.diff(gains.indptr)[self.groups] - is_less


def of_pairs(examples: Iterator[tuple[Sequence[int], Sequence[float], np.ndarray]]) -> Collection:
    """From the keys, gains and vectors of each query and its documents, and then of lone ones."""
    queries: dict[int, tuple[int, np.ndarray]] = {}
    places: dict[int, int] = {}
    judged: dict[int, np.ndarray] = {}
    gains, rest = {}, []
    for keys, labels, vectors in examples:
        if len(keys) == 1:
            rest = [(keys, labels, vectors)]
            break
        row, _ = queries.setdefault(keys[0], (len(queries), vectors[0]))
        judged.update(zip(keys[1:], vectors[1:], strict=True))
        first, *_ = [places.setdefault(key, len(places)) for key in keys[1:]]
        gains[row, first] = labels[1]
    # A query that is its own positive must be able to find that.
    own = [0 if (row, places.get(key)) in gains else key for key, (row, _) in queries.items()]
    others = ((keys[0], vectors[0]) for keys, _, vectors in itertools.chain(rest, examples))
    matrix = _sparse(gains, len(queries), len(judged))
    found = np.array([vector for _, vector in queries.values()])
    return Collection(found, np.array(own), np.arange(len(queries)), matrix, judged, others)


def of_classes(texts: Iterator[tuple[int, np.ndarray]]) -> Collection:
    """From the class and the vector of each text, which searches all the others."""
    classes, vectors = map(np.array, zip(*texts, strict=True))
    names, groups = np.unique(classes, return_inverse=True)
    gains = _sparse({(x, at): 1.0 for at, x in enumerate(groups)}, len(names), len(groups))
    judged = dict(enumerate(vectors))
    return Collection(vectors, np.arange(len(groups)), groups, gains, judged, iter(()))


def measures(ranked: np.ndarray, ideal: np.ndarray, totals: np.ndarray) -> dict[str, float]:
    """The `METRICS`, over those queries that have a relevant document.

    Args:
        ranked: The gains of each query's first `DEPTH` documents.
        ideal: Its `CUTOFF` highest gains.
        totals: Its number of relevant documents.
    """
    if not totals.any():
        return dict.fromkeys(METRICS, 0.0)
    ranked, ideal, totals = (x[totals > 0] for x in (ranked, ideal, totals))
    ranks, hits = np.arange(1, CUTOFF + 1), ranked >= RELEVANT
    discounts = 1 / np.log2(ranks + 1)
    found = (
        (ranked[:, :CUTOFF] @ discounts) / (ideal @ discounts),
        (hits[:, :CUTOFF] / ranks).max(axis=1),
        *(hits[:, :k].sum(axis=1) / totals for k in _RECALLS),
    )
    return {name: float(each.mean()) for name, each in zip(METRICS, found, strict=True)}


def padded(gains: np.ndarray, size: int) -> np.ndarray:
    return np.concatenate([gains[:size], np.zeros(max(size - len(gains), 0))])


class _Best:
    """Each query's highest scores so far, with a value that goes with each."""

    def __init__(self, queries: int, depth: int, dtype: type) -> None:
        self._scores = np.full((queries, depth), -np.inf, np.float32)
        self._values: np.ndarray = np.zeros((queries, depth), dtype)

    def add(self, rows: slice, scores: np.ndarray, values: np.ndarray) -> None:
        scores, depth = np.hstack([self._scores[rows], scores]), self._scores.shape[1]
        kept = np.argpartition(scores, -depth)[:, -depth:]
        self._scores[rows] = np.take_along_axis(scores, kept, 1)
        self._values[rows] = np.take_along_axis(np.hstack([self._values[rows], values]), kept, 1)

    def ranked(self) -> tuple[np.ndarray, np.ndarray]:
        """A tie goes to the lower value, so that a model gains nothing by giving equal scores."""
        values = np.where(self._scores > -np.inf, self._values, 0)
        order = np.lexsort((values, -self._scores))
        return np.take_along_axis(self._scores, order, 1), np.take_along_axis(values, order, 1)


def _sparse(entries: Mapping[tuple[int, int], float], *shape: int) -> Any:
    from scipy import sparse

    return sparse.csr_array(([*entries.values()], np.array([*entries]).T), shape, np.float32)


def _log_sum(scores: np.ndarray) -> np.ndarray:
    top = np.maximum(scores.max(axis=1, keepdims=True), -1e30)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(scores - top).sum(axis=1)) + top[:, 0]
