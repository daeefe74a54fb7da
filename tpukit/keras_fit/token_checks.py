"""Refuses the tokenized input that `tpukit train` refuses. A device would compute on with it."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tpukit.errors import UsageError
from tpukit.models.spec import ModelSpec

_NAMES = ("input_ids", "attention_mask", "token_type_ids")


def tokens_of(inputs: Any) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The ids, mask and types in a tokenizer's dict, or in a sequence of them in that order."""
    if not isinstance(inputs, Mapping):
        inputs = dict(zip(_NAMES, tf.nest.flatten(inputs), strict=False))
    if "input_ids" not in inputs:
        raise UsageError(f"The model needs input_ids, and was given {', '.join(inputs)}.")
    ids = tf.cast(inputs["input_ids"], tf.int32)
    mask = tf.cast(inputs.get("attention_mask", tf.ones_like(ids)), tf.int32)
    return ids, mask, tf.cast(inputs.get("token_type_ids", tf.zeros_like(ids)), tf.int32)


def check(ids: tf.Tensor, mask: tf.Tensor, types: tf.Tensor, spec: ModelSpec) -> tf.Tensor:
    """Raises now, or when the graph runs. XLA drops assertions, so this also returns the answer."""
    limit = f"The model takes {spec.max_length} tokens at most. Tokenize with truncation=True."
    if (ids.shape[1] or 0) > spec.max_length:
        raise UsageError(f"The input has {ids.shape[1]} tokens. {limit}")
    starts = tf.nn.relu(mask - tf.pad(mask[:, :-1], [[0, 0], [1, 0]]))
    rules = {
        limit: tf.shape(ids)[1] <= spec.max_length,
        f"input_ids must be 0 to {spec.vocab_size - 1}. Are they another model's?": _below(
            ids, spec.vocab_size
        ),
        "attention_mask must be 0 or 1.": _below(mask, 2),
        "attention_mask has a gap. Padding must be at an end.": _below(tf.reduce_sum(starts, 1), 2),
    }
    if size := spec.type_vocab_size:
        rules[f"token_type_ids must be 0 to {size - 1} for this model."] = _below(
            types * mask, size
        )

    for message, holds in rules.items():
        if tf.executing_eagerly() and not holds:
            raise UsageError(message)
        if tf.inside_function() and not tf.__internal__.get_enclosing_xla_context():
            tf.raw_ops.Assert(condition=holds, data=[message])
    return tf.reduce_all(list(rules.values()))


def _below(values: tf.Tensor, limit: int) -> tf.Tensor:
    return tf.reduce_all((values >= 0) & (values < limit))
