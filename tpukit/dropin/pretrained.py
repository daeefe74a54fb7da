"""Loads a Hugging Face checkpoint as a Keras model, with the head that a script asks for."""

from collections.abc import Sequence
from typing import Any

from tpukit.config import Config
from tpukit.console import say
from tpukit.data.labels import are_unnamed
from tpukit.errors import UsageError
from tpukit.models.keras_model import HEADS, PretrainedModel
from tpukit.models.source import ModelSource
from tpukit.models.spec import SEQUENCE, TOKEN, read_spec


def from_pretrained(
    model: str,
    task: str = "classification",
    *,
    num_labels: int | None = None,
    labels: Sequence[str] | None = None,
    revision: str | None = None,
    ignore_mismatched_sizes: bool = False,
    lora_rank: int = 0,
    seed: int = 42,
    **config_overrides: Any,
) -> PretrainedModel:
    """Loads a Hub id, a folder or a gs:// URL. Call it within the strategy's scope.

    Args:
        task: "classification", "regression", "multilabel", "tagging", "qa" or "mlm".
        num_labels: The number of outputs. A fine-tuned model has its own.
        labels: Their names, in id order.
        ignore_mismatched_sizes: Start a new head if the model's own has another size.
        seed: For a new head, and for dropout.
        config_overrides: Keys of config.json, such as `hidden_dropout_prob=0.0`.
    """
    if task not in HEADS:
        raise UsageError(f"task must be one of {', '.join(HEADS)}, not {task!r}.")
    if num_labels is not None and (
        num_labels < 1 or num_labels != len(labels or range(num_labels))
    ):
        raise UsageError(f"num_labels={num_labels} must be positive, and agree with any labels.")
    source = ModelSource(str(model), revision, Config.from_options().cache_dir)
    spec = read_spec(source, {key: str(value) for key, value in config_overrides.items()})
    head = HEADS[task][0]

    keep_head, names = spec.has_head(head), []
    if head in (SEQUENCE, TOKEN):
        own = spec.label_names
        usual = 1 if task == "regression" else 2
        inherits = task != "regression" or spec.config.get("problem_type") == "regression"
        size = num_labels or len(labels or ()) or (len(own) if keep_head and inherits else usual)
        if keep_head and size != len(own) and not ignore_mismatched_sizes:
            raise UsageError(
                f"{model} was trained with {len(own)} labels, not {size}. To start a new head, "
                "pass ignore_mismatched_sizes=True."
            )
        keep_head &= size == len(own)
        renamed = labels and list(map(str.casefold, labels)) != list(map(str.casefold, own))
        if keep_head and renamed and not are_unnamed(own):
            if not ignore_mismatched_sizes:
                raise UsageError(
                    f"{model} was trained with the labels {', '.join(own)}, in that order. To "
                    "start a new head, pass ignore_mismatched_sizes=True."
                )
            keep_head = False
        names = list(labels or (own if keep_head else (f"LABEL_{i}" for i in range(size))))

    loaded = PretrainedModel(spec.config, task, names, lora_rank, seed)
    drawn = loaded.network.load(source, keep_head, seed)
    if any(name.startswith("head/") for name in drawn):
        say(f"{model} has no trained head for {task}, so it starts with a new one.")
    return loaded
