"""The head that scores each word against the encoder's own word embeddings."""

from typing import Any

from tpukit.models import kernels, layers, shapes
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
        spec.require(spec.family.masked_lm_requires, "--task=mlm")
        return super().is_in(spec) or spec.has_head("BertForPreTraining")

    @property
    def outputs(self) -> int:
        return self.spec.vocab_size

    def layers(self) -> shapes.Layers:
        decoder = {"decoder": {"bias": (self.outputs,)}} if self.spec.decoder_bias else {}
        return {**self._transform_layers(), **decoder}

    def logits(self, own: Any, embeddings: Any, x: Tensor, mode: Mode) -> Tensor:
        x = self._transformed(own, x, mode)
        scores = layers.project(x, embeddings.word.embeddings, transposed=True)
        return kernels.biased(scores, own.decoder.bias if self.spec.decoder_bias else None)

    def loss(self, logits: Tensor, rows: Tensors) -> tuple[Tensor, Any]:
        return cross_entropy(logits, rows["labels"]), 1.0

    def keras_loss(self, losses: Any) -> Any:
        return losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=IGNORED)
