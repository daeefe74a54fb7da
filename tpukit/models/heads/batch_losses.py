"""Losses over several texts, which may lie in any passes, so that none can work out its part."""

import abc
import dataclasses
import math
from typing import TYPE_CHECKING, NamedTuple

from tpukit.models import ops
from tpukit.models.ops import Tensor

if TYPE_CHECKING:
    from tpukit.models.heads.base import Head

MARKS = 2  # the numbers that label a text which is embedded
SCALE = 20.0  # of a cosine, as in sentence-transformers
_BLOCK = 512  # queries whose scores are held at a time
_HIDDEN = -1e9


class Texts(NamedTuple):
    """A line for each text of a batch: the first of each example, and then the others in order.

    A line that this batch does not need is all 0.

    Attributes:
        examples: How many lines are for first texts.
        owners: The number of each text's example, from 1.
        lengths: In tokens.
    """

    examples: int
    outputs: Tensor
    owners: Tensor
    lengths: Tensor
    labels: Tensor

    @property
    def present(self) -> Tensor:
        """1 for each example that the batch has."""
        return ops.cast(self.owners[: self.examples] > 0, "float32")

    def summed(self, values: Tensor) -> Tensor:
        """Over the texts of each example, by its number."""
        return ops.segment_sum(values, self.owners, self.examples + 1)

    def shares(self, values: Tensor) -> Tensor:
        """Each text's part of its example's sum."""
        return values / ops.maximum(ops.take(self.summed(values), self.owners, axis=0), 1e-20)


class BatchLoss(abc.ABC):
    @abc.abstractmethod
    def __call__(self, texts: Texts, block: Tensor | int) -> Tensor:
        """One block's part of the mean loss times the sum of the `weights`."""

    def weights(self, texts: Texts) -> Tensor:
        """Of each example in the mean."""
        return texts.present

    def blocks(self, examples: int) -> int:
        return 1

    def scores(self, examples: int, texts: int) -> int:
        """How many pairs a block compares, in a batch of so many examples and texts."""
        return texts


@dataclasses.dataclass(frozen=True)
class Contrastive(BatchLoss):
    """Each query must pick its positive among the batch's documents (Henderson et al. 2017).

    An example is a query, its positive and any negatives. A text's first mark is the same for equal
    texts, and its second is its example's group. No positive of a group is a negative in it.

    Attributes:
        widths: The loss is summed over the vectors cut to each (Kusupati et al. 2022).
        symmetric: Whether each positive must also pick its query, for half of the loss.
        cosine: False for plain dot products.
    """

    widths: tuple[int, ...]
    symmetric: bool = False
    cosine: bool = True

    def blocks(self, examples: int) -> int:
        return math.ceil(examples / _BLOCK)

    def scores(self, examples: int, texts: int) -> int:
        rivals = texts if self.symmetric else texts - examples
        return min(examples, _BLOCK) * rivals * len(self.widths)

    def __call__(self, texts: Texts, block: Tensor | int) -> Tensor:
        examples, marks, lines = texts.examples, texts.labels, texts.outputs.shape[0] + 1
        queries, documents = texts.outputs[:examples], texts.outputs[examples:]
        query_keys, groups, keys = marks[:examples, 0], marks[:examples, 1], marks[examples:, 0]
        sizes = texts.summed(ops.ones_like(texts.owners))[1:] - 1
        starts = ops.clip(ops.cumsum(sizes, 0) - sizes, 0, documents.shape[0] - 1)
        positives = ops.take(keys, starts, axis=0)

        size = math.ceil(examples / self.blocks(examples))
        places = block * size + ops.arange(size, dtype="int32")
        asking, query, positive, group, start = (
            ops.take(x, ops.minimum(places, examples - 1), axis=0)
            for x in (queries, query_keys, positives, groups, starts)
        )
        pairs = ops.stack([asking, ops.take(documents, start, axis=0)], axis=1)

        def rivals(keys: Tensor, same: Tensor, ours: Tensor, theirs: Tensor) -> Tensor:
            """Not a text whose mark in `theirs` is, in `ours`, that of a `same` example."""
            known = ops.segment_sum(ops.cast(same, "float32"), ops.cast(ours, "int32"), lines)
            is_free = ops.take(known, ops.cast(theirs, "int32"), axis=0) < 1
            return is_free & (keys[:, None] > 0) & (keys[:, None] != query)

        found = rivals(keys, ops.equal(groups[:, None], group), positives, keys)
        directions = [(0, documents, found)]
        if self.symmetric:
            found = rivals(query_keys, ops.equal(positives[:, None], positive), groups, groups)
            directions.append((1, queries, found & (query_keys[:, None] != positive)))

        losses, scale = 0.0, SCALE if self.cosine else 1.0
        for width in self.widths:
            pair = self._cut(pairs, width)
            right = scale * ops.sum(pair[:, 0] * pair[:, 1], axis=-1)
            for side, others, is_rival in directions:
                scores = ops.einsum("kd,qd->kq", self._cut(others, width), scale * pair[:, side])
                wrong = ops.logsumexp(ops.where(is_rival, scores, _HIDDEN), axis=0)
                losses += ops.softplus(wrong - right)
        counts = (places < examples) & (query > 0)
        return ops.sum(ops.where(counts, losses, 0.0)) / len(directions)

    def _cut(self, vectors: Tensor, width: int) -> Tensor:
        return unit(vectors[..., :width]) if self.cosine else vectors[..., :width]


