"""Saves TensorFlow's first gradient of each job. The arguments are a JSON list and a folder."""

import json
import sys

import numpy as np

from tpukit import engines
from tpukit.config import Mechanics

if __name__ == "__main__":
    engines.connect(Mechanics(backend="tensorflow", device="cpu:8"))
    from tests.training.rig import Rig

    for index, flags in enumerate(json.loads(sys.argv[1])):
        loss, gradients = Rig(**flags).gradients()
        np.savez(f"{sys.argv[2]}/{index}.npz", loss=loss, **gradients)
