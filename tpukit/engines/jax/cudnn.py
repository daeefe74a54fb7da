"""cuDNN's fused attention, which is used only once it has agreed with the plain one."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpukit.console import say
from tpukit.engines.jax.compiler import WithinXla
from tpukit.models.attention import attend
from tpukit.models.mode import Mode

IMPLEMENTATION = "cudnn"
_TOLERANCE = 0.03  # of the norm; rounding to bfloat16 accounts for under 0.01


def attention(
    query: jax.Array, key: jax.Array, value: jax.Array, visible: jax.Array, scale: float
) -> jax.Array:
    by_place = (x.swapaxes(1, 2) for x in (query, key, value))
    return jax.nn.dot_product_attention(
        *by_place, mask=visible, scale=scale, implementation=IMPLEMENTATION
    )


def if_sound(device: jax.Device, query: jax.Array, key: jax.Array, *rest: Any) -> jax.Array | None:
    """`attention`, or None if that fails its check at these sizes."""
    (_, heads, queries, size), keys = query.shape, key.shape[2]
    with ThreadPoolExecutor(1) as elsewhere:  # this thread is tracing, so it cannot compute
        check = elsewhere.submit(is_sound, device, heads, queries, keys, size, query.dtype.name)
    return attention(query, key, *rest) if check.result() else None


@functools.cache
def is_sound(
    device: jax.Device, heads: int, queries: int, keys: int, size: int, dtype: str
) -> bool:
    """Whether `attention` runs, and gives the plain one's output and gradients."""
    draw = np.random.default_rng(0).standard_normal
    upstream, *inputs = (
        draw((4, heads, places, size), np.float32) for places in (queries, queries, keys, keys)
    )
    # A full row, one of many examples, one that is partly padding, and an empty one.
    places = np.arange(keys, dtype=np.int32)
    examples = np.stack([places * 0 + 1, places // 7 + 2, places < keys // 3, places * 0])

    def both_ways(compiler: WithinXla, dtype: str) -> list[np.ndarray]:
        def run(owners: jax.Array, upstream: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
            both = owners[:, :queries], owners
            output, backward = jax.vjp(
                lambda q, k, v: attend(q, k, v, both, (None, None), 0.0, Mode(compiler)),
                *(x.astype(dtype) for x in inputs),
            )
            return [output, *backward(upstream.swapaxes(1, 2).astype(dtype))]

        found = jax.jit(run)(*jax.device_put((examples, upstream, *inputs), device))
        return [np.asarray(x, jnp.float32) for x in found]

    expected = both_ways(WithinXla(), "float32")
    try:
        pairs = zip(both_ways(WithinXla(attention), dtype), expected, strict=True)
    except Exception as error:  # JAX, XLA and cuDNN each refuse with errors of their own
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    else:
        if all(np.linalg.norm(x - y) <= _TOLERANCE * np.linalg.norm(y) for x, y in pairs):
            return True
        reason = "its results differ from the plain ones"
    say(f"Attention  runs in XLA, and not in cuDNN: {reason}")
    return False
