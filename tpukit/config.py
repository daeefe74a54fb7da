"""Everything that a user can set, as frozen dataclasses that are checked when they are built."""

import dataclasses
import difflib
import io
import math
import os
import re
from collections.abc import Mapping
from typing import Any, Literal

from tpukit import options as o
from tpukit.errors import UsageError
from tpukit.options import OptionGroup, option

TASKS = (
    *("classification", "regression", "multilabel", "tagging", "qa", "mlm"),
    *("embedding", "reranking"),
)
LOSSES = {"embedding": ("contrastive", "symmetric", "cosent"), "reranking": ("binary", "listwise")}
PRECISIONS = ("float32", "bfloat16", "float16")
BACKENDS = ("tensorflow", "jax")  # by preference
RECOMPUTE_POLICIES = ("none", "attention", "full")
USUAL_LENGTH = 512  # tokens, where neither a flag nor the data says how long an example is


def _device(value: Any) -> str:
    if not re.fullmatch(r"auto|tpu|gpu|cpu(:[1-9]\d{0,2})?", str(value)):
        raise ValueError("one of auto, tpu, gpu, cpu, cpu:N")
    return value


def _encoding(value: Any) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), o.text(value))
    except LookupError:
        raise ValueError("the name of an encoding, such as cp1252 or utf-16") from None
    return value


def _widths(value: Any) -> tuple[int, ...]:
    try:
        given = o.names([value] if isinstance(value, int) else value)
        return tuple(sorted(set(map(o.whole(1), given)), reverse=True))
    except ValueError:
        raise ValueError("a comma list of whole numbers, such as 768,256,64") from None


def _file_name(value: Any) -> str:
    if re.search(r"[/\\]", o.text(value)):
        raise ValueError("a name without slashes")
    return value


