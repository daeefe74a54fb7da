"""Finds out whether the VM will be able to load the model, and downloads no weights.

That it loads here proves nothing: this machine has a login, a cache and packages of its own.
"""

import dataclasses
from collections.abc import Mapping

import huggingface_hub
from huggingface_hub import errors

from tools.launcher.preflight import is_hub_id
from tpukit import storage
from tpukit.config import Config
from tpukit.errors import UsageError
from tpukit.hub import tensorflow_files
from tpukit.hub.adapters import Adapter
from tpukit.hub.source import ModelSource
from tpukit.runs.run_folder import check_is_result

_CONFIGS = ("config.json", "bert_config.json")
_EXTRAS = {"model.safetensors": [], "pytorch_model.bin": ["torch"], "tf_model.h5": []}


def check(config: Config, variables: Mapping[str, str]) -> list[str]:
    """Returns the extras that it takes to read the weights. `variables` are the VM's."""
    token = (variables.get("HF_TOKEN") or variables.get("HUGGING_FACE_HUB_TOKEN", "")).strip()
    options, cache_dir = config.model, config.cache_dir
    if options.tokenizer:
        _Probe(options.tokenizer, None, cache_dir, "tokenizer", token).has("tokenizer_config.json")
    model = _Probe(config.require("model"), options.revision, cache_dir, "model", token)
    check_is_result(model.location)
    extras = _extras_for(model, options.from_scratch)
    if extras is None and (adapter := Adapter.find(model)):
        is_pickled = "adapter_model.bin" in adapter.files
        base = adapter.base
        if not (storage.is_remote(base.location) or is_hub_id(base.location)):
            raise UsageError(f"{base} is a folder that the VM will not have. Use a gs:// URL.")
        model = _Probe(base.location, base.revision, cache_dir, base.flag, token)
        extras = _extras_for(model, options.from_scratch)
        if extras is not None and is_pickled:
            extras = ["torch"]
    if extras is not None:
        return extras
    if not any(map(model.has, _CONFIGS)):
        raise UsageError(f"{model} has no config.json.")
    raise UsageError(
        f"{model} has no weights in {', '.join(_EXTRAS)}. "
        "To train it from random weights, add --from_scratch."
    )


@dataclasses.dataclass(frozen=True)
class _Probe(ModelSource):
    """A model as the VM sees it. Only JSON is really fetched."""

    token: str = dataclasses.field(default="", repr=False)

    def fetch(self, name: str) -> str | None:
        if not self.has(name):
            return None
        return super().fetch(name) if name.endswith(".json") else name

    def has(self, name: str) -> bool:
        if storage.is_remote(self.location):
            return storage.exists(storage.join(self.location, name))
        try:
            url = huggingface_hub.hf_hub_url(self.location, name, revision=self.revision)
            huggingface_hub.get_hf_file_metadata(url, token=self.token or False)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            remedy = _remedy(error, self.token)
            raise UsageError(f"The VM could not download {self}. {remedy}") from None
        except Exception as error:  # Each version of the Hub's client has another HTTP library.
            if getattr(getattr(error, "response", None), "status_code", None) == 404:
                return False
            raise UsageError(
                f"The Hugging Face Hub could not be asked about {self}: {error}\n"
                "Try again, or launch with --skip_model_check."
            ) from None
        return True


def _extras_for(model: _Probe, from_scratch: bool) -> list[str] | None:
    """None if it is not a whole model."""
    if not any(map(model.has, _CONFIGS)):
        return None
    for name, extras in _EXTRAS.items():
        if from_scratch or model.has(name) or model.has(f"{name}.index.json"):
            return extras
    return [] if tensorflow_files.checkpoint_files(model) else None


def _remedy(error: Exception, token: str) -> str:
    if isinstance(error, errors.RevisionNotFoundError):
        return "It has no such --revision."
    is_gated = isinstance(error, errors.GatedRepoError)
    cause = "It is gated" if is_gated else "It is private or does not exist"
    if token:
        return f"{cause}, and the account of this HF_TOKEN has no access to it."
    return f"{cause}, and the VM has no login. Run `export HF_TOKEN=...`, and add `--env HF_TOKEN`."
