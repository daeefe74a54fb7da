"""What a folder of prepared records holds. The manifest is written last, to mark a whole one."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

from tpukit import storage
from tpukit.data import tfrecord
from tpukit.data.labels import LabelSurvey
from tpukit.errors import UsageError

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
SKIPPED = "skipped_rows.jsonl"
SHARD_PREFIX = "tpukit-"
_SAMPLE = 100_000


@dataclasses.dataclass(frozen=True)
class Shard:
    name: str
    examples: int
    fingerprint: str


@dataclasses.dataclass(frozen=True)
class Manifest:
    """All that is known of some records without reading them. Its counts are exact.

    Attributes:
        settings: All that decided the encoding: the task, the length, the tokenizer's fingerprint.
        features: The numeric features of every record, with their types.
        lengths: How many texts have each length. Most examples are one text.
        positions: How many examples have each number of scored positions, if the records list
            them. An example of several texts has one in each.
        columns: The columns of the input that were read.
        counts: How many examples were `truncated`, and the rows of each of the ledger's kinds.
    """

    settings: dict[str, Any]
    shuffled: bool
    features: dict[str, str]
    shards: list[Shard]
    lengths: dict[int, int]
    positions: dict[int, int]
    labels: LabelSurvey | None
    columns: dict[str, Any]
    counts: dict[str, int]

    @property
    def examples(self) -> int:
        return sum(shard.examples for shard in self.shards)

    @property
    def digest(self) -> str:
        """Identifies the examples and their order, whatever file they came from."""
        return digest([[s.fingerprint for s in self.shards], self.labels and self.labels.names])

    def write(self, folder: str) -> None:
        content = {"format": FORMAT_VERSION, "examples": self.examples, **dataclasses.asdict(self)}
        storage.write_bytes(storage.join(folder, MANIFEST), json.dumps(content).encode())

    @classmethod
    def read(cls, folder: str) -> "Manifest":
        path = storage.join(folder, MANIFEST)
        text = storage.read_bytes(path)
        try:
            content = json.loads(text)
            version = content.pop("format")
            if version <= FORMAT_VERSION:
                del content["examples"]
                for histogram in ("lengths", "positions"):
                    content[histogram] = {int(k): n for k, n in content[histogram].items()}
                content["shards"] = [Shard(**shard) for shard in content["shards"]]
                if labels := content["labels"]:
                    labels.pop("unlabelled", None)  # format 1 had this count twice
                    content["labels"] = LabelSurvey(**labels)
                return cls(**content)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UsageError(f"{path} is damaged. Run `tpukit prepare` again.") from None
        raise UsageError(f"{folder} was prepared by a newer tpukit. Upgrade tpukit to read it.")


@dataclasses.dataclass(frozen=True)
class Records:
    """Prepared shards, ready to be read. Only the first `limit` examples count, if it is set."""

    name: str
    manifest: Manifest
    paths: list[str]
    limit: int | None = None

    @classmethod
    def open(cls, folder: str, name: str) -> "Records":
        """Checks every shard against the manifest, since TensorFlow would fail late."""
        manifest = Manifest.read(folder)
        paths = [storage.join(folder, shard.name) for shard in manifest.shards]
        with ThreadPoolExecutor(16) as pool:
            found = list(pool.map(storage.fingerprint, paths))
        for path, shard, fingerprint in zip(paths, manifest.shards, found, strict=True):
            if fingerprint != shard.fingerprint:
                raise UsageError(f"{path} is corrupt or cut off. Run `tpukit prepare` again.")
        return cls(name, manifest, paths)

    @property
    def examples(self) -> int:
        return min(self.manifest.examples, self.limit or self.manifest.examples)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The records as dicts of lists, for the host's side of evaluating and decoding."""
        for payload in self.payloads():
            features = tfrecord.Example.FromString(payload).features.feature
            yield {name: getattr(f, f.WhichOneof("kind")).value for name, f in features.items()}

    def sampled_labels(self) -> list[Any]:
        """The labels of each of the first records, which stand for all if they are shuffled."""
        return [record["labels"] for record in islice(self, _SAMPLE)]

    def payloads(self) -> Iterator[bytes]:
        return islice(self._payloads(), self.examples)

    def _payloads(self) -> Iterator[bytes]:
        for path in self.paths:
            with storage.open_read(path) as file:
                yield from tfrecord.read_records(file, path)


def unsuitable(folder: str, reason: str) -> UsageError:
    """The error for prepared records that this job would have made otherwise."""
    return UsageError(f"{folder} {reason}. Run `tpukit prepare` again with this job's flags.")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
