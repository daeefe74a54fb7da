"""The variables of a Keras training run, and the place in `fit` at which it goes on."""

import contextlib
from typing import Any

import tensorflow as tf

from tpukit.dropin.patching import replaced


def variables(model: Any) -> dict[str, Any]:
    """Named by position and shape: Keras's own names change from one process to the next."""
    optimizer = model.optimizer
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    with model.distribute_strategy.scope():
        if hasattr(inner, "_create_all_weights"):  # one of tf_keras's legacy optimizers
            inner._create_all_weights(model.trainable_variables)
        elif not getattr(optimizer, "built", False):
            optimizer.build(model.trainable_variables)

    own = optimizer.variables
    state = list(own() if callable(own) else own)
    if not _is_keras3(model):  # tf_keras leaves these out
        extras = [getattr(optimizer, "dynamic_counter", None), inner.learning_rate]
        extras.append(getattr(getattr(optimizer, "_loss_scale", None), "current_loss_scale", None))
        state += [extra for extra in extras if isinstance(extra, tf.Variable)]
    return {
        f"{group}/{index}/{'x'.join(map(str, variable.shape))}": variable
        for group, members in (("model", model.variables), ("optimizer", state))
        for index, variable in enumerate(members)
    }


def starting_at(model: Any, epoch: int, batch: int) -> contextlib.ExitStack:
    """Called when training begins, makes `fit` start with step `batch` of `epoch`.

    The model is itself again before that step, as no callback hears of an exception in it.
    """
    patch = contextlib.ExitStack()
    if not _is_keras3(model):

        def counters(*_: Any) -> tuple[int, int]:
            patch.close()
            return epoch, batch

        patch.enter_context(replaced(model, _maybe_load_initial_counters_from_ckpt=counters))
        return patch

    # Keras 3 begins every epoch at its first step, so the steps that are done take no data.
    step, calls = model.train_function, iter(range(0, batch, model.steps_per_execution))

    def train_function(iterator: Any) -> Any:
        if next(calls, None) is not None:
            return {}
        patch.close()
        return step(iterator)

    patch.enter_context(replaced(model, _initial_epoch=epoch, train_function=train_function))
    return patch


def _is_keras3(model: Any) -> bool:
    return hasattr(model, "_initial_epoch")
