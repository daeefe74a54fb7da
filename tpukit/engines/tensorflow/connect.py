"""Finds TensorFlow's devices, and the strategy that drives them."""

import contextlib
import dataclasses
import functools

import tensorflow as tf

from tpukit.devices import backends, cluster, host, startup, table
from tpukit.devices.table import GIB, Accelerator
from tpukit.engines.tensorflow.engine import TensorFlow
from tpukit.errors import UsageError


@functools.cache
def connect(device: str = "auto", pod: str | None = None) -> TensorFlow:
    gpus = tf.config.list_physical_devices("GPU")
    kind = host.kind_of(device, pod)
    if kind == "tpu":
        return _connect_tpu(pod)
    if gpus and device in ("auto", "gpu"):
        return _connect_local([f"GPU:{index}" for index in range(len(gpus))])
    if kind == "gpu":
        raise backends.cannot_drive("tensorflow", kind, _found())
    replicas = int(device.partition(":")[2] or 1)
    _split_cpu(replicas)
    return _connect_local([f"CPU:{index}" for index in range(replicas)])


def _found() -> str:
    kinds = [device.device_type for device in tf.config.list_physical_devices()]
    return f"TensorFlow {tf.__version__} sees only: {', '.join(kinds)}."


@functools.cache  # initialising a TPU again would wipe its memory
def _connect_tpu(pod: str | None) -> TensorFlow:
    generation = host.tpu_generation()
    if not pod and not tf.config.list_physical_devices("TPU"):
        logged = " Its log, above, has the cause if libtpu did not load." * bool(generation)
        raise backends.cannot_drive("tensorflow", "tpu", _found() + logged)
    if f"{startup.MLIR_BRIDGE}=true" in startup.tpu_xla_flags():
        tf.config.experimental.enable_mlir_bridge()  # a script may have imported TensorFlow first
    resolvers = tf.distribute.cluster_resolver
    try:
        if pod:
            resolver = resolvers.TPUClusterResolver.connect(pod)
        else:
            resolver = resolvers.TPUClusterResolver(tpu="local")
            tf.tpu.experimental.initialize_tpu_system(resolver)
        strategy = tf.distribute.TPUStrategy(resolver)
    except (tf.errors.OpError, ValueError, RuntimeError, OSError) as error:
        raise UsageError(f"The TPU did not start: {error}\n{backends.TPU_INSTALL}") from None
    return dataclasses.replace(tpu_engine(strategy, generation), is_pod=bool(pod))


def tpu_engine(strategy: tf.distribute.TPUStrategy, generation: str | None) -> TensorFlow:
    found = table.tpu(generation, strategy.num_replicas_in_sync)
    return TensorFlow(dataclasses.replace(found, hosts=strategy.extended.num_hosts), strategy)


def accelerator_of(strategy: tf.distribute.Strategy) -> Accelerator:
    """The devices behind a strategy that was made elsewhere."""
    if isinstance(strategy, tf.distribute.TPUStrategy):
        return tpu_engine(strategy, host.tpu_generation()).accelerator
    replicas, on_gpu = strategy.num_replicas_in_sync, bool(tf.config.list_logical_devices("GPU"))
    with contextlib.suppress(RuntimeError):  # the default strategy names no device
        on_gpu = "GPU" in strategy.extended.worker_devices[0]
    return dataclasses.replace(_smallest_gpu() if on_gpu else host.cpu(replicas), replicas=replicas)


def _split_cpu(replicas: int) -> None:
    if replicas == 1:
        return
    try:
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration()] * replicas,
        )
    except RuntimeError:
        if len(tf.config.list_logical_devices("CPU")) < replicas:
            raise UsageError(
                f"--device=cpu:{replicas} must be asked for before TensorFlow computes anything. "
                "Restart Python, and make this the first call."
            ) from None


def _connect_local(devices: list[str]) -> TensorFlow:
    """This machine's CPU or GPUs, joined with those of the other hosts in TF_CONFIG, if any."""
    on_cpu = devices[0].startswith("CPU")
    addresses, index = cluster.described()
    with startup.quietly():
        if addresses:
            strategy = tf.distribute.MultiWorkerMirroredStrategy()
        elif len(devices) == 1:
            strategy = tf.distribute.OneDeviceStrategy(devices[0])
        else:
            reducer = tf.distribute.ReductionToOneDevice() if on_cpu else None
            strategy = tf.distribute.MirroredStrategy(devices, reducer)
    placed = strategy.extended.worker_devices
    if len(placed) != len(devices) or devices[0][:3] not in placed[0]:
        raise UsageError("With TF_CONFIG, each host uses all its GPUs, or its CPU if it has none.")
    accelerator = dataclasses.replace(
        host.cpu(len(devices)) if on_cpu else _smallest_gpu(),
        replicas=strategy.num_replicas_in_sync,
        hosts=len(addresses) or 1,
    )
    return TensorFlow(accelerator, strategy, is_chief=index == 0)


def _smallest_gpu() -> Accelerator:
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        limits = [d.memory_limit_bytes for d in session.list_devices() if d.device_type == "GPU"]
    details = [
        tf.config.experimental.get_device_details(gpu)
        for gpu in tf.config.list_physical_devices("GPU")
    ]
    has_bfloat16 = min(gpu.get("compute_capability", (0, 0)) for gpu in details) >= (8, 0)
    found = table.gpu_by_product_name(details[0].get("device_name", "GPU"), min(limits) / GIB)
    return dataclasses.replace(found, precision="bfloat16" if has_bfloat16 else "float16")
