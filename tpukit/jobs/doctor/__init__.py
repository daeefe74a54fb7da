"""`tpukit doctor`: checks each thing that a run depends on, and gives the fix for each failure."""

import functools
from collections.abc import Iterator

from tpukit import storage
from tpukit.config import Config, Mechanics
from tpukit.data.readers import patterns_in
from tpukit.devices import backends, host
from tpukit.hub.layouts import read_spec
from tpukit.hub.source import ModelSource
from tpukit.jobs.doctor import computation, software
from tpukit.jobs.doctor.finding import Finding, attempt
from tpukit.jobs.held_out import INPUT_FLAGS


def examine(config: Config) -> Iterator[Finding]:
    yield from _machine(config.mechanics)
    if model := config.model.model:
        source = ModelSource(model, config.model.revision, config.cache_dir)
        yield attempt("model", lambda: f"{model}: {read_spec(source, {}).layers} layers")
    for flag in INPUT_FLAGS:
        if files := config.options()[flag]:
            yield attempt(flag, functools.partial(_read, files))
    if folder := config.output.output_dir:
        yield attempt("output_dir", lambda: _write(folder))


def _machine(mechanics: Mechanics) -> Iterator[Finding]:
    pod, chips = mechanics.tpu, host.tpu_generation()
    kind = host.kind_of(mechanics.device, pod)
    backend, reason = backends.choice(mechanics, kind)
    is_remote = pod and backend == "tensorflow"  # which drives a pod's workers from anywhere
    lacks_chips = kind == "tpu" and not (chips or is_remote)
    yield Finding(
        "chips",
        f"TPU {chips}" if chips else "no TPU on this machine",
        "Run on a TPU VM, or choose another --device." if lacks_chips else None,
    )
    settled = attempt("backend", lambda: f"{backends.settle(mechanics)}, since {reason}")
    yield settled
    if settled.fix is None:
        examine_software = software.for_jax if backend == "jax" else software.for_tensorflow
        yield from examine_software(kind, pod)
        yield attempt("computation", lambda: computation.check(mechanics, backend, kind))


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
