"""What tf_keras asks of a callback, and Keras 3 does not."""

import keras


class TfKerasHooks:
    _supports_tf_logs = True  # or it would wait for the device after every step

    def _implements_train_batch_hooks(self) -> bool:
        return self._overrides("on_train_batch_end")

    def _implements_test_batch_hooks(self) -> bool:
        return self._overrides("on_test_batch_end")

    def _implements_predict_batch_hooks(self) -> bool:
        return False

    def _overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(keras.callbacks.Callback, hook)
