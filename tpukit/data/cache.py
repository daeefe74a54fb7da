"""Gives any input as prepared records: as they are, from the cache, or by preparing it now."""

import atexit
import contextlib
import dataclasses
import errno
import functools
import os
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tpukit import storage
from tpukit.console import say
from tpukit.data import retention
from tpukit.data.chunk import Columns
from tpukit.data.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    SKIPPED,
    Manifest,
    Records,
    digest,
    unsuitable,
)
from tpukit.data.preparing import Encoding, Request, write_records
from tpukit.data.readers import Source, patterns_in
from tpukit.data.run_files import is_shard
from tpukit.errors import StorageError, TpukitError, UsageError

_UNWRITABLE = (
    *storage.DISK_FAULTS,
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOTDIR,
    errno.EEXIST,
)


def prepared_folder(data: object) -> str | None:
    """The folder, if `data` names what `tpukit prepare` wrote, or a glob of all its shards."""
    parts = patterns_in(os.fspath(data)) if isinstance(data, str | os.PathLike) else []
    for part in parts:
        folder = part if storage.is_folder(part) else os.path.dirname(part) or "."
        storage.settle(folder)
        names = storage.list_folder(folder)
        shards = {name for name in names if is_shard(name)}
        if not shards:
            continue
        named = shards if folder == part else set(map(os.path.basename, storage.glob(part)))
        if not named & {*shards, MANIFEST}:
            continue
        if MANIFEST not in names:
            raise UsageError(f"`tpukit prepare` did not finish writing {folder}. Run it again.")
        if len(parts) > 1 or (MANIFEST not in named and not named >= shards):
            raise UsageError(f"{folder} holds prepared records. Name that folder, and only that.")
        return folder
    return None


def is_prepared_file(name: str) -> bool:
    return name in (MANIFEST, SKIPPED) or is_shard(name)


def open_prepared(folder: str, encoding: Encoding, request: Request) -> Records:
    records = Records.open(folder, folder)
    made, wanted = records.manifest.settings, encoding.settings
    if made["tokenizer"] != wanted["tokenizer"]:
        raise unsuitable(folder, "was prepared with another tokenizer")
    if made["task"] != wanted["task"]:
        raise unsuitable(folder, f"was prepared for --task={made['task']}")
    if (longest := max(records.manifest.lengths)) > (limit := wanted["max_seq_length"]):
        raise unsuitable(
            folder, f"has examples of {longest} tokens, and --max_seq_length is {limit}"
        )
    for flag in ("line_by_line", "doc_stride"):
        if made.get(flag) != wanted.get(flag):
            raise unsuitable(folder, f"was prepared with another value of --{flag}")
    if request.labelled and "labels" not in records.manifest.features:
        raise unsuitable(folder, "was prepared without labels")
    return dataclasses.replace(records, limit=request.limit)


def check_unchanged(records: Records) -> None:
    """Vouches for all that was read so far. The manifest is the first file that a swap removes.

    A reader cannot hold a prepared folder, which may be read-only or on another machine.
    """
    folder, manifest = records.name, records.manifest
    if records.paths[0] != storage.join(folder, manifest.shards[0].name):
        return  # They are in the cache, which keeps them.
    with contextlib.suppress(StorageError):  # The next check covers this one.
        storage.settle(folder)
        is_there = storage.exists(storage.join(folder, MANIFEST))
        if not is_there or Manifest.read(folder).digest != manifest.digest:
            raise UsageError(
                f"The records in {folder} were replaced while this job read them, so nothing more "
                "was saved. To go on, prepare them again as they were, and give the same command."
            )


@contextlib.contextmanager
def unchanged(*sources: Records) -> Iterator[None]:
    """Checks after a failure too, since other shards than it expects can trip TensorFlow."""
    try:
        yield
    finally:
        for records in sources:
            check_unchanged(records)


