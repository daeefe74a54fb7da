"""A step on JAX: one program for the whole batch, which XLA divides among the devices.

It runs in a `keras.StatelessScope`, where an assignment only changes what later reads give.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from tpukit.devices.table import Accelerator
from tpukit.engines.jax.compiler import WithinXla
from tpukit.engines.jax.connect import engine_of
from tpukit.engines.jax.engine import Jax
from tpukit.keras_fit.calls import is_a
from tpukit.keras_fit.lines.base import Fit, Scored
from tpukit.keras_fit.lines.keras3 import Keras3
from tpukit.keras_fit.patching import replaced


class Keras3OnJax(Keras3):
    step_module = "keras.src.backend.jax.trainer"

    @property
    def accelerator(self) -> Accelerator:
        return _engine().accelerator

    @property
    def is_chief(self) -> bool:
        return jax.process_index() == 0

    def peak_bytes(self) -> int | None:
        return _engine().peak_bytes()

    def as_train_step(self, step: Callable[[Any], Any]) -> Callable[..., Any]:
        """It serves as a test_step too, whose state lacks the optimizer's."""
        model = self.model

        def stateless(state: Sequence[list], data: Any) -> tuple[Any, tuple]:
            optimizer = [model.optimizer.variables] if len(state) == 4 else []
            weights = [model.trainable_variables, model.non_trainable_variables]
            groups = [*weights, *optimizer, model.metrics_variables]
            with _scope([*itertools.chain(*groups)], [*itertools.chain(*state)]):
                return step(data), tuple(map(_values, groups))

        return stateless

    def shards(self, examples: int) -> int:
        if (distribution := keras.distribution.distribution()) is None:
            return 1
        devices = distribution.device_mesh.backend_mesh.shape[distribution.batch_dim_name]
        return 1 if examples % devices else devices

    def micro_batch(self, x: jax.Array, index: Any, size: int) -> jax.Array:
        """Each device gives some of its own examples, so none travels."""
        examples, *rest = x.shape
        shards = self.shards(examples)
        in_passes = x.reshape(shards, examples // size, size // shards, *rest)
        return jax.lax.dynamic_index_in_dim(in_passes, index, 1).reshape(size, *rest)

    def rehearse(self, function: Callable[[], None]) -> None:
        with _scope():
            function()

    def total(self, function: Callable[[Any], jax.Array], passes: int, zeros: Any) -> jax.Array:
        def add(index: Any, total: jax.Array) -> jax.Array:
            with _scope():
                return total + function(index)

        return self._repeat(add, passes, zeros)

    def gradient_sums(
        self, one_pass: Callable[[Any], Scored], passes: int
    ) -> tuple[list[jax.Array], list[Any]]:
        weights = self.model.trainable_variables
        changing = [*self.model.non_trainable_variables, *self.model.metrics_variables]

        def scored(values: list, state: list, index: Any) -> tuple[jax.Array, list]:
            with _scope([*weights, *changing], [*values, *state]):
                loss, update_metrics = one_pass(index)
                update_metrics()
                return jnp.sum(loss), _values(changing)

        def add(index: Any, so_far: tuple[list, list]) -> tuple[list, list]:
            sums, state = so_far
            gradients, state = jax.grad(scored, has_aux=True)(_values(weights), state, index)
            return jax.tree.map(jnp.add, sums, gradients), state

        zeros = jax.tree.map(jnp.zeros_like, _values(weights))
        sums, state = self._repeat(add, passes, (zeros, _values(changing)))
        _assign(changing, state)
        return sums, weights

    def apply_summed(self, gradients: Sequence[jax.Array], variables: Sequence[Any]) -> None:
        """`variables` must be all that are trained, in the model's order."""
        optimizer = self.model.optimizer
        state = _values(optimizer.variables)
        values, state = optimizer.stateless_apply(state, gradients, _values(variables))
        _assign([*variables, *optimizer.variables], [*values, *state])

    def recomputing(self, layer: Any) -> Callable[..., Any]:
        return functools.partial(_checkpointed, layer, layer.call)

    def optimizer_variables(self) -> list[Any]:
        return self.model.optimizer.variables  # which `fit` makes before it calls any callback

    def idle_function(self, fit: Fit, replay: bool) -> Callable[..., Any]:
        idle = super().idle_function(fit, replay)
        return lambda state, batches: (idle(batches), state)

    def tally(self, count: Callable[[Any], Any]) -> Callable[[], int]:
        """On the host, as a step can return nothing that Keras does not expect."""
        if not isinstance(function := self.model.train_function, _Tallying):
            function = vars(self.model)["train_function"] = _Tallying(function, count)
        return lambda: function.sum

    def _read(self, batches: Iterator[Any]) -> None:
        """Some releases of Keras stack the batches of one call, so Keras's own loop takes them."""
        with replaced(self.model, _run_eagerly=True):
            self.model._make_function(lambda state, _: ({}, state))((), batches)

    def _repeat(self, advance: Callable[[Any, Any], Any], times: int, state: Any) -> Any:
        if times > 1 and self.model.jit_compile and not self.model.run_eagerly:
            return jax.lax.fori_loop(0, times, advance, state)
        for index in range(times):
            state = advance(index, state)
        return state


class _Tallying:
    """A train_function that adds to `sum`, once the step is under way."""

    def __init__(self, function: Callable[..., Any], count: Callable[[Any], Any]) -> None:
        self._function, self._count, self.sum = function, count, 0

    def __call__(self, state: Any, batches: Iterator[Any]) -> Any:
        taken: list[Any] = []

        def noting(batch: Any) -> Any:
            taken.extend(batch if is_a(batch, "PartialBatchList") else [batch])
            return batch

        result = self._function(state, map(noting, batches))
        self.sum += sum(int(self._count(batch)) for batch in taken)
        return result


def _checkpointed(layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Only results leave a recomputed function, so all that Keras keeps on the side is one."""
    outer = get_stateless_scope()
    if outer is None or in_symbolic_scope():  # no gradient will be taken
        return call(*args, **kwargs)
    layers = layer._flatten_layers()

    def run() -> tuple:
        with _scope() as scope:
            result = call(*args, **kwargs)
            losses = [each._get_own_losses() for each in layers]
        for each, own in zip(layers, losses, strict=True):
            each._loss_ids.difference_update(map(id, own))
        before = outer.state_mapping
        assigned = {key: x for key, x in scope.state_mapping.items() if x is not before.get(key)}
        masks = list(map(get_keras_mask, keras.tree.flatten(result)))
        return result, masks, jax.lax.stop_gradient(assigned), losses

    weights = [outer.get_current_value(weight) for weight in layer.trainable_weights]
    result, masks, assigned, losses = _recomputed(run, weights)
    outer.state_mapping.update(assigned)
    for each, own in zip(layers, losses, strict=True):
        each.add_loss(own)
    for x, mask in zip(keras.tree.flatten(result), masks, strict=True):
        if mask is not None:
            set_keras_mask(x, mask)
    return result


def _recomputed(function: Callable[[], Any], weights: Sequence[jax.Array]) -> Any:
    """Like `jax.checkpoint`, whose second run XLA:CPU merges with the first.

    Here all that a run reads, but for the `weights`, waits for its turn: the first run for its
    input, or every block's dropout masks would be drawn at once, and the second for its gradient.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    waits = [not any(x is weight for weight in weights) for x in traced.consts]

    def closed(*read: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, read)

    def after(tensors: Iterable[jax.Array], read: Sequence[jax.Array]) -> Sequence[jax.Array]:
        floats = (x for x in tensors if jnp.issubdtype(x.dtype, jnp.floating) and x.ndim > 1)
        later = read if (first := next(floats, None)) is None else WithinXla().after(first, *read)
        return [y if wait else x for x, y, wait in zip(read, later, waits, strict=True)]

    run = jax.custom_vjp(closed)
    run.defvjp(
        lambda *read: (closed(*after(itertools.compress(read, waits), read)), read),
        lambda read, upstream: jax.vjp(closed, *after(upstream, read))[1](upstream),
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), run(*traced.consts))


@contextlib.contextmanager
def _scope(variables: Sequence[Any] = (), values: Sequence[jax.Array] = ()) -> Iterator[Any]:
    """`variables` read as `values` and the others as they did. No assignment outlasts it."""
    scope = keras.StatelessScope(list(zip(variables, values, strict=True)), collect_losses=True)
    if outer := get_stateless_scope():
        scope.state_mapping = {**outer.state_mapping, **scope.state_mapping}
    with scope:
        yield scope


def _values(variables: Iterable[Any]) -> list[jax.Array]:
    return [variable.value for variable in variables]


def _assign(variables: Sequence[Any], values: Sequence[jax.Array]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _engine() -> Jax:
    distribution = keras.distribution.distribution()
    mesh = distribution and distribution.device_mesh.backend_mesh
    return engine_of(list(mesh.devices.flat) if mesh else jax.local_devices()[:1])
