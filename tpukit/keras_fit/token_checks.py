"""Refuses the tokenized input that `tpukit train` refuses. A device would compute on with it.

`xp` is NumPy for arrays on the host, and `keras.ops` for tensors.
"""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tpukit.errors import UsageError
from tpukit.models.ops import Tensor
from tpukit.models.spec import ModelSpec

NAMES = ("input_ids", "attention_mask", "token_type_ids")

Tokens = tuple[Tensor, Tensor, Tensor]
"""The ids, the mask and the types, in int32."""


def named(inputs: Any) -> dict[str, Any]:
    """The tokens of a tokenizer's dict, or of a sequence of them in the order of `NAMES`."""
    if not isinstance(inputs, Mapping):
        inputs = dict(zip(NAMES, keras.tree.flatten(inputs), strict=False))
    if "input_ids" not in inputs:
        raise UsageError(f"The model needs input_ids, and was given {', '.join(inputs)}.")
    return {name: inputs[name] for name in NAMES if inputs.get(name) is not None}


def tokens_of(inputs: Any, xp: Any = np) -> Tokens:
    cast = np.asarray if xp is np else xp.cast
    given = {name: cast(x, "int32") for name, x in named(inputs).items()}
    ids = given["input_ids"]
    mask = given.get("attention_mask", xp.ones_like(ids))
    return ids, mask, given.get("token_type_ids", xp.zeros_like(ids))


def check(tokens: Tokens, spec: ModelSpec) -> None:
    for message, holds in rules(tokens, spec, np).items():
        if not holds:
            raise UsageError(message)


def rules(tokens: Tokens, spec: ModelSpec, xp: Any) -> dict[str, Tensor]:
    """Whether each holds, by what to say if it does not. What the shapes show is refused now."""
    ids, mask, types = tokens
    if any(len(x.shape) != 2 for x in tokens):
        raise UsageError(f"The inputs must be [batch, length], and input_ids is {ids.shape}.")
    limit = f"The model takes {spec.max_length} tokens at most. Tokenize with truncation=True."
    if isinstance(length := ids.shape[1], int) and length > spec.max_length:
        raise UsageError(f"The input has {length} tokens. {limit}")

    def below(values: Tensor, end: int) -> Tensor:
        return xp.all((values >= 0) & (values < end))

    starts = xp.maximum(mask - xp.pad(mask, ((0, 0), (1, 0)))[:, :-1], 0)
    vocabulary = f"input_ids must be 0 to {spec.vocab_size - 1}. Are they another model's?"
    found = {
        limit: below(xp.sum(xp.ones_like(ids), 1), spec.max_length + 1),
        vocabulary: below(ids, spec.vocab_size),
        "attention_mask must be 0 or 1.": below(mask, 2),
        "attention_mask has a gap. Padding must be at an end.": below(xp.sum(starts, 1), 2),
    }
    if size := spec.type_vocab_size:
        found[f"token_type_ids must be 0 to {size - 1} for this model."] = below(types * mask, size)
    return found
