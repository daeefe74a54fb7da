"""Loads TensorFlow: after the TPU's variables are set, and elsewhere without its start-up noise."""

import contextlib
import importlib
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from tpukit.config import Mechanics
from tpukit.console import say
from tpukit.devices import backends, host, table
from tpukit.errors import UsageError

MLIR_BRIDGE = "--tf_mlir_enable_mlir_bridge"
_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
_PLUGIN = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"
# What Google's release tests of TensorFlow on TPUs switch on. Without them the old bridge is used.
_BRIDGE_FLAGS = (
    MLIR_BRIDGE,
    "--tf_mlir_enable_convert_control_to_data_outputs_pass",
    "--tf_mlir_enable_merge_control_flow_pass",
)
# Waits for its input to close, and then copies the file that is its stdout to its stderr.
_REPLAY = (
    "import sys; sys.stdin.read(); held = open(1, 'rb'); held.seek(0); "
    "sys.stderr.buffer.write(held.read())"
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
    return {"NEXT_PLUGGABLE_DEVICE_USE_C_API": "true", _PLUGIN: library, "PJRT_DEVICE": "TPU"}


def tpu_xla_flags() -> str:
    """TF_XLA_FLAGS with the MLIR bridge switched on, where the user has not said otherwise."""
    given = os.environ.get("TF_XLA_FLAGS", "")
    missing = [f"{flag}=true" for flag in _BRIDGE_FLAGS if flag not in given]
    return " ".join([*missing, given]).strip()


def set_variables(pod: str | None) -> None:
    """Variables that the user has set are left alone, except for TPU_LIBRARY_PATH."""
    for_jax = os.environ.get(backends.VARIABLE) == "jax"
    for_tpu = _jax_variables(pod) if for_jax else tpu_variables(pod)
    has_tpu = not for_jax and (bool(pod) or _PLUGIN in for_tpu)
    defaults = {
        # Why libtpu did not load is logged as mere information, and the level is read only once.
        "TF_CPP_MIN_LOG_LEVEL": "0" if has_tpu else "3",
        # A TPU build would otherwise cache up to 160 GiB of records that are read once.
        "GCS_READ_CACHE_BLOCK_SIZE_MB": "16",
        "GCS_READ_CACHE_MAX_SIZE_MB": "0",
        **for_tpu,
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    if for_jax and "cpu" not in (os.environ.get("JAX_PLATFORMS") or "cpu"):
        os.environ["JAX_PLATFORMS"] += ",cpu"  # where variables wait until they are sharded
    if has_tpu:
        os.environ["TF_XLA_FLAGS"] = tpu_xla_flags()
    if _PLUGIN in for_tpu:
        # TensorFlow opens libtpu by both names, and an image often points this one at JAX's.
        library = os.environ[_PLUGIN]
        if (inherited := os.environ.get("TPU_LIBRARY_PATH", library)) != library:
            say(f"Using {library} in place of TPU_LIBRARY_PATH={inherited}.")
        os.environ["TPU_LIBRARY_PATH"] = library


def load_tensorflow(pod: str | None = None) -> None:
    """Imports TensorFlow, and Keras on the backend that is settled, or else on the usual one.

    Where JAX computes, TensorFlow only reads the input, and is shown no accelerator.
    """
    for_jax = backends.settle(Mechanics(tpu=pod)) == "jax"
    set_variables(pod)
    try:
        with quietly(), _onednn(pod), _without_tpu() if for_jax else contextlib.nullcontext():
            import keras  # noqa: F401
            import tensorflow as tf
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{error}. From tpukit's folder, run `pip install '.[cpu]'` or `pip install '.[gpu]'`. "
            + backends.TPU_INSTALL
        ) from None
    except Exception as error:  # a plugin that does not load raises one of TensorFlow's own types
        raise UsageError(
            f"TensorFlow is installed, but importing it fails: {error}\nThat usually means "
            "versions that do not go together. Install tpukit in a fresh virtual environment."
        ) from None
    if for_jax and tf.config.get_visible_devices("GPU"):
        with contextlib.suppress(RuntimeError):  # a script has already computed on it
            tf.config.set_visible_devices([], "GPU")
    if _silenced():
        tf.get_logger().setLevel("ERROR")


@contextlib.contextmanager
def _onednn(pod: str | None) -> Iterator[None]:
    """Asks for oneDNN, which TensorFlow leaves off without AVX-512, though it is faster.

    The variable is read once, in the import, and would otherwise reach the user's other programs.
    """
    is_open = "tensorflow" not in sys.modules and _ONEDNN not in os.environ
    if pod or not is_open or platform.machine() != "x86_64" or host.tpu_generation():
        yield
        return
    os.environ[_ONEDNN] = "1"
    try:
        yield
    finally:
        del os.environ[_ONEDNN]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Holds back what native code writes to stderr, and shows it only if the block fails.

    TensorFlow's first messages ignore its own log level. TF_CPP_MIN_LOG_LEVEL=0 lets them through.
    They are shown by another process, because native code fails by aborting this one.
    """
    if not _silenced():
        yield
        return
    sys.stderr.flush()
    replay = [sys.executable, "-IS", "-c", _REPLAY]
    with (
        tempfile.TemporaryFile() as held,
        os.fdopen(os.dup(2), "wb") as stderr,
        subprocess.Popen(
            replay, stdin=subprocess.PIPE, stdout=held, start_new_session=True
        ) as witness,
    ):
        os.dup2(held.fileno(), 2)
        try:
            yield
            witness.kill()
        except KeyboardInterrupt:
            witness.kill()
            raise
        finally:
            sys.stderr.flush()
            os.dup2(stderr.fileno(), 2)


def _jax_variables(pod: str | None) -> dict[str, str]:
    on_tpu = pod or host.tpu_generation()
    is_sized = "XLA_CLIENT_MEM_FRACTION" in os.environ  # JAX refuses to be told by both names
    return {
        **({} if is_sized else {"XLA_PYTHON_CLIENT_MEM_FRACTION": str(table.GPU_USABLE)}),
        **({} if on_tpu else {"TPU_SKIP_MDS_QUERY": "1"}),
    }


@contextlib.contextmanager
def _without_tpu() -> Iterator[None]:
    """TensorFlow opens libtpu as it is imported, and only one framework can hold that."""
    before = {name: os.environ.pop(name, None) for name in (_PLUGIN, "TPU_LOAD_LIBRARY")}
    os.environ["TPU_LOAD_LIBRARY"] = "0"
    try:
        yield
    finally:
        del os.environ["TPU_LOAD_LIBRARY"]
        os.environ.update({name: value for name, value in before.items() if value is not None})


def _silenced() -> bool:
    return os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0"
