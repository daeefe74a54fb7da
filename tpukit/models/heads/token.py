"""The heads that score single tokens with one linear layer."""

import dataclasses
from typing import Any, ClassVar

from tpukit.models import layers, ops, shapes
from tpukit.models.attention import LONGEST_WHOLE
from tpukit.models.heads.base import Head, cross_entropy
from tpukit.models.mode import Mode
from tpukit.models.ops import Tensor, Tensors
from tpukit.models.spec import IGNORED

UNKNOWN_TAG = -1  # the class of a tag that the model lacks


class TokenHead(Head):
    last_layer: ClassVar[str]

    def layers(self) -> shapes.Layers:
        first = self._transform_layers() if self.spec.family.transforms_always else {}
        return {**first, self.last_layer: shapes.linear(self.spec.hidden_size, self.outputs)}

    def logits(self, own: Any, embeddings: Any, x: Tensor, mode: Mode) -> Tensor:
        if self.spec.family.transforms_always:
            x = self._transformed(own, x, mode)
        rate = getattr(self.spec, f"{self.last_layer}_dropout")
        return layers.linear(own.linear, self._dropout(x, 0, rate, mode), mode) + own.linear.bias


class Tagger(TokenHead):
    task = "tagging"
    reads = "some"
    suffix = "ForTokenClassification"
    peft_task = "TOKEN_CLS"
    last_layer = "tagger"

    def loss(self, logits: Tensor, rows: Tensors) -> tuple[Tensor, Any]:
        labels = rows["labels"]
        return cross_entropy(logits, labels), ops.cast(labels != UNKNOWN_TAG, "float32")

    def keras_loss(self, losses: Any) -> Any:
        return losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=IGNORED)


@dataclasses.dataclass(frozen=True)
class Span(TokenHead):
    task = "qa"
    reads = "all"
    suffix = "ForQuestionAnswering"
    peft_task = "QUESTION_ANS"
    last_layer = "span"
    takes_labels = False

    labels: tuple[str, ...] = ("start", "end")

    def loss(self, logits: Tensor, rows: Tensors) -> tuple[Tensor, Any]:
        """Each marked token's share of a softmax over its own example. Start and end weigh half."""
        length, marks = logits.shape[1], rows["labels"]
        is_long = (length or self.spec.max_length) > LONGEST_WHOLE
        surprise = (_by_segments if is_long else _by_pairs)(logits, rows) - logits
        weights = ops.sum(marks, -1)
        return ops.sum(marks * surprise, -1) / ops.maximum(weights, 1.0), weights / 2

    def keras_loss(self, losses: Any) -> Any:
        return losses.SparseCategoricalCrossentropy(from_logits=True)


def _by_pairs(logits: Tensor, rows: Tensors) -> Tensor:
    """For each token, the logsumexp over its example. It has no scatter, which suits a TPU."""
    examples = rows["slot_examples"]
    same = ops.equal(examples[:, None, :, None], examples[:, None, None, :])
    rivals = ops.transpose(logits, (0, 2, 1))[:, :, None, :] + ops.where(same, 0.0, -1e9)
    return ops.transpose(ops.logsumexp(rivals, -1), (0, 2, 1))


def _by_segments(logits: Tensor, rows: Tensors) -> Tensor:
    """The same, in memory that is linear in the length."""
    flat = ops.reshape(logits, (-1, logits.shape[-1]))
    tokens = ops.shape(flat)[0]
    firsts = ops.arange(tokens, dtype="int32") - ops.reshape(rows["position_ids"], (-1,))
    top = ops.take(ops.segment_max(ops.stop_gradient(flat), firsts, tokens), firsts, axis=0)
    sums = ops.take(ops.segment_sum(ops.exp(flat - top), firsts, tokens), firsts, axis=0)
    return ops.reshape(top + ops.log(sums), ops.shape(logits))
