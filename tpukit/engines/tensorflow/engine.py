"""A distribution strategy as an engine."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tpukit.engines.base import Engine
from tpukit.engines.tensorflow import feeding
from tpukit.engines.tensorflow.builder import Builder, gather
from tpukit.errors import TpukitError
from tpukit.models.spec import ModelSpec
from tpukit.planner.layout import Layout


@dataclasses.dataclass(frozen=True)
class TensorFlow(Engine):
    name = "TensorFlow"
    any_shape = True

    strategy: tf.distribute.Strategy

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return self.strategy.scope()

    def feed(self, build: Callable[[], tf.data.Dataset]) -> Iterable[Any]:
        return feeding.distribute(self.strategy, build)

    def builder(self, spec: ModelSpec, layout: Layout) -> Builder:
        return Builder(self.strategy, self.accelerator.kind, spec, layout)

    def first_device(self) -> "TensorFlow":
        strategy = tf.distribute.OneDeviceStrategy(self.strategy.extended.worker_devices[0])
        return TensorFlow(self._one_accelerator, strategy)

    def from_each_process(self, value: int) -> list[int]:
        if not isinstance(self.strategy, tf.distribute.MultiWorkerMirroredStrategy):
            return [value]
        local = self.strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant([value], tf.int64)
        )
        return gather(self.strategy, local).tolist()

    def replica_sums(self) -> set[float]:
        try:
            results = sum_over_replicas(self.strategy)()
            return {float(each) for each in self.strategy.experimental_local_results(results)}
        except tf.errors.OpError as error:
            raise TpukitError(error.message.strip().splitlines()[-1]) from None

    def peak_bytes(self) -> int | None:
        return peak_bytes()


def sum_over_replicas(strategy: tf.distribute.Strategy) -> Any:
    def on_replica() -> tf.Tensor:
        context = tf.distribute.get_replica_context()
        own = tf.fill([8, 8], tf.cast(context.replica_id_in_sync_group + 1, tf.float32))
        return context.all_reduce("SUM", tf.reduce_mean(own @ tf.eye(8)))

    def check() -> Any:
        return strategy.run(on_replica)

    return tf.function(check, autograph=False)


def peak_bytes() -> int | None:
    peaks = []
    for device in tf.config.list_logical_devices():
        if device.device_type in ("GPU", "TPU"):
            with contextlib.suppress(ValueError, tf.errors.OpError):  # it keeps no statistics
                peaks.append(tf.config.experimental.get_memory_info(device.name)["peak"])
    return max(peaks, default=None)
