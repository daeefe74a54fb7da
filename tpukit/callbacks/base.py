"""A Keras 3 callback that tf_keras accepts too."""

import contextlib
import itertools
import os
from types import FrameType
from typing import Any

import keras

from tpukit import storage
from tpukit.engines.base import Engine
from tpukit.keras_fit import calls
from tpukit.keras_fit.legacy.callback import TfKerasHooks
from tpukit.keras_fit.lines import Line, line_of
from tpukit.models.network import Network

Logs = dict[str, Any] | None

_HELD: dict[contextlib.ExitStack, FrameType] = {}  # what callbacks hold, and for which run


class Callback(TfKerasHooks, keras.callbacks.Callback):
    """On JAX, reading `self.model` in the middle of an epoch writes the state back to its
    variables. That takes time, so a hook that runs after every step reads `self._model`.
    """

    @property
    def in_trainer(self) -> bool:
        """Whether `tpukit.train` is calling, and not `fit`."""
        return isinstance(self._model, Network)

    @property
    def line(self) -> Line:
        return line_of(self.model)

    @property
    def devices(self) -> Engine | Line:
        return self.model.engine if self.in_trainer else self.line


class Saver(Callback):
    """A callback that saves the model, and is its folder's one writer while training lasts."""

    def __init__(self, folder: str | os.PathLike) -> None:
        super().__init__()
        self.folder = os.fspath(folder)
        self._held = contextlib.ExitStack()

    def on_train_begin(self, logs: Logs = None) -> None:
        # Keras tells no callback when an exception ends a run, so the next run lets go for it.
        for held, run in reversed(list(_HELD.items())):
            if not calls.is_running(run):
                held.close()
        for call in itertools.islice(calls.running("CallbackList", "on_train_begin"), 1):
            # Last in the list, it saves what the others have done to the weights or to the rate.
            hooks = call.f_locals["self"]
            hooks.callbacks = sorted(hooks.callbacks, key=lambda callback: callback is self)
            _HELD[self._held] = call.f_back or call
            self._held.callback(_HELD.pop, self._held, None)
        storage.check_writable(self.folder)
        if self.devices.is_chief:
            self._held.enter_context(storage.sole_writer(self.folder))

    def on_train_end(self, logs: Logs = None) -> None:
        self._held.close()
