"""How JAX runs a model: always within one XLA program."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.lax import optimization_barrier as barrier

from tpukit.models.compiler import Compiler, Function
from tpukit.models.kernels import GRADIENTS


@dataclasses.dataclass(frozen=True)
class WithinXla(Compiler):
    fused_attention: Function | None = None

    def apply(self, kernel: Function, *inputs: jax.Array | None, **constants: Any) -> Any:
        return _inlined(kernel, tuple(constants.items()))(*inputs)

    def pin(self, *tensors: jax.Array) -> Sequence[jax.Array]:
        return barrier(tensors)

    def after(self, gradient: jax.Array, *inputs: jax.Array | None) -> Sequence[jax.Array]:
        """They get a zero added, which is 1 only if the update is lost anyway.

        A barrier is not enough: XLA:CPU drops it, and merges the second run with the first.
        """
        zero = jax.numpy.isnan(gradient.ravel()[0])
        return jax.tree.map(lambda x: x + zero.astype(x.dtype), inputs)

    def recomputed(self, function: Function, x: jax.Array) -> jax.Array:
        traced = jax.make_jaxpr(function)(x)  # which lists all else that it reads

        def closed(x: jax.Array, *read: jax.Array) -> jax.Array:
            return jax.core.eval_jaxpr(traced.jaxpr, read, x)[0]

        def backward(inputs: Sequence[jax.Array], upstream: jax.Array) -> Any:
            x, *read = inputs
            # All but the weights must wait. Or the masks, which need no `x`, would be stored.
            read = [
                each if each.dtype.kind not in "iu" else self.after(upstream, each)[0]
                for each in read
            ]
            return jax.vjp(closed, *self.after(upstream, x), *read)[1](upstream)

        run = jax.custom_vjp(closed)
        run.defvjp(lambda *inputs: (closed(*inputs), inputs), backward)
        return run(x, *traced.consts)

    def scan(self, step: Function, state: Any, like: jax.Array) -> tuple[Any, jax.Array]:
        return jax.lax.scan(step, state, jax.numpy.arange(len(like)))


@functools.cache
def _inlined(kernel: Function, constants: tuple[tuple[str, Any], ...]) -> Function:
    """The kernel, run again going backwards. It is traced once for all the layers.

    Left to itself, XLA skips the rounding of a result, and stores the float32 that came before.
    """
    plain = functools.partial(kernel, **dict(constants))

    @functools.partial(jax.jit, inline=True)
    def forward(*inputs: jax.Array | None) -> jax.Array:
        return barrier(plain(*inputs))

    @functools.partial(jax.jit, inline=True)
    def backward(inputs: Sequence[jax.Array | None], upstream: jax.Array) -> Any:
        inputs, upstream = barrier((inputs, upstream))
        if kernel not in GRADIENTS:
            return jax.vjp(plain, *inputs)[1](upstream)
        found = GRADIENTS[kernel](upstream, *inputs, **dict(constants), pin=barrier)
        return (*found, *[None] * (len(inputs) - len(found)))

    run = jax.custom_vjp(lambda *inputs: forward(*inputs))
    run.defvjp(lambda *inputs: (forward(*inputs), inputs), backward)
    return run
