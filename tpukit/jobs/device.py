"""Loads a framework and connects, which a job leaves until its quick checks have passed."""

from typing import TYPE_CHECKING

from tpukit import engines, storage
from tpukit.config import Config
from tpukit.console import say

if TYPE_CHECKING:
    from tpukit.engines.base import Engine


def connect(config: Config) -> "Engine":
    engine = engines.connect(config.mechanics)
    engine.keep_programs(storage.join(config.cache_dir, f"{engine.name.lower()}-programs"))
    say(f"Device     {engine.describe()}")
    return engine
