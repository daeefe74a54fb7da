"""A model's shape, read from its config.json. Needs no framework, nor transformers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tpukit.errors import UsageError
from tpukit.models.families import Family, family_of

ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu")
IGNORED = -100  # transformers' label for a token that is not scored


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """One vocabulary for the config keys of every family. `config` is the file as it was read."""

    config: Mapping[str, Any] = dataclasses.field(repr=False, hash=False)
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    intermediate_size: int
    max_positions: int
    type_vocab_size: int
    activation: str
    norm_epsilon: float
    dropout: float
    attention_dropout: float
    pooler_dropout: float
    tagger_dropout: float
    span_dropout: float
    initializer_range: float
    pad_token_id: int

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "ModelSpec":
        values = {
            ours: default if config.get(theirs or "") is None else config[theirs or ""]
            for ours, (theirs, default) in family_of(config).config.items()
        }
        # A head's dropout, the only value that can be unset, is then that of the blocks.
        return cls(config, **{k: values["dropout"] if v is None else v for k, v in values.items()})

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self)[1:]:
            value = getattr(self, field.name)
            if field.type is str:
                valid, expected = value in ACTIVATIONS, f"one of {', '.join(ACTIVATIONS)}"
            elif field.type is float:
                valid, expected = isinstance(value, int | float) and 0 <= value < 1, "from 0 to 1"
            else:
                least = 0 if field.name in ("pad_token_id", "type_vocab_size") else 1
                valid, expected = isinstance(value, int) and value >= least, f"{least} or more"
            if not valid:
                key = self.family.config[field.name][0]
                raise UsageError(f"The model's {key} must be {expected}, not {value!r}.")
        if self.hidden_size % self.heads:
            raise UsageError(f"{self.heads} heads do not divide the width {self.hidden_size}.")
        for key, supported in (("position_embedding_type", "absolute"), ("is_decoder", False)):
            if (self.config.get(key) or supported) != supported:
                raise UsageError(f"tpukit does not support models with {key}={self.config[key]}.")

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1 if self.family.positions_follow_padding else 0

    @property
    def max_length(self) -> int:
        return self.max_positions - self.first_position

    def for_tokenizer(self, tokenizer: Any, keep_size: bool) -> "ModelSpec":
        """The same shape with `tokenizer`'s vocabulary, for a model that starts from scratch."""
        names = ("pad_token_id", "bos_token_id", "eos_token_id")
        ids = {name: id_ for name in names if (id_ := getattr(tokenizer, name)) is not None}
        size = self.vocab_size if keep_size else len(tokenizer)
        return self.from_config({**self.config, **ids, "vocab_size": size})

    def has_head(self, kind: str) -> bool:
        """Whether the checkpoint was saved with a head of this kind."""
        return any(name.endswith(kind) for name in self.config.get("architectures") or [])

    @property
    def problem_type(self) -> str:
        """What a sequence head was trained for, by transformers' name and its rule."""
        implied = "regression" if len(self.label_names) == 1 else "single_label_classification"
        return self.config.get("problem_type") or implied

    @property
    def label_names(self) -> tuple[str, ...]:
        """The names of the head's outputs, in id order."""
        names = {int(id_): name for id_, name in (self.config.get("id2label") or {}).items()}
        size = len(names) or self.config.get("num_labels", 2)
        return tuple(str(names.get(id_, f"LABEL_{id_}")) for id_ in range(size))
