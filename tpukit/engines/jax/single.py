"""An XLA program for each shape, on the first device."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np

from tpukit.engines import single
from tpukit.engines.jax.compiler import WithinXla
from tpukit.engines.jax.engine import Jax
from tpukit.models.ops import Tensor, Tensors


class Single(single.Single):
    any_shape = False
    compiler = WithinXla()

    def __init__(self, engine: Jax) -> None:
        self._device = engine.mesh.local_devices[0]

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return jax.default_device(self._device)

    def program(
        self,
        function: Callable[[Tensors, Sequence[Tensor]], Tensor],
        names: Sequence[str],
        variables: Sequence[Any],
        constants: Sequence[Tensor],
    ) -> single.Program:
        @jax.jit
        def forward(inputs: Tensors, values: Sequence[Tensor], held: Sequence[Tensor]) -> Tensor:
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                return function(inputs, held)

        state = jax.device_put(([each.value for each in variables], constants), self._device)
        return lambda inputs: np.asarray(forward(inputs, *state))
