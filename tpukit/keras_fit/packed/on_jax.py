"""Packed steps within the trainer of Keras on JAX."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tpukit.engines.jax.builder import REPLICAS, Builder
from tpukit.engines.jax.compiler import WithinXla
from tpukit.engines.jax.connect import engine_of
from tpukit.engines.jax.engine import Jax
from tpukit.keras_fit.packed import dispatch, step
from tpukit.keras_fit.packed.batch import Packed
from tpukit.keras_fit.patching import replaced

State = tuple[list[jax.Array], ...]
"""The values of `_variables`, which Keras takes out of the model while it runs."""


class Trainer(keras.Model):
    compiler = WithinXla()

    def make_train_function(self, force: bool = False) -> None:
        with self._packing("train"):
            super().make_train_function(force)

    def make_test_function(self, force: bool = False) -> None:
        with self._packing("test"):
            super().make_test_function(force)

    def make_predict_function(self, force: bool = False) -> None:
        with self._packing("predict"):
            super().make_predict_function(force)

    @staticmethod
    def _replica() -> int:
        return 0  # one program draws for all the devices

    @staticmethod
    def _is_traced(x: jax.Array) -> bool:
        return isinstance(x, jax.core.Tracer)

    @staticmethod
    def _assert(holds: jax.Array, message: str) -> None:
        """A compiled program cannot."""

    def _packing(self, method: str) -> contextlib.AbstractContextManager[Any]:
        """Keras makes the function of each method from a step that takes one batch."""
        return replaced(self, _make_function=functools.partial(self._make_from_step, method))

    def _make_from_step(self, method: str, step_function: Any, **options: Any) -> Any:
        distribution = keras.distribution.distribution()
        splits_weights = isinstance(distribution, keras.distribution.ModelParallel)
        if splits_weights or not dispatch.is_unchanged(self, method):
            return super()._make_function(step_function, **options)

        devices = distribution.device_mesh.backend_mesh.devices.flat if distribution else None
        engine = engine_of(list(devices or jax.local_devices()[:1]))
        dispatcher = dispatch.Dispatcher(self, method, engine, Step, _fetch)
        padded = step_function
        if self.jit_compile and not self.run_eagerly:
            padded = jax.jit(padded, donate_argnums=0 if method == "train" else ())

        def on_host(state: State, batch: Any) -> tuple[Any, State]:
            try:
                program, inputs = dispatcher.prepare(batch) or (padded, batch)
                return program(state, inputs)
            except BaseException:  # Keras would leave the model without its weights
                for variable, value in _pairs(self, method, state):
                    variable._value = value
                self._jax_state_synced = True
                raise

        with replaced(self, _jit_compile=False):
            return super()._make_function(on_host, **options)


class Step(step.Step):
    engine: Jax
    builder: Builder

    def program(self, method: str) -> Callable[[State, Packed], tuple[Any, State]]:
        everywhere, function = NamedSharding(self.engine.mesh, P()), self.pure(method)
        kept = 0 if method == "train" else 2  # the weights, where they are only read

        def run(state: State, batch: Packed) -> tuple[Any, State]:
            state = jax.tree.map(lambda x: _placed(x, everywhere), tuple(state))
            batch = batch._replace(rows=self.builder.dealt(batch.rows, P(REPLICAS)))
            result, changed = function(state[:kept], state[kept:], batch)
            return result, (*state[:kept], *changed)

        return run

    def pure(self, method: str) -> Any:
        """`pure(fixed, changed, batch)` takes the state in two parts, and returns the second."""
        model = self.model
        self.builder.read = model.variables

        def packed_step(fixed: State, changed: State, batch: Packed) -> tuple[Any, State]:
            with keras.StatelessScope(_pairs(model, method, (*fixed, *changed))) as scope:
                result = getattr(self, method)(batch)
            groups = _variables(model, method)[len(fixed) :]
            return result, tuple(list(map(scope.get_current_value, each)) for each in groups)

        everywhere = NamedSharding(self.engine.mesh, P())
        return jax.jit(packed_step, donate_argnums=1, out_shardings=everywhere)


def _variables(model: Any, method: str) -> list[list[Any]]:
    groups = [model.trainable_variables, model.non_trainable_variables]
    if method == "train":
        groups.append(model.optimizer.variables)
    return groups if method == "predict" else [*groups, model.metrics_variables]


def _pairs(model: Any, method: str, state: State) -> list[tuple[Any, jax.Array]]:
    flat = itertools.chain.from_iterable
    return list(zip(flat(_variables(model, method)), flat(state), strict=True))


def _placed(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    return x if x.sharding == sharding else jax.device_put(x, sharding)


def _fetch(x: Any) -> np.ndarray | None:
    if isinstance(x, jax.Array) and not x.is_fully_addressable:  # other hosts have read a part
        x = multihost_utils.process_allgather(x, tiled=True)
    return None if x is None else np.asarray(x)
