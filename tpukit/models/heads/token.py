"""The heads that score single tokens with one linear layer."""

import dataclasses
from typing import Any, ClassVar

from tpukit.models import layers, ops, shapes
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
        examples, marks = rows["slot_examples"], rows["labels"]
        same = ops.equal(examples[:, None, :, None], examples[:, None, None, :])
        rivals = ops.transpose(logits, (0, 2, 1))[:, :, None, :] + ops.where(same, 0.0, -1e9)
        surprise = ops.transpose(ops.logsumexp(rivals, -1), (0, 2, 1)) - logits
        weights = ops.sum(marks, -1)
        return ops.sum(marks * surprise, -1) / ops.maximum(weights, 1.0), weights / 2

    def keras_loss(self, losses: Any) -> Any:
        return losses.SparseCategoricalCrossentropy(from_logits=True)
