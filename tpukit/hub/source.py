"""Finds a model's files, in a folder, a bucket or on the Hugging Face Hub."""

import contextlib
import dataclasses
import json
import pathlib
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from tpukit import console, storage
from tpukit.errors import UsageError


@dataclasses.dataclass(frozen=True)
class ModelSource:
    location: str
    revision: str | None
    cache_dir: str
    flag: str = "model"
    _downloads: dict[str, str | None] = dataclasses.field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        """Completes an export that was killed while it took the place of another."""
        if not self.on_hub:  # it is a folder, or one file of a tokenizer
            is_folder = storage.is_folder(self.location)
            storage.settle(self.location if is_folder else posixpath.dirname(self.location) or ".")

    def __str__(self) -> str:
        return f"--{self.flag}={self.location}"

    @property
    def on_hub(self) -> bool:
        looks_like_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.location)
        return bool(looks_like_id) and not storage.exists(self.location)

    def fetch(self, name: str) -> str | None:
        """A local copy of the file `name`, or None if the model has no such file."""
        if self.on_hub:
            if name not in self._downloads:
                self._downloads[name] = self._cached(name) or self._download(name)
            return self._downloads[name]
        path = storage.join(self.location, name)
        if storage.exists(path):
            return storage.local_copy(path, self.cache_dir)
        if not storage.is_folder(self.location):
            raise UsageError(f"{self} is not a folder, and not a Hub id such as org/name.")
        return None

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.fetch(name)
        try:
            return json.loads(storage.read_bytes(path)) if path else None
        except ValueError as error:
            raise UsageError(f"{name} of {self} is not valid JSON: {error}") from None

    def _cached(self, name: str) -> str | None:
        """A file of the commit that gave the config. Asking the Hub again takes a round trip."""
        from huggingface_hub import try_to_load_from_cache

        if not (config := self._downloads.get("config.json")):
            return None
        commit = pathlib.Path(config).parent.name
        found = try_to_load_from_cache(self.location, name, revision=commit)
        return found if isinstance(found, str) else None

    def _download(self, name: str) -> str | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            with _progress_unless_silent():
                return hf_hub_download(self.location, name, revision=self.revision)
        except (errors.EntryNotFoundError, OSError, ValueError) as error:
            if self._is_absent(name, error):
                return None
            at = f" at --revision={self.revision}" if self.revision else ""
            raise UsageError(
                f"{self} is not a folder here, and the Hugging Face Hub did not give it{at}. "
                "Check the name and the network; a private model needs HF_TOKEN.\n"
                + str(error).strip().splitlines()[0]
            ) from None

    def _is_absent(self, name: str, error: Exception) -> bool:
        """Tells a file that the model lacks from a model, or a Hub, that cannot be reached."""
        from huggingface_hub import errors, try_to_load_from_cache

        if not isinstance(error, errors.LocalEntryNotFoundError):
            return isinstance(error, errors.EntryNotFoundError)
        # A mirror answers with a bare 404. Offline, the cache remembers what was not there.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status == 404:
            return name != "config.json"
        return try_to_load_from_cache(self.location, name, revision=self.revision) is not None


@contextlib.contextmanager
def _progress_unless_silent() -> Iterator[None]:
    from huggingface_hub import utils

    hides = console.is_silent() and not utils.are_progress_bars_disabled()
    if hides:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if hides:
            utils.enable_progress_bars()
