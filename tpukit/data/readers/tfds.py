"""`tfds:NAME[:SPLIT]`. tensorflow-datasets builds it, and its shards are read as records."""

import re
from typing import Any, NamedTuple

from tpukit.errors import UsageError

PREFIX = "tfds:"
_SPEC = re.compile(r"(?P<name>[^:]*(?::[\d*]+\.[\d*]+\.[\d*]+)?)(?::(?P<split>.*))?", re.DOTALL)


class Shard(NamedTuple):
    """The records of one file that belong to a split."""

    path: str
    start: int
    stop: int


class NamedDataset:
    """One split of a data set. It is looked up at once, but only `shards` downloads it."""

    def __init__(self, spec: str, default_split: str) -> None:
        match = _SPEC.fullmatch(spec.removeprefix(PREFIX))
        assert match is not None
        self._split = match["split"] or default_split
        self.name = f"{PREFIX}{match['name']}:{self._split}"
        self._tfds = _import_tfds()
        try:
            self._builder = self._tfds.builder(match["name"], try_gcs=False)
        except (ValueError, AssertionError) as error:
            # Its message goes on to list every data set that there is.
            lines = [line for line in str(error).splitlines() if line and line[0] != "\t"]
            close = [line for line in lines if "Did you mean" in line]
            raise UsageError(" ".join([f"{self.name}:", *lines[:1], *close])) from None

    def shards(self) -> list[Shard]:
        config = self._tfds.download.DownloadConfig(try_download_gcs=False)
        if not self._builder.is_prepared():
            try:
                self._builder.download_and_prepare(download_config=config)
            except (OSError, AssertionError, self._tfds.download.DownloadError) as error:
                raise UsageError(f"{self.name} could not be built: {error}") from None
        info = self._builder.info
        if info.file_format not in (None, self._tfds.core.FileFormat.TFRECORD):
            raise UsageError(
                f"{self.name} was built as {info.file_format.value}, not as TFRecords. "
                "Set TFDS_DATA_DIR to another folder, to build it again there."
            )
        try:
            parts = info.splits[self._split].file_instructions
        except (KeyError, ValueError, AssertionError):
            raise UsageError(
                f"{self.name}: no such split. The data set has {', '.join(info.splits)}; "
                "write tfds:NAME:SPLIT."
            ) from None
        return [Shard(part.filename, part.skip, part.skip + part.take) for part in parts]


def _import_tfds() -> Any:
    try:
        import tensorflow_datasets
        from tensorflow_datasets.core.utils import gcs_utils
    except ImportError as error:
        raise UsageError(f"tfds: inputs need `pip install 'tpukit[tfds]'` ({error}).") from None
    gcs_utils._is_gcs_disabled = True  # Older releases look every data set up in a Google bucket.
    return tensorflow_datasets
