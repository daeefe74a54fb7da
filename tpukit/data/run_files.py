"""Knows the files that tpukit writes by their names, so that none is ever taken for data."""

import functools
import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

from tpukit import storage
from tpukit.data.manifest import MANIFEST, SHARD_PREFIX
from tpukit.errors import UsageError
from tpukit.hub.export import MODEL_FILES
from tpukit.hub.tokenizer import TOKENIZER_FILES

RECORD, FLAGS, METRICS = "run.json", "flags.txt", "metrics.jsonl"
CHECKPOINTS, CURVES = "checkpoints", "tensorboard"
SCORES_SUFFIX, CLASS_SCORES_SUFFIX = "_eval_res.json", "_class_scores.json"
REPORT, CARD = "report.html", "README.md"  # Others use these names too, so ours are stamped.
PRODUCTS = (*MODEL_FILES, *TOKENIZER_FILES, CHECKPOINTS, CURVES, METRICS, FLAGS)
RUN_FILES = frozenset((RECORD, *PRODUCTS))
CACHE_ENTRY = r"(?:records|passing|downloads)/(?:[0-9a-f]{32}|[0-9a-f]{20})"

_PRETRAINED_FILES = frozenset((*MODEL_FILES, *TOKENIZER_FILES))
_PRETRAINED_MARKS = ("tokenizer_config.json", "model.safetensors")
_OURS_ANYWHERE = re.compile(
    rf"(^|/)({CACHE_ENTRY}(/|\.lock$|$)|jax-programs(/|$)|skipped_\w*rows\.jsonl$)"
    rf"|({re.escape(SCORES_SUFFIX)}|{re.escape(CLASS_SCORES_SUFFIX)})$"
)
_STAMP = b"<!-- Written by tpukit, which replaces this file unless it has been edited: "


def has_finished(folder: str) -> bool | None:
    """Whether the run in `folder` has finished; None if the folder holds no run of tpukit's."""
    path = storage.join(folder, RECORD)
    if not storage.exists(path) or storage.is_folder(path):
        return None
    content = storage.read_bytes(path)
    try:
        record = json.loads(content)
        return bool(record["finished"]) if "maths" in record else None
    except (ValueError, KeyError, TypeError):
        return None


def is_shard(name: str) -> bool:
    return name.startswith(SHARD_PREFIX) and name.endswith(".tfrecord")


def is_page_name(name: str) -> bool:
    return name in (REPORT, CARD) or name.endswith(f"_{REPORT}")


def stamped(page: str) -> bytes:
    """HTML or Markdown, with a last line by which `may_replace` knows it."""
    return _with_stamp(f"{page}\n".encode(errors="replace"))


def may_replace(path: str) -> bool:
    """Whether there is nothing at `path`, or a page that is as tpukit wrote it."""
    if not storage.exists(path):
        return True
    content = _content(path)
    return content == _with_stamp(content.rpartition(_STAMP)[0])


def _with_stamp(page: bytes) -> bytes:
    return page + _STAMP + f"{hashlib.sha256(page).hexdigest()[:16]} -->\n".encode()


def _content(path: str) -> bytes:
    """Nothing for a folder, or for a file that cannot be read: neither is tpukit's."""
    try:
        return storage.read_bytes(path)
    except UsageError:
        return b""


def matches(pattern: str) -> list[str]:
    """As `storage.glob`, but a wildcard passes over tpukit's own files if it finds others."""
    paths = storage.glob(pattern)
    if len(paths) == 1:
        return paths
    with ThreadPoolExecutor(16) as pool:  # A bucket takes a round trip to tell a folder.
        ours = list(pool.map(_Ours().has_all_of, paths))
    return [path for path, is_ours in zip(paths, ours, strict=True) if not is_ours] or paths


def files_in(folder: str) -> list[str]:
    """As `storage.walk`, but passes over tpukit's own files if it finds others."""
    paths, ours = storage.walk(folder), _Ours()
    return [path for path in paths if not ours.has(path)] or paths


class _Ours:
    """A name such as vocab.txt is tpukit's only in a folder that shows who wrote it."""

    def __init__(self) -> None:
        self._is_run = functools.cache(lambda folder: has_finished(folder) is not None)
        self._names = functools.cache(storage.list_folder)

    def has(self, path: str) -> bool:
        parts = path.split("/")
        first = 3 if storage.is_remote(path) else 0  # after the bucket's name
        folders = ("/".join([*parts[:index], ""]) or "." for index in range(first, len(parts)))
        return bool(_OURS_ANYWHERE.search(path)) or any(map(self._wrote, folders, parts[first:]))

    def has_all_of(self, path: str) -> bool:
        """`path` may be a folder, such as an --output_dir beside the data."""
        return self.has(path) or (
            storage.is_folder(path)
            and all(self.has_all_of(storage.join(path, name)) for name in self._names(path))
        )

    def _wrote(self, folder: str, name: str) -> bool:
        if is_page_name(name):
            return _STAMP in _content(storage.join(folder, name))
        if name == MANIFEST:
            return any(map(is_shard, self._names(folder)))
        if name in _PRETRAINED_FILES and set(self._names(folder)).intersection(_PRETRAINED_MARKS):
            return True
        return is_shard(name) or (name in RUN_FILES and self._is_run(folder))
