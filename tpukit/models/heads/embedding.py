"""The head that makes one vector of a text, as sentence-transformers' modules do."""

import dataclasses
import functools
from typing import Any

from tpukit.models import kernels, layers, ops, shapes
from tpukit.models.heads.base import Head, members
from tpukit.models.heads.batch_losses import BatchLoss, Contrastive, CoSent, unit
from tpukit.models.heads.modules import ACTIVATIONS, Modules, class_name
from tpukit.models.mode import Mode
from tpukit.models.ops import Tensor, Tensors
from tpukit.models.spec import ModelSpec


@dataclasses.dataclass(frozen=True)
class Embedder(Head):
    """A text's pick is the first of its tokens to be pooled, which may follow a prompt."""

    task = "embedding"
    reads = "first"
    suffix = "Model"
    takes_labels = False
    output_name = "sentence_embedding"

    loss_name: str = "contrastive"
    widths: tuple[int, ...] = ()

    @classmethod
    def is_in(cls, spec: ModelSpec) -> bool:
        return True

    @functools.cached_property
    def modules(self) -> Modules:
        return Modules.of_config(self.spec.config)

    @property
    def pools(self) -> bool:
        return tuple(self.modules.pooling) != ("cls",)

    @property
    def outputs(self) -> int:
        dense, pooled = self.modules.dense, len(self.modules.pooling) * self.spec.hidden_size
        return dense[-1]["out_features"] if dense else pooled

    @property
    def batch_loss(self) -> BatchLoss:
        widths = self.widths or (self.outputs,)
        if self.loss_name == "cosent":
            return CoSent(widths)
        return Contrastive(widths, self.loss_name == "symmetric", self.modules.cosine)

    def layers(self) -> shapes.Layers:
        return {
            f"dense_{index}": shapes.linear(x["in_features"], x["out_features"], 0, x["bias"])
            for index, x in enumerate(self.modules.dense)
        }

    def pooled(self, states: Tensor, rows: Tensors) -> Tensor:
        places = ops.arange(ops.shape(states)[1], dtype="int32")
        picks = ops.cast(rows["picks"], "int32")[:, :, None]
        own = ops.cast(members(rows) & (places >= picks), "float32")
        states, count = kernels.wide(states), ops.maximum(ops.sum(own, -1, keepdims=True), 1.0)

        def pool(name: str) -> Tensor:
            if name == "max":
                return ops.max(ops.where(own[..., None] > 0, states[:, None], -1e4), axis=2)
            if name in ("cls", "lasttoken"):
                chosen = picks + (ops.cast(count, "int32") - 1) * int(name == "lasttoken")
                return ops.matmul(ops.cast(ops.equal(places, chosen), "float32"), states)
            if name == "weightedmean":
                weights = own * ops.cast(rows["position_ids"][:, None, :] + 1, "float32")
                total = ops.maximum(ops.sum(weights, -1, keepdims=True), 1.0)
                return ops.matmul(weights, states) / total
            return ops.matmul(own, states) / (count if name == "mean" else ops.sqrt(count))

        return ops.concatenate(list(map(pool, self.modules.pooling)), axis=-1)

    def logits(self, own: Any, embeddings: Any, x: Tensor, mode: Mode) -> Tensor:
        x = kernels.wide(x)
        for index, dense in enumerate(self.modules.dense):
            layer = getattr(own, f"dense_{index}")
            x, bias = layers.linear(layer, x, mode), layers.bias(layer)
            name = ACTIVATIONS[class_name(dense["activation_function"])]
            x = kernels.activate(x, bias, name=name) if name else kernels.biased(x, bias)
        return unit(x) if self.modules.normalize else x

    def loss(self, logits: Tensor, rows: Tensors) -> tuple[Tensor, Any]:
        return ops.zeros_like(logits[..., 0]), 0.0

    def config(self) -> dict[str, Any]:
        return {**super().config(), **self.modules.as_config()}
