"""In float32 on one CPU, `evaluate` and `predict` sort their texts. Elsewhere they pack them."""

import os
import subprocess
import sys

import pytest

import tpukit
from tests import samples
from tpukit.devices import startup
from tpukit.engines.tensorflow.engine import TensorFlow
from tpukit.training import sorted_passes

ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
SLOW = ("classification", "regression", "multilabel", "tagging", "qa", "embedding", "reranking")


def test_a_pass_takes_as_many_texts_as_fit_beside_its_longest():
    passes = sorted_passes.by_length([3, 20, 5, 0, 4, 5, 3], tokens=10)
    assert list(passes) == [[1], [2, 5], [4, 0], [6, 3]]


@pytest.mark.parametrize("task", ["mlm", *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)])
def test_sorted_passes_score_as_packed_ones_do(trained, task, monkeypatch):
    monkeypatch.setattr("tpukit.planner.search._INFERENCE_WINDOW", 8)
    flags = {"device": "cpu", "precision": "float32", "max_seq_length": 20, "micro_batch_size": 2}
    data = samples.data(task)
    if task == "classification":
        data["label"] = [("=low", "-1", "high")[index] for index in data["label"]]
    flags.update(samples.flags(task) if task == "mlm" else {}, task=task)
    flags.update(model=trained(task), data=data)
    with monkeypatch.context() as patch:
        patch.delattr("tpukit.data.pipeline.Feed.inference")
        found = tpukit.evaluate(**flags)
    monkeypatch.setattr(TensorFlow, "any_shape", False)
    assert found == pytest.approx(tpukit.evaluate(**flags), rel=1e-4)


@pytest.mark.parametrize(("theirs", "seen"), [(None, "1"), ("0", "0")])
def test_onednn_is_asked_for_during_the_import_alone(monkeypatch, theirs, seen):
    monkeypatch.delitem(sys.modules, "tensorflow")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(os, "environ", {ONEDNN: theirs} if theirs else {})
    with startup._onednn(pod=None):
        assert os.getenv(ONEDNN) == seen
    assert os.getenv(ONEDNN) == theirs


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="oneDNN is asked for only on x86")
def test_onednn_stays_on_after_the_variable_is_gone(trained):
    script = (
        f"import os, tpukit; tpukit.load({trained()!r}, device='cpu')\n"
        "from tensorflow.python.framework.test_util import IsMklEnabled\n"
        f"assert IsMklEnabled() and {ONEDNN!r} not in os.environ"
    )
    others = {name: value for name, value in os.environ.items() if name != ONEDNN}
    subprocess.run([sys.executable, "-c", script], env=others, check=True)
