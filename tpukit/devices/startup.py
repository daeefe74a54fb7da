"""Loads TensorFlow: after the TPU's variables are set, and without its start-up noise."""

import contextlib
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator

from tpukit.devices import host
from tpukit.errors import UsageError

TPU_INSTALL = (
    "On a TPU VM, run tools/install_tpu.sh, which installs tensorflow-tpu 2.19.1 and libtpu, and "
    "then `source ~/tpukit-venv/bin/activate`. `tpukit doctor` checks each part."
)


def tpu_variables(pod: str | None) -> dict[str, str]:
    """The environment that TensorFlow needs, when it is imported, to find this machine's TPU."""
    if pod:
        return {"TPU_NAME": pod, "TPU_LOAD_LIBRARY": "0"}
    if not host.tpu_generation():
        return {"TPU_SKIP_MDS_QUERY": "1"}
    try:
        library = importlib.import_module("libtpu").get_library_path()
    except ImportError:
        return {}
    return {
        "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true",
        "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": library,
        "PJRT_DEVICE": "TPU",
    }


def load_tensorflow(pod: str | None = None) -> None:
    """Imports TensorFlow and Keras. Variables that the user has set are left alone."""
    defaults = {
        "TF_CPP_MIN_LOG_LEVEL": "3",
        "KERAS_BACKEND": "tensorflow",
        # A TPU build would otherwise cache up to 160 GiB of records that are read once.
        "GCS_READ_CACHE_BLOCK_SIZE_MB": "16",
        "GCS_READ_CACHE_MAX_SIZE_MB": "0",
        **tpu_variables(pod),
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    try:
        with quietly():
            import keras
            import tensorflow as tf
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{error}. From tpukit's folder, run `pip install '.[cpu]'` or `pip install '.[gpu]'`. "
            + TPU_INSTALL
        ) from None
    except (AttributeError, ImportError) as error:
        raise UsageError(
            f"TensorFlow is installed, but importing it fails: {error}\nThat usually means "
            "versions that do not go together. Install tpukit in a fresh virtual environment."
        ) from None
    if keras.backend.backend() != "tensorflow":
        raise UsageError("tpukit needs Keras on TensorFlow. Set KERAS_BACKEND=tensorflow.")
    if _silenced():
        tf.get_logger().setLevel("ERROR")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Holds back what native code writes to stderr, and shows it only if the block fails.

    TensorFlow's first messages ignore its own log level. TF_CPP_MIN_LOG_LEVEL=0 lets them through.
    """
    if not _silenced():
        yield
        return
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            stderr.write(held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(stderr.fileno(), 2)


def _silenced() -> bool:
    return os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0"
