"""How TensorFlow is started on a TPU VM, and what is seen when that fails."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tensorflow as tf

from tests.tpu_harness import ROOT, tpu_build
from tpukit.devices import host, startup
from tpukit.engines.tensorflow import connect as connecting
from tpukit.errors import UsageError

OURS = "/venv/libtpu.so"
WORKERS = "grpc://127.0.0.1:1,grpc://127.0.0.1:2"


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.fixture
def tpu_vm(monkeypatch):
    monkeypatch.setattr(host, "tpu_generation", lambda: "v3")
    monkeypatch.setitem(sys.modules, "libtpu", SimpleNamespace(get_library_path=lambda: OURS))


@pytest.fixture(scope="module")
def log_of_a_start(tmp_path_factory):
    """What the real TPU build says, when an image has pointed TPU_LIBRARY_PATH elsewhere."""
    folder = tmp_path_factory.mktemp("vm")
    variables = {**tpu_build(), "TPU_LIBRARY_PATH": str(folder / "inherited.so")}
    variables["TF_CPP_VMODULE"] = "mlir_bridge_pass=1"
    del variables["TF_CPP_MIN_LOG_LEVEL"]
    command = [sys.executable, "-m", "tests.devices.tpu_start", str(folder / "ours.so")]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr.replace(f"{folder}/", "")


def test_a_step_goes_through_the_bridge_that_the_tests_check(log_of_a_start):
    assert "Running MLIR Replicated Bridge" in log_of_a_start


def test_our_libtpu_is_opened_and_its_failure_is_seen(log_of_a_start):
    assert "Using ours.so in place of TPU_LIBRARY_PATH=inherited.so" in log_of_a_start
    assert "Failed to open libtpu ours.so" in log_of_a_start


@pytest.mark.parametrize("pod", [None, WORKERS])
def test_the_users_own_compiler_flags_stay(environment, tpu_vm, pod):
    given = "--tf_xla_auto_jit=0 --tf_mlir_enable_merge_control_flow_pass=false"
    environment["TF_XLA_FLAGS"] = given
    startup.set_variables(pod)
    startup.set_variables(pod)
    assert environment["TF_XLA_FLAGS"].split() == [
        "--tf_mlir_enable_mlir_bridge=true",
        "--tf_mlir_enable_convert_control_to_data_outputs_pass=true",
        *given.split(),
    ]
    assert environment["TF_CPP_MIN_LOG_LEVEL"] == "0"


def test_a_plugin_that_the_user_chose_is_the_only_libtpu(environment, tpu_vm):
    environment["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] = "/theirs.so"
    startup.set_variables(None)
    assert environment["TPU_LIBRARY_PATH"] == "/theirs.so"


def test_a_machine_without_a_tpu_stays_quiet_and_keeps_its_compiler(environment):
    startup.set_variables(None)
    assert environment["TF_CPP_MIN_LOG_LEVEL"] == "3"
    assert not {"TF_XLA_FLAGS", "TPU_LIBRARY_PATH"} & environment.keys()


@pytest.mark.parametrize(("flags", "calls"), [("", 1), ("--tf_mlir_enable_mlir_bridge=false", 0)])
def test_the_bridge_is_on_even_if_tensorflow_was_imported_first(monkeypatch, flags, calls):
    def connect(pod):
        raise RuntimeError(f"no answer from {pod}")

    enabled = []
    monkeypatch.setenv("TF_XLA_FLAGS", flags)
    monkeypatch.setattr(tf.config.experimental, "enable_mlir_bridge", lambda: enabled.append(True))
    monkeypatch.setattr(tf.distribute.cluster_resolver.TPUClusterResolver, "connect", connect)
    with pytest.raises(UsageError, match=f"The TPU did not start: no answer from {WORKERS}"):
        connecting.connect("tpu", WORKERS)
    assert len(enabled) == calls


@pytest.mark.parametrize(
    ("end", "status"),
    [("os.abort()", -signal.SIGABRT), ("os._exit(1)", 1), ("raise OSError('no plugin')", 1)],
)
def test_an_import_that_dies_shows_what_it_wrote(tmp_path, end, status):
    (tmp_path / "keras.py").write_text(f"import os; os.write(2, b'Check failed: chips\\n'); {end}")
    command = [sys.executable, "-m", "tpukit", "doctor"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (status, "Check failed: chips\n")


def test_what_is_held_back_is_dropped_if_all_goes_well(capfd):
    with startup.quietly():
        os.write(2, b"noise")
    os.write(2, b"after")
    assert capfd.readouterr().err == "after"
