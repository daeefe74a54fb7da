import gc
import os
from pathlib import Path

import pytest

os.environ.update(TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true")  # no metadata server, ever
os.environ.update(OMP_NUM_THREADS="1", TF_NUM_INTRAOP_THREADS="1")  # more would only spin
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # as tpukit does, but for the fork server too
gc.set_threshold(50_000)  # as the command does

from tests import hurry  # noqa: E402
from tpukit import engines  # noqa: E402
from tpukit.config import Mechanics  # noqa: E402

hurry.compiling()
# Logical devices must exist before anything is computed.
ON_JAX = engines.connect(Mechanics(device="cpu:8")).name == "JAX"
hurry.tracing()
# These go first, so that parallel workers end on short files, and so together.
_LONGEST = ("training", "jobs", "tasks", "keras_fit", "callbacks", "models", "devices")

pytest_plugins = ["tests.buckets"]


def pytest_ignore_collect(collection_path):
    """A process has one Keras backend, and imports only the files that have tests for it.

    JAX alone runs those in a folder named jax, and both run those that are marked `both_engines`.
    """
    if not collection_path.match("test_*.py"):
        return None
    if collection_path.parent.name == "jax":
        return None if ON_JAX else True
    return True if ON_JAX and b"mark.both_engines" not in collection_path.read_bytes() else None


@pytest.hookimpl(tryfirst=True)  # before -m looks at the marks
def pytest_collection_modifyitems(items):
    def rank(item):
        folder = item.path.parent.name
        return _LONGEST.index(folder) if folder in _LONGEST else len(_LONGEST)

    def runs_on_jax(item):
        return item.path.parent.name == "jax" or item.get_closest_marker("both_engines")

    items[:] = sorted(filter(runs_on_jax, items) if ON_JAX else items, key=rank)
    for item in items:
        if item.get_closest_marker("slow_on_jax" if ON_JAX else "slow_on_tensorflow"):
            item.add_marker("slow")
    gc.freeze()


@pytest.fixture(autouse=True)
def graph_optimiser(request):
    """It takes a third of a tiny run's time, so only the tests that are marked for it have it."""
    import tensorflow as tf

    wanted = request.node.get_closest_marker("optimised") or request.node.get_closest_marker("slow")
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not wanted})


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
