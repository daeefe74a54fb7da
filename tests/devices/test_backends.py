"""Which framework a run takes, for what is installed and what the machine has."""

import os

import pytest

from tpukit.config import Mechanics
from tpukit.devices import backends, host, startup
from tpukit.errors import UsageError

JAX = {"jax", "jaxlib", "tensorflow-cpu"}
CUDA = {"jax", "jaxlib", "jax-cuda12-plugin"}


@pytest.fixture
def machine(monkeypatch):
    def make(installed=JAX, tpu=None, gpu=0.0, keras=None, **variables):
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(backends, "_has", installed.__contains__)
        monkeypatch.setattr(backends, "_of_keras", lambda: keras)
        monkeypatch.setattr(host, "tpu_generation", lambda: tpu)
        monkeypatch.setattr(host, "has_nvidia_driver", lambda: bool(gpu))
        monkeypatch.setattr(host, "gpu_capability", lambda: gpu)

    return make


@pytest.mark.parametrize(
    ("has", "flags", "expected"),
    [
        ({}, {}, "tensorflow"),
        ({}, {"backend": "jax"}, "jax"),
        ({}, {"shard_optimizer": True}, "jax"),
        ({"keras": "jax"}, {}, "jax"),
        ({"KERAS_BACKEND": "jax"}, {}, "jax"),
        ({"KERAS_BACKEND": "jax"}, {"backend": "tensorflow"}, "tensorflow"),
        ({"tpu": "v5e", "installed": JAX | {"libtpu"}}, {}, "jax"),
        ({"tpu": "v5e", "installed": JAX | {"libtpu"}}, {"device": "cpu"}, "tensorflow"),
        ({"tpu": "v3", "installed": {"jax", "libtpu", "tensorflow-tpu"}}, {}, "tensorflow"),
        ({"tpu": "v7x", "installed": {"jax", "libtpu", "tensorflow-tpu"}}, {}, "jax"),
        ({"gpu": 9.0, "installed": CUDA | {"tensorflow"}}, {}, "tensorflow"),
        ({"gpu": 12.0, "installed": CUDA | {"tensorflow"}}, {}, "jax"),
        ({"gpu": 9.0, "installed": CUDA | {"tensorflow", "tensorflow-cpu"}}, {}, "jax"),
    ],
)
def test_the_choice(machine, has, flags, expected):
    machine(**has)
    assert backends.settle(Mechanics(**flags)) == os.environ["KERAS_BACKEND"] == expected


@pytest.mark.parametrize(
    ("has", "flags", "message"),
    [
        ({"keras": "tensorflow"}, {"backend": "jax"}, "export KERAS_BACKEND=jax"),
        ({"keras": "tensorflow"}, {"shard_optimizer": "true"}, "(?s)needs JAX.*KERAS_BACKEND=jax"),
        ({"KERAS_BACKEND": "torch"}, {}, "not on torch"),
    ],
)
def test_what_cannot_be_had_is_refused(machine, has, flags, message):
    machine(**has)
    with pytest.raises(UsageError, match=message):
        backends.settle(Mechanics(**flags))


def test_keras_on_a_backend_that_cannot_drive_the_tpu_stops_the_run(machine):
    from tpukit.engines.tensorflow.connect import connect

    machine(JAX | {"libtpu"}, tpu="v5e", keras="tensorflow")
    with pytest.raises(UsageError, match=r"(?s)v5e chips.*JAX can\..*export KERAS_BACKEND=jax"):
        connect.__wrapped__("auto")


def test_the_tensorflow_that_feeds_jax_is_shown_no_accelerator(machine, monkeypatch):
    import tensorflow as tf

    plugin = {"TF_PLUGGABLE_DEVICE_LIBRARY_PATH": "/libtpu.so", "JAX_PLATFORMS": "tpu"}
    machine(JAX | {"libtpu"}, tpu="v5e", **plugin)
    hidden = []
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [kind])
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *given: hidden.append(given))
    startup.load_tensorflow()
    assert hidden == [([], "GPU")]
    assert not {"TF_XLA_FLAGS", "PJRT_DEVICE", "TPU_LOAD_LIBRARY"} & os.environ.keys()
    assert os.environ["JAX_PLATFORMS"] == "tpu,cpu"
    with startup._without_tpu():
        assert os.environ["TPU_LOAD_LIBRARY"] == "0"
        assert "TF_PLUGGABLE_DEVICE_LIBRARY_PATH" not in os.environ
