"""Reads, lists and writes single files. A reader sees the old file or the whole new one."""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any, BinaryIO

from tpukit.errors import StorageError, TpukitError, UsageError
from tpukit.storage import bucket, disk
from tpukit.storage.paths import (
    LEASE,
    TEMPORARY,
    Details,
    MissingFileError,
    is_internal,
    is_remote,
    join,
    resolve,
)

guards: dict[str, Callable[[], None]] = {}
"""By resolved folder: a check that raises if this process may no longer write there."""


def exists(path: str) -> bool:
    return _ask("read", path, _place(path).kind) is not None


def is_folder(path: str) -> bool:
    return _ask("read", path, _place(path).kind) == "directory"


def size(path: str) -> int:
    return _ask("read", path, _place(path).size)


def identity(path: str) -> object:
    """Equal for two paths if they lead to one file, by whatever links and spelling."""
    return _ask("read", path, _place(path).identity)


def list_folder(path: str) -> list[str]:
    """The sorted names of the files and folders in `path`; none if it is not a folder."""
    names = _ask("list", path, _place(path).names) if is_folder(path) else []
    return sorted({name for name in names if name and not is_internal(name)})


def details(folder: str) -> dict[str, Details]:
    """Every file below `folder`, by its path from there. Links are not followed."""
    found = _ask("list", folder, _place(folder).details)
    return {name: found[name] for name in sorted(found) if not is_internal(name)}


def walk(path: str) -> list[str]:
    """The sorted paths of all files below `path`, each starting with `path` as it was given."""
    if not is_folder(path):
        return []
    if is_remote(path):
        return [join(path, name) for name in details(path)]
    children = [join(path, name) for name in list_folder(path)]
    return sorted(file for c in children for file in (walk(c) if is_folder(c) else [c]))


def glob(pattern: str) -> list[str]:
    """The sorted files and folders that match. A path that exists matches only itself."""
    pattern = os.path.expanduser(pattern)
    if exists(pattern):
        return [pattern]
    matches = [
        match for match in _ask("list", pattern, _place(pattern).glob) if not is_internal(match)
    ]
    # As in a shell, a wildcard passes over hidden files.
    wants_hidden = os.path.basename(pattern).startswith(".")
    matches = [m for m in matches if wants_hidden or not os.path.basename(m).startswith(".")]
    if not matches:
        relative = not is_remote(pattern) and not os.path.isabs(pattern)
        where = f" in {os.getcwd()}" if relative else ""
        raise MissingFileError(f"No file matches {pattern}{where}. Check the path.")
    return sorted(matches)


def open_read(path: str) -> BinaryIO:
    """Opens a buffered, seekable binary file, for use in a `with` statement."""
    return _ask("read", path, _place(path).open_read)


def read_bytes(path: str) -> bytes:
    return _ask("read", path, _place(path).read_bytes)


def fingerprint(path: str) -> str:
    """The file's CRC32C and size, which a bucket knows without a download.

    The same content has the same fingerprint on a disk and in a bucket.
    """
    if is_folder(path):
        raise UsageError(f"{path} is a folder, where a file is needed.")
    checksum = _ask("read", path, _place(path).checksum)
    return f"{checksum.hex()}{size(path):012x}"


def write_bytes(path: str, data: bytes) -> None:
    """Replaces the file atomically and durably, making its folder if need be."""
    with _changing("write", path) as target:
        _place(path).write_bytes(target, data)


def append_bytes(local_path: str, data: bytes) -> None:
    """Adds to a log on a disk. This one write is not atomic, and a bucket has nothing like it."""
    with _changing("write", local_path) as target:
        disk.append_bytes(target, data)


@contextmanager
def writing(path: str) -> Iterator[str]:
    """Yields a local path to write to, and publishes that file at `path` if the block succeeds."""
    with ExitStack() as stack:
        with explaining("write", path):
            temporary = stack.enter_context(_place(path).temporary_for(os.path.expanduser(path)))
        try:
            yield temporary
        except OSError as error:
            if error.errno not in disk.DISK_FAULTS:
                raise
            folder = os.path.dirname(os.path.dirname(temporary))
            raise StorageError(f"Cannot write {path}: {error.strerror} in {folder}.") from error
        with _changing("write", path) as target:
            _place(path).publish(temporary, target)


def move(source: str, path: str) -> None:
    """Puts a file in the place of another, on the same disk or bucket."""
    with _changing("write", path) as target:
        _place(path).move(os.path.expanduser(source), target)


def remove(path: str) -> None:
    """Removes a file, or a folder with all that is in it. It need not exist."""
    with suppress(FileNotFoundError), _changing("remove", path) as target:
        _place(path).remove(target)


def download(path: str, local_path: str) -> None:
    """Copies a file, from a bucket or a disk, to `local_path` atomically."""
    with writing(local_path) as temporary, explaining(f"fill {local_path} from", path):
        _place(path).download(os.path.expanduser(path), temporary)


def local_cache(cache_dir: str) -> str:
    """The part of a cache that has to be on this machine."""
    if is_remote(cache_dir):
        return os.path.join(tempfile.gettempdir(), f"tpukit-{os.getuid()}")
    return os.path.expanduser(cache_dir)


def local_copy(path: str, cache_dir: str) -> str:
    """A local file with the same name and content. A remote one is downloaded once."""
    if not is_remote(path):
        return os.path.expanduser(path)
    copy = join(local_cache(cache_dir), "downloads", fingerprint(path), os.path.basename(path))
    with suppress(OSError):
        os.utime(copy)  # The cache keeps what was used last.
    if not exists(copy):
        download(path, copy)
    return copy


def check_writable(folder: str) -> None:
    """Proves that files can be made and removed in `folder`."""
    probe = join(folder, TEMPORARY + uuid.uuid4().hex)
    try:
        write_bytes(probe, b"tpukit checks that it can write here.\n")
        remove(probe)
    except TpukitError as error:
        remedy = "" if isinstance(error, UsageError) else " Choose another place, or mend this one."
        raise UsageError(str(error).replace(probe, f"to {folder}") + remedy) from error


@contextmanager
def explaining(verb: str, path: str) -> Iterator[None]:
    """Turns what the system, gcsfs, aiohttp or google-auth raises into a short message."""
    place = _place(path)
    try:
        yield
    except TpukitError:
        raise
    except Exception as error:
        if place is disk and not isinstance(error, OSError):
            raise
        raise place.explain(error, f"Cannot {verb} {path}", path) from error


def _place(path: str) -> ModuleType:
    return bucket if is_remote(path) else disk


def _ask(verb: str, path: str, operation: Callable[[str], Any]) -> Any:
    with explaining(verb, path):
        return operation(os.path.expanduser(path))


@contextmanager
def _changing(verb: str, path: str) -> Iterator[str]:
    for folder, guard in list(guards.items()):
        if resolve(path).startswith(f"{folder}/") and LEASE not in path:
            guard()
    with explaining(verb, path):
        yield os.path.expanduser(path)
