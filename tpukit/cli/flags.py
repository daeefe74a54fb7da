"""Which flags each command has, and parsing them with absl."""

import dataclasses
import os
import textwrap
from collections.abc import Iterable, Iterator

from absl import flags

from tpukit import config as c
from tpukit import flagfile, options
from tpukit.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Command:
    """A command shows its own `flags`, and also accepts those of a training flagfile."""

    summary: str
    flags: tuple[str, ...]


_MODEL = ("model", "revision", "tokenizer")
_READING = ("text_columns", "feature_names", "encoding", "skip_bad_rows", "max_seq_length")
_PROMPTS = ("query_prompt", "document_prompt", "prompt")
_RUNNING = (
    *("task", "doc_stride", "may_abstain", "max_answer_length", "truncate_dim", *_PROMPTS),
    *("cache_dir", "backend", "device", "tpu", "precision", "micro_batch_size", "packing"),
)
COMMANDS = {
    "train": Command("Fine-tune a model, or resume doing so.", c.TRAINING_OPTIONS),
    "evaluate": Command(
        "Score a trained model on labelled data.",
        (
            *_MODEL,
            *("test_files", "label_column", "labels", "unlabelled", "max_eval_samples", *_READING),
            *("corpus_files", "loss", *_RUNNING, "output_dir", "run_name"),
        ),
    ),
    "predict": Command(
        "Write a trained model's answers as JSON Lines, CSV or Parquet.",
        (*_MODEL, "input_files", "output_file", "keep_columns", "top_k", *_READING, *_RUNNING),
    ),
    "export": Command(
        "Write a trained model as ONNX or a SavedModel, and check the result.",
        (*_MODEL, "task", "format", "output_dir", "overwrite_output_dir"),
    ),
    "mine": Command(
        "Find hard negatives for pairs of a query and its answer, with an embedding model.",
        (
            *(*_MODEL, "input_files", "corpus_files", "num_negatives", "margin", "output_file"),
            *("text_columns", "encoding", "skip_bad_rows", "max_seq_length", "query_prompt"),
            *("document_prompt", "cache_dir", "backend", "device", "precision", "micro_batch_size"),
        ),
    ),
    "plan": Command(
        "Say whether a job fits a device, and how it would be run.",
        (
            *(*_MODEL, "config_overrides", "lora_rank", *c.names_in(c.PlanOptions)),
            *("task", "doc_stride", "line_by_line", "mlm_probability", "loss", "matryoshka_dims"),
            *("train_files", "unlabelled", *_READING),
            *("batch_size", "num_train_epochs", "max_steps"),
            *(
                "backend",
                "precision",
                "micro_batch_size",
                "recompute",
                "shard_optimizer",
                "packing",
            ),
        ),
    ),
    "prepare": Command(
        "Tokenize data of any size into shuffled TFRecord shards.",
        (
            *(*_MODEL, "task", "labels", "unlabelled", "doc_stride", "line_by_line"),
            *("loss", *_PROMPTS),
            *("input_files", "label_column", *_READING, "output_dir", "overwrite_output_dir"),
        ),
    ),
    "tokenizer": Command(
        "Learn a vocabulary of the model's own kind from text of any size.",
        (
            *("model", "revision", "input_files", "text_columns", "encoding", "vocab_size", "seed"),
            *("output_dir", "overwrite_output_dir"),
        ),
    ),
    "doctor": Command(
        "Check that this machine can train, and say how to fix it if not.",
        (
            *("backend", "device", "tpu", "model"),
            *("train_files", "validation_files", "test_files", "output_dir"),
        ),
    ),
}


def parse(command: str, argv: list[str]) -> c.Config:
    """Reads the flags that follow `command`. `--flagfile` works, and later flags win."""
    values = flags.FlagValues()
    for name in {*c.TRAINING_OPTIONS, *COMMANDS[command].flags}:
        define = flags.DEFINE_bool if _is_switch(name) else flags.DEFINE_string
        define(name, None, c.FIELDS[name].metadata["help"], flag_values=values)
    try:
        _, *extra = values([command, *_expanded(argv)])
    except flags.UnrecognizedFlagError as error:
        raise UsageError(_not_accepted(error.flagname, command)) from None
    except flags.Error as error:
        raise UsageError(f"Cannot read the flags: {error}") from None
    if extra:
        raise UsageError(f"{extra[0]!r} is not a flag. Write each as --name=value.")
    # An empty value unsets a flag that a flagfile has set.
    given = {name: value for name, value in values.flag_values_dict().items() if value != ""}
    return c.Config.from_options(**given)


def describe(name: str) -> tuple[str, str]:
    """A flag as it is written, with its default, and its help."""
    field = c.FIELDS[name]
    if _is_switch(name):
        written = f"--{name}" if field.default is False else f"--[no]{name}"
    else:
        written = f"--{name}={'...' if field.default in (None, ()) else field.default}"
    return written, field.metadata["help"]


def help_text(command: str | None = None) -> str:
    if command is None:
        heading = "Usage: tpukit COMMAND --flag=value ...   (tpukit COMMAND --help lists its flags)"
        rows = [(name, entry.summary) for name, entry in COMMANDS.items()]
    else:
        heading = f"tpukit {command}: {COMMANDS[command].summary}"
        rows = [describe(name) for name in COMMANDS[command].flags]
        rows.append(("--flagfile=...", "Read flags from a file, one a line. Later flags win."))
    width = max(len(term) for term, _ in rows) + 4
    lines = [
        textwrap.fill(
            text, 100, initial_indent=f"  {term}".ljust(width), subsequent_indent=" " * width
        )
        for term, text in rows
    ]
    return "\n".join([heading, "", *lines])


def _is_switch(name: str) -> bool:
    return c.FIELDS[name].metadata["read"] is options.switch


def _expanded(arguments: Iterable[str], within: tuple[str, ...] = ()) -> Iterator[str]:
    """The arguments, with the flags of each flagfile in its place."""
    rest = iter(arguments)
    for argument in rest:
        name, has_value, path = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument
        elif path := os.path.expanduser(path if has_value else next(rest, "")):
            if path in within:
                raise UsageError(f"The flagfile {path} includes itself.")
            yield from _expanded(flagfile.parse(_read(path), path), (*within, path))


def _read(path: str) -> str:
    from tpukit import storage

    try:
        return storage.read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"The flagfile {path} is not UTF-8 text. Save it as UTF-8.") from None


def _not_accepted(name: str, command: str) -> str:
    owners = [f"`tpukit {other}`" for other, entry in COMMANDS.items() if name in entry.flags]
    if owners:
        return f"--{name} is a flag of {' and '.join(owners)}, not of `tpukit {command}`."
    if " " in name:
        return f"Cannot read '--{name}'. Write each flag as --name=value."
    return c.unknown_option(name)
