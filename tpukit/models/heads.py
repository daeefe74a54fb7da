"""The heads. Each turns the hidden states of a row's slots into float32 logits."""

import tensorflow as tf

from tpukit.models import kernels
from tpukit.models.encoder import Encoder
from tpukit.models.layers import Layer, Linear, Mode, Norm, project
from tpukit.models.spec import MASKED_LM, SEQUENCE, TOKEN, Architecture, ModelSpec


class SequenceHead(Layer):
    def __init__(self, spec: ModelSpec, outputs: int) -> None:
        super().__init__("head")
        self.spec = spec
        self.pooler = Linear("pooler", spec.hidden_size, spec.hidden_size)
        self.classifier = Linear("classifier", spec.hidden_size, outputs)

    def call(self, x: tf.Tensor, mode: Mode) -> tf.Tensor:
        spec = self.spec
        input_key, pooled_key = mode.keys(place=spec.layers + 1, number=2)
        if spec.family.drops_head_input:
            dropped = kernels.dropout(tf.cast(x, tf.float32), input_key, spec.pooler_dropout)
            x = tf.cast(dropped, x.dtype)
        x = tf.cast(self.pooler(x), tf.float32)
        x = kernels.activate(x, self.pooler.bias, name=spec.family.pooler_activation)
        x = kernels.dropout(x, pooled_key, spec.pooler_dropout)
        return self.classifier(x) + self.classifier.bias


class TokenHead(Layer):
    def __init__(self, spec: ModelSpec, name: str, outputs: int, dropout: float) -> None:
        super().__init__("head")
        self.spec, self.dropout = spec, dropout
        self.linear = Linear(name, spec.hidden_size, outputs)

    def call(self, x: tf.Tensor, mode: Mode) -> tf.Tensor:
        (key,) = mode.keys(place=self.spec.layers + 1, number=1)
        x = kernels.dropout(tf.cast(x, tf.float32), key, self.dropout)
        return self.linear(x) + self.linear.bias


class Bias(Layer):
    def __init__(self, name: str, size: int) -> None:
        super().__init__(name)
        self.bias = self.weight("bias", size)


class MaskedLMHead(Layer):
    """Scores each word against the encoder's own word embeddings."""

    def __init__(self, spec: ModelSpec, encoder: Encoder) -> None:
        super().__init__("head")
        self.spec = spec
        self.transform = Linear("transform", spec.hidden_size, spec.hidden_size)
        self.norm = Norm("norm", spec.hidden_size)
        self.decoder = Bias("decoder", spec.vocab_size)
        self.words = lambda: encoder.embeddings.word.embeddings  # read here, owned there

    def call(self, x: tf.Tensor, mode: Mode) -> tf.Tensor:
        spec = self.spec
        activation = spec.family.transform_activation or spec.activation
        x = mode.apply(kernels.activate, self.transform(x), self.transform.bias, name=activation)
        x = mode.apply(
            kernels.norm_and_drop,
            *(x, self.norm.gamma, self.norm.beta, None),
            epsilon=spec.norm_epsilon,
            rate=0.0,
            dtype=x.dtype.name,
        )
        return tf.cast(project(x, self.words(), transposed=True), tf.float32) + self.decoder.bias


def build_head(architecture: Architecture, encoder: Encoder) -> Layer:
    spec, outputs = architecture.spec, architecture.outputs
    if architecture.head == SEQUENCE:
        return SequenceHead(spec, outputs)
    if architecture.head == MASKED_LM:
        return MaskedLMHead(spec, encoder)
    if architecture.head == TOKEN:
        return TokenHead(spec, "tagger", outputs, spec.tagger_dropout)
    return TokenHead(spec, "span", outputs, spec.span_dropout)
