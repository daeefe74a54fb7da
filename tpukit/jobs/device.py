"""Loads a framework and connects, which a job leaves until its quick checks have passed."""

import contextlib
import os
import platform
import sys
from typing import TYPE_CHECKING

from tpukit import engines, storage
from tpukit.config import Config, Mechanics
from tpukit.console import say
from tpukit.devices import backends, host, imports, startup

if TYPE_CHECKING:
    from tpukit.engines.base import Engine

_UNUSED = ("matplotlib", "pandas", "scipy.signal", "sklearn")  # Keras imports them if it can
_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"


def load_for_inference(mechanics: Mechanics) -> None:
    """Imports TensorFlow with oneDNN, which it leaves off without AVX-512, though it is faster.

    The variable is read once, in the import, and would otherwise reach the user's other programs.
    """
    on_cpu = host.kind_of(mechanics.device, mechanics.tpu) == "cpu"
    is_open = "tensorflow" not in sys.modules and _ONEDNN not in os.environ
    if on_cpu and is_open and platform.machine() == "x86_64":
        os.environ[_ONEDNN] = "1"
        try:
            with _sparing(mechanics):
                startup.load_tensorflow()
        finally:
            del os.environ[_ONEDNN]


def connect(config: Config) -> "Engine":
    with _sparing(config.mechanics):
        engine = engines.connect(config.mechanics)
    engine.keep_programs(storage.join(config.cache_dir, f"{engine.name.lower()}-programs"))
    say(f"Device     {engine.describe()}")
    return engine


def is_chief(config: Config) -> bool:
    """Whether this host writes the results. A job asks once it has connected."""
    return engines.connect(config.mechanics).is_chief


def _sparing(mechanics: Mechanics) -> contextlib.AbstractContextManager[None]:
    for_jax = () if backends.settle(mechanics) == "jax" else ("jax", "scipy")
    return imports.without(*_UNUSED, *for_jax)
