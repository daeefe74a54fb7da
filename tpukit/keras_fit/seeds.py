"""Gives each replica its own random draws. Keras 3's generators hold one state on all of them."""

import functools
from typing import Any

import tensorflow as tf
from keras.src.backend.common import global_state


def differ_by_replica(model: Any) -> None:
    """Changes the seed generators of `model` for good. Their state, which is saved, is the same."""
    owned = (getattr(layer, "_seed_generators", ()) for layer in model._flatten_layers())
    unowned = global_state.get_global_attribute("global_seed_generator")
    for generator in filter(None, [unowned, *(each for some in owned for each in some)]):
        vars(generator).setdefault("next", functools.partial(_next, generator))


def _next(generator: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
    seed = type(generator).next(generator, *args, **kwargs)
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return seed
    replica = tf.cast(context.replica_id_in_sync_group, seed.dtype)
    return tf.random.experimental.stateless_fold_in(seed, replica, "philox")
