"""What `connect` returns on JAX, in place of one of TensorFlow's strategies."""

from collections.abc import Sequence
from typing import Any

import keras
from keras.src.backend.jax import trainer


class Replicas(keras.distribution.DataParallel):
    """Has a strategy's `scope()` and `num_replicas_in_sync`, and takes a batch of any size."""

    def __init__(self, mesh: Any) -> None:
        devices = mesh.devices
        super().__init__(keras.distribution.DeviceMesh(devices.shape, mesh.axis_names, devices))
        self.num_replicas_in_sync: int = devices.size

    def get_data_layout(self, data_shape: Sequence[int]) -> Any:
        """A batch that the devices do not divide is computed whole by each of them."""
        if data_shape[0] % self.num_replicas_in_sync:
            return keras.distribution.TensorLayout([None] * len(data_shape), self.device_mesh)
        return super().get_data_layout(data_shape)

    def install(self) -> None:
        """For good, since `fit` looks for it outside the scope in which the model was made."""
        keras.distribution.set_distribution(self)
        iterator = trainer.JAXEpochIterator
        if hasattr(iterator, "_get_distributed_iterator"):  # Keras 3.12 asks only about one batch
            iterator._get_distributed_iterator = lambda epoch, _: map(
                trainer._distribute_data, epoch.data_adapter.get_jax_iterator()
            )
