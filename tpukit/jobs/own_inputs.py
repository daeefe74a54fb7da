"""Refuses a command that would replace one of its own inputs."""

import contextlib
from collections.abc import Iterable

from tpukit import storage
from tpukit.config import Config
from tpukit.data import run_files
from tpukit.data.readers import patterns_in
from tpukit.errors import UsageError


def protect_inputs(
    config: Config, flags: Iterable[str], output: str, names: Iterable[str] = ()
) -> None:
    """Compares files and not names, so links, globs and folders make no difference.

    Args:
        flags: Those that name the inputs.
        output: The flag that names the output.
        names: If that is a folder, what the command may replace or remove in it.
    """
    options = config.options()
    target = options[output]
    listed = set(storage.list_folder(target)).intersection(names)
    is_file = storage.exists(target) and not storage.is_folder(target)
    present = [target] if is_file else [storage.join(target, name) for name in listed]
    at_risk = {storage.identity(file) for path in present for file in storage.walk(path) or [path]}
    for flag in flags if at_risk else ():
        for file in _files(options[flag] or ""):
            if storage.identity(file) in at_risk:
                raise UsageError(
                    f"--{output}={target} would replace {file}, which is one of the "
                    f"inputs (--{flag}). Write to another place."
                )


def _files(patterns: str) -> Iterable[str]:
    for pattern in patterns_in(patterns):
        with contextlib.suppress(storage.MissingFileError):  # If it is needed, its reader says so.
            for match in run_files.matches(pattern):
                yield from run_files.files_in(match) or [match]
