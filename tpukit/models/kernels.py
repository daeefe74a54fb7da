"""The arithmetic between an encoder's matmuls, as pure functions of tensors.

Each reads and writes the compute dtype and works in float32 inside, so that a compiler can fuse it
into one sweep over memory. A `key` seeds dropout; None turns dropout off.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

_ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "gelu": lambda x: x * (0.5 + 0.5 * tf.math.erf(x * 0.5**0.5)),  # tf.nn.gelu's erfc is slower
    "gelu_new": functools.partial(tf.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(tf.nn.gelu, approximate=True),
    "relu": tf.nn.relu,
    "silu": lambda x: x * tf.sigmoid(x),
    "tanh": tf.tanh,
}


def dropout(x: tf.Tensor, key: tf.Tensor | None, rate: float) -> tf.Tensor:
    """Drops by a hash of each element's index and the two words of `key`.

    A counter-based generator such as Philox spends ten rounds on a number. Three multiplications
    are enough for a mask, and they fuse with the arithmetic around them, so no mask is stored.
    """
    if key is None or not rate:
        return x
    shape = tf.shape(x)
    lines = tf.reshape(tf.range(tf.reduce_prod(shape[:-1])), shape[:-1])
    # The key comes in before the broadcast, or the indices would be stored as a constant.
    starts = tf.cast(lines * shape[-1], tf.uint32) + key[0]
    bits = (starts[..., None] + tf.cast(tf.range(shape[-1]), tf.uint32)) * _word(0x9E3779B1)
    bits = (bits ^ tf.bitwise.right_shift(bits, 16) ^ key[1]) * _word(0x21F0AAAD)
    bits ^= tf.bitwise.right_shift(bits, 15)
    keep = bits * _word(0x735A2D97) >= _word(int(rate * 2**32))
    return tf.where(keep, x * (1 / (1 - rate)), 0.0)


def layer_norm(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float) -> tf.Tensor:
    centred = x - tf.reduce_mean(x, axis=-1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), axis=-1, keepdims=True)
    return centred * tf.math.rsqrt(variance + epsilon) * gamma + beta


def norm_and_drop(
    x: tf.Tensor,
    gamma: tf.Tensor,
    beta: tf.Tensor,
    key: tf.Tensor | None,
    *,
    epsilon: float,
    rate: float,
    dtype: str,
) -> tf.Tensor:
    return tf.cast(dropout(layer_norm(_wide(x), gamma, beta, epsilon), key, rate), dtype)


def add_and_norm(
    x: tf.Tensor,
    bias: tf.Tensor,
    residual: tf.Tensor,
    gamma: tf.Tensor,
    beta: tf.Tensor,
    key: tf.Tensor | None,
    *,
    epsilon: float,
    rate: float,
) -> tf.Tensor:
    total = dropout(_wide(x) + bias, key, rate) + _wide(residual)
    return tf.cast(layer_norm(total, gamma, beta, epsilon), x.dtype)


def activate(x: tf.Tensor, bias: tf.Tensor, *, name: str) -> tf.Tensor:
    return tf.cast(_ACTIVATIONS[name](_wide(x) + bias), x.dtype)


def split_heads(x: tf.Tensor, bias: tf.Tensor, *, heads: int, size: int) -> list[tf.Tensor]:
    """[rows, length, n * heads * size] to n tensors of [rows, heads, length, size]."""
    rows, length, _ = tf.unstack(tf.shape(x))
    number = x.shape[-1] // (heads * size)
    pairs = zip(tf.split(x, number, axis=-1), tf.split(bias, number), strict=True)
    parts = (tf.cast(_wide(part) + own, x.dtype) for part, own in pairs)
    return [tf.transpose(tf.reshape(p, [rows, length, heads, size]), [0, 2, 1, 3]) for p in parts]


def attention_weights(
    scores: tf.Tensor,
    query_examples: tf.Tensor,
    key_examples: tf.Tensor,
    key: tf.Tensor | None,
    *,
    scale: float,
    rate: float,
) -> tf.Tensor:
    """The softmax of `scores`, over only the tokens of the query's own example."""
    visible = tf.equal(query_examples[:, None, :, None], key_examples[:, None, None, :])
    weights = tf.nn.softmax(_wide(scores) * scale + tf.where(visible, 0.0, -1e9))
    return tf.cast(dropout(weights, key, rate), scores.dtype)


def _wide(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32)


def _word(number: int) -> tf.Tensor:
    return tf.constant(number, tf.uint32)
