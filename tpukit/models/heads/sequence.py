"""The heads that answer for a whole example, from its first token or the mean of all."""

import dataclasses
from typing import Any

from tpukit.models import kernels, layers, ops, shapes
from tpukit.models.heads.base import Head, cross_entropy, unnamed
from tpukit.models.heads.batch_losses import BatchLoss, Listwise, Pooled
from tpukit.models.heads.modules import Modules
from tpukit.models.heads.scale import TargetScale
from tpukit.models.mode import Mode
from tpukit.models.ops import Tensor, Tensors
from tpukit.models.spec import ModelSpec


@dataclasses.dataclass(frozen=True)
class SequenceHead(Head):
    reads = "first"
    suffix = "ForSequenceClassification"
    peft_task = "SEQ_CLS"
    last_layer = "classifier"

    by_windows: bool = dataclasses.field(default=False, kw_only=True)

    @property
    def pools(self) -> bool:
        return self.spec.pooling == "mean"

    @property
    def batch_loss(self) -> BatchLoss | None:
        return Pooled(self) if self.by_windows else None

    def layers(self) -> shapes.Layers:
        width = self.spec.hidden_size
        pooler = {"pooler": shapes.linear(width, width)}
        first = self._transform_layers() if self.spec.family.transforms_always else pooler
        return {**first, "classifier": shapes.linear(width, self.outputs)}

    def logits(self, own: Any, embeddings: Any, x: Tensor, mode: Mode) -> Tensor:
        spec, scale = self.spec, self.scale
        if spec.family.transforms_always:
            x = self._transformed(own, x, mode)
        else:
            x = ops.cast(self._dropout(x, 0, spec.pooler_input_dropout, mode), x.dtype)
            x = kernels.wide(layers.linear(own.pooler, x, mode))
            x = kernels.activate(x, own.pooler.bias, name=spec.pooler_activation)
        x = layers.linear(own.classifier, self._dropout(x, 1, spec.pooler_dropout, mode), mode)
        return (x + own.classifier.bias) * scale.unit + scale.offset


@dataclasses.dataclass(frozen=True)
class Classifier(SequenceHead):
    task = "classification"
    problem_type = "single_label_classification"

    class_weights: tuple[float, ...] = ()

    def loss(self, logits: Tensor, rows: Tensors) -> tuple[Tensor, Any]:
        return cross_entropy(logits, rows["labels"]), 1.0

    def emphasis(self, rows: Tensors) -> Any:
        if not self.class_weights:
            return 1.0
        return ops.take(ops.array(self.class_weights, "float32"), rows["labels"], axis=0)

    def keras_loss(self, losses: Any) -> Any:
        return losses.SparseCategoricalCrossentropy(from_logits=True)


class MultiLabel(SequenceHead):
    task = "multilabel"
    problem_type = "multi_label_classification"

    def loss(self, logits: Tensor, rows: Tensors) -> tuple[Tensor, Any]:
        return ops.mean(ops.softplus(logits) - logits * rows["labels"], axis=-1), 1.0

    def keras_loss(self, losses: Any) -> Any:
        return losses.BinaryCrossentropy(from_logits=True)


@dataclasses.dataclass(frozen=True)
class OneOutput(SequenceHead):
    labels: tuple[str, ...] = unnamed(1)

    @classmethod
    def is_in(cls, spec: ModelSpec) -> bool:
        return spec.has_head(cls.suffix) and len(spec.label_names) == 1

    @property
    def scale(self) -> TargetScale:
        return TargetScale.of_config(self.spec.config) if self.outputs == 1 else TargetScale()


class Regressor(OneOutput):
    task = "regression"
    problem_type = "regression"

    def loss(self, logits: Tensor, rows: Tensors) -> tuple[Tensor, Any]:
        """The squared error in the labels' units, with the gradient that it has in the head's."""
        error = ops.squeeze(logits, -1) - rows["labels"]
        scaled = ops.square(error / self.scale.unit)
        return ops.stop_gradient(ops.square(error)) + (scaled - ops.stop_gradient(scaled)), 1.0

    def keras_loss(self, losses: Any) -> Any:
        return losses.MeanSquaredError()


@dataclasses.dataclass(frozen=True)
class Reranker(OneOutput):
    task = "reranking"
    takes_labels = False

    listwise: bool = False

    @property
    def batch_loss(self) -> Listwise | None:
        return Listwise() if self.listwise else None

    def loss(self, logits: Tensor, rows: Tensors) -> tuple[Tensor, Any]:
        logits = ops.squeeze(logits, -1)
        if self.listwise:
            return ops.zeros_like(logits), 0.0
        return ops.softplus(logits) - logits * rows["labels"], 1.0

    def config(self) -> dict[str, Any]:
        sigmoid = Modules.of_config(self.spec.config).sigmoid
        name = "torch.nn.modules." + ("activation.Sigmoid" if sigmoid else "linear.Identity")
        return {**super().config(), "sentence_transformers": {"activation_fn": name}}
