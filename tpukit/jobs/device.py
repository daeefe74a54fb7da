"""Loads a framework and connects, which a job leaves until its quick checks have passed."""

from typing import TYPE_CHECKING

from tpukit import engines, storage
from tpukit.config import Config
from tpukit.console import say
from tpukit.devices import backends, imports

if TYPE_CHECKING:
    from tpukit.engines.base import Engine

_UNUSED = ("matplotlib", "pandas", "scipy.signal", "sklearn")  # Keras imports them if it can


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
