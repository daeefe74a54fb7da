"""Makes a call of `fit` go on at a later step. No callback hears of the steps before it.

Keras's own iterators are run up to that step without training. So a seeded shuffle, a generator or
a `PyDataset` is left just as the stopped run had it.
"""

import contextlib
from typing import Any

from tpukit.keras_fit.lines.base import Fit, Line
from tpukit.keras_fit.patching import replaced


class Position(contextlib.ExitStack):
    """Make it when training begins. It stands between `fit` and the callbacks until that step.

    Each change to the model lasts only until its first use, as `fit` may fail unheard.

    Args:
        replay: Whether to read through the batches that are done, or the data leaves them out.
    """

    def __init__(self, line: Line, fit: Fit, epoch: int, batch: int, replay: bool) -> None:
        super().__init__()
        self._model, self._hooks, self._goal = line.model, fit["callbacks"], (epoch, batch)
        self._idle = line.idle_function(fit, replay)
        self._tell_of_epoch = self._hooks.on_epoch_begin
        self._on_model = self.enter_context(contextlib.ExitStack())
        self._on_model.enter_context(line.start_at_epoch(fit, epoch, replay))
        self.enter_context(
            replaced(
                self._hooks,
                on_epoch_begin=self._begin_epoch,
                on_train_batch_begin=self._begin_step,
                on_train_batch_end=lambda *_: None,
            )
        )

    def _begin_epoch(self, epoch: int, logs: Any = None) -> None:
        self._on_model.close()
        self._epoch = epoch
        self._tell_of_epoch(epoch, logs)

    def _begin_step(self, batch: int, logs: Any = None) -> None:
        if (self._epoch, batch) < self._goal:
            self._on_model.enter_context(replaced(self._model, train_function=self._pass_step))
        else:
            self.close()
            self._hooks.on_train_batch_begin(batch, logs)

    def _pass_step(self, *arguments: Any) -> Any:
        self._on_model.close()
        return self._idle(*arguments)
