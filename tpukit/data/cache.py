"""Gives any input as prepared records: as they are, from the cache, or by preparing it now."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Iterator

import filelock

from tpukit import storage
from tpukit.console import say
from tpukit.data.chunk import Columns
from tpukit.data.manifest import FORMAT_VERSION, MANIFEST, SHARD_PREFIX, Records, digest
from tpukit.data.preparing import Encoding, Request, write_records
from tpukit.data.readers import Source, patterns_in
from tpukit.errors import UsageError


def prepared_folder(data: object) -> str | None:
    """The folder, if `data` names what `tpukit prepare` wrote, or a glob of all its shards."""
    parts = patterns_in(os.fspath(data)) if isinstance(data, str | os.PathLike) else []
    for part in parts:
        folder = part if storage.is_folder(part) else os.path.dirname(part) or "."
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


def is_shard(name: str) -> bool:
    return name.startswith(SHARD_PREFIX) and name.endswith(".tfrecord")


def open_prepared(folder: str, encoding: Encoding, request: Request) -> Records:
    records = Records.open(folder, folder)
    made, wanted = records.manifest.settings, encoding.settings
    remedy = "Run `tpukit prepare` again with this job's flags."
    if made["tokenizer"] != wanted["tokenizer"]:
        raise UsageError(f"{folder} was prepared with another tokenizer. {remedy}")
    if made["task"] != wanted["task"]:
        raise UsageError(f"{folder} was prepared for --task={made['task']}. {remedy}")
    if (longest := max(records.manifest.lengths)) > wanted["max_seq_length"]:
        raise UsageError(
            f"{folder} has examples of {longest} tokens, and --max_seq_length is "
            f"{wanted['max_seq_length']}. {remedy}"
        )
    for flag in ("line_by_line", "doc_stride"):
        if made.get(flag) != wanted.get(flag):
            raise UsageError(f"{folder} was prepared with another value of --{flag}. {remedy}")
    now_classes = set(made.get("unlabelled", ())) - set(wanted.get("unlabelled", ()))
    if now_classes and records.manifest.counts.get("unlabelled"):
        raise UsageError(
            f"{folder} was prepared with the label {min(now_classes)} left out, as unlabelled. "
            + remedy
        )
    if request.labelled and "labels" not in records.manifest.features:
        raise UsageError(f"{folder} was prepared without labels. {remedy}")
    return dataclasses.replace(records, limit=request.limit)


def cached(
    source: Source, columns: Columns, encoding: Encoding, request: Request, cache_dir: str
) -> Records:
    key = [FORMAT_VERSION, source.fingerprint(), repr(columns), encoding.settings, repr(request)]
    folder = storage.join(cache_dir, "records", digest(key))
    with _locked(folder):
        if storage.exists(storage.join(folder, MANIFEST)):
            try:
                return Records.open(folder, source.name)
            except UsageError:
                say(f"The cached records of {source.name} are damaged, so they are made again.")
                storage.remove(storage.join(folder, MANIFEST))
        # The same key gives the same bytes, so hosts that share a bucket may all write at once.
        write_records(source, encoding, request, folder, scratch_dir(cache_dir))
        return Records.open(folder, source.name)


def nearby(records: Records, cache_dir: str) -> Records:
    return dataclasses.replace(records, paths=nearby_paths(records.paths, cache_dir))


def nearby_paths(paths: list[str], cache_dir: str) -> list[str]:
    """Copies records from a bucket to this machine, unless they would take half its free disk."""
    if not storage.is_remote(paths[0]):
        return paths
    scratch = scratch_dir(cache_dir)
    os.makedirs(scratch, exist_ok=True)
    size = storage.size(paths[0]) * len(paths)  # shards are about one size
    if size > shutil.disk_usage(scratch).free / 2:
        return paths
    return [storage.local_copy(path, cache_dir) for path in paths]


def scratch_dir(cache_dir: str) -> str:
    return tempfile.gettempdir() if storage.is_remote(cache_dir) else cache_dir


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Lets one of several jobs on a machine prepare the records while the others wait."""
    if storage.is_remote(folder):
        yield
        return
    storage.check_writable(os.path.dirname(folder))
    with filelock.FileLock(f"{folder}.lock"):
        yield
