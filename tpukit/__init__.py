"""Train BERT-style encoders with Keras on TPUs, GPUs and CPUs.

Importing this package does not import TensorFlow, since a TPU's variables must be set first.
"""

from tpukit.api import evaluate, plan, predict, prepare, train

__version__ = "0.1.0"
__all__ = ["evaluate", "plan", "predict", "prepare", "train"]
