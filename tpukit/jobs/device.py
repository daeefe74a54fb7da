"""Loads a framework and connects, which a job leaves until its quick checks have passed."""

import os
import platform
import sys
from typing import TYPE_CHECKING

from tpukit import engines, storage
from tpukit.config import Config, Mechanics
from tpukit.console import say
from tpukit.devices import backends, host, imports

if TYPE_CHECKING:
    from tpukit.engines.base import Engine

_UNUSED = ("matplotlib", "pandas", "scipy.signal", "sklearn")  # Keras imports them if it can


def favour_inference(mechanics: Mechanics) -> None:
    """Asks for oneDNN, which TensorFlow leaves off without AVX-512, though it is faster there."""
    on_cpu = host.kind_of(mechanics.device, mechanics.tpu) == "cpu"
    if on_cpu and platform.machine() == "x86_64" and "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def connect(config: Config) -> "Engine":
    for_jax = () if backends.settle(config.mechanics) == "jax" else ("jax", "scipy")
    with imports.without(*_UNUSED, *for_jax):
        engine = engines.connect(config.mechanics)
    engine.keep_programs(storage.join(config.cache_dir, f"{engine.name.lower()}-programs"))
    say(f"Device     {engine.describe()}")
    return engine


def is_chief(config: Config) -> bool:
    """Whether this host writes the results. A job asks once it has connected."""
    return engines.connect(config.mechanics).is_chief
