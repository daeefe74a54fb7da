"""Files on a disk or in a Google Cloud Storage bucket. Only this module knows about gs://.

A path is a string, and `~` in a local one is the home folder. Every write is atomic: a reader sees
the old file or the whole new one. A failure that the user can mend is a `UsageError`, and any other
is a `StorageError`, raised once gcsfs has spent its retries (about half a minute).
"""

import base64
import errno
import functools
import glob as globbing
import io
import logging
import os
import re
import shutil
import socket
import tempfile
import time
import uuid
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from tpukit.errors import StorageError, TpukitError, UsageError

_SCHEME = "gs://"
_URL = re.compile(r"gs:|[a-z][a-z0-9+.-]+:/", re.IGNORECASE)
_BUCKET_URL = re.compile(r"gs://[a-z0-9][a-z0-9._-]*(/|$)")
_TEMPORARY = ".tpukit-tmp-"
_ABANDONED_AFTER_SECONDS = 24 * 3600
_BLOCK_BYTES = 8 << 20
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


class MissingFileError(UsageError, FileNotFoundError):
    """There is no such file. Catch it as `FileNotFoundError` where a file is optional."""


def is_remote(path: str) -> bool:
    """Tells a bucket's URL from a local path, and refuses any other kind of URL."""
    if _BUCKET_URL.match(path):
        return True
    if _URL.match(path):
        raise UsageError(
            f"{path} is neither a local path nor of the form gs://BUCKET/NAME. "
            "Copy the files to a disk or a Google Cloud Storage bucket, or correct the URL."
        )
    return False


def join(path: str, *names: str) -> str:
    if is_remote(path):
        return "/".join([path.rstrip("/"), *names])
    return os.path.join(path, *names)


def exists(path: str) -> bool:
    if is_remote(path):
        return _kind(path) is not None
    return os.path.exists(os.path.expanduser(path))


def is_folder(path: str) -> bool:
    if is_remote(path):
        return _kind(path) == "directory"
    return os.path.isdir(os.path.expanduser(path))


def size(path: str) -> int:
    with _explaining("read", path):
        if is_remote(path):
            return int(_gcs().info(path)["size"])
        return os.path.getsize(os.path.expanduser(path))


def list_folder(path: str) -> list[str]:
    """The sorted names of the files and folders in `path`; none if it is not a folder."""
    if not is_folder(path):
        return []
    with _explaining("list", path):
        if is_remote(path):
            prefix = join(path, "").removeprefix(_SCHEME)
            entries = _gcs().ls(path, detail=False)
            names = [e.removeprefix(prefix).rstrip("/") for e in entries if e.startswith(prefix)]
        else:
            names = os.listdir(os.path.expanduser(path))
    return sorted({name for name in names if name and not _is_temporary(name)})


def walk(path: str) -> list[str]:
    """The sorted paths of all files below `path`, each starting with `path` as it was given."""
    if not is_folder(path):
        return []
    if is_remote(path):
        return [url for url in _objects(path) if not url.endswith("/") and not _is_temporary(url)]
    children = [join(path, name) for name in list_folder(path)]
    return sorted(file for c in children for file in (walk(c) if is_folder(c) else [c]))


def glob(pattern: str) -> list[str]:
    """The sorted files and folders that match. A path that exists matches only itself."""
    pattern = os.path.expanduser(pattern)
    if exists(pattern):
        return [pattern]
    with _explaining("list", pattern):
        if is_remote(pattern):
            matches = [_SCHEME + name for name in _gcs().glob(pattern)]
        else:
            matches = globbing.glob(pattern, recursive=True)
    # As in a shell, a wildcard passes over hidden files.
    wants_hidden = os.path.basename(pattern).startswith(".")
    matches = [m for m in matches if wants_hidden or not os.path.basename(m).startswith(".")]
    matches = [m for m in matches if not _is_temporary(m)]
    if not matches:
        relative = not is_remote(pattern) and not os.path.isabs(pattern)
        where = f" in {os.getcwd()}" if relative else ""
        raise MissingFileError(f"No file matches {pattern}{where}. Check the path.")
    return sorted(matches)


def open_read(path: str) -> BinaryIO:
    """Opens a buffered, seekable binary file, for use in a `with` statement."""
    with _explaining("read", path):
        if is_remote(path):
            return io.BufferedReader(_BucketFile(path))
        return open(os.path.expanduser(path), "rb")


def read_bytes(path: str) -> bytes:
    with _explaining("read", path):
        if is_remote(path):
            return _gcs().cat_file(path)
        with open_read(path) as file:
            return file.read()


