"""Memory, speed and bandwidth of the devices that tpukit knows. docs/memory.md has the sources."""

import dataclasses
import math
import re

from tpukit.errors import UsageError

GIB = 2**30
GPU_USABLE = 0.9  # of a card's nominal memory; the rest goes to the driver and to CUDA's libraries


@dataclasses.dataclass(frozen=True)
class Accelerator:
    """A set of identical replicas. Memory, speed and bandwidth are those of one replica."""

    name: str
    kind: str  # "tpu", "gpu" or "cpu"
    memory_gib: float
    tflops: float  # dense, with 16-bit operands
    bandwidth_gbs: float
    precision: str = "bfloat16"  # the fastest that it computes natively
    replicas: int = 1
    hosts: int = 1
    known_speed: bool = True  # False where `tflops` and `bandwidth_gbs` are only typical
    always_compiled: bool = False  # whether its engine has XLA compile a whole step on a CPU too
    shards: bool = False  # whether its engine can deal the optimizer's state to the replicas

    @property
    def op_by_op(self) -> bool:
        """Such a device has no need of static shapes, and skips the padding."""
        return self.kind == "cpu" and not self.always_compiled


@dataclasses.dataclass(frozen=True)
class _Generation:
    replica: Accelerator
    cores_per_replica: int  # a slice's name counts cores, and v4 and v5p pair theirs
    replicas_per_host: int


TPUS = {
    "v2": _Generation(Accelerator("v2", "tpu", 7.48, 23, 358), 1, 8),
    "v3": _Generation(Accelerator("v3", "tpu", 15.48, 61.5, 412), 1, 8),
    "v4": _Generation(Accelerator("v4", "tpu", 30.75, 275, 1230), 2, 4),
    "v5e": _Generation(Accelerator("v5e", "tpu", 15.75, 197, 820), 1, 4),
    "v5p": _Generation(Accelerator("v5p", "tpu", 95.74, 459, 2460), 2, 4),
    "v6e": _Generation(Accelerator("v6e", "tpu", 31.25, 918, 1640), 1, 4),
    "v7x": _Generation(Accelerator("v7x", "tpu", 95.9, 1155, 3700), 1, 8),
}
GPUS = {
    gpu.name: gpu
    for gpu in (
        Accelerator("a100-40", "gpu", 40 * GPU_USABLE, 312, 1555),
        Accelerator("a100-80", "gpu", 80 * GPU_USABLE, 312, 2039),
        Accelerator("h100-pcie", "gpu", 80 * GPU_USABLE, 756, 2000),
        Accelerator("h100", "gpu", 80 * GPU_USABLE, 989, 3350),
        Accelerator("h200", "gpu", 141 * GPU_USABLE, 989, 4800),
        Accelerator("l4", "gpu", 24 * GPU_USABLE, 121, 300),
        Accelerator("l40s", "gpu", 48 * GPU_USABLE, 362, 864),
        Accelerator("a10g", "gpu", 24 * GPU_USABLE, 70, 600),
        Accelerator("t4", "gpu", 16 * GPU_USABLE, 65, 320, "float16"),
        Accelerator("v100-32", "gpu", 32 * GPU_USABLE, 125, 900, "float16"),
        Accelerator("v100", "gpu", 16 * GPU_USABLE, 125, 900, "float16"),
        Accelerator("p100", "gpu", 16 * GPU_USABLE, 19, 732, "float16"),
        Accelerator("rtx4090", "gpu", 24 * GPU_USABLE, 165, 1008),
        Accelerator("rtx3090", "gpu", 24 * GPU_USABLE, 71, 936),
        Accelerator("rtx2060", "gpu", 6 * GPU_USABLE, 26, 336, "float16"),
    )
}
_SYNONYMS = {  # patterns, so that the names in Colab's and Kaggle's menus can be given as they are
    "^colab[- ]tpu$": "v5e-1",
    "^kaggle[- ]tpu$": "v5e-8",
    "^tpu7x": "v7x",
    r"\b(tpu|gpu|vm)\b|\s": "",
    "v5litepod": "v5e",
    "h100-?sxm": "h100",
    "h100pcie": "h100-pcie",
    r"([av]100)-?(\d\d)gb": r"\1-\2",
    "^a100(?!-)": "a100-40",
    "v100-16": "v100",
}


def lookup(name: str, memory_gib: float | None = None) -> Accelerator:
    """The device called `name`, such as "v3-8", "t4" or "rtx2060x2".

    `memory_gib` replaces the table's figure, and admits a GPU that the table lacks.
    """
    key = name.strip().lower()
    for synonym, ours in _SYNONYMS.items():
        key = re.sub(synonym, ours, key)
    if (tpu := re.fullmatch(r"(v\w+)-([1-9]\d*)", key)) and tpu[1] in TPUS:
        found = _slice(tpu[1], cores=int(tpu[2]))
    else:
        counted = re.fullmatch(r"(.+)x([1-9]\d{0,2})", key)
        card, cards = (counted[1], int(counted[2])) if counted else (key, 1)
        if card in GPUS:
            found = dataclasses.replace(GPUS[card], name=key, replicas=cards)
        elif memory_gib and card not in TPUS:
            found = dataclasses.replace(unknown_gpu(key or "gpu", memory_gib), replicas=cards)
        else:
            raise UsageError(
                f"--accelerator={name} is not a device that tpukit knows. It knows the TPUs "
                f"{', '.join(TPUS)} with a size (v3-8), the GPUs {', '.join(GPUS)} with or without "
                "a count (t4x4), colab-tpu, kaggle-tpu and cpu. For another GPU, add "
                "--device_memory_gib."
            )
    return dataclasses.replace(found, memory_gib=memory_gib or found.memory_gib)


def tpu(generation: str | None, replicas: int) -> Accelerator:
    """Chips of a kind that the PCI bus does not reveal are planned for as v3."""
    entry = TPUS[generation or "v3"]
    name = f"{generation or 'unknown'}-{replicas * entry.cores_per_replica}"
    known = generation is not None
    return dataclasses.replace(entry.replica, name=name, replicas=replicas, known_speed=known)


def unknown_gpu(name: str, memory_gib: float) -> Accelerator:
    """Every GPU has float16. A run asks the card itself whether it has bfloat16."""
    return Accelerator(name, "gpu", memory_gib, 100, 800, "float16", known_speed=False)


def gpu_by_product_name(product: str, memory_gib: float) -> Accelerator:
    """The table's entry for a name such as "NVIDIA A100-SXM4-40GB", with the memory as found."""
    words = re.findall(r"\w+", product.lower().replace("rtx ", "rtx").replace("gb", ""))
    for key, gpu in GPUS.items():
        if set(key.split("-")) <= set(words) and not {"laptop", "nvl"} & set(words):
            return dataclasses.replace(gpu, name=product, memory_gib=memory_gib)
    return unknown_gpu(product, memory_gib)


def _slice(generation: str, cores: int) -> Accelerator:
    entry = TPUS[generation]
    replicas, odd = divmod(cores, entry.cores_per_replica)
    if odd:
        raise UsageError(f"There is no TPU {generation}-{cores}: its cores come in pairs.")
    hosts = 1 if cores <= 8 else math.ceil(replicas / entry.replicas_per_host)
    name = f"{generation}-{cores}"
    return dataclasses.replace(entry.replica, name=name, replicas=replicas, hosts=hosts)
