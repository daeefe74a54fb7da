"""Runs a model's blocks again in the backward pass, in place of storing their activations."""

import collections
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record

from tpukit.config import RECOMPUTE_POLICIES
from tpukit.devices import backends
from tpukit.engines.tensorflow.recompute import recomputed
from tpukit.errors import UsageError
from tpukit.keras_fit import autograph
from tpukit.keras_fit.calls import is_a
from tpukit.keras_fit.patching import replaced
from tpukit.keras_fit.replay import Replay

Model = TypeVar("Model", bound=Any)


def recompute(model: Model, policy: str = "full", layers: Iterable[Any] | None = None) -> Model:
    """Trades time for memory in training, and leaves the gradients as they were.

    Args:
        policy: "full" recomputes each repeated block, "attention" only the attention layers, and
            "none" undoes an earlier call.
        layers: The blocks, for a model in which they cannot be found.
    """
    backends.require_tensorflow("tpukit.recompute")
    if policy not in RECOMPUTE_POLICIES:
        raise UsageError(f"policy must be one of {', '.join(RECOMPUTE_POLICIES)}, not {policy!r}.")
    everything = list(model._flatten_layers())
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
        vars(layer)["call"] = _recomputing(layer)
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


def _recomputing(layer: Any) -> Callable[..., Any]:
    original = layer.call
    takes_training = "training" in inspect.signature(original).parameters

    @autograph.unconverted
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        first_run = autograph.as_keras_would(original)
        if not record.could_possibly_record():  # no gradient will be taken
            return first_run(*args, **kwargs)
        context = {} if takes_training else {"training": _is_training(layer)}

        def second_run(*args: Any, **kwargs: Any) -> Any:
            # The backward pass is outside Keras's call, which sets `training` and casts weights.
            with replaced(layer, call=original):
                return layer(*args, **{**context, **kwargs})

        return _run_twice(first_run, second_run, (args, kwargs), Replay(layer))

    call.recomputes = True  # type: ignore[attr-defined]
    return call


def _run_twice(first_run: Callable, second_run: Callable, arguments: Any, replay: Replay) -> Any:
    """`recomputed` for any nest of arguments and results. Only floats pass through it."""
    results: list[Any] = []
    masks = _masks(arguments)  # an attention layer takes them off its inputs

    def run(*inputs: tf.Tensor) -> list[tf.Tensor]:
        args, kwargs = _with_floats(arguments, inputs, masks)
        if not results:
            with replay.recording():
                results.append(first_run(*args, **kwargs))
            return _floats(results[0])
        with replay.replaying(after=inputs[0]):
            again = _floats(second_run(*args, **kwargs))
        if tf.executing_eagerly() and not all(map(_same, again, _floats(results[0]))):
            raise replay.refusal("its result changed")
        return again

    if not (inputs := _floats(arguments)):
        return first_run(*arguments[0], **arguments[1])
    outputs = recomputed(run, *inputs)
    return _with_floats(results[0], outputs, _masks(results[0]))


def _is_float(x: Any) -> bool:
    return isinstance(x, tf.Tensor) and x.dtype.is_floating


def _floats(nest: Any) -> list[tf.Tensor]:
    return list(filter(_is_float, tf.nest.flatten(nest)))


def _masks(nest: Any) -> list[tf.Tensor | None]:
    return [getattr(x, "_keras_mask", None) for x in _floats(nest)]


def _with_floats(nest: Any, floats: Sequence[tf.Tensor], masks: Sequence[tf.Tensor | None]) -> Any:
    """`nest` with `floats` in place of its own."""
    for x, mask in zip(floats, masks, strict=True):
        if mask is not None:
            x._keras_mask = mask
    supply = iter(floats)
    return tf.nest.map_structure(lambda x: next(supply) if _is_float(x) else x, nest)


def _same(a: tf.Tensor, b: tf.Tensor) -> bool:
    a, b = tf.cast(a, tf.float32), tf.cast(b, tf.float32)
    return np.allclose(a, b, rtol=1e-2, atol=1e-4) or not np.isfinite(a).all()


def _is_training(layer: Any) -> bool | None:
    """What the call in progress was told, for a layer that is not told itself."""
    if hasattr(layer, "_get_call_context"):
        return getattr(layer._get_call_context(), "training", None)
    return sys.modules["tf_keras.src.engine.base_layer_utils"].call_context().training
