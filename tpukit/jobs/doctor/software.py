"""Checks the packages and the variables that a backend needs, and imports none of them."""

import importlib.metadata
import os
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from tpukit.devices import backends, startup
from tpukit.jobs.doctor.finding import Finding

TPU_BUILD = "2.19.1"
_TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu", "tf-nightly")
_PLATFORMS = {"tpu": {"tpu"}, "gpu": {"gpu", "cuda"}}  # as JAX_PLATFORMS names them
_CLASH = "Builds overwrite each other. Uninstall any that are there."


def for_tensorflow(kind: str, pod: str | None) -> Iterator[Finding]:
    builds, fix = _versions(*_TENSORFLOWS), None
    if kind == "tpu" and builds != {"tensorflow-tpu": TPU_BUILD}:
        fix = f"A TPU needs tensorflow-tpu {TPU_BUILD}, and no other build. {backends.TPU_INSTALL}"
    elif len(builds) != 1:
        fix = f"{_CLASH} {backends.how_to_install('tensorflow', kind)}"
    yield Finding("TensorFlow", _listed(builds), fix)
    if kind != "tpu":
        return
    libtpu = _versions("libtpu", "libtpu-nightly")
    yield Finding("libtpu", _listed(libtpu), None if libtpu else backends.TPU_INSTALL)

    # tpukit sets these itself, but leaves alone any that are already set.
    wanted = startup.tpu_variables(pod)
    wrong = [name for name, value in wanted.items() if os.environ.get(name, value) != value]
    unwanted = ("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", "NEXT_PLUGGABLE_DEVICE_USE_C_API")
    wrong += [name for name in (unwanted if pod else ("TPU_LOAD_LIBRARY",)) if name in os.environ]
    yield _variables(wrong)


def for_jax(kind: str, pod: str | None) -> Iterator[Finding]:
    install = backends.how_to_install("jax", kind)
    found, oldest = _versions("jax", "jaxlib"), backends.OLDEST_JAX
    will_do = len(found) == 2 and min(map(Version, found.values())) >= Version(oldest)
    fix = f"tpukit needs jax and jaxlib {oldest} or newer. {install}"
    yield Finding("JAX", _listed(found), None if will_do else fix)
    yield _tensorflow_beside_jax(install)
    if kind == "tpu":
        yield _libtpu_for_jax(install)
    if kind != "cpu":
        yield _variables(list(_in_jaxs_way(kind, pod)))


def _tensorflow_beside_jax(install: str) -> Finding:
    """tpukit hides a GPU from the plain build, so that one will do."""
    builds, fix = _versions(*_TENSORFLOWS), None
    if "tensorflow-tpu" in builds:
        fix = (
            "That build needs another libtpu than JAX does, and TensorFlow is only to read the "
            f"input. Use a fresh virtual environment. {install}"
        )
    elif len(builds) != 1:
        fix = f"{_CLASH if builds else 'TensorFlow reads the input.'} {install}"
    return Finding("TensorFlow", _listed(builds), fix)


def _libtpu_for_jax(install: str) -> Finding:
    libtpu, jax = _versions("libtpu"), _installed("jax")
    if not libtpu or not jax:
        return Finding("libtpu", _listed(libtpu), None if libtpu else install)
    extra = {"extra": "tpu"}
    for wanted in map(Requirement, jax.requires or []):
        applies = wanted.name == "libtpu" and wanted.marker and wanted.marker.evaluate(extra)
        if applies and not wanted.specifier.contains(libtpu["libtpu"], prereleases=True):
            pip = f"pip install 'jax[tpu]=={jax.version}'"
            fix = f"This JAX needs libtpu{wanted.specifier}. Run `{pip}`."
            return Finding("libtpu", _listed(libtpu), fix)
    return Finding("libtpu", _listed(libtpu))


def _in_jaxs_way(kind: str, pod: str | None) -> Iterator[str]:
    given = {name: value for name, value in os.environ.items() if value}
    if "JAX_PLATFORMS" in given and not _PLATFORMS[kind] & set(given["JAX_PLATFORMS"].split(",")):
        yield "JAX_PLATFORMS"
    if kind != "tpu":
        return
    if given.get("TPU_LOAD_LIBRARY") == "0":
        yield "TPU_LOAD_LIBRARY"
    # JAX prefers that file to the installed libtpu, if there is such a file.
    library, libtpu = Path(given.get("TPU_LIBRARY_PATH", "")).resolve(), _installed("libtpu")
    own = libtpu and Path(str(libtpu.locate_file("libtpu"))).resolve()
    if own and library.is_file() and own not in library.parents:
        yield "TPU_LIBRARY_PATH"
    # Hosts find each other through the metadata server, unless a variable lists them, as on GKE.
    is_listed = given.keys() & {"TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES"}
    if pod and "TPU_SKIP_MDS_QUERY" in given and not is_listed:
        yield "TPU_SKIP_MDS_QUERY"


def _variables(wrong: list[str]) -> Finding:
    if not wrong:
        return Finding("variables", "none conflicts")
    found = ", ".join(f"{name}={os.environ[name]}" for name in wrong)
    return Finding("variables", found, f"Run `unset {' '.join(wrong)}`: tpukit sets what it needs.")


def _installed(name: str) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name)), None)


def _versions(*names: str) -> dict[str, str]:
    return {name: found.version for name in names if (found := _installed(name))}


def _listed(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items()) or "not installed"
