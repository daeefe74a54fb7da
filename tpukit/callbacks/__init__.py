"""Callbacks for `fit` in Keras 3 and tf_keras, and for `tpukit.train`. A folder may be gs://."""

from tpukit.callbacks.checkpoint import Checkpoint
from tpukit.callbacks.eval_results import EvalResults
from tpukit.callbacks.memory import Memory
from tpukit.callbacks.save_pretrained import SavePretrained
from tpukit.callbacks.throughput import Throughput

__all__ = ["Checkpoint", "EvalResults", "Memory", "SavePretrained", "Throughput"]
