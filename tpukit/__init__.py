"""Train BERT-style encoders with Keras on TPUs, GPUs and CPUs.

Importing this package imports no framework, since a TPU's variables must be set first.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from tpukit.api import evaluate, export, load, mine, plan, predict, prepare, train
from tpukit.devices import startup
from tpukit.keras_fit.connect import connect

if TYPE_CHECKING:
    from tpukit import callbacks
    from tpukit.keras_fit.accumulate import accumulate
    from tpukit.keras_fit.caveats import InexactWarning
    from tpukit.keras_fit.dataset import dataset
    from tpukit.keras_fit.keras_model import PretrainedModel
    from tpukit.keras_fit.pretrained import from_pretrained
    from tpukit.keras_fit.recompute import recompute

__version__ = "0.1.0"
__all__ = [
    "InexactWarning",
    "PretrainedModel",
    "accumulate",
    "callbacks",
    "connect",
    "dataset",
    "evaluate",
    "export",
    "from_pretrained",
    "load",
    "mine",
    "plan",
    "predict",
    "prepare",
    "recompute",
    "train",
]

_LOADED_ON_USE = {
    "InexactWarning": "tpukit.keras_fit.caveats",
    "PretrainedModel": "tpukit.keras_fit.keras_model",
    "accumulate": "tpukit.keras_fit.accumulate",
    "callbacks": "tpukit.callbacks",
    "dataset": "tpukit.keras_fit.dataset",
    "from_pretrained": "tpukit.keras_fit.pretrained",
    "recompute": "tpukit.keras_fit.recompute",
}


def __getattr__(name: str) -> Any:
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module 'tpukit' has no attribute {name!r}")
    if "tensorflow" not in sys.modules:
        startup.load_tensorflow()
    module = importlib.import_module(_LOADED_ON_USE[name])
    return module if name == "callbacks" else getattr(module, name)
