"""What this machine has, found without a framework and without the network."""

import os
import subprocess
from pathlib import Path

from tpukit.devices.table import GIB, Accelerator

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
_TPU_BY_PCI_ID = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0063": "v5e",
    "0x0062": "v5p",
    "0x006f": "v6e",
    "0x0076": "v7x",
}
_V2_SUBSYSTEM = "0x004e"  # v2 shares its PCI id with v3
_CPU_USABLE = 0.75  # of the RAM; the rest is for TensorFlow itself, input and checkpoints


def kind_of(device: str, pod: str | None) -> str:
    """What --device and --tpu mean on this machine: "tpu", "gpu" or "cpu"."""
    if pod or (device == "auto" and tpu_generation()):
        return "tpu"
    if device == "auto":
        return "gpu" if has_nvidia_driver() else "cpu"
    return device.partition(":")[0]


def tpu_generation() -> str | None:
    """The kind of TPU chip on the PCI bus, such as "v3", or None."""
    for device in PCI_DEVICES.glob("*"):
        chip = _TPU_BY_PCI_ID.get(_read(device / "device"))
        if chip and _read(device / "vendor") == _GOOGLE:
            return "v2" if _read(device / "subsystem_device") == _V2_SUBSYSTEM else chip
    return None


def has_nvidia_driver() -> bool:
    """Whether a GPU is present and has not been hidden on purpose."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(
        map(os.path.exists, ("/dev/nvidiactl", "/usr/lib/wsl/lib/nvidia-smi"))
    )


def gpu_capability() -> float:
    """The compute capability of the newest GPU, or 0 if its driver does not say."""
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        return max(map(float, subprocess.check_output(command, timeout=20).split()))
    except (OSError, ValueError, subprocess.SubprocessError):
        return 0.0


def cpu(replicas: int = 1) -> Accelerator:
    """This machine's processor, shared among `replicas`."""
    flags = set(_read(Path("/proc/cpuinfo")).split())
    limit = _read(Path("/sys/fs/cgroup/memory.max"))
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    memory = min(installed, int(limit) if limit.isdigit() else 2**62)
    cores = (os.cpu_count() or 1) / replicas
    return Accelerator(
        name="cpu",
        kind="cpu",
        memory_gib=_CPU_USABLE * memory / GIB / replicas,
        tflops=0.4 * cores,
        bandwidth_gbs=20 * cores,
        precision="bfloat16" if flags & {"avx512_bf16", "amx_bf16"} else "float32",
        replicas=replicas,
        known_speed=False,
    )


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
