"""Finds JAX's devices, on this host and on any others that train with it."""

import contextlib
import dataclasses
import functools
import re
import signal
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from tpukit.devices import backends, cluster, host, table
from tpukit.devices.table import GIB, Accelerator
from tpukit.engines.jax.builder import REPLICAS
from tpukit.engines.jax.engine import Jax
from tpukit.errors import UsageError

_UNTOLD_BYTES = 14 * GIB  # for an allocator that gives no limit; a run steps down if need be


@functools.cache
def connect(device: str = "auto", pod: str | None = None) -> Jax:
    if jax.__version_info__ < tuple(map(int, backends.OLDEST_JAX.split("."))):
        raise UsageError(
            f"tpukit needs JAX {backends.OLDEST_JAX} or newer, and this is "
            f"{jax.__version__}. Install tpukit with the [jax], [jax-gpu] or [jax-tpu] extra."
        )
    kind, replicas = host.kind_of(device, pod), int(device.partition(":")[2] or 1)
    if kind == "cpu":  # or JAX would take any accelerator too, and fail if that is busy
        jax.config.update("jax_platforms", "cpu")
    if replicas > 1:
        _split_cpu(replicas)
    _join_hosts(pod)
    try:
        devices = jax.devices(kind)
    except RuntimeError as error:
        raise backends.cannot_drive("jax", kind, f"JAX says: {error}") from None
    if kind == "cpu":
        hosts = sorted({each.process_index for each in devices})
        by_host = ([x for x in devices if x.process_index == index] for index in hosts)
        devices = [each for own in by_host for each in own[:replicas]]
    in_a_ring = mesh_utils.create_device_mesh([len(devices)], devices) if kind == "tpu" else devices
    return engine_of(list(in_a_ring))


def engine_of(devices: Sequence[jax.Device]) -> Jax:
    """With a replica on each of these, in this order."""
    mesh = Mesh(np.array(devices), (REPLICAS,))
    own, hosts = mesh.local_devices, {each.process_index for each in devices}
    one = host.cpu(len(own)) if own[0].platform == "cpu" else _accelerator(own[0], len(devices))
    accelerator = dataclasses.replace(one, replicas=len(devices), hosts=len(hosts))
    return Jax(backends.driving("jax", accelerator), mesh, is_chief=jax.process_index() == 0)


def _split_cpu(replicas: int) -> None:
    try:
        jax.config.update("jax_num_cpu_devices", replicas)
    except RuntimeError:
        if len(jax.local_devices(backend="cpu")) < replicas:
            raise UsageError(
                f"--device=cpu:{replicas} must be asked for before JAX computes anything. "
                "Restart Python, and make this the first call."
            ) from None


def _join_hosts(pod: str | None) -> None:
    """A pod's hosts find each other. Any others are those that TF_CONFIG lists."""
    addresses, index = cluster.described()
    if jax.distributed.is_initialized() or not (pod or len(addresses) > 1):
        return
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        jax.distributed.initialize(*(() if pod else (addresses[0], len(addresses), index)))
    except (RuntimeError, ValueError) as error:
        raise UsageError(
            f"The hosts did not find each other: {error}\nWith JAX, run the same command on each."
        ) from None
    with contextlib.suppress(ValueError, TypeError):  # only the main thread may
        signal.signal(signal.SIGTERM, on_sigterm)  # JAX's own handler would swallow it


def _accelerator(device: jax.Device, replicas: int) -> Accelerator:
    memory_gib = (device.memory_stats() or {}).get("bytes_limit", _UNTOLD_BYTES) / GIB
    if device.platform != "tpu":
        major = re.match(r"\d+", str(getattr(device, "compute_capability", "")))
        precision = "bfloat16" if major and int(major[0]) >= 8 else "float16"
        found = table.gpu_by_product_name(device.device_kind, memory_gib)
        return dataclasses.replace(found, precision=precision)
    return dataclasses.replace(table.tpu(host.tpu_generation(), replicas), memory_gib=memory_gib)
