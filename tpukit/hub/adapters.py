"""Reads a LoRA adapter that PEFT saved, as a change to the model that it was trained on."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpukit.errors import UsageError
from tpukit.hub.source import ModelSource
from tpukit.hub.tensor_files import Tensors, open_pickle, open_safetensors
from tpukit.models.families import Family
from tpukit.models.heads import HEADS

_SETTINGS = "adapter_config.json"
_WEIGHTS = {"adapter_model.safetensors": open_safetensors, "adapter_model.bin": open_pickle}
_HEADS = {head.peft_task: head for head in HEADS.values() if head.peft_task}
_OTHER_MATHS = ("use_dora", "alpha_pattern", "layer_replication", "lora_bias", "fan_in_fan_out")
_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|modules_to_save|default)(?=\.)")


@dataclasses.dataclass(frozen=True)
class Adapter:
    source: ModelSource
    settings: Mapping[str, Any]

    @classmethod
    def find(cls, source: ModelSource) -> "Adapter | None":
        settings = source.read_json(_SETTINGS)
        return None if settings is None else cls(source, settings)

    @functools.cached_property
    def base(self) -> ModelSource:
        location = self.settings.get("base_model_name_or_path")
        if not location:
            raise UsageError(f"Set base_model_name_or_path in the {_SETTINGS} of {self.source}.")
        label = f"{self.source}: base_model_name_or_path"
        revision = self.settings.get("revision")
        return ModelSource(location, revision, self.source.cache_dir, label.removeprefix("--"))

    @property
    def files(self) -> dict[str, str]:
        """The weights, and then the settings."""
        name = next(filter(self.source.fetch, _WEIGHTS), None)
        if name is None:
            raise UsageError(f"{self.source} has an {_SETTINGS}, but no {next(iter(_WEIGHTS))}.")
        return {each: self.source.fetch(each) or "" for each in (name, _SETTINGS)}

    @functools.cached_property
    def tensors(self) -> Tensors:
        name, path = next(iter(self.files.items()))
        saved = _WEIGHTS[name](path, f"{name} of {self.source}")
        tensors = {_WRAPPERS.sub("", k): x for k, x in saved.items() if "original_module" not in k}
        start = self.settings.get("init_lora_weights", True)  # some starts alter the base model
        if (
            self.settings.get("peft_type") != "LORA"
            or start not in (True, False, "gaussian")
            or any(map(self.settings.get, _OTHER_MATHS))
            or not all(key.endswith((".weight", ".bias")) for key in tensors)
        ):
            raise UsageError(
                f"{self.source} is a PEFT adapter, and tpukit reads only plain LoRA. Merge it into "
                "its base model with PEFT's merge_and_unload(), save that and the tokenizer with "
                "save_pretrained(), and give the folder as --model."
            )
        return tensors

    def with_head(self, config: Mapping[str, Any], family: Family) -> dict[str, Any]:
        """`config`, with the head that the adapter holds. PEFT does not save the class names."""
        head = _HEADS.get(self.settings.get("task_type", ""))
        layer = family.heads.get(head.last_layer or "") if head else None
        if head is None or (last := self.tensors.get(f"{layer}.weight")) is None:
            return dict(config)
        names, size = [f"{family.architecture}{head.suffix}"], len(last())
        if len(config.get("id2label") or ()) == size and config.get("architectures") == names:
            return dict(config)
        labels = {str(index): f"LABEL_{index}" for index in range(size)}
        ids = {name: int(index) for index, name in labels.items()}
        head_config = {"architectures": names, "id2label": labels, "label2id": ids}
        return {**config, **head_config, "problem_type": None}

    def merged(self, base: Tensors, own: Tensors) -> Tensors:
        """`own` is `tensors`, named as `base` is."""
        merged = {**base, **{name: read for name, read in own.items() if ".lora_" not in name}}
        for name in own:
            module, is_down, _ = name.partition(".lora_A.")
            if not is_down:
                continue
            weight, up = f"{module}.weight", f"{module}.lora_B.weight"
            if weight not in merged or up not in own:
                raise UsageError(f"{self.source} adapts {module}, which does not fit its base.")
            merged[weight] = functools.partial(self._merge, merged[weight], own[up], own[name])
        return merged

    def _merge(self, *readers: Any) -> np.ndarray:
        weight, up, down = (read().astype(np.float32) for read in readers)
        if weight.shape != (len(up), down.shape[1]):
            raise UsageError(f"{self.source} was trained on a base model of another size.")
        rank = math.sqrt(len(down)) if self.settings.get("use_rslora") else len(down)
        return weight + self.settings.get("lora_alpha", 8) / rank * (up @ down)
