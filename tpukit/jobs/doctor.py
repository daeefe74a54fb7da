"""`tpukit doctor`: checks each thing that a run depends on, and gives the fix for each failure."""

import dataclasses
import importlib.metadata
import importlib.util
import os
from collections.abc import Callable, Iterator

from tpukit import engines, storage
from tpukit.config import Config, Mechanics
from tpukit.data.readers import patterns_in
from tpukit.devices import backends, host, startup
from tpukit.errors import TpukitError
from tpukit.hub.layouts import read_spec
from tpukit.hub.source import ModelSource

TPU_BUILD = "2.19.1"
_DISTRIBUTIONS = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu", "tf-nightly")


@dataclasses.dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    fix: str | None = None  # None if all is well

    def __str__(self) -> str:
        line = f"{'FAIL' if self.fix is not None else 'ok':5}{self.subject:13}{self.found}"
        return "\n     ".join([*line.splitlines(), *([self.fix] if self.fix else [])])


def examine(config: Config) -> Iterator[Finding]:
    device, pod = config.mechanics.device, config.mechanics.tpu
    chips = host.tpu_generation()
    for_tpu = bool(pod) or device == "tpu" or (device == "auto" and chips is not None)
    needs_chips = for_tpu and not pod and not chips
    yield Finding(
        "chips",
        f"TPU {chips}" if chips else "no TPU on this machine",
        "Run on a TPU VM, or choose another --device." if needs_chips else None,
    )
    yield _tensorflow_build(for_tpu)
    if for_tpu:
        yield _libtpu()
        yield _variables(pod)
    yield _attempt("computation", lambda: _compute(config.mechanics))

    if model := config.model.model:
        source = ModelSource(model, config.model.revision, config.cache_dir)
        yield _attempt("model", lambda: f"{model}: {read_spec(source, {}).layers} layers")
    for flag in ("train_files", "test_files"):
        if files := config.options()[flag]:
            yield _attempt(flag, lambda files=files: _read(files))  # type: ignore[misc]
    if folder := config.output.output_dir:
        yield _attempt("output_dir", lambda: _write(folder))


def _attempt(subject: str, check: Callable[[], str]) -> Finding:
    """tpukit's own errors already say what to do."""
    try:
        return Finding(subject, check())
    except TpukitError as error:
        return Finding(subject, str(error), fix="")


def _tensorflow_build(for_tpu: bool) -> Finding:
    installed = {
        name: each.version
        for name in _DISTRIBUTIONS
        for each in importlib.metadata.distributions(name=name)
    }
    found = ", ".join(f"{name} {version}" for name, version in installed.items()) or "not installed"
    fix = None
    if for_tpu and installed != {"tensorflow-tpu": TPU_BUILD}:
        fix = f"A TPU needs tensorflow-tpu {TPU_BUILD}, and no other build. {backends.TPU_INSTALL}"
    elif len(installed) != 1:
        fix = "Builds overwrite each other. Uninstall any, then install tpukit's [cpu] or [gpu]."
    return Finding("TensorFlow", found, fix)


def _libtpu() -> Finding:
    if importlib.util.find_spec("libtpu") is None:
        return Finding("libtpu", "not installed", backends.TPU_INSTALL)
    return Finding("libtpu", "installed")


def _variables(pod: str | None) -> Finding:
    """tpukit sets these itself, but leaves alone any that are already set."""
    wanted = startup.tpu_variables(pod)
    wrong = [name for name, value in wanted.items() if os.environ.get(name, value) != value]
    unwanted = ("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", "NEXT_PLUGGABLE_DEVICE_USE_C_API")
    wrong += [name for name in (unwanted if pod else ("TPU_LOAD_LIBRARY",)) if name in os.environ]
    if wrong:
        found = ", ".join(f"{name}={os.environ[name]}" for name in wrong)
        return Finding("variables", found, f"Run `unset {' '.join(wrong)}`: tpukit sets its own.")
    return Finding("variables", "none conflicts")


def _compute(mechanics: Mechanics) -> str:
    engine = engines.connect(mechanics)
    replicas = engine.accelerator.replicas
    remedy = "Stop any other process that holds the device, or recreate the VM."
    try:
        sums = engine.replica_sums()
    except TpukitError as error:
        raise TpukitError(f"{error}\n{remedy}") from None
    if sums != {replicas * (replicas + 1) / 2}:
        raise TpukitError(f"The replicas gave the wrong sums: {sorted(sums)}.\n{remedy}")
    return f"right on {engine.describe()}"


def _read(files: str) -> str:
    paths = [path for pattern in patterns_in(files) for path in storage.glob(pattern)]
    for path in paths[:1]:
        for file in storage.walk(path)[:1] or [path]:
            with storage.open_read(file) as stream:
                stream.read(1)
    return f"{files} can be read" if paths else f"{files} is not a file, so it was not checked"


def _write(folder: str) -> str:
    storage.check_writable(folder)
    return f"{folder} can be written"
