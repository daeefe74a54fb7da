"""Train BERT-style encoders with Keras on TPUs, GPUs and CPUs.

Importing this package does not import TensorFlow, since a TPU's variables must be set first.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from tpukit.api import evaluate, plan, predict, prepare, train
from tpukit.devices import startup
from tpukit.dropin.connect import connect

if TYPE_CHECKING:
    from tpukit import callbacks
    from tpukit.dropin.accumulate import accumulate
    from tpukit.dropin.caveats import InexactWarning
    from tpukit.dropin.dataset import dataset
    from tpukit.dropin.pretrained import from_pretrained
    from tpukit.dropin.recompute import recompute
    from tpukit.models.keras_model import PretrainedModel

__version__ = "0.1.0"
__all__ = [
    "InexactWarning",
    "PretrainedModel",
    "accumulate",
    "callbacks",
    "connect",
    "dataset",
    "evaluate",
    "from_pretrained",
    "plan",
    "predict",
    "prepare",
    "recompute",
    "train",
]

_LOADED_ON_USE = {
    "InexactWarning": "tpukit.dropin.caveats",
    "PretrainedModel": "tpukit.models.keras_model",
    "accumulate": "tpukit.dropin.accumulate",
    "callbacks": "tpukit.callbacks",
    "dataset": "tpukit.dropin.dataset",
    "from_pretrained": "tpukit.dropin.pretrained",
    "recompute": "tpukit.dropin.recompute",
}


def __getattr__(name: str) -> Any:
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module 'tpukit' has no attribute {name!r}")
    if "tensorflow" not in sys.modules:
        startup.load_tensorflow()
    module = importlib.import_module(_LOADED_ON_USE[name])
    return module if name == "callbacks" else getattr(module, name)
