"""What `doctor` makes of each backend's packages and variables, and of hosts that do not come."""

import functools
import importlib.metadata
import json
import multiprocessing
import os
import socket
import subprocess
import sys

import pytest

from tpukit.config import Config
from tpukit.devices import backends, host
from tpukit.jobs import doctor
from tpukit.jobs.doctor import computation

JAX_TPU = {"jax": "0.6.2", "jaxlib": "0.6.2", "libtpu": "0.0.17", "tensorflow_cpu": "2.20.0"}
TENSORFLOW_TPU = {"tensorflow_tpu": "2.19.1", "libtpu": "0.0.10"}


@pytest.fixture
def examine(tmp_path, monkeypatch):
    """Examines a made-up TPU VM, whose packages are only names and versions. Nothing computes."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("TPU", "JAX", "KERAS"))}
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(backends, "_of_keras", lambda: None)
    monkeypatch.setattr(host, "tpu_generation", lambda: "v5e")
    monkeypatch.setattr(computation, "check", lambda *given: "not tried")
    only_here = functools.partial(importlib.metadata.distributions, path=[str(tmp_path)])
    monkeypatch.setattr(importlib.metadata, "distributions", only_here)

    def examine(packages, given=(), **flags):
        for name, version in packages.items():
            if version:
                folder = tmp_path / f"{name}-{version}.dist-info"
                folder.mkdir()
                needs = 'Requires-Dist: libtpu==0.0.17.*; extra == "tpu"\n' * (name == "jax")
                (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{needs}")
        variables.update(given)
        return {each.subject: each for each in doctor.examine(Config.from_options(**flags))}

    return examine


def failures(findings):
    return {subject: str(each) for subject, each in findings.items() if each.fix is not None}


@pytest.mark.parametrize(
    ("packages", "variables", "flags", "said"),
    [
        (TENSORFLOW_TPU, {}, {}, "tensorflow, since it is the first installed that can drive"),
        (JAX_TPU, {}, {}, "jax, since it is the first installed that can drive this TPU"),
        (JAX_TPU, {"KERAS_BACKEND": "jax"}, {}, "jax, since KERAS_BACKEND says so"),
        (JAX_TPU, {"JAX_PLATFORMS": "tpu"}, {"backend": "jax"}, "jax, since --backend says so"),
        (JAX_TPU, {"TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_HOSTNAMES": "a"}, {"tpu": "p"}, "jax"),
    ],
)
def test_a_healthy_vm_is_told_its_backend_and_why(examine, packages, variables, flags, said):
    findings = examine(packages, variables, **flags)
    assert (failures(findings), findings["backend"].found[: len(said)]) == ({}, said)


@pytest.mark.parametrize(
    ("packages", "variables", "subject", "fix"),
    [
        ({"jaxlib": "0.4.38"}, {}, "JAX", "0.6.2 or newer"),
        ({"libtpu": None}, {}, "libtpu", "[jax-tpu]"),
        ({"libtpu": "0.0.10"}, {}, "libtpu", "pip install 'jax[tpu]==0.6.2'"),
        ({"tensorflow_cpu": None}, {}, "TensorFlow", "reads the input"),
        ({"tensorflow": "2.20.0"}, {}, "TensorFlow", "overwrite each other"),
        ({"tensorflow_cpu": None, "tensorflow_tpu": "2.19.1"}, {}, "TensorFlow", "fresh virtual"),
        ({}, {"JAX_PLATFORMS": "cpu"}, "variables", "unset JAX_PLATFORMS"),
        ({}, {"TPU_LOAD_LIBRARY": "0"}, "variables", "unset TPU_LOAD_LIBRARY"),
        ({}, {"TPU_LIBRARY_PATH": __file__}, "variables", "unset TPU_LIBRARY_PATH"),
        ({}, {"TPU_SKIP_MDS_QUERY": "1"}, "variables", "unset TPU_SKIP_MDS_QUERY"),
    ],
)
def test_each_fault_of_a_jax_pod_has_its_fix(examine, packages, variables, subject, fix):
    failed = failures(examine(JAX_TPU | packages, variables, backend="jax", tpu="pod"))
    assert (list(failed), fix in failed[subject]) == ([subject], True)


def test_a_variable_may_name_the_installed_libtpu(examine, tmp_path):
    library = tmp_path / "libtpu" / "empty"
    library.parent.mkdir()
    library.touch()
    assert failures(examine(JAX_TPU, {"TPU_LIBRARY_PATH": str(library)})) == {}


def test_a_backend_that_tpukit_lacks_is_the_one_failure(examine):
    assert list(failures(examine(JAX_TPU, {"KERAS_BACKEND": "torch"}))) == ["backend"]


@pytest.mark.parametrize(("backend", "fails"), [("jax", True), ("tensorflow", False)])
def test_only_tensorflow_drives_a_pod_from_outside(examine, monkeypatch, backend, fails):
    monkeypatch.setattr(host, "tpu_generation", lambda: None)
    assert ("chips" in failures(examine(JAX_TPU, backend=backend, tpu="pod"))) == fails


@pytest.fixture
def hosts():
    """The TF_CONFIG of each of two hosts on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]}
    tasks = [{"type": "worker", "index": index} for index in (0, 1)]
    return [json.dumps({"cluster": cluster, "task": task}) for task in tasks]


def computed():
    findings = doctor.examine(Config.from_options(device="cpu"))
    return failures({each.subject: each for each in findings})["computation"]


def test_a_host_whose_partner_never_comes_gives_up(hosts, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", hosts[0])
    monkeypatch.setattr(computation, "PATIENCE_SECONDS", 0.2)
    assert "on every host at once" in computed()
    assert multiprocessing.active_children() == []


@pytest.mark.parametrize(
    ("keras", "said"),
    [("import os; os._exit(6)", "died with status 6"), ("1 / 0", "importing it fails: division")],
)
def test_a_failure_while_hosts_meet_is_reported(hosts, tmp_path, monkeypatch, keras, said):
    (tmp_path / "keras.py").write_text(keras)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TF_CONFIG", hosts[0])
    assert said in computed()


@pytest.mark.slow
def test_two_hosts_compute_together_under_jax(hosts):
    command = [sys.executable, "-m", "tpukit", "doctor", "--backend=jax", "--device=cpu"]
    processes = [
        subprocess.Popen(command, env={**os.environ, "TF_CONFIG": each}, stdout=subprocess.PIPE)
        for each in hosts
    ]
    for process in processes:
        assert b"right on CPU, 2 replicas on 2 hosts, with JAX" in process.communicate()[0]
        assert process.returncode == 0