def write_bytes(path: str, data: bytes) -> None:
    """Replaces the file atomically and durably, making its folder if need be."""
    with _explaining("write", path):
        if not is_remote(path):
            with writing(path) as temporary, open(temporary, "wb") as file:
                file.write(data)
        elif data.endswith(b"\r"):
            # gcsfs puts a bare "\n" between a small upload and its MIME boundary, so a final "\r"
            # can be read as part of the boundary. A chunked upload has no boundary.
            _gcs().pipe_file(path, data, chunksize=len(data))
        else:
            _gcs().pipe_file(path, data)


def append_bytes(local_path: str, data: bytes) -> None:
    """Adds to a log on a disk. This one write is not atomic, and a bucket has nothing like it."""
    with _explaining("write", local_path), open(os.path.expanduser(local_path), "ab") as file:
        file.write(data)


@contextmanager
def writing(path: str) -> Iterator[str]:
    """Yields a local path to write to, and publishes that file at `path` if the block succeeds."""
    target = os.path.expanduser(path)
    remote = is_remote(target)
    folder = tempfile.gettempdir() if remote else os.path.dirname(os.path.abspath(target))
    if not remote and (folder == "/dev" or (exists(target) and not os.path.isfile(target))):
        raise UsageError(f"Cannot write {path}: it is a folder or a device. Name a file.")
    with _explaining("write", path):
        scratch = _make_scratch(folder)
    try:
        temporary = os.path.join(scratch, os.path.basename(target))
        try:
            yield temporary
        except OSError as error:
            if error.errno not in _DISK_FAULTS:
                raise
            raise StorageError(f"Cannot write {path}: {error.strerror} in {folder}.") from error
        with _explaining("write", path):
            (_upload if remote else _rename)(temporary, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def download(path: str, local_path: str) -> None:
    """Copies a file, from a bucket or a disk, to `local_path` atomically."""
    with writing(local_path) as temporary, _explaining("copy", path):
        if is_remote(path):
            _gcs().get_file(path, temporary)
        else:
            shutil.copyfile(os.path.expanduser(path), temporary)


def local_copy(path: str, cache_dir: str) -> str:
    """A local file with the same name and content. A remote one is downloaded once."""
    if not is_remote(path):
        return os.path.expanduser(path)
    if is_remote(cache_dir):
        cache_dir = os.path.join(tempfile.gettempdir(), "tpukit")
    name = os.path.basename(path)
    copy = os.path.expanduser(join(cache_dir, "downloads", fingerprint(path), name))
    if not exists(copy):
        download(path, copy)
    return copy


def remove(path: str) -> None:
    """Removes a file, or a folder with all that is in it. It need not exist."""
    with suppress(FileNotFoundError), _explaining("remove", path):
        if is_remote(path):
            # Not gcsfs's `rm`, which reads names as patterns and can delete the bucket itself.
            for url in _objects(path):
                with suppress(FileNotFoundError):
                    _gcs().rm_file(url)
        elif is_folder(path) and not os.path.islink(os.path.expanduser(path)):
            shutil.rmtree(os.path.expanduser(path))
        else:
            os.remove(os.path.expanduser(path))


def fingerprint(path: str) -> str:
    """The file's CRC32C and size, which a bucket knows without a download.

    The same content has the same fingerprint on a disk and in a bucket.
    """
    import google_crc32c

    if is_folder(path):
        raise UsageError(f"{path} is a folder, where a file is needed.")
    with _explaining("read", path):
        if is_remote(path):
            digest = base64.b64decode(_gcs().info(path)["crc32c"])
        else:
            checksum = google_crc32c.Checksum()
            with open_read(path) as file:
                while block := file.read(1 << 20):
                    checksum.update(block)
            digest = checksum.digest()
    return f"{digest.hex()}{size(path):012x}"


def check_writable(folder: str) -> None:
    """Proves that files can be made and removed in `folder`."""
    probe = join(folder, _TEMPORARY + uuid.uuid4().hex)
    try:
        write_bytes(probe, b"tpukit checks that it can write here.\n")
        remove(probe)
    except TpukitError as error:
        remedy = "" if isinstance(error, UsageError) else " Choose another place, or mend this one."
        raise UsageError(str(error).replace(probe, f"to {folder}") + remedy) from error


# Local temporaries.


def _is_temporary(path: str) -> bool:
    return _TEMPORARY in path


def _make_scratch(folder: str) -> str:
    """Makes a hidden folder named after this process, and clears those of dead processes."""
    import psutil

    os.makedirs(folder, exist_ok=True)
    this_host = f"{_TEMPORARY}{zlib.crc32(socket.gethostname().encode()):08x}-"
    for name in filter(_is_temporary, os.listdir(folder)):
        scratch = os.path.join(folder, name)
        owner = re.match(re.escape(this_host) + r"(\d+)-", name)
        with suppress(OSError):
            if owner:
                abandoned = not psutil.pid_exists(int(owner[1]))
            else:  # Another host's process may be alive, so only age can tell.
                abandoned = time.time() - os.path.getmtime(scratch) > _ABANDONED_AFTER_SECONDS
            if abandoned:
                shutil.rmtree(scratch)
    return tempfile.mkdtemp(prefix=f"{this_host}{os.getpid()}-", dir=folder)


def _rename(temporary: str, path: str) -> None:
    with suppress(OSError):  # Not every file system has permissions.
        os.chmod(temporary, _new_file_mode(temporary))
    _sync(temporary)
    os.replace(temporary, path)
    with suppress(OSError):  # Nor can every one sync a folder.
        _sync(os.path.dirname(os.path.abspath(path)))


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


# Buckets.


def _gcs() -> Any:
    # A gcsfs client does not survive a fork, so each process has its own.
    return _connect(os.getpid(), os.environ.get("STORAGE_EMULATOR_HOST"))


@functools.cache
def _connect(pid: int, emulator: str | None) -> Any:
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    # Google's libraries each announce, on import, when their support for this Python will end.
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"google\.")
    import aiohttp
    import gcsfs
    from google.auth.exceptions import DefaultCredentialsError

    if "GCSFS_DEBUG" not in os.environ:
        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs a traceback per failure.
    client = functools.partial(
        gcsfs.GCSFileSystem,
        cache_timeout=0,
        use_listings_cache=False,
        skip_instance_cache=True,
        requests_timeout=aiohttp.ClientTimeout(sock_connect=20, sock_read=120),
    )
    if not emulator:
        with suppress(DefaultCredentialsError):
            signed_in = client(token="google_default")
            # An expired login fails here at once, where a request would be retried.
            signed_in.credentials.maybe_refresh()
            return signed_in
    return client(token="anon")  # Public buckets need no credentials.


