"""Runs a block again in TensorFlow's backward pass, with the same draws and no second update."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record

from tpukit.engines.tensorflow.recompute import recomputed
from tpukit.errors import UsageError
from tpukit.keras_fit import autograph
from tpukit.keras_fit.calls import is_a
from tpukit.keras_fit.patching import replaced

_DRAWS = ("Random", "Stateful", "Rng", "TruncatedNormal", "ParameterizedTruncated", "Multinomial")
_WRITES = ("Assign", "ResourceScatter")

Draw = Callable[[], tf.Tensor]
Seeding = Callable[[Draw], tf.Tensor]
"""Gives a random layer its seed, in place of the draw that it would have made."""


class Replay:
    """Notes the seeds that the random layers within `block` draw, and hands them out again."""

    def __init__(self, block: Any) -> None:
        self._block, self._original = block, block.call
        self._takes_training = "training" in inspect.signature(block.call).parameters

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Takes any nest of arguments, and returns any. Only floats pass through `recomputed`."""
        first_run, arguments = autograph.as_keras_would(self._original), (args, kwargs)
        if not (record.could_possibly_record() and _floats(arguments)):  # no gradient is taken
            return first_run(*args, **kwargs)
        context = {} if self._takes_training else {"training": self._is_training()}
        masks = _masks(arguments)  # an attention layer takes them off its inputs
        seeds: list[tf.Tensor] = []
        results: list[Any] = []

        def note(draw: Draw) -> tf.Tensor:
            seeds.append(draw())
            return seeds[-1]

        def run(*inputs: tf.Tensor) -> list[tf.Tensor]:
            args, kwargs = _with_floats(arguments, inputs, masks)
            if not results:
                with self._seeded(note):
                    results.append(first_run(*args, **kwargs))
                return _floats(results[0])
            # The backward pass is outside Keras's call, which sets `training` and casts weights.
            with self._replaying(seeds, inputs[0]), replaced(self._block, call=self._original):
                again = _floats(self._block(*args, **{**context, **kwargs}))
            if tf.executing_eagerly() and not all(map(_same, again, _floats(results[0]))):
                raise self._refusal("its result changed")
            return again

        outputs = recomputed(run, *_floats(arguments))
        return _with_floats(results[0], outputs, _masks(results[0]))

    @contextlib.contextmanager
    def _replaying(self, seeds: Sequence[tf.Tensor], after: tf.Tensor) -> Iterator[None]:
        """The seeds wait for `after`, or a compiler would keep the first run's masks."""
        zero = tf.reduce_any(tf.math.is_nan(tf.reshape(after, [-1])[:1]))
        supply = iter([seed + tf.cast(zero, seed.dtype) for seed in seeds])
        kinds = ("BatchNormalization", "BatchNormalizationBase")
        norms = [layer for layer in self._block._flatten_layers() if is_a(layer, *kinds)]
        graph = tf.compat.v1.get_default_graph()
        earlier = len(graph.get_operations())
        with self._seeded(lambda _: next(supply)), contextlib.ExitStack() as stack:
            for norm in norms:  # its moving statistics have had this batch already
                stack.enter_context(replaced(norm, momentum=1.0))
            yield
        for op in graph.get_operations()[earlier:]:
            if op.type.startswith(_DRAWS if norms else _DRAWS + _WRITES):
                raise self._refusal(f"it uses {op.type}")

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(
            f"tpukit.recompute cannot run {self._block.name} a second time: {reason}. A block may "
            "draw random numbers only through Keras's random layers, or a SeedGenerator that it "
            "owns, and may not write to variables. Choose other blocks with layers=[...]."
        )

    @contextlib.contextmanager
    def _seeded(self, seeding: Seeding) -> Iterator[None]:
        owned = {id(x): x for each in self._block._flatten_layers() for x in self._generators(each)}
        with contextlib.ExitStack() as stack:
            for generator in owned.values():
                stack.enter_context(replaced(generator, **self._stand_ins(generator, seeding)))
            yield

    # tf_keras does these in another way.

    def _is_training(self) -> bool | None:
        """What the call in progress was told, for a block that is not told itself."""
        return getattr(self._block._get_call_context(), "training", None)

    def _generators(self, layer: Any) -> Sequence[Any]:
        return layer._seed_generators

    def _stand_ins(self, generator: Any, seeding: Seeding) -> dict[str, Any]:
        return {"next": functools.partial(seeding, generator.next)}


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
