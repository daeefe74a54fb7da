"""Loads a framework and connects, which a job leaves until its quick checks have passed."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tpukit import engines, storage
from tpukit.config import Config
from tpukit.console import say
from tpukit.devices import backends, imports

if TYPE_CHECKING:
    from tpukit.engines.base import Engine

_UNUSED = ("matplotlib", "pandas", "scipy.signal", "sklearn")  # Keras imports them if it can


@contextlib.contextmanager
def connected(config: Config) -> Iterator["Engine"]:
    for_jax = () if backends.settle(config.mechanics) == "jax" else ("jax", "scipy")
    with imports.without(*_UNUSED, *for_jax):
        engine = engines.connect(config.mechanics)
    say(f"Device     {engine.describe()}")
    with engine.keeping_programs(storage.join(config.cache_dir, f"{engine.name.lower()}-programs")):
        yield engine


def is_chief(config: Config) -> bool:
    """Whether this host writes the results. A job asks once it has connected."""
    return engines.connect(config.mechanics).is_chief