class Cache:
    """One job's use of the cache. What it gives stays there until it is closed.

    Attributes:
        run: The folder of a run, which is to keep the same until it has finished.
    """

    def __init__(self, folder: str) -> None:
        self.folder, self.local = folder, storage.local_cache(folder)
        self.run: str | None = None
        self._held = contextlib.ExitStack()
        self._used: set[str] = set()

    def __enter__(self) -> "Cache":
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            for folder in self._used:
                retention.trim(folder)

    def records(
        self,
        source: Source,
        columns: Columns,
        encoding: Encoding,
        request: Request,
        for_pod: str | None = None,
    ) -> Records:
        """`for_pod` is a cache in a bucket, which other machines can read."""

        def make(entry: str) -> Records:
            with self.scratch() as scratch:
                write_records(source, encoding, request, entry, scratch)
            return Records.open(entry, source.name)

        if request.labelled is False:  # text to predict, which is not kept
            entry = self._entry(for_pod or self.local, retention.PASSING, uuid.uuid4().hex)
            self._held.callback(_remove_quietly, entry)
            with _explaining(for_pod or self.local):
                self._held.enter_context(retention.using(entry, None))
                return make(entry)

        key = [
            FORMAT_VERSION,
            source.fingerprint(),
            repr(columns),
            encoding.settings,
            repr(request),
        ]
        entry = self._entry(for_pod or self.folder, retention.RECORDS, digest(key))
        manifest = storage.join(entry, MANIFEST)
        with _explaining(for_pod or self.folder), self._holding(entry, storage.exists(manifest)):
            if storage.exists(manifest):
                try:
                    return Records.open(entry, source.name)
                except UsageError:
                    say(f"The cached records of {source.name} are damaged, so they are made again.")
                    storage.remove(manifest)
            try:
                return make(entry)
            except BaseException:
                for name in storage.list_folder(entry):
                    _remove_quietly(storage.join(entry, name))
                raise

    def nearby(self, records: Records) -> Records:
        return dataclasses.replace(records, paths=self.nearby_paths(records.paths))

    def nearby_paths(self, paths: list[str]) -> list[str]:
        """Copies records from a bucket to this machine, unless they take half its free disk."""
        if not any(map(storage.is_remote, paths)):
            return paths
        with ThreadPoolExecutor(16) as pool:
            key = digest(list(pool.map(storage.fingerprint, paths)))
        entry = self._entry(self.local, retention.DOWNLOADS, key)
        copies = [storage.join(entry, f"{n}-{os.path.basename(p)}") for n, p in enumerate(paths)]
        with _explaining(self.local), self._holding(entry, all(map(storage.exists, copies))):
            missing = [
                pair for pair in zip(paths, copies, strict=True) if not storage.exists(pair[1])
            ]
            size = storage.size(paths[0]) * len(missing)  # shards are about one size
            if size > shutil.disk_usage(entry).free / 2:
                return paths
            for path, copy in missing:
                storage.download(path, copy)
        return copies

    @contextlib.contextmanager
    def scratch(self) -> Iterator[str]:
        """A folder on this machine for temporary files, whose failures are explained."""
        with _explaining(self.local):
            yield self.local

    def _entry(self, folder: str, kind: str, name: str) -> str:
        entry = storage.join(folder, kind, name)
        if not storage.exists(entry):
            retention.trim(folder)
        self._used.add(folder)
        return entry

    @contextlib.contextmanager
    def _holding(self, entry: str, is_whole: bool) -> Iterator[None]:
        """One job fills an entry while others wait. A whole one serves from a read-only cache."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(*[TpukitError] * is_whole):
                stack.enter_context(storage.sole_writer(entry, brief=True))
                self._held.enter_context(retention.using(entry, self.run))
            yield


def nearby_paths(paths: list[str], cache_dir: str) -> list[str]:
    """For a dataset, which may be read until the process ends."""
    return _of_this_process(cache_dir).nearby_paths(paths)


@functools.cache
def _of_this_process(cache_dir: str) -> Cache:
    cache = Cache(cache_dir)
    atexit.register(cache.__exit__)
    return cache


def _remove_quietly(path: str) -> None:
    with contextlib.suppress(TpukitError):  # The next trim has another try.
        storage.remove(path)


@contextlib.contextmanager
def _explaining(cache_dir: str) -> Iterator[None]:
    """Names the cache in a failure to write there, which a user may not know of."""
    try:
        yield
    except (OSError, UsageError) as error:
        is_explained = isinstance(error, TpukitError)
        cause = error.__cause__ if is_explained else error
        is_elsewhere = is_explained and cache_dir not in str(error)
        if is_elsewhere or not isinstance(cause, OSError) or cause.errno not in _UNWRITABLE:
            raise
        kind = StorageError if cause.errno in storage.DISK_FAULTS else UsageError
        raise kind(
            f"Cannot write to the cache, {cache_dir}: {cause.strerror}. Mend that, or name "
            "another folder with --cache_dir or XDG_CACHE_HOME."
        ) from error
