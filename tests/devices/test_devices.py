import subprocess
import sys
import types

import pytest

from tpukit.cli.main import main
from tpukit.devices import host, startup, table
from tpukit.engines.tensorflow.connect import connect
from tpukit.errors import UsageError


@pytest.fixture
def chips(tmp_path, monkeypatch):
    """Puts a made-up device on the PCI bus."""

    def add(device, subsystem="0x0000", vendor="0x1ae0"):
        folder = tmp_path / "pci" / "0000:00:04.0"
        folder.mkdir(parents=True, exist_ok=True)
        for name, value in (
            ("vendor", vendor),
            ("device", device),
            ("subsystem_device", subsystem),
        ):
            (folder / name).write_text(value + "\n")
        monkeypatch.setattr(host, "PCI_DEVICES", folder.parent)

    return add


@pytest.mark.parametrize(
    ("ids", "generation"),
    [
        (("0x0027", "0x004e"), "v2"),
        (("0x0027", "0x004f"), "v3"),
        (("0x006f",), "v6e"),
        (("0x0042",), None),  # Google's network card
        (("0x0027", "0x004f", "0x8086"), None),
    ],
)
def test_chips_are_found_on_the_pci_bus(chips, ids, generation):
    chips(*ids)
    assert host.tpu_generation() == generation


def test_chips_that_tensorflow_cannot_see_are_an_error_not_a_cpu_run(chips):
    chips("0x005e")
    with pytest.raises(UsageError, match=r"(?s)TPU v4 chips.*sees only: CPU.*install_tpu\.sh"):
        connect.__wrapped__("auto")
    assert connect.__wrapped__("cpu").accelerator.kind == "cpu"


def test_one_host_gets_the_plugin_and_a_pod_does_not(chips, monkeypatch):
    chips("0x0063")
    library = types.SimpleNamespace(get_library_path=lambda: "/lib/libtpu.so")
    monkeypatch.setitem(sys.modules, "libtpu", library)
    assert startup.tpu_variables(None)["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] == "/lib/libtpu.so"
    assert startup.tpu_variables("pod") == {"TPU_NAME": "pod", "TPU_LOAD_LIBRARY": "0"}


def test_a_gpu_that_tensorflow_cannot_use_is_an_error_not_a_cpu_run(monkeypatch):
    monkeypatch.setattr(host, "has_nvidia_driver", lambda: True)
    with pytest.raises(UsageError, match=r"(?s)has a GPU.*KERAS_BACKEND=jax.*--device=cpu"):
        connect.__wrapped__("auto")


@pytest.mark.parametrize(
    ("name", "replicas", "hosts", "memory"),
    [
        ("v3-8", 8, 1, 15.48),
        ("v2-32", 32, 4, 7.48),
        ("v4-8", 4, 1, 30.75),
        ("v5litepod-16", 16, 4, 15.75),
        ("v6e-1", 1, 1, 31.25),
        ("RTX2060x2", 2, 1, 5.4),
        ("h100-sxm", 1, 1, 72),
        ("colab-tpu", 1, 1, 15.75),
        ("kaggle-tpu", 8, 1, 15.75),
        ("v5e-1 TPU", 1, 1, 15.75),
        ("TPU VM v3-8", 8, 1, 15.48),
        ("GPU T4 x2", 2, 1, 14.4),
        ("A100 GPU", 1, 1, 36),
        ("A100 80GB", 1, 1, 72),
        ("H100 PCIe", 1, 1, 72),
        ("RTX 4090", 1, 1, 21.6),
        ("v100-32x4", 4, 1, 28.8),
    ],
)
def test_the_table(name, replicas, hosts, memory):
    found = table.lookup(name)
    assert (found.replicas, found.hosts, found.memory_gib) == (
        replicas,
        hosts,
        pytest.approx(memory),
    )


def test_a_device_that_the_table_lacks_needs_its_memory():
    with pytest.raises(UsageError, match="--device_memory_gib"):
        table.lookup("m60x2")
    found = table.lookup("m60x2", 7)
    assert (found.replicas, found.known_speed, found.precision) == (2, False, "float16")


@pytest.mark.parametrize(
    ("product", "tflops"),
    [
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 80GB HBM3", 989),
        ("Tesla T4", 65),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("NVIDIA L40", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A10G", 70),
        ("NVIDIA H200", 989),
        ("Tesla V100-SXM2-16GB", 125),
        ("Tesla P100-PCIE-16GB", 19),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA GeForce RTX 3090", 71),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_gpus_are_known_by_their_product_names(product, tflops):
    found = table.gpu_by_product_name(product, 10)
    assert (found.tflops if found.known_speed else None) == tflops


def test_doctor_passes_a_healthy_machine(tiny_model, bucket, capsys):
    flags = [f"--model={tiny_model()}", f"--output_dir={bucket.url}/run", "--device=cpu:2"]
    assert main(["doctor", *flags]) == 0
    assert "right on CPU, 2 replicas" in capsys.readouterr().out


def test_doctor_gives_a_fix_for_each_failure(chips, bucket, monkeypatch, capsys):
    chips("0x0027")
    monkeypatch.setenv("TPU_LOAD_LIBRARY", "0")
    bucket.fail(403, writes_only=True)
    flags = [f"--train_files={bucket.url}/none*", f"--output_dir={bucket.url}/run", "--device=tpu"]
    assert main(["doctor", *flags]) == 1
    said = capsys.readouterr().out
    failed = [line.split()[1] for line in said.splitlines() if line.startswith("FAIL")]
    assert failed == [
        "TensorFlow",
        "libtpu",
        "variables",
        "computation",
        "train_files",
        "output_dir",
    ]
    for fix in ("install_tpu.sh", "unset TPU_LOAD_LIBRARY", "objectAdmin"):
        assert fix in said


def test_a_tensorflow_that_cannot_be_imported_gets_a_message(tmp_path):
    (tmp_path / "keras.py").write_text("raise AttributeError('no _tf_api_names')")
    command = [sys.executable, "-m", "tpukit", "doctor"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "importing it fails: no _tf_api_names" in done.stdout
