"""Chooses between TensorFlow and JAX, by what is installed, without importing either."""

import dataclasses
import importlib.metadata
import importlib.util
import os
import sys

from tpukit.config import BACKENDS, Mechanics
from tpukit.devices import host
from tpukit.devices.table import Accelerator
from tpukit.errors import UsageError

VARIABLE = "KERAS_BACKEND"
OLDEST_JAX = "0.6.2"  # the newest for Python 3.10
TPU_INSTALL = (
    "On a TPU VM, run tools/install_tpu.sh, which installs tensorflow-tpu 2.19.1 and libtpu, and "
    "then `source ~/tpukit-venv/bin/activate`. `tpukit doctor` checks each part."
)
_NAMES = {"tensorflow": "TensorFlow", "jax": "JAX"}
_EXTRAS = {
    "tensorflow": {"tpu": "tpu", "gpu": "gpu", "cpu": "cpu"},
    "jax": {"tpu": "jax-tpu", "gpu": "jax-gpu", "cpu": "jax"},
}
_TOO_NEW_TPUS, _TOO_NEW_GPU = ("v7x",), 12.0  # for TensorFlow; that GPU is the RTX 50 series


def choose(mechanics: Mechanics, kind: str) -> str:
    """The backend that a run with these flags would take, on a device of this kind."""
    return choice(mechanics, kind)[0]


def choice(mechanics: Mechanics, kind: str) -> tuple[str, str]:
    """That backend, and the reason for it."""
    if mechanics.backend != "auto":
        return mechanics.backend, "--backend says so"
    if loaded := _of_keras():
        return loaded, "Keras already runs on it"
    if named := os.environ.get(VARIABLE):
        return named, f"{VARIABLE} says so"
    if mechanics.shard_optimizer == "true":
        return "jax", "--shard_optimizer=true needs it"
    for backend in BACKENDS:
        if can_drive(backend, kind):
            return backend, f"it is the first installed that can drive this {kind.upper()}"
    return BACKENDS[0], f"it is the default, and nothing installed can drive this {kind.upper()}"


def settle(mechanics: Mechanics) -> str:
    """Chooses for this machine, and makes that the backend that Keras will load."""
    kind = host.kind_of(mechanics.device, mechanics.tpu)
    backend = choose(mechanics, kind)
    if backend not in BACKENDS:
        raise UsageError(
            f"tpukit needs Keras on TensorFlow or JAX, and not on {backend}. Before Keras is "
            f"imported, set {VARIABLE}=tensorflow or {VARIABLE}=jax."
        )
    if _of_keras() not in (None, backend):
        raise UsageError(
            f"--backend={backend}, but Keras already runs on {_of_keras()}. In a script, call "
            f"tpukit.connect(backend={backend!r}) before it imports Keras or makes a callback. "
            f"Otherwise: {_switch(backend)}"
        )
    if mechanics.shard_optimizer == "true" and backend != "jax":
        raise UsageError(f"--shard_optimizer=true needs JAX. {_switch('jax')}")
    if backend == "jax" and not importlib.util.find_spec("jax"):
        raise UsageError(f"JAX is not installed. {how_to_install('jax', kind)}")
    os.environ[VARIABLE] = backend
    return backend


def require_tensorflow(what: str) -> None:
    if _of_keras() not in (None, "tensorflow"):
        raise UsageError(f"{what} needs Keras 3 to be on TensorFlow. {_switch('tensorflow')}")


def can_drive(backend: str, kind: str) -> bool:
    if backend == "jax":
        plugins = {"tpu": ["libtpu"], "gpu": ["jax-cuda12-plugin", "jax-cuda13-plugin"]}
        return _has("jax") and any(map(_has, plugins.get(kind, ["jaxlib"])))
    if kind == "tpu":
        return _has("tensorflow-tpu") and host.tpu_generation() not in _TOO_NEW_TPUS
    if kind == "gpu":  # the build for the CPU overwrites the other
        has_cuda = _has("tensorflow") and not _has("tensorflow-cpu")
        return has_cuda and host.gpu_capability() < _TOO_NEW_GPU
    return importlib.util.find_spec("tensorflow") is not None


def driving(backend: str, accelerator: Accelerator) -> Accelerator:
    """`accelerator`, with what this backend can do on it."""
    is_jax = backend == "jax"
    return dataclasses.replace(accelerator, always_compiled=is_jax, shards=is_jax)


def cannot_drive(backend: str, kind: str, evidence: str) -> UsageError:
    """For a backend that has not found the device that is wanted."""
    generation, other = host.tpu_generation(), next(each for each in BACKENDS if each != backend)
    if kind == "tpu" and generation:
        situation = f"This machine has TPU {generation} chips"
    elif kind == "gpu" and host.has_nvidia_driver():
        situation = "This machine has a GPU"
    else:
        return UsageError(
            f"--device={kind}, but this machine has no {kind.upper()}. {evidence}\n"
            + how_to_install(backend, kind)
        )
    if can_drive(other, kind):
        remedy = f"{_NAMES[other]} can. {_switch(other)}"
    else:
        remedy = f"{how_to_install(backend, kind)}\n{how_to_install(other, kind)} {_switch(other)}"
    return UsageError(
        f"{situation}, which {_NAMES[backend]} cannot use. {evidence}\n{remedy}\n"
        "Pass --device=cpu if you do mean to use the CPU."
    )


def how_to_install(backend: str, kind: str) -> str:
    if (backend, kind) == ("tensorflow", "tpu"):
        return TPU_INSTALL
    extra = _EXTRAS[backend][kind]
    return (
        f"For {_NAMES[backend]}, run `pip install '.[{extra}]'` in tpukit's folder, in a fresh "
        "virtual environment, as TensorFlow's builds overwrite each other."
    )


def _switch(backend: str) -> str:
    return f"Start Python again with this set:\n    export {VARIABLE}={backend}"


def _of_keras() -> str | None:
    return sys.modules["keras"].backend.backend() if "keras" in sys.modules else None


def _has(distribution: str) -> bool:
    return any(True for _ in importlib.metadata.distributions(name=distribution))
