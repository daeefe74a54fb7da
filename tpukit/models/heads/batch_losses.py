"""Losses that compare the texts of a batch, so that no pass can work out its part alone.

Each is given `outputs`, [examples, texts, width], and the `marks` of the same texts, [examples,
texts, 2]. A text's first mark is above 0, and both are 0 where the batch has no such text.
"""

import abc
import dataclasses
import math

from tpukit.models import ops
from tpukit.models.ops import Tensor

MARKS = 2
SCALE = 20.0  # of a cosine, as in sentence-transformers
_BLOCK = 512  # queries whose scores are held at a time
_HIDDEN = -1e9


class BatchLoss(abc.ABC):
    @abc.abstractmethod
    def __call__(self, outputs: Tensor, marks: Tensor, block: Tensor | int) -> Tensor:
        """One block's part of the mean loss times the number of examples."""

    def blocks(self, examples: int) -> int:
        return 1

    def scores(self, examples: int, texts: int) -> int:
        """How many pairs a block compares."""
        return examples * texts


@dataclasses.dataclass(frozen=True)
class Contrastive(BatchLoss):
    """Each query must pick its positive among the batch's documents (Henderson et al. 2017).

    An example is a query, its positive and any negatives. Equal texts have the same first mark, and
    the second is its example's group. No positive of a group is a negative of any query in it.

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
        return min(examples, _BLOCK) * examples * (texts - 1 + self.symmetric) * len(self.widths)

    def __call__(self, outputs: Tensor, marks: Tensor, block: Tensor | int) -> Tensor:
        examples = outputs.shape[0]
        size = math.ceil(examples / self.blocks(examples))
        places = block * size + ops.arange(size, dtype="int32")
        pairs, own = (
            ops.take(x, ops.minimum(places, examples - 1), axis=0)[:, :2] for x in (outputs, marks)
        )
        query, positive, group = own[:, 0, 0], own[:, 1, 0], own[:, 0, 1]
        positives, groups = marks[:, 1, 0], marks[:, 0, 1]

        def rivals(texts: Tensor, same: Tensor, ours: Tensor, theirs: Tensor) -> Tensor:
            """Not a text whose mark in `theirs` is, in `ours`, that of a `same` example."""
            known = ops.segment_sum(ops.cast(same, "float32"), ops.cast(ours, "int32"), lines)
            is_free = ops.take(known, ops.cast(theirs, "int32"), axis=0) < 1
            return is_free & (texts[:, None] > 0) & (texts[:, None] != query)

        documents, texts = ops.reshape(outputs[:, 1:], (-1, outputs.shape[-1])), marks[:, 1:, 0]
        texts, lines = ops.reshape(texts, (-1,)), examples * outputs.shape[1] + 1
        found = rivals(texts, ops.equal(groups[:, None], group), positives, texts)
        directions = [(0, documents, found)]
        if self.symmetric:
            found = rivals(marks[:, 0, 0], ops.equal(positives[:, None], positive), groups, groups)
            directions.append((1, outputs[:, 0], found & (marks[:, :1, 0] != positive)))

        losses, scale = 0.0, SCALE if self.cosine else 1.0
        for width in self.widths:
            pair = self._cut(pairs, width)
            right = scale * ops.sum(pair[:, 0] * pair[:, 1], axis=-1)
            for asking, others, is_rival in directions:
                scores = ops.einsum("kd,qd->kq", self._cut(others, width), scale * pair[:, asking])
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

    def __call__(self, outputs: Tensor, marks: Tensor, block: Tensor | int) -> Tensor:
        present, ranks = ops.cast(marks[:, 0, 0] > 0, "float32"), ops.cast(marks[:, 0, 1], "int32")
        cut = (unit(outputs[..., :width]) for width in self.widths)
        cosines = (ops.sum(pairs[:, 0] * pairs[:, 1], axis=-1) for pairs in cut)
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

    A candidate's second mark is its label, which gives its share of the target.
    """

    def __call__(self, outputs: Tensor, marks: Tensor, block: Tensor | int) -> Tensor:
        logits, labels = ops.where(marks[..., 0] > 0, outputs[..., 0], _HIDDEN), marks[..., 1]
        shares = labels / ops.maximum(ops.sum(labels, axis=-1, keepdims=True), 1e-20)
        return -ops.sum(shares * ops.log_softmax(logits))


def unit(vectors: Tensor) -> Tensor:
    squares = ops.sum(ops.square(vectors), axis=-1, keepdims=True)
    return vectors * ops.rsqrt(ops.maximum(squares, 1e-20))
