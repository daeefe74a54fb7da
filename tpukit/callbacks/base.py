"""A Keras 3 callback that tf_keras accepts too."""

import contextlib
import itertools
import os
from types import FrameType
from typing import Any

import keras

from tpukit import storage
from tpukit.devices import backends
from tpukit.keras_fit import calls
from tpukit.models.network import Network

Logs = dict[str, Any] | None

_HELD: dict[contextlib.ExitStack, FrameType] = {}  # what callbacks hold, and for which run


class Callback(keras.callbacks.Callback):
    _supports_tf_logs = True  # or tf_keras would wait for the device after every step

    def set_model(self, model: Any) -> None:
        if not isinstance(model, Network):
            backends.require_tensorflow(f"Under model.fit, {type(self).__name__}")
        super().set_model(model)

    @property
    def is_chief(self) -> bool:
        """Whether this is the one process that writes."""
        if self.in_trainer:
            return self.model.engine.is_chief
        return self.model.distribute_strategy.extended.should_checkpoint

    @property
    def in_trainer(self) -> bool:
        """Whether `tpukit.train` is calling, and not `fit`."""
        return isinstance(self.model, Network)

    def _overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(keras.callbacks.Callback, hook)

    def _implements_train_batch_hooks(self) -> bool:
        return self._overrides("on_train_batch_end")

    def _implements_test_batch_hooks(self) -> bool:
        return self._overrides("on_test_batch_end")

    def _implements_predict_batch_hooks(self) -> bool:
        return False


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
        if self.is_chief:
            self._held.enter_context(storage.sole_writer(self.folder))

    def on_train_end(self, logs: Logs = None) -> None:
        self._held.close()
