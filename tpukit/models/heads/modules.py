"""What sentence-transformers does around an encoder, in the terms of its own config files."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

CONFIG_KEY = "tpukit_modules"  # in a spec's config. On disk they have files of their own.
POOLINGS = {  # and the key of each in the older form of the config, in the order of their outputs
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}


@dataclasses.dataclass(frozen=True)
class Modules:
    """The defaults are what sentence-transformers gives a plain encoder.

    Attributes:
        dense: The config of each dense layer.
        sigmoid: Whether a reranker's score is that of its logit.
    """

    pooling: Sequence[str] = ("mean",)
    include_prompt: bool = True
    dense: Sequence[Mapping[str, Any]] = ()
    normalize: bool = False
    max_seq_length: int | None = None
    do_lower_case: bool = False
    prompts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    default_prompt_name: str | None = None
    similarity_fn_name: str = "cosine"
    truncate_dim: int | None = None
    sigmoid: bool = True

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> "Modules":
        return cls(**config.get(CONFIG_KEY, {}))

    def as_config(self) -> dict[str, Any]:
        return {CONFIG_KEY: dataclasses.asdict(self)}

    @property
    def cosine(self) -> bool:
        """Whether vectors are compared by their cosine, and not by their dot product."""
        return self.normalize or self.similarity_fn_name != "dot"


def class_name(path: str) -> str:
    """Of a class that a config names, in whichever module some release kept it."""
    return path.rpartition(".")[2]
