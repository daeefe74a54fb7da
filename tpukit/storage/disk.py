"""The operations of a disk. `bucket` has the same ones, and `files` chooses between the two."""

import errno
import glob as globbing
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from tpukit.errors import StorageError, TpukitError, UsageError
from tpukit.storage import processes
from tpukit.storage.paths import TEMPORARY, Details, MissingFileError

DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
_ABANDONED_AFTER_SECONDS = 24 * 3600


def kind(path: str) -> str | None:
    if os.path.isdir(path):
        return "directory"
    return "file" if os.path.exists(path) else None


def size(path: str) -> int:
    return os.path.getsize(path)


def identity(path: str) -> object:
    with suppress(FileNotFoundError):
        status = os.stat(path)
        if status.st_ino:  # Not every file system numbers its files.
            return status.st_dev, status.st_ino
    return os.path.realpath(path)


def names(folder: str) -> list[str]:
    return os.listdir(folder)


def details(folder: str) -> dict[str, Details]:
    found = {}
    for parent, _, files in os.walk(folder):
        prefix = os.path.join(parent, "")[len(os.path.join(folder, "")) :]
        for name in files:
            with suppress(FileNotFoundError):
                status = os.lstat(os.path.join(parent, name))
                found[prefix + name] = Details(status.st_size, status.st_mtime)
    return found


def glob(pattern: str) -> list[str]:
    return globbing.glob(pattern, recursive=True)


def open_read(path: str) -> BinaryIO:
    return open(path, "rb")


def read_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def download(path: str, local_path: str) -> None:
    shutil.copyfile(path, local_path)


def checksum(path: str) -> bytes:
    import google_crc32c

    running = google_crc32c.Checksum()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            running.update(block)
    return running.digest()


@contextmanager
def temporary_for(path: str) -> Iterator[str]:
    """A path for `publish` to take the content of `path` from."""
    folder = os.path.dirname(os.path.abspath(path))
    if folder == "/dev" or (os.path.exists(path) and not os.path.isfile(path)):
        raise UsageError(f"Cannot write {path}: it is a folder or a device. Name a file.")
    with scratch_in(folder) as scratch:
        yield os.path.join(scratch, os.path.basename(path))


@contextmanager
def scratch_in(folder: str) -> Iterator[str]:
    """A hidden folder named after this process. Those of dead processes are cleared."""
    os.makedirs(folder, exist_ok=True)
    for name in os.listdir(folder):
        if name.startswith(TEMPORARY):
            with suppress(OSError):
                _clear_if_abandoned(os.path.join(folder, name))
    scratch = tempfile.mkdtemp(prefix=f"{TEMPORARY}{processes.this_process()}-", dir=folder)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def publish(temporary: str, path: str) -> None:
    with suppress(OSError):  # Not every file system has permissions.
        os.chmod(temporary, _new_file_mode(temporary))
    _sync(temporary)
    move(temporary, path)


def write_bytes(path: str, data: bytes) -> None:
    with temporary_for(path) as temporary:
        with open(temporary, "wb") as file:
            file.write(data)
        publish(temporary, path)


def append_bytes(path: str, data: bytes) -> None:
    with open(path, "ab") as file:
        file.write(data)


def move(source: str, path: str) -> None:
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    os.replace(source, path)
    with suppress(OSError):  # Not every file system can sync a folder.
        _sync(os.path.dirname(os.path.abspath(path)))


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.remove(path)


def explain(error: Exception, failure: str, path: str) -> TpukitError:
    cause = getattr(error, "strerror", None) or str(error).partition("\n")[0] or repr(error)
    if isinstance(error, FileNotFoundError):
        return MissingFileError(f"{failure}: there is no such file.")
    if isinstance(error, PermissionError) or getattr(error, "errno", None) == errno.EROFS:
        return UsageError(f"{failure}: {cause}. Change its permissions, or use another place.")
    if isinstance(error, IsADirectoryError):
        return UsageError(f"{failure}: it is a folder, where a file is needed.")
    if isinstance(error, NotADirectoryError | FileExistsError):
        return UsageError(f"{failure}: part of that path is a file, where a folder is needed.")
    return StorageError(f"{failure}: {cause}.")


def _clear_if_abandoned(scratch: str) -> None:
    alive = processes.is_alive(os.path.basename(scratch).removeprefix(TEMPORARY))
    if alive is None:  # Another machine's process may be alive, so only age can tell.
        alive = time.time() - os.path.getmtime(scratch) < _ABANDONED_AFTER_SECONDS
    if not alive:
        shutil.rmtree(scratch)


def _new_file_mode(neighbour: str) -> int:
    """The mode that the umask allows. `os.umask` cannot read it without racing other threads."""
    with open(neighbour + ".mode", "wb") as file:
        return os.fstat(file.fileno()).st_mode


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
