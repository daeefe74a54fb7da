import os
import subprocess
import sys
from types import SimpleNamespace

import keras
import pytest

import tpukit
from tpukit.devices import host
from tpukit.errors import UsageError

WATCH_IMPORTS = """
import os, sys, types
import tpukit
from tpukit.devices import host
assert "tensorflow" not in sys.modules and "keras" not in sys.modules

host.tpu_generation = lambda: "v3"
sys.modules["libtpu"] = types.SimpleNamespace(get_library_path=lambda: "/lib/libtpu.so")

def stop_at_tensorflow(event, arguments):
    if event == "import" and arguments[0] in ("keras", "tensorflow"):
        print(os.environ["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"], flush=True)
        os._exit(0)

sys.addaudithook(stop_at_tensorflow)
tpukit.connect()
"""


def test_the_tpu_variables_are_set_before_tensorflow_loads():
    done = subprocess.run([sys.executable, "-c", WATCH_IMPORTS], capture_output=True, text=True)
    assert done.stdout.strip() == "/lib/libtpu.so", done.stderr


def test_being_too_late_for_the_tpu_is_said(monkeypatch):
    monkeypatch.setattr(host, "tpu_generation", lambda: "v3")
    monkeypatch.setitem(
        sys.modules, "libtpu", SimpleNamespace(get_library_path=lambda: "libtpu.so")
    )
    with pytest.raises(UsageError, match="imported before"):
        tpukit.connect()
    assert "TF_PLUGGABLE_DEVICE_LIBRARY_PATH" not in os.environ


@pytest.mark.both_engines
def test_the_dtype_policy_is_set_only_when_asked():
    assert tpukit.connect("cpu:8").num_replicas_in_sync == 8
    assert keras.mixed_precision.global_policy().name == "float32"
    try:
        tpukit.connect("cpu", precision="bfloat16")
        assert keras.mixed_precision.global_policy().name == "mixed_bfloat16"
    finally:
        tpukit.connect("cpu", precision="float32")
    with pytest.raises(UsageError, match="precision"):
        tpukit.connect("cpu", precision="int8")
