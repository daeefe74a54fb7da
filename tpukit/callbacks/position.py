"""Makes a call of `fit` go on at a later step. No callback hears of the steps before it.

Keras's own iterators are run up to that step without training. So a seeded shuffle, a generator or
a `PyDataset` is left just as the stopped run had it.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from tpukit.keras_fit.patching import replaced


def start_at(fit: Mapping[str, Any], epoch: int, batch: int, replay: bool) -> contextlib.ExitStack:
    """Call it when training begins. Its changes undo themselves, as `fit` may fail unheard.

    Args:
        fit: The local variables of Keras's `fit`.
        replay: Whether to read through the batches that are done, or the data leaves them out.
    """
    patches = contextlib.ExitStack()
    (_keras3 if "epoch_iterator" in fit else _tf_keras)(fit, epoch, batch, replay, patches)
    return patches


def _keras3(
    fit: Mapping[str, Any], epoch: int, batch: int, replay: bool, patches: contextlib.ExitStack
) -> None:
    model, data = fit["self"], fit["epoch_iterator"]
    whole_epoch, per_call = data._enumerate_iterator, data.steps_per_execution
    results, start = (
        model._get_metrics_result_or_logs,
        patches.enter_context(contextlib.ExitStack()),
    )

    def rest_of_epoch() -> Iterator[tuple]:
        start.close()
        for _ in range(fit["initial_epoch"], epoch) if replay else ():
            with data.catch_stop_iteration():
                for *_, batches in whole_epoch():
                    next(batches)
                    _read(batches, per_call - 1)
        for call in whole_epoch():  # the number of its first step, ..., and the batches
            if call[0] >= batch:
                yield call
            elif replay:
                _read(call[-1], per_call)

    def first_results(logs: Any) -> Any:
        """An epoch of unknown length may have no step left, and its metrics then no result."""
        patches.close()
        return results(logs) if logs else logs

    start.enter_context(replaced(model, _initial_epoch=epoch))
    start.enter_context(replaced(data, _enumerate_iterator=rest_of_epoch))
    patches.enter_context(replaced(model, _get_metrics_result_or_logs=first_results))


def _tf_keras(
    fit: Mapping[str, Any], epoch: int, batch: int, replay: bool, patches: contextlib.ExitStack
) -> None:
    model, data = fit["self"], fit["data_handler"]
    all_epochs, step, is_over = data.enumerate_epochs, model.train_function, False

    def later_epochs() -> Iterator[tuple]:
        nonlocal is_over
        for number, batches in all_epochs():
            if number == epoch:
                _read(batches, batch if replay else 0)
                data._initial_step = batch
                if is_over := batch == data.inferred_steps:
                    data._inferred_steps = None  # or `first_step` would not be called
            if number >= epoch:
                yield number, batches
            elif replay:
                with data.catch_stop_iteration():
                    for _ in data.steps():
                        next(batches)
                        _read(batches, data.step_increment)

    def first_step(batches: Any) -> Any:
        """An epoch of unknown length may have no step left, and `fit` fails if it gets no logs."""
        patches.close()
        if not is_over:
            with contextlib.suppress(tf.errors.OutOfRangeError):
                return step(batches)
        data._inferred_steps = batch
        unheard = replaced(fit["callbacks"], on_train_batch_end=lambda *_: patches.close())
        patches.enter_context(unheard)
        return {}

    patches.enter_context(replaced(data, enumerate_epochs=later_epochs))
    patches.enter_context(replaced(model, train_function=first_step))


def _read(batches: Any, number: int) -> None:
    collections.deque(itertools.islice(batches, number), maxlen=0)
