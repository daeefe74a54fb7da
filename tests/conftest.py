import os
from pathlib import Path

import pytest

os.environ.update(TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true")  # no metadata server, ever
# Tiny models take far longer to compile than to run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

from tpukit import engines
from tpukit.config import Mechanics

# Logical devices must exist before anything is computed.
ON_JAX = engines.connect(Mechanics(device="cpu:8")).name == "JAX"
_FOR_JAX = ("engines/jax/*",)
_FOR_BOTH = (
    "training/test_step.py",
    "training/test_optimizer.py",
    "models/test_against_pytorch.py",
)

pytest_plugins = ["tests.buckets"]


def pytest_ignore_collect(collection_path):
    """A process has one Keras backend. With KERAS_BACKEND=jax, only what depends on it runs."""
    if not collection_path.name.startswith("test_") or collection_path.is_dir():
        return None
    is_jax, is_both = (any(map(collection_path.match, each)) for each in (_FOR_JAX, _FOR_BOTH))
    return True if is_jax != ON_JAX and not is_both else None


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the real data sets are not in {folder}")
    return folder


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """Keeps tpukit's cache out of the home folder, and leaves the Hub's where it is."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME") or os.path.join(home, "huggingface"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(family, head, **config)` is the folder of a small PyTorch checkpoint."""
    import functools

    from tests import tiny

    @functools.cache
    def saved(family="bert", head="", **config):
        return tiny.save_model(tmp_path_factory.mktemp(family), family, head, **config)

    return saved


@pytest.fixture(scope="session", autouse=True)
def no_tuner_on_replicas():
    """TensorFlow gives each replica's iterator a tuner, which no option reaches. On a busy machine
    it can miss the signal to stop, and closing the iterator then takes up to a minute."""
    import tensorflow as tf
    from tensorflow.python.data.ops import multi_device_iterator_ops as iterators

    options, create = tf.data.Options(), iterators._create_device_dataset
    options.autotune.enabled = False
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            iterators, "_create_device_dataset", lambda *given: create(*given).with_options(options)
        )
        yield
