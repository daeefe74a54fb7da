"""JAX's programs. Up to 16 whole updates are one program over all the replicas.

The passes run under `shard_map`, so that each replica makes only as many as its rows need. The
optimizer is left to XLA's partitioner, and so is the same code whether or not it is sharded.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tpukit.engines import base, reports
from tpukit.engines.base import Backward, Copies, Passes, Sums, Variables
from tpukit.models.compiler import Compiler
from tpukit.models.ops import Tensors
from tpukit.planner.layout import Layout

REPLICAS = "replicas"  # the mesh's one axis


class Builder(base.Builder):
    def __init__(self, mesh: Mesh, layout: Layout, compiler: Compiler, grouping: bool) -> None:
        self._mesh, self._layout, self.compiler, self._grouping = mesh, layout, compiler, grouping
        self._sharded: set[int] = set()
        self.read: Sequence[Any] = ()  # the variables that the passes may read

    def updates(
        self, update: Callable[[Any], Tensors], variables: Variables
    ) -> Callable[[Iterator[Any], int], dict[str, float]]:
        program, (changed, fixed, _) = self.program(update, variables), variables

        def run(iterator: Iterator[Any], number: int) -> dict[str, float]:
            state, constants, found = self._placed(changed), self._placed(fixed), []
            while number:  # a call returns at once, so the next group is read while it runs
                stacked, size = self.group(iterator, number)
                state, report = program(state, constants, stacked, np.int32(size))
                found.append(report)
                number -= size
            for variable, value in zip(changed, state, strict=True):
                variable.assign(value)
            total = reports.blank()
            for report in jax.device_get(found):
                total = reports.merged(total, {name: float(x) for name, x in report.items()})
            return total

        return run

    def program(self, update: Callable[[Any], Tensors], variables: Variables) -> Any:
        """`program(state, constants, stacked, number)` gives the new state, and the report."""
        changed, fixed, sharded = variables
        self._sharded = set(map(id, sharded))
        self.read = [each for each in (*changed, *fixed) if id(each) not in self._sharded]
        shardings = list(map(self.sharding, changed))

        def updates(state: list, constants: list, stacked: Tensors, number: jax.Array) -> Any:
            def advance(done: Any, state: list, report: Tensors) -> tuple[Any, list, Tensors]:
                with _holding([*changed, *fixed], [*state, *constants]):
                    latest = update({name: x[done] for name, x in stacked.items()})
                    state = [variable.value for variable in changed]
                state = jax.lax.with_sharding_constraint(state, shardings)
                return done + 1, state, reports.merged(report, latest)

            start = 0, state, jax.tree.map(jnp.float32, reports.blank())
            if len(stacked["rows"]) == 1:
                return advance(*start)[1:]
            return jax.lax.while_loop(
                lambda now: (now[0] < number) & (now[2]["diverged"] == 0),
                lambda now: advance(*now),
                start,
            )[1:]

        return jax.jit(updates, donate_argnums=0, out_shardings=(shardings, self._on(P())))

    def group(self, iterator: Iterator[Any], most: int) -> tuple[Tensors, int]:
        """The next few updates, at the start of arrays of one size, and their number."""
        first = next(iterator)
        size = base.group_size(sum(x[0].nbytes for x in first.values())) if self._grouping else 1
        updates = [first, *itertools.islice(iterator, min(size, most) - 1)]
        stacked = {name: np.zeros((size, *x.shape), x.dtype) for name, x in first.items()}
        for name, array in stacked.items():
            np.stack([update[name] for update in updates], out=array[: len(updates)])
        return self.dealt(stacked, P(None, REPLICAS)), len(updates)

    def on_replicas(
        self, function: Callable[[Tensors], Tensors], variables: Sequence[Any]
    ) -> Callable[[Any], dict[str, np.ndarray]]:
        program = self.forward_program(function, variables)
        return lambda packed: jax.device_get(
            program(self._placed(variables), self.dealt(packed, P(REPLICAS)))
        )

    def forward_program(self, function: Callable[[Tensors], Tensors], variables: Sequence) -> Any:
        def infer(values: list, packed: Tensors) -> Tensors:
            with _holding(variables, values):
                return function({name: x[0] for name, x in packed.items()})

        mapped = self._mapped(infer, (P(), P(REPLICAS)), P(REPLICAS))
        return jax.jit(mapped, out_shardings=self._on(P()))

    def summed(
        self, function: Callable[[Tensors, jax.Array], Sums], packed: Any, weights: Sequence[Any]
    ) -> Sums:
        specs = [self._split(weight.shape) for weight in weights]

        def on_replica(values: list, packed: Tensors) -> Sums:
            with _holding(self.read, values):
                own = {name: x[0] for name, x in packed.items()}
                sums, totals = function(own, jax.lax.axis_index(REPLICAS))
            whole = [x if spec == P() else None for x, spec in zip(sums, specs, strict=True)]
            whole, totals = jax.lax.psum((whole, totals), REPLICAS)
            return [x if y is None else y for x, y in zip(sums, whole, strict=True)], totals

        mapped = self._mapped(on_replica, (P(), P(REPLICAS)), (specs, P()))
        return mapped([variable.value for variable in self.read], packed)

    def accumulate(self, stages: Sequence[Passes], weights: Sequence[Any], zeros: Tensors) -> Sums:
        def own(one_pass: Callable[[Any], Sums], index: Any) -> Sums:
            gradients, totals = one_pass(index)
            return list(map(self._own_part, gradients)), totals

        def add(found: Sums, stage: Passes) -> Sums:
            one_pass, passes = stage
            if self._layout.sharded:  # each pass reduces, so all replicas must make as many
                passes = jax.lax.pmax(passes, REPLICAS)
            return jax.lax.fori_loop(
                0, passes, lambda i, sums: jax.tree.map(jnp.add, sums, own(one_pass, i)), found
            )

        (first, passes), *others = stages
        if isinstance(passes, int) and passes == 1:  # nothing to add to
            return functools.reduce(add, others, own(first, 0))
        shapes = [self._on(self._split(each.shape)).shard_shape(each.shape) for each in weights]
        # XLA would share a plain zero with others, and then store, copy and read it.
        sums = [jnp.full(shape, -0.0, jnp.float32) for shape in shapes]
        return functools.reduce(add, stages, (sums, jax.tree.map(jnp.float32, zeros)))

    def pullback(
        self,
        function: Callable[[Copies], tuple[jax.Array, Tensors]],
        weights: Sequence[Any],
        copies: Copies,
    ) -> tuple[jax.Array, Tensors, Backward]:
        current = {id(variable): variable.value for variable in self.read}

        def of(sources: list[jax.Array]) -> tuple[jax.Array, Tensors]:
            given = dict(zip(map(id, weights), sources, strict=True))
            values = [x if key in copies else given.get(key, x) for key, x in current.items()]
            with _holding(self.read, values):
                return function({key: given.get(key, x) for key, x in copies.items()})

        sources = [copies.get(id(weight), weight.value) for weight in weights]
        result, backward, totals = jax.vjp(of, sources, has_aux=True)
        return result, totals, lambda upstream: backward(upstream)[0]

    def gradient(
        self, function: Callable[[jax.Array], jax.Array], x: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return jax.value_and_grad(function)(x)

    def repeat(
        self, advance: Callable[[jax.Array, Any], Any], times: jax.Array | int, state: Any
    ) -> Any:
        return jax.lax.fori_loop(0, times, advance, state)

    def across(self, x: jax.Array) -> jax.Array:
        return jax.lax.psum(x, REPLICAS)

    def sharding(self, variable: Any) -> NamedSharding:
        return self._on(self._split(variable.shape) if id(variable) in self._sharded else P())

    def _split(self, shape: Sequence[int]) -> P:
        axis = self._layout.sharded_axis(shape)
        return P() if axis is None else P(*[None] * axis, REPLICAS)

    def _own_part(self, gradient: jax.Array) -> jax.Array:
        """In float32, and if it is sharded, already summed over the replicas."""
        gradient, axis = gradient.astype(jnp.float32), self._layout.sharded_axis(gradient.shape)
        if axis is None:
            return gradient
        return jax.lax.psum_scatter(gradient, REPLICAS, scatter_dimension=axis, tiled=True)

    def _placed(self, variables: Sequence[Any]) -> list[jax.Array]:
        """Their values, moved to the replicas if they were last assigned on the host."""
        for variable in variables:
            value, sharding = variable.value, self.sharding(variable)
            if value.sharding != sharding:
                variable.assign(_from_host(np.array(value), sharding))
        return [variable.value for variable in variables]

    def dealt(self, arrays: Mapping[str, np.ndarray], spec: P) -> Tensors:
        """Every host has packed the whole update, and sends the rows of its own replicas."""
        return {name: _from_host(x, self._on(spec)) for name, x in arrays.items()}

    def _on(self, spec: P) -> NamedSharding:
        return NamedSharding(self._mesh, spec)

    def _mapped(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )


def _from_host(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def _holding(variables: Sequence[Any], values: Sequence[jax.Array]) -> keras.StatelessScope:
    """Within this, the variables read as `values`, and what is assigned to them stays there."""
    return keras.StatelessScope(list(zip(variables, values, strict=True)))
