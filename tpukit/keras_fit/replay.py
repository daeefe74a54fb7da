"""Makes the second run of a block repeat the first: the same random draws, and no second update."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tpukit.errors import UsageError
from tpukit.keras_fit.calls import is_a
from tpukit.keras_fit.patching import replaced

_DRAWS = ("Random", "Stateful", "Rng", "TruncatedNormal", "ParameterizedTruncated", "Multinomial")
_WRITES = ("Assign", "ResourceScatter")

Draw = Callable[[], tf.Tensor]


class Replay:
    """Notes the seeds that the random layers within `block` draw, and hands them out again."""

    def __init__(self, block: Any) -> None:
        self._block, self._layers = block, list(block._flatten_layers())
        self._seeds: list[tf.Tensor] = []

    def recording(self) -> contextlib.AbstractContextManager[None]:
        def note(draw: Draw) -> tf.Tensor:
            self._seeds.append(draw())
            return self._seeds[-1]

        return self._seeded(note)

    @contextlib.contextmanager
    def replaying(self, after: tf.Tensor) -> Iterator[None]:
        """The seeds wait for `after`, or a compiler would keep the first run's masks."""
        zero = tf.reduce_any(tf.math.is_nan(tf.reshape(after, [-1])[:1]))
        seeds = iter([seed + tf.cast(zero, seed.dtype) for seed in self._seeds])
        kinds = ("BatchNormalization", "BatchNormalizationBase")
        norms = [layer for layer in self._layers if is_a(layer, *kinds)]
        graph = tf.compat.v1.get_default_graph()
        earlier = len(graph.get_operations())
        with self._seeded(lambda _: next(seeds)), contextlib.ExitStack() as stack:
            for norm in norms:  # its moving statistics have had this batch already
                stack.enter_context(replaced(norm, momentum=1.0))
            yield
        for op in graph.get_operations()[earlier:]:
            if op.type.startswith(_DRAWS if norms else _DRAWS + _WRITES):
                raise self.refusal(f"it uses {op.type}")

    def refusal(self, reason: str) -> UsageError:
        return UsageError(
            f"tpukit.recompute cannot run {self._block.name} a second time: {reason}. A block may "
            "draw random numbers only through Keras's random layers, or a SeedGenerator that it "
            "owns, and may not write to variables. Choose other blocks with layers=[...]."
        )

    @contextlib.contextmanager
    def _seeded(self, seed: Callable[[Draw], tf.Tensor]) -> Iterator[None]:
        keras3 = {id(g): g for x in self._layers for g in getattr(x, "_seed_generators", ())}
        legacy = [x._random_generator for x in self._layers if hasattr(x, "_random_generator")]
        with contextlib.ExitStack() as stack:
            for generator in keras3.values():
                stack.enter_context(
                    replaced(generator, next=functools.partial(seed, generator.next))
                )
            for generator in legacy:  # tf_keras's draws are stateful, so only the seed is left so
                draw = functools.partial(_stateful_seed, generator)
                stateless = functools.partial(seed, draw)
                stack.enter_context(
                    replaced(
                        generator,
                        _built=True,
                        _rng_type="stateless",
                        make_seed_for_stateless_op=stateless,
                    )
                )
            yield


def _stateful_seed(generator: Any) -> tf.Tensor:
    """XLA merges unseeded draws of one shape, so each is marked with its site and its replica."""
    context = tf.distribute.get_replica_context()
    replica = tf.cast(context.replica_id_in_sync_group if context else 0, tf.int32)
    drawn = tf.random.uniform([2], 0, tf.int32.max, tf.int32, seed=generator.make_legacy_seed())
    return tf.bitwise.bitwise_xor(drawn, tf.stack([random.getrandbits(31), replica]))
