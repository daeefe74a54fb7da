"""The engine with nothing but JAX and Keras, on batches that were packed beforehand."""

import subprocess
import sys

import numpy as np

from tests.tpu_harness import ROOT
from tests.training.rig import Rig
from tools.bench.gpu.exported import Exported

ABSENT = ("tensorflow", "transformers", "tokenizers", "pyarrow", "fsspec", "gcsfs", "psutil")
ABSENT += ("google_crc32c", "huggingface_hub", "safetensors", "regex")


def test_the_gpu_benchmark_trains_to_a_falling_loss(tiny_model, tmp_path):
    model = tiny_model(dropout=0.1, num_hidden_layers=1)
    rig = Rig({"text": ["good w1", "good"], "label": ["b", "b"]}, model=model, labels="a,b")
    batches = {name: np.stack([x] * 4) for name, x in next(rig.packed()).items()}
    work = {"head": ["classification", 2, 0], "layout": vars(rig.layout)}
    Exported("check", "", batches, {"config": rig.task.spec.config, "work": work}).write(tmp_path)
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({ABSENT})); "
        "runpy.run_module('tools.bench.gpu.engine', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, str(tmp_path), "--device=cpu"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "check on CPU, 1 replica, with JAX" in done.stdout