def _kind(url: str) -> str | None:
    """Whether `url` is a "file" or a "directory", or None if it is neither."""
    try:
        with _explaining("read", url):
            return _gcs().info(url)["type"]
    except MissingFileError:
        return "directory" if url.rstrip("/") == _bucket(url) else None


def _objects(url: str) -> list[str]:
    """The object at `url` or all those below it, with the markers of empty folders."""
    with _explaining("list", url):
        return sorted(_SCHEME + name for name in _gcs().find(url))


def _upload(local_path: str, url: str) -> None:
    if size(local_path) < _BLOCK_BYTES:
        write_bytes(url, read_bytes(local_path))
    else:
        _gcs().put_file(local_path, url, content_type="application/octet-stream")


def _bucket(url: str) -> str:
    return _SCHEME + url.split("/")[2]


def _bucket_is_missing(url: str) -> bool:
    """Asks by listing, since the right to use objects does not include that to get the bucket."""
    try:
        _gcs().ls(_bucket(url), prefix=_TEMPORARY)
    except Exception as error:
        return isinstance(error, FileNotFoundError)
    return False


class _BucketFile(io.RawIOBase):
    """An object open for reading, whose failures are explained like any other."""

    def __init__(self, url: str) -> None:
        if is_folder(url):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        self.name = url
        self._file = _gcs().open(url, "rb", block_size=_BLOCK_BYTES, cache_type="readahead")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with _explaining("read", self.name):
            return self._file.readinto(buffer)

    def close(self) -> None:
        self._file = None  # Frees the block that was read ahead.
        super().close()


# Failures.


@contextmanager
def _explaining(verb: str, path: str) -> Iterator[None]:
    """Turns what the system, gcsfs, aiohttp or google-auth raises into a short message."""
    remote = is_remote(path)
    try:
        yield
    except TpukitError:
        raise
    except Exception as error:
        if not remote and not isinstance(error, OSError):
            raise
        explain = _explain_bucket if remote else _explain_disk
        raise explain(error, f"Cannot {verb} {path}", path) from error


def _explain_disk(error: Exception, failure: str, path: str) -> TpukitError:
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


def _explain_bucket(error: Exception, failure: str, url: str) -> TpukitError:
    if getattr(error, "code", None) == 401:
        return UsageError(
            f"{failure}: there are no valid Google Cloud credentials. Run `gcloud auth "
            "application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to a key file."
        )
    if str(error).startswith("Forbidden"):
        return UsageError(
            f"{failure}: permission denied. This account (on a VM, its service account) needs "
            f"roles/storage.objectViewer on {_bucket(url)} to read, or objectAdmin to write."
        )
    if isinstance(error, FileNotFoundError) and _bucket_is_missing(url):
        return UsageError(
            f"{failure}: the bucket does not exist. Check its name, or make it with "
            f"`gcloud storage buckets create {_bucket(url)}`."
        )
    return _explain_disk(error, failure, url)