@dataclasses.dataclass(frozen=True)
class CoSent(BatchLoss):
    """A pair with a higher score must have a higher cosine (Su 2022).

    An example is two texts. Their second mark counts the examples with a lower score.
    """

    widths: tuple[int, ...]

    def __call__(self, texts: Texts, block: Tensor | int) -> Tensor:
        present, ranks = texts.present, ops.cast(texts.labels[: texts.examples, 1], "int32")
        cut = (unit(texts.outputs[:, :width]) for width in self.widths)
        cosines = (ops.sum(x[: texts.examples] * x[texts.examples :], axis=-1) for x in cut)
        return sum(self.of_cosines(each, ranks, present) for each in cosines) * ops.sum(present)

    @staticmethod
    def of_cosines(cosines: Tensor, ranks: Tensor, present: Tensor) -> Tensor:
        """Each term of the sum over two examples is a product, so running sums give it whole."""
        lower, higher = (
            ops.segment_sum(ops.exp(x * cosines) * present, ranks, cosines.shape[0] + 1)
            for x in (SCALE, -SCALE)
        )
        return ops.log1p(ops.sum(ops.cumsum(lower, 0)[:-1] * higher[1:]))


@dataclasses.dataclass(frozen=True)
class Listwise(BatchLoss):
    """The cross-entropy of a softmax over one query's candidates (Gao et al. 2021).

    A candidate's label gives its share of the target.
    """

    def __call__(self, texts: Texts, block: Tensor | int) -> Tensor:
        logits, owners = texts.outputs[:, 0], texts.owners
        tops = ops.segment_max(ops.stop_gradient(logits), owners, texts.examples + 1)
        logits -= ops.take(tops, owners, axis=0)
        totals = ops.take(texts.summed(ops.exp(logits)), owners, axis=0)
        return ops.sum(texts.shares(texts.labels) * (ops.log(totals) - logits))


@dataclasses.dataclass(frozen=True)
class Pooled(BatchLoss):
    """A head's own loss, on the mean of the logits of a document's windows, by their lengths."""

    head: "Head"

    def __call__(self, texts: Texts, block: Tensor | int) -> Tensor:
        logits = texts.summed(texts.shares(texts.lengths)[:, None] * texts.outputs)[1:]
        losses, _ = self.head.loss(logits, {"labels": texts.labels[: texts.examples]})
        return ops.sum(losses * self.weights(texts))

    def weights(self, texts: Texts) -> Tensor:
        return texts.present * self.head.emphasis({"labels": texts.labels[: texts.examples]})


def unit(vectors: Tensor) -> Tensor:
    squares = ops.sum(ops.square(vectors), axis=-1, keepdims=True)
    return vectors * ops.rsqrt(ops.maximum(squares, 1e-20))
