"""Knows the files that tpukit writes by their names, so that none is ever taken for data."""

import functools
import json
import re
from concurrent.futures import ThreadPoolExecutor

from tpukit import storage
from tpukit.data.manifest import MANIFEST, SHARD_PREFIX
from tpukit.hub.export import MODEL_FILES
from tpukit.hub.tokenizer import TOKENIZER_FILES

RECORD, FLAGS, METRICS = "run.json", "flags.txt", "metrics.jsonl"
CHECKPOINTS, CURVES = "checkpoints", "tensorboard"
SCORES_SUFFIX = "_eval_res.json"
PRODUCTS = (*MODEL_FILES, *TOKENIZER_FILES, CHECKPOINTS, CURVES, METRICS, FLAGS)
RUN_FILES = frozenset((RECORD, *PRODUCTS))
CACHE_ENTRY = r"(?:records|passing|downloads)/(?:[0-9a-f]{32}|[0-9a-f]{20})"

_PRETRAINED_FILES = frozenset((*MODEL_FILES, *TOKENIZER_FILES))
_PRETRAINED_MARKS = ("tokenizer_config.json", "model.safetensors")
_OURS_ANYWHERE = re.compile(
    rf"(^|/)({CACHE_ENTRY}(/|\.lock$|$)|skipped_\w*rows\.jsonl$)|{re.escape(SCORES_SUFFIX)}$"
)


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
        if name == MANIFEST:
            return any(map(is_shard, self._names(folder)))
        if name in _PRETRAINED_FILES and set(self._names(folder)).intersection(_PRETRAINED_MARKS):
            return True
        return is_shard(name) or (name in RUN_FILES and self._is_run(folder))
