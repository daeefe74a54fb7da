"""The head that scores each word against the encoder's own word embeddings."""

from typing import Any

from tpukit.errors import UsageError
from tpukit.models import kernels, layers, ops, shapes
from tpukit.models.heads.base import Head, cross_entropy
from tpukit.models.mode import Mode
from tpukit.models.ops import Tensor, Tensors
from tpukit.models.spec import IGNORED, ModelSpec


class MaskedLM(Head):
    task = "mlm"
    reads = "some"
    suffix = "ForMaskedLM"
    takes_labels = False
    scores_words = True

    @classmethod
    def is_in(cls, spec: ModelSpec) -> bool:
        if spec.config.get("tie_word_embeddings") is False:
            raise UsageError("--task=mlm needs a model whose head shares its word embeddings.")
        return super().is_in(spec) or spec.has_head("ForPreTraining")

    @property
    def outputs(self) -> int:
        return self.spec.vocab_size

    def layers(self) -> shapes.Layers:
        width = self.spec.hidden_size
        return {
            "transform": shapes.linear(width, width),
            "norm": shapes.norm(width),
            "decoder": {"bias": (self.outputs,)},
        }

    def logits(self, own: Any, embeddings: Any, x: Tensor, mode: Mode) -> Tensor:
        spec = self.spec
        activation = spec.family.transform_activation or spec.activation
        x = layers.linear(own.transform, x, mode)
        x = mode.apply(kernels.activate, x, own.transform.bias, name=activation)
        x = mode.apply(
            kernels.norm_and_drop,
            *(x, own.norm.gamma, own.norm.beta, None, None),
            epsilon=spec.norm_epsilon,
            rate=0.0,
            dtype=ops.dtype(x),
        )
        scores = layers.project(x, embeddings.word.embeddings, transposed=True)
        return kernels.wide(scores) + own.decoder.bias

    def loss(self, logits: Tensor, rows: Tensors) -> tuple[Tensor, Any]:
        return cross_entropy(logits, rows["labels"]), 1.0

    def keras_loss(self, losses: Any) -> Any:
        return losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=IGNORED)
