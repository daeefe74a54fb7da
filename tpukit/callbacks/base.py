"""A Keras 3 callback that tf_keras accepts too."""

from typing import Any

import keras

from tpukit.models.network import Network

Logs = dict[str, Any] | None


class Callback(keras.callbacks.Callback):
    _supports_tf_logs = True  # or tf_keras would wait for the device after every step

    @property
    def is_chief(self) -> bool:
        """Whether this is the one process that writes."""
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
