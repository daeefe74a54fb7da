"""Chooses the framework that drives the TPU, and the image for it. docs/tpu.md has the reasons."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from tpukit import storage
from tpukit.config import BACKENDS, Config, Mechanics
from tpukit.devices import backends, table
from tpukit.errors import UsageError

# Google's images for JAX. Its release tests install TensorFlow's TPU build on them too, except
# that they take v5p's for the older chips.
_IMAGES = {"v5e": "v2-alpha-tpuv5-lite", "v5p": "v2-alpha-tpuv5", "v6e": "v2-alpha-tpuv6e"}
_OLDER_IMAGES = {"jax": "tpu-ubuntu2204-base", "tensorflow": _IMAGES["v5p"]}
_TENSORFLOW_IMAGE = "tpu-vm-tf-"


@dataclass(frozen=True)
class Route:
    type: str  # as gcloud spells it
    image: str
    is_pod: bool
    backend: str
    reason: str

    @property
    def on_every_worker(self) -> bool:
        """Under TensorFlow, a pod's first worker drives the others."""
        return self.is_pod and self.backend == "jax"

    def variables(self, config: Config) -> dict[str, str]:
        """Has JAX keep what it compiles in the bucket, where the next VM will find it.

        A --cache_dir would do that too, but all workers would then queue for one copy of the
        records, which would stay among the results.
        """
        if self.backend != "jax" or config.data.cache_dir:
            return {}
        folder = storage.join(config.require("output_dir"), "cache", "jax-programs")
        # With the second, `doctor` reaches that folder through gcsfs, as a run does.
        return {"JAX_COMPILATION_CACHE_DIR": folder, "EPATH_USE_TF": "0"}


def choose(
    tpu_type: str, image: str | None, mechanics: Mechanics, variables: Mapping[str, str]
) -> Route:
    """`variables` are the VM's. What this machine has installed or exported counts for nothing."""
    accelerator = _lookup(tpu_type)
    generation, is_pod = accelerator.name.split("-")[0], accelerator.hosts > 1
    if generation == "v7x":
        raise UsageError(
            "The launcher uses Google's Cloud TPU API, which does not offer TPU7x. Create the VM "
            "through Compute Engine or GKE, and run `tools/install_tpu.sh jax` on it."
        )
    backend, reason = _backend(is_pod, image or "", mechanics, variables)
    if backend not in BACKENDS:
        raise UsageError(f"{reason}, and tpukit needs {' or '.join(BACKENDS)}.")
    if backend == "tensorflow" and mechanics.shard_optimizer == "true":
        raise UsageError(f"--shard_optimizer=true needs JAX, but {reason}.")
    if backend == "tensorflow" and is_pod and not image:
        raise UsageError(
            f"{tpu_type} is a pod, whose workers run the TensorFlow of their image. Give "
            "--runtime_version a tpu-vm-tf-...-pod-pjrt image that matches tpukit's TensorFlow; "
            "`gcloud compute tpus tpu-vm versions list` shows those on offer. Or give the job "
            "--backend=jax, which needs no such image."
        )
    if backend == "jax" and is_pod and image and image.startswith(_TENSORFLOW_IMAGE):
        raise UsageError(
            f"On --runtime_version={image}, TensorFlow's workers hold the chips, but {reason}. "
            "Leave --runtime_version out."
        )
    image = image or _IMAGES.get(generation, _OLDER_IMAGES[backend])
    return Route(accelerator.name.replace("v5e-", "v5litepod-"), image, is_pod, backend, reason)


def _backend(
    is_pod: bool, image: str, mechanics: Mechanics, variables: Mapping[str, str]
) -> tuple[str, str]:
    if mechanics.backend != "auto":
        return mechanics.backend, f"the job has --backend={mechanics.backend}"
    if named := variables.get(backends.VARIABLE):
        return named, f"--env passes {backends.VARIABLE}={named}"
    if mechanics.shard_optimizer == "true":
        return "jax", "the job has --shard_optimizer=true"
    if image.startswith(_TENSORFLOW_IMAGE):
        return "tensorflow", "the image is TensorFlow's"
    if is_pod:
        return "jax", "that is the default for a pod"
    return "tensorflow", "that is the default for one host"


def _lookup(tpu_type: str) -> table.Accelerator:
    with suppress(UsageError):
        if (accelerator := table.lookup(tpu_type)).kind == "tpu":
            return accelerator
    raise UsageError(
        f"--tpu_type={tpu_type} is not a TPU that tpukit knows. Write one of "
        f"{', '.join(table.TPUS)} with its size, as in v3-8."
    )
