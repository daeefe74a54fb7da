"""Deals packed updates to a strategy's replicas."""

from collections.abc import Callable, Iterator, Mapping

import tensorflow as tf

from tpukit.engines import base
from tpukit.models.ops import Tensors

_PREFETCH = 4


def distribute(
    strategy: tf.distribute.Strategy, build: Callable[[], tf.data.Dataset]
) -> tf.data.Dataset | tf.distribute.DistributedDataset:
    """Every host packs the whole update, and keeps the rows of its own replicas.

    One device does without a distributed dataset, which starts a tuner that no option turns off.
    """

    def for_host(context: tf.distribute.InputContext) -> tf.data.Dataset:
        share = context.num_replicas_in_sync // context.num_input_pipelines
        start = context.input_pipeline_id * share

        @tf.autograph.experimental.do_not_convert
        def own(packed: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            return {name: x[start : start + share] for name, x in packed.items()}

        packed = build().map(own).unbatch()
        ahead = max(_PREFETCH, group_size(packed.element_spec))
        return packed.prefetch(ahead * share)

    if isinstance(strategy, tf.distribute.OneDeviceStrategy):
        return for_host(tf.distribute.InputContext())
    return strategy.distribute_datasets_from_function(for_host)


def group_size(update: Mapping[str, tf.TensorSpec]) -> int:
    return base.group_size(sum(x.shape.num_elements() * x.dtype.size for x in update.values()))


def stack(updates: Iterator[Tensors], number: tf.Tensor, size: int) -> Tensors:
    """The next `number` updates, at the start of tensors that have room for `size`."""
    arrays = {
        name: tf.TensorArray(spec.dtype, size, element_shape=spec.shape)
        for name, spec in updates.element_spec.items()  # type: ignore[attr-defined]
    }

    def write(index: tf.Tensor, arrays: dict[str, tf.TensorArray]) -> tuple:
        return index + 1, {k: arrays[k].write(index, x) for k, x in next(updates).items()}

    _, filled = tf.while_loop(lambda i, _: i < number, write, (0, arrays), parallel_iterations=1)
    return {
        name: tf.ensure_shape(array.stack(), [size, *arrays[name].element_shape])
        for name, array in filled.items()
    }
