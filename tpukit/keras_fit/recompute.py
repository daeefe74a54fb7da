"""Runs a model's blocks again in the backward pass, in place of storing their activations."""

import collections
import functools
from collections.abc import Iterable
from typing import Any, TypeVar

from tpukit.config import RECOMPUTE_POLICIES
from tpukit.errors import UsageError
from tpukit.keras_fit import autograph
from tpukit.keras_fit.calls import is_a
from tpukit.keras_fit.lines import Line, line_of

Model = TypeVar("Model", bound=Any)


def recompute(model: Model, policy: str = "full", layers: Iterable[Any] | None = None) -> Model:
    """Trades time for memory in training, and leaves the gradients as they were.

    Args:
        policy: "full" recomputes each repeated block, "attention" only the attention layers, and
            "none" undoes an earlier call.
        layers: The blocks, for a model in which they cannot be found.
    """
    if policy not in RECOMPUTE_POLICIES:
        raise UsageError(f"policy must be one of {', '.join(RECOMPUTE_POLICIES)}, not {policy!r}.")
    line, everything = line_of(model), list(model._flatten_layers())
    ours = [layer for layer in everything if is_a(layer, "PretrainedModel")]
    if ours and layers is not None:
        raise UsageError("A model from tpukit.from_pretrained knows its blocks. Pass no layers.")
    chosen = [] if ours or policy == "none" else _choose(model, policy, layers)

    for layer in everything:
        if hasattr(vars(layer).get("call"), "recomputes"):
            del vars(layer)["call"]
    for layer in ours:
        layer.recompute_policy = policy
    for layer in chosen:
        vars(layer)["call"] = _recomputing(layer, line)
    vars(model)["train_function"] = None
    return model


def _choose(model: Any, policy: str, layers: Iterable[Any] | None) -> list[Any]:
    blocks = _repeated_blocks(model) if layers is None else list(layers)
    if not {*map(id, blocks)} <= {*map(id, model._flatten_layers(include_self=False))}:
        raise UsageError(f"layers must be layers of {model.name}, such as model.layers[1:3].")
    if policy == "attention":
        blocks = [layer for block in blocks or [model] for layer in _attention_layers(block)]
    if not blocks:
        wanted = "attention layers" if policy == "attention" else "repeated blocks"
        raise UsageError(f"Found no {wanted} in {model.name}. Name the blocks with layers=[...].")
    return list({id(block): block for block in blocks}.values())


def _children(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def _repeated_blocks(layer: Any) -> list[Any]:
    """The outermost layers that are made of layers, and have a sibling of their class."""
    nested = [child for child in _children(layer) if _children(child)]
    kinds = collections.Counter(map(type, nested))
    return [
        block
        for child in nested
        for block in ([child] if kinds[type(child)] > 1 else _repeated_blocks(child))
    ]


def _attention_layers(layer: Any) -> list[Any]:
    if "Attention" in type(layer).__name__:
        return [layer]
    return [found for child in _children(layer) for found in _attention_layers(child)]


def _recomputing(layer: Any, line: Line) -> Any:
    twice = line.recomputing(layer)

    @autograph.unconverted
    @functools.wraps(layer.call)  # Keras reads its signature
    def call(*args: Any, **kwargs: Any) -> Any:
        return twice(*args, **kwargs)

    vars(call).update(recomputes=True)
    return call
