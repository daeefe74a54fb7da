"""One graph for every shape, which runs op by op, and so never waits for a compiler."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tpukit.engines import single
from tpukit.engines.tensorflow import tracing
from tpukit.engines.tensorflow.compilers import OpByOp
from tpukit.engines.tensorflow.engine import TensorFlow
from tpukit.models.ops import Tensor, Tensors


class Single(single.Single):
    any_shape = True
    compiler = OpByOp()

    def __init__(self, engine: TensorFlow) -> None:
        self._device = engine.strategy.extended.worker_devices[0]

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return tf.device(self._device)

    def program(
        self,
        function: Callable[[Tensors, Sequence[Tensor]], Tensor],
        names: Sequence[str],
        variables: Sequence[Any],
        constants: Sequence[Tensor],
    ) -> single.Program:
        def forward(inputs: Tensors) -> Tensor:
            with self.scope():
                return function(inputs, constants)

        signature = [{name: tf.TensorSpec([None, None], tf.int32) for name in names}]
        graph = tracing.function(forward, input_signature=signature)
        return lambda inputs: graph(inputs).numpy()
