"""A model's shape, read from its config.json. Needs no framework, nor transformers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tpukit.errors import UsageError
from tpukit.models.families import Family, family_of
from tpukit.models.kernels import ACTIVATIONS

IGNORED = -100  # transformers' label for a token that is not scored


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """One vocabulary for the config keys of every family. `config` is the file as it was read."""

    config: Mapping[str, Any] = dataclasses.field(repr=False, hash=False)
    vocab_size: int
    hidden_size: int
    embedding_size: int
    layers: int
    heads: int
    intermediate_size: int
    max_positions: int
    type_vocab_size: int
    activation: str
    transform_activation: str  # in a language model's head
    pooler_activation: str
    norm_epsilon: float
    dropout: float
    attention_dropout: float
    pooler_input_dropout: float
    pooler_dropout: float
    tagger_dropout: float
    span_dropout: float
    initializer_range: float
    pad_token_id: int
    pooling: str  # of a classifier
    norm_bias: bool
    transform_bias: bool
    decoder_bias: bool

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
                known = ("cls", "mean") if field.name == "pooling" else tuple(ACTIVATIONS)
                valid, expected = value in known, f"one of {', '.join(known)}"
            elif field.type is bool:
                valid, expected = isinstance(value, bool), "true or false"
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
        for key, default in self.family.options.items():
            kind = int | float if isinstance(default, float) else type(default)
            if default is not None and not isinstance(value := self.option(key), kind):
                raise UsageError(f"The model's {key} must be such as {default!r}, not {value!r}.")
        self.family.check(self)

    def option(self, key: str) -> Any:
        """One of those that only its family has, by transformers' name."""
        value = self.config.get(key)
        return self.family.options[key] if value is None else value

    def require(self, supported: Mapping[str, Any], what: str = "tpukit") -> None:
        for key, value in supported.items():
            if self.config.get(key) not in (None, value):
                raise UsageError(f"{what} does not support models with {key}={self.config[key]}.")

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
