"""Loads a Hugging Face checkpoint as a Keras model, with the head that a script asks for."""

from collections.abc import Sequence
from typing import Any

from tpukit.config import Config
from tpukit.console import say
from tpukit.data.labels import are_unnamed
from tpukit.errors import UsageError
from tpukit.hub import weights
from tpukit.jobs.job import Job
from tpukit.keras_fit.keras_model import PretrainedModel
from tpukit.models.heads import HEADS, scale
from tpukit.models.heads.base import unnamed
from tpukit.tasks import Task

_ABOUT_THE_HEAD = ("id2label", "label2id", "may_abstain", "problem_type", scale.CONFIG_KEY)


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
    config = Config.from_options(
        model=model,
        task=task,
        labels=labels,
        revision=revision,
        ignore_mismatched_sizes=ignore_mismatched_sizes,
        lora_rank=lora_rank,
        seed=seed,
        config_overrides=config_overrides,
    )
    job = Job(config)
    trainer_task = job.task_with(None)  # which says what head it would keep, and what it refuses
    spec, names = trainer_task.spec, config.task.labels
    if num_labels is not None and (num_labels < 1 or num_labels != len(names or range(num_labels))):
        raise UsageError(f"num_labels={num_labels} must be positive, and agree with any labels.")

    keep_head = trainer_task.keep_head
    if trainer_task.head_class.takes_labels:
        names, keep_head = _outputs(trainer_task, num_labels or len(names))
    else:
        names = ()
    if not keep_head:
        trainer_task.check_flags()

    kept = {k: v for k, v in spec.config.items() if keep_head or k not in _ABOUT_THE_HEAD}
    loaded = PretrainedModel(kept, task, names, lora_rank, seed)
    drawn = weights.load(loaded.network, job.source, keep_head, seed)
    if any(name.startswith("head/") for name in drawn):
        loaded.began_with_new_head = True
        say(f"{model} has no trained head for {task}, so it starts with a new one.")
    return loaded


def _outputs(task: Task, asked_size: int) -> tuple[tuple[str, ...], bool]:
    """The names of the head's outputs, and whether that head is the checkpoint's."""
    spec, model, asked = task.spec, task.config.model, task.config.task.labels
    own, fits, usual = spec.label_names, task.keep_head, 2
    if task.name == "regression":  # here, unlike in the trainer, it may have several outputs
        usual, inherits = 1, spec.problem_type == "regression"
        fits = spec.has_head(task.head_class.suffix) and (inherits or asked_size == len(own))
    size = asked_size or (len(own) if fits else usual)
    if size == 1 and task.name in ("classification", "tagging"):
        raise UsageError(
            f"{task.name} needs two classes or more. For one logit, use the task multilabel."
        )

    conflict = None
    renamed = asked and list(map(str.casefold, asked)) != list(map(str.casefold, own))
    if spec.has_head(task.head_class.suffix) and size != len(own):
        conflict = f"{len(own)} labels, not {size}"
    elif fits and renamed and not are_unnamed(own):
        conflict = f"the labels {', '.join(own)}, in that order"
    if conflict and not model.ignore_mismatched_sizes:
        raise UsageError(
            f"{model.model} was trained with {conflict}. To start a new head, pass "
            "ignore_mismatched_sizes=True."
        )
    keep = fits and not conflict
    return asked or (own if keep else unnamed(size)), keep
