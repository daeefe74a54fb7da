"""A mesh of JAX's devices as an engine."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from tpukit.engines.base import Engine
from tpukit.engines.jax import cudnn
from tpukit.engines.jax.builder import REPLICAS, Builder
from tpukit.engines.jax.compiler import WithinXla
from tpukit.errors import TpukitError
from tpukit.models.spec import ModelSpec
from tpukit.planner.layout import Layout

_PREFETCH = 16
_CACHE_BYTES = 2**32


@dataclasses.dataclass(frozen=True)
class Jax(Engine):
    name = "JAX"

    mesh: Mesh

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Variables wait on the host, as one device may have no room for them unsharded.

        A distribution that a script has set for `fit` would tie them to its own devices.
        """
        theirs = keras.distribution.distribution()
        keras.distribution.set_distribution(None)
        try:
            with jax.default_device(jax.local_devices(backend="cpu")[0]):
                yield
        finally:
            keras.distribution.set_distribution(theirs)

    def loading(self) -> contextlib.AbstractContextManager[Any]:
        return self.scope()

    def feed(self, build: Callable[[], Any]) -> Iterable[Any]:
        return _Arrays(build().prefetch(_PREFETCH))

    def builder(self, spec: ModelSpec, layout: Layout) -> Builder:
        kind = self.accelerator.kind
        fused = functools.partial(cudnn.if_sound, self.mesh.local_devices[0])
        has_cudnn = kind == "gpu" and layout.precision != "float32"
        return Builder(self.mesh, layout, WithinXla(fused if has_cudnn else None), kind != "cpu")

    def first_device(self) -> "Jax":
        return Jax(self._one_accelerator, Mesh(np.array(self.mesh.local_devices[:1]), (REPLICAS,)))

    def keeping_programs(self, folder: str) -> contextlib.AbstractContextManager[Any]:
        theirs = os.environ.get("JAX_COMPILATION_CACHE_DIR")
        is_shared = bool(theirs) or "://" in folder  # with other programs or hosts
        if self.accelerator.kind == "gpu" and self.accelerator.hosts > 1 and not is_shared:
            # Only the first host would skip compiling, and the others wait for its tuning.
            return contextlib.nullcontext()
        os.environ.setdefault("EPATH_USE_TF", "0")  # so that a bucket is reached through gcsfs
        return _cache_settings(
            jax_compilation_cache_dir=theirs or folder,
            jax_compilation_cache_max_size=-1 if is_shared else _CACHE_BYTES,
            jax_persistent_cache_min_compile_time_secs=0,
            jax_persistent_cache_enable_xla_caches="none",  # these put the folder's name in the key
        )

    def to_host(self, variable: Any) -> np.ndarray | None:
        value = variable.value
        if not (value.is_fully_addressable or value.is_fully_replicated):
            value = multihost_utils.process_allgather(value, tiled=True)
        if not self.is_chief:
            return None
        # What JAX fetches is a copy already, except from a CPU.
        return (
            np.array(value) if self.mesh.local_devices[0].platform == "cpu" else np.asarray(value)
        )

    def from_each_process(self, value: int) -> list[int]:
        if self.accelerator.hosts == 1:
            return [value]
        return multihost_utils.process_allgather(np.int32(value)).tolist()

    def replica_sums(self) -> set[float]:
        def on_replica() -> jax.Array:
            own = jnp.full((8, 8), jax.lax.axis_index(REPLICAS) + 1.0)
            return jax.lax.psum(jnp.mean(own @ jnp.eye(8)), REPLICAS)

        try:
            sums = jax.jit(jax.shard_map(on_replica, mesh=self.mesh, in_specs=(), out_specs=P()))()
            return {float(shard.data) for shard in sums.addressable_shards}
        except jax.errors.JaxRuntimeError as error:
            raise TpukitError(str(error).strip().splitlines()[0]) from None

    def peak_bytes(self) -> int | None:
        found = filter(None, (device.memory_stats() for device in self.mesh.local_devices))
        return max((each["peak_bytes_in_use"] for each in found), default=None)


@dataclasses.dataclass(frozen=True)
class _Arrays:
    dataset: Any

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        return self.dataset.as_numpy_iterator()


@contextlib.contextmanager
def _cache_settings(**settings: Any) -> Iterator[None]:
    """They are the whole process's, and the caller's own programs must not end up in our folder."""

    def change(settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    before = {name: getattr(jax.config, name) for name in settings}
    change(settings)
    try:
        yield
    finally:
        change(before)