@dataclasses.dataclass(frozen=True)
class ModelOptions(OptionGroup):
    model: str | None = option(None, o.path, "A Hugging Face Hub id, a folder or a gs:// folder.")
    revision: str | None = option(None, o.text, "The Hub branch, tag or commit of --model.")
    tokenizer: str | None = option(None, o.path, "The tokenizer, where it is not the model's own.")
    from_scratch: bool = option(False, o.switch, "Start from random weights; download none.")
    config_overrides: tuple[str, ...] = option(
        (), o.pairs, "Changes to the model's config.json, as key=value,key=value."
    )
    ignore_mismatched_sizes: bool = option(
        False, o.switch, "Give a fine-tuned model a new head if its labels are not the data's."
    )
    lora_rank: int = option(
        0, o.whole(0, 1024), "Train adapters of this rank and the head, not the whole model."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_rank and self.from_scratch:
            raise UsageError("--lora_rank adapts pretrained weights; --from_scratch has none.")


@dataclasses.dataclass(frozen=True)
class TaskOptions(OptionGroup):
    task: str | None = option(
        None,
        o.choice(*TASKS),
        f"One of {', '.join(TASKS)}. Unset: classification, or to evaluate, the model's own.",
    )
    labels: tuple[str, ...] = option(
        (),
        o.names,
        "class names in id order. Unset: the model's, or else the data's, sorted.",
        ["classification", "multilabel", "tagging", "embedding"],
    )
    class_weights: tuple[str, ...] = option(
        (), o.names, "a weight for each class in id order, or `balanced`.", ["classification"]
    )
    doc_stride: int | None = option(
        None,
        o.whole(0),
        "read a long text in windows that share this many tokens. Unset: it is cut, but for "
        "tagging and qa, windows share a third, up to 128.",
        ["classification", "regression", "multilabel", "tagging", "qa"],
    )
    may_abstain: bool = option(
        False, o.switch, "allow no answer. On if tpukit trained the model to give none.", ["qa"]
    )
    max_answer_length: int | None = option(
        None, o.whole(1), "the most tokens in an answer. Unset: as in the training data.", ["qa"]
    )
    mlm_probability: float = option(
        0.15,
        o.number("between 0 and 1", lambda x: 0 < x < 1),
        "the share of tokens to predict.",
        ["mlm"],
    )
    line_by_line: bool = option(
        False, o.switch, "each line is an example. Otherwise text is cut into full blocks.", ["mlm"]
    )
    whole_word_mask: bool = option(False, o.switch, "mask all pieces of a word together.", ["mlm"])
    loss: str | None = option(
        None,
        o.choice(*LOSSES["embedding"], *LOSSES["reranking"]),
        "to embed, contrastive, symmetric or cosent; unset, by the data. To rerank, binary, or "
        "listwise.",
        list(LOSSES),
    )
    matryoshka_dims: tuple[int, ...] | None = option(
        None, _widths, "train the vector cut to each of these widths, as 768,256,64.", ["embedding"]
    )
    truncate_dim: int | None = option(
        None,
        o.whole(1),
        "score and write only this many of a vector's first numbers.",
        ["embedding"],
    )
    query_prompt: str | None = option(
        None, o.text, "the text to put before each query. Unset: the model's.", ["embedding"]
    )
    document_prompt: str | None = option(None, o.text, "the same for each document.", ["embedding"])
    prompt: str | None = option(
        None,
        o.text,
        "the same for any other text; or query, or document, for theirs.",
        ["embedding"],
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(map(o.label_name, self.labels))) < len(self.labels):
            raise UsageError(f"--labels names a class twice: {', '.join(self.labels)}.")


@dataclasses.dataclass(frozen=True)
class DataOptions(OptionGroup):
    train_files: str | None = option(
        None, o.paths, "Training data: files, globs, a comma list of them, or a prepared folder."
    )
    validation_files: str | None = option(
        None, o.paths, "Data that picks the best model and stops a run early, given the same way."
    )
    validation_split: float | None = option(
        None,
        o.number("a share between 0 and 1, such as 0.1", lambda x: 0 < x < 1),
        "The share of --train_files to hold out for that, by class and by --seed.",
    )
    test_files: str | None = option(
        None,
        o.paths,
        "Data to score the result on. With no validation data, it serves as that too.",
    )
    corpus_files: str | None = option(
        None, o.paths, "more documents to search, such as BEIR's corpus.jsonl.", ["embedding"]
    )
    text_columns: tuple[str, ...] = option(
        (), o.names, "One column of text or two, by name or 0-based number. Unset: recognised."
    )
    label_column: str | None = option(
        None, o.name, "The column of labels, by name or 0-based number. Unset: recognised."
    )
    feature_names: tuple[str, ...] = option(
        (), o.pairs, "What tokenized input calls its features, as input_ids=theirs,labels=theirs."
    )
    encoding: str | None = option(
        None, _encoding, "The encoding of text files, such as cp1252 or utf-16. Unset: UTF-8."
    )
    unlabelled: tuple[str, ...] = option(
        (), o.names, "The labels that mean no label, such as -1. Their rows are left out."
    )
    skip_bad_rows: bool = option(
        False, o.switch, "Leave out rows that cannot be used, and list them in a file."
    )
    max_seq_length: int | None = option(
        None,
        o.whole(4),
        "The most tokens in an example, a window or a block. Unset: the model's limit, but for "
        f"tagging, qa and mlm's blocks at most {USUAL_LENGTH}.",
    )
    max_eval_samples: int | None = option(
        None, o.whole(1), "Evaluate on this many examples, drawn evenly from the whole."
    )
    cache_dir: str | None = option(
        None, o.path, "Where tokenized records are kept. Unset: ~/.cache/tpukit."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.validation_files and self.validation_split:
            raise UsageError("Give --validation_files or --validation_split, not both.")


@dataclasses.dataclass(frozen=True)
class Maths(OptionGroup):
    batch_size: int = option(32, o.whole(1, 2**16), "Examples per update, over all replicas.")
    learning_rate: float = option(5e-5, o.not_negative, "AdamW's peak learning rate.")
    num_train_epochs: float = option(3.0, o.positive, "Passes over the training data.")
    max_steps: int | None = option(None, o.whole(1), "Updates to make, in place of epochs.")
    lr_scheduler_type: str = option(
        "linear",
        o.choice("linear", "cosine", "constant"),
        "The rate after warmup: linear, cosine or constant.",
    )
    warmup_steps: int = option(0, o.whole(0), "Updates over which the rate rises from 0.")
    warmup_ratio: float = option(0.0, o.fraction, "The same, as a share of all updates.")
    weight_decay: float = option(0.0, o.not_negative, "Decay, except on biases and LayerNorm.")
    adam_beta1: float = option(0.9, o.fraction, "AdamW's decay of the mean gradient.")
    adam_beta2: float = option(0.999, o.fraction, "AdamW's decay of the mean squared gradient.")
    adam_epsilon: float = option(1e-8, o.positive, "AdamW's epsilon, placed as in PyTorch.")
    max_grad_norm: float = option(1.0, o.not_negative, "Clip to this global norm; 0 turns it off.")
    seed: int = option(42, o.whole(0), "Seeds the split, data order, dropout and new weights.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warmup_steps and self.warmup_ratio:
            raise UsageError("Give --warmup_steps or --warmup_ratio, not both.")

    def steps_per_epoch(self, examples: int) -> int:
        return math.ceil(examples / self.batch_size)

    def total_steps(self, examples: int) -> int:
        return self.max_steps or math.ceil(self.num_train_epochs * self.steps_per_epoch(examples))


@dataclasses.dataclass(frozen=True)
class Mechanics(OptionGroup):
    backend: str = option(
        "auto",
        o.choice("auto", *BACKENDS),
        "tensorflow, jax, or auto: that of Keras, or else the first that can drive the device.",
    )
    device: str = option("auto", _device, "auto, tpu, gpu, cpu, or cpu:N for N logical replicas.")
    tpu: str | None = option(
        None,
        o.text,
        "A TPU pod: its name, or for TensorFlow its grpc://IP:8470,... One host needs none.",
    )
    precision: str = option(
        "auto", o.choice("auto", *PRECISIONS), "auto, float32, bfloat16 or float16."
    )
    micro_batch_size: int | Literal["auto"] = option(
        "auto", o.or_auto(o.whole(1)), "Rows that one replica computes in one pass."
    )
    recompute: str = option(
        "auto",
        o.choice("auto", *RECOMPUTE_POLICIES),
        "What the backward pass computes again to save memory: auto, none, attention or full.",
    )
    shard_optimizer: str = option(
        "auto",
        o.auto_switch,
        "JAX: deal the optimizer's state and gradient sums to the replicas. auto, true or false.",
    )
    packing: bool = option(
        True, o.switch, "Put several short examples in one row. A CPU also skips what stays empty."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tpu and self.device not in ("auto", "tpu"):
            raise UsageError(f"--tpu={self.tpu} contradicts --device={self.device}. Remove one.")


@dataclasses.dataclass(frozen=True)
class OutputOptions(OptionGroup):
    output_dir: str | None = option(None, o.path, "The folder for this run, on disk or gs://.")
    overwrite_output_dir: bool = option(
        False, o.switch, "Replace what --output_dir holds, unless it is this run, unfinished."
    )
    run_name: str = option("run", _file_name, "Names the file <run_name>_eval_res.json.")
    logging_steps: int = option(50, o.whole(1), "Updates between lines of metrics.jsonl.")
    eval_steps: int | None = option(
        None,
        o.whole(1),
        "Updates between evaluations. Unset: each epoch with validation or a best, else the end.",
    )
    save_steps: int | None = option(
        None, o.whole(1), "Updates between checkpoints. Unset: every ten minutes."
    )
    save_total_limit: int = option(2, o.whole(1), "Checkpoints to keep, beside the best one.")
    metric_for_best_model: str | None = option(
        None, o.text, "The metric that picks the best model. Unset: loss."
    )
    load_best_model_at_end: bool | None = option(
        None, o.switch, "Export the best model, not the last. Unset: on with a metric or patience."
    )
    early_stopping_patience: int | None = option(
        None, o.whole(1), "Stop after this many evaluations in a row without a new best."
    )

    @property
    def best_metric(self) -> str | None:
        """The metric by which evaluations are compared, or None if nothing asks for a best."""
        if self.metric_for_best_model:
            return self.metric_for_best_model.removeprefix("eval_")
        return "loss" if self.load_best_model_at_end or self.early_stopping_patience else None


@dataclasses.dataclass(frozen=True)
class PlanOptions(OptionGroup):
    accelerator: str | None = option(
        None, o.text, "The device to plan for: v3-8, v5e-8, a100-40, rtx2060x2, cpu, ..."
    )
    device_memory_gib: float | None = option(
        None, o.positive, "Usable memory of one replica, for a device that tpukit does not know."
    )
    num_examples: int | None = option(
        None, o.whole(1), "Size of the training set, for the time estimate."
    )
    json: bool = option(False, o.switch, "Print the plan as one JSON object.")


@dataclasses.dataclass(frozen=True)
class FileOptions(OptionGroup):
    input_files: str | None = option(None, o.paths, "The data to read, given like --train_files.")
    output_file: str | None = option(
        None, o.path, "A .csv, .parquet or .npy file, or else JSON Lines. Unset: stdout."
    )
    keep_columns: tuple[str, ...] = option(
        (), o.names, "Columns of the input to copy into each answer, such as an id."
    )
    top_k: int | None = option(
        None, o.whole(1), "List only this many of the likeliest classes, in order. Unset: all."
    )
    format: str = option("onnx", o.choice("onnx", "saved_model"), "onnx or saved_model.")
    num_negatives: int = option(3, o.whole(1, 1000), "The hard negatives to find for each pair.")
    margin: float = option(
        0.05, o.fraction, "A negative must score this share less than the query's positives."
    )
    vocab_size: int | None = option(
        None, o.whole(32, 2**20), "Tokens to learn, special ones included. Unset: the model's."
    )


@dataclasses.dataclass(frozen=True)
class Config:
    """All options of one command. `given` names those that the user set, to whatever value."""

    model: ModelOptions
    task: TaskOptions
    data: DataOptions
    maths: Maths
    mechanics: Mechanics
    output: OutputOptions
    plan: PlanOptions
    files: FileOptions
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    def __post_init__(self) -> None:
        classes, markers = (
            set(map(o.label_name, x)) for x in (self.task.labels, self.data.unlabelled)
        )
        if both := classes & markers:
            raise UsageError(
                f"--labels and --unlabelled both list {min(both)}. Remove it from one."
            )

    @classmethod
    def from_options(cls, **options: Any) -> "Config":
        if unknown := options.keys() - FIELDS.keys():
            raise UsageError(unknown_option(min(unknown)))
        groups: dict[str, Any] = {
            group: kind(**{name: options[name] for name in names_in(kind) if name in options})
            for group, kind in GROUPS.items()
        }
        return cls(**groups, given=frozenset(k for k, v in options.items() if v is not None))

    def check_for(self, task: str) -> None:
        """Refuses the flags that `task` would ignore."""
        for name, value in self.options().items():
            if not is_for(name, task) and value != FIELDS[name].default:
                tasks = ", ".join(FIELDS[name].metadata["tasks"])
                raise UsageError(f"--{name} is for {tasks}, and --task is {task}. Remove it.")
        if self.task.loss and self.task.loss not in LOSSES[task]:
            raise UsageError(f"--loss={self.task.loss} is not a loss of --task={task}.")

    def options(self) -> dict[str, Any]:
        """The value of every flag, by its name."""
        return {k: v for group in GROUPS for k, v in vars(getattr(self, group)).items()}

    def to_flags(self) -> list[str]:
        """The training flags that are set, in a form that gives this config again."""
        values = self.options()
        return [o.as_flag(n, values[n]) for n in TRAINING_OPTIONS if values[n] not in (None, ())]

    def require(self, name: str) -> Any:
        """The value of a flag that must be set."""
        value = self.options()[name]
        if value is None:
            raise UsageError(f"--{name} is required. {FIELDS[name].metadata['help']}")
        return value

    @property
    def cache_dir(self) -> str:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return self.data.cache_dir or os.path.join(home, "tpukit")


def is_for(flag: str, task: str) -> bool:
    """A flag that names no tasks is for all."""
    return task in (FIELDS[flag].metadata["tasks"] or [task])


def ignored_by_first_release(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of those of a run's `flags` that 0.1.0 noted, but made no use of."""
    task = flags.get("task", "")
    return {
        name: FIELDS[name].default
        for name in flags.keys() & FIELDS.keys()
        if not is_for(name, task) or (name == "doc_stride" and task not in ("tagging", "qa"))
    }


def names_in(*groups: Any) -> tuple[str, ...]:
    return tuple(field.name for group in groups for field in dataclasses.fields(group))


GROUPS: dict[str, Any] = {f.name: f.type for f in dataclasses.fields(Config) if f.name != "given"}
FIELDS = {field.name: field for kind in GROUPS.values() for field in dataclasses.fields(kind)}
TRAINING_OPTIONS = names_in(ModelOptions, TaskOptions, DataOptions, Maths, Mechanics, OutputOptions)

_WHOLE_BATCH = "--batch_size, the examples per update over all devices; tpukit splits it to fit"
_TRAINER_FLAGS = {
    "bf16": "--precision=bfloat16, or nothing: it is the default where the device has it",
    "do_eval": "--validation_split or --validation_files, or run `tpukit evaluate`",
    "do_predict": "`tpukit predict`",
    "do_train": "`tpukit train`, with no flag",
    "eval_strategy": "--eval_steps",
    "evaluation_strategy": "--eval_steps",
    "fp16": "--precision=float16",
    "gradient_accumulation_steps": _WHOLE_BATCH,
    "gradient_checkpointing": "--recompute=full, or nothing: it is used when it is needed",
    "group_by_length": "nothing: packing removes the padding",
    "max_length": "--max_seq_length",
    "model_name_or_path": "--model",
    "model_revision": "--revision",
    "pad_to_max_length": "nothing: packing removes the padding",
    "per_device_eval_batch_size": "--micro_batch_size, or nothing",
    "per_device_train_batch_size": _WHOLE_BATCH,
    "resume_from_checkpoint": "the same command again: it resumes from --output_dir",
    "save_strategy": "--save_steps",
    "tokenizer_name": "--tokenizer",
    "tpu_name": "--tpu",
    "train_file": "--train_files",
    "use_cpu": "--device=cpu",
    "validation_file": "--validation_files",
    "validation_split_percentage": "--validation_split, as a share such as 0.05",
}


def unknown_option(name: str) -> str:
    """The message for an option that does not exist, with what to write instead."""
    if name in _TRAINER_FLAGS:
        return f"--{name} is a flag of Hugging Face's Trainer. Here, use {_TRAINER_FLAGS[name]}."
    nearest = difflib.get_close_matches(name, FIELDS, n=1)
    return f"There is no flag --{name}." + (f" Did you mean --{nearest[0]}?" if nearest else "")
