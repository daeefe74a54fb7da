"""What a task must say. Packing, accumulation, planning, resuming and export need nothing more.

Every task has one form: an example is token ids, some of its positions are scored, and each scored
position has a label. TensorFlow is imported only by the methods that need it, so that `prepare`
and `plan` run without.
"""

from __future__ import annotations

import abc
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tpukit.config import USUAL_LENGTH, Config
from tpukit.data import labels as labelling
from tpukit.data.chunk import Chunk, Fault
from tpukit.data.labels import LabelSurvey
from tpukit.data.manifest import Manifest, Records, unsuitable
from tpukit.data.shards import Examples
from tpukit.data.tokenizing import Tokenizing, Tokens
from tpukit.errors import UsageError
from tpukit.models.architecture import Architecture
from tpukit.models.heads import Head
from tpukit.models.heads.sequence import SequenceHead
from tpukit.models.ops import Tensor, Tensors
from tpukit.models.spec import ModelSpec
from tpukit.options import label_name
from tpukit.planner.workload import Workload
from tpukit.tasks.remembered import AS_WRITTEN

if TYPE_CHECKING:
    import tensorflow as tf
    from typing_extensions import Self

    from tpukit.data.packing import Batch
    from tpukit.data.pipeline import Features, Targets

Record = Mapping[str, Any]
Scored = Iterable[tuple[Record, np.ndarray]]
"""Each record in order, with what `Task.output` made of the logits at its scored positions."""


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """A task never changes. What it learns from the data, it learns by returning another.

    Attributes:
        keep_head: Whether training starts from the checkpoint's own head.
        predicting: Whether answers are wanted, and not scores.
        studied: What `study` found, in this run or in the one that it resumes.
    """

    head_class: ClassVar[type[Head]]
    metric_names: ClassVar[tuple[str, ...]]  # beside the loss
    label_form: ClassVar[str] = "class"  # what a reader takes a label to be
    needs_labels: ClassVar[bool] = True
    needs_order: ClassVar[bool] = False  # whether one input's records must be read together
    kinds = dict.fromkeys(
        ("input_ids", "token_type_ids", "lengths", "positions", "labels"), "int64"
    )

    config: Config
    tokenizing: Tokenizing
    keep_head: bool
    predicting: bool = False
    studied: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, config: Config, tokenizing: Tokenizing, predicting: bool = False) -> Self:
        config.check_for(cls.head_class.task)
        keep_head = cls.head_class.is_in(tokenizing.spec) and not config.model.from_scratch
        return cls(config, tokenizing, keep_head, predicting)

    @property
    def name(self) -> str:
        return self.head_class.task

    @property
    def spec(self) -> ModelSpec:
        return self.tokenizing.spec

    # Encoding.

    @property
    def chooses_length(self) -> bool:
        """Whether it cuts any text into examples of a length of its own, and loses nothing."""
        return False

    @property
    def reads_whole(self) -> bool:
        """Whether a text past the limit is still read to its end."""
        return self.chooses_length

    @property
    def window_length(self) -> int:
        """Its own length, or else the limit. Unasked, its own does not grow with the model's."""
        limit = self.tokenizing.max_length
        is_free = self.chooses_length and not self.config.data.max_seq_length
        return min(limit, USUAL_LENGTH) if is_free else limit

    @property
    def settings(self) -> dict[str, Any]:
        """All but the input on which the records depend."""
        is_own = self.window_length < self.tokenizing.max_length
        return {
            "task": self.name,
            "tokenizer": self.tokenizing.fingerprint,
            "max_seq_length": self.tokenizing.max_length,
            "unlabelled": sorted(map(label_name, self.config.data.unlabelled)),
            **({"window_length": self.window_length} if is_own else {}),
        }

    def faults(self, chunk: Chunk) -> Iterable[Fault]:
        """What is wrong with examples of `chunk`. Those that are left out never reach `encode`."""
        is_corpus = not self.needs_labels
        if chunk.tokens or (is_corpus and not self.config.task.line_by_line):
            return self.tokenizing.faults(chunk)
        return [
            Fault(at, f"{name!r} is empty", "blank" if is_corpus else "empty")
            for name, column in zip(chunk.columns.text, chunk.texts, strict=True)
            for at, text in enumerate(column)
            if not text or (isinstance(text, str) and text.isspace())
        ]

    def check_prepared(self, folder: str, manifest: Manifest) -> None:
        """Refuses records that hold other rows than this job would have kept."""
        markers = set(map(label_name, self.config.data.unlabelled))
        if manifest.labels is None:
            kept = markers - set(manifest.settings.get("unlabelled", ()))
        else:
            kept = markers & set(manifest.labels.written)
        if kept:
            raise unsuitable(folder, f"was prepared without --unlabelled={min(kept)}")

    def survey(self, chunks: Iterable[Chunk]) -> LabelSurvey | None:
        """A first pass over labelled input, for the classes that `encode` is to number."""
        return None

    def tokenized(
        self, chunks: Iterable[Chunk], counts: Counter[str]
    ) -> Iterator[tuple[Chunk, Tokens]]:
        return self.tokenizing.encode_all(chunks, counts)

    @abc.abstractmethod
    def encode(
        self, chunks: Iterable[Chunk], labels: LabelSurvey | None, counts: Counter[str]
    ) -> Iterator[Examples]:
        """The features of `kinds` for each example. It adds to `counts` what a run should know."""

    # The model.

    def settled(self, train: Manifest | None) -> Self:
        """With whatever depends on the training data fixed, or without any, on the checkpoint."""
        return self

    def study(self, train: Records) -> dict[str, Any]:
        """What the model depends on in the training records. A run keeps it, as `studied`."""
        return {}

    def having_studied(self, studied: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, studied=studied)

    def check_flags(self) -> None:
        """Refuses to throw away a fine-tuned head, unasked."""
        model = self.config.model
        asked = model.ignore_mismatched_sizes or model.from_scratch
        head = self.head_class
        is_tuned = issubclass(head, SequenceHead) and self.spec.has_head(head.suffix)
        if is_tuned and not (self.keep_head or asked):
            raise UsageError(
                f"The model was trained for {self.spec.problem_type.replace('_', ' ')}, and --task "
                f"is {self.name}. To train a new head, add --ignore_mismatched_sizes."
            )

    @property
    def head(self) -> Head:
        return self.head_class(self.spec)

    @property
    def architecture(self) -> Architecture:
        return Architecture(self.head, self.config.model.lora_rank)

    def describe(self) -> str:
        return self.name

    def head_config(self) -> dict[str, Any]:
        """What config.json must say about the head."""
        return self.head.config()

    def workload(self, lengths: Mapping[int, int], positions: Mapping[int, int]) -> Workload:
        if self.head_class.reads == "all":
            return Workload(lengths, 1.0, max(lengths))
        if not positions:
            return Workload(lengths)
        scored, tokens = (sum(k * n for k, n in each.items()) for each in (positions, lengths))
        return Workload(lengths, scored / tokens, max(1, *positions))

    def full_workload(self) -> Workload:
        """The most that the data could ask for."""
        length = self.window_length
        return self.workload({length: 1}, {length: 1} if self.head_class.reads == "some" else {})

    # In the pipeline and the step.

    @abc.abstractmethod
    def targets(self, manifest: Manifest) -> Targets:
        """What tf.data is to make of these records: their scored positions and labels."""

    def training_targets(self, manifest: Manifest) -> Targets:
        return self.targets(manifest)

    def output(self, logits: Tensor, rows: Tensors) -> Tensor:
        """What of each slot goes back to the host."""
        return logits

    # On the host.

    def scored_by(
        self, score: Callable[[Iterable[Record]], Scored], records: Iterable[Record]
    ) -> Scored:
        """`records` as scored by a function that takes each to be a single text."""
        return score(records)

    @abc.abstractmethod
    def metrics(self, scored: Scored, manifest: Manifest) -> dict[str, Any]:
        """`examples` and the task's metrics. It must read `scored` to the end.

        If the labels differ and the answers do not, `sole_answer` says what that answer is.
        """

    def from_loss(self, loss: float) -> dict[str, float]:
        """The metrics that follow from the mean loss."""
        return {}

    @abc.abstractmethod
    def decode(self, scored: Scored) -> Iterator[dict[str, Any]]:
        """One answer for each input."""


@dataclasses.dataclass(frozen=True)
class TaskWithClasses(Task):
    """A task whose outputs have names, which come from the flags, the checkpoint or the data."""

    classes: tuple[str, ...] = ()

    @property
    def head(self) -> Head:
        return self.head_class(self.spec, self.classes)

    @property
    def named(self) -> tuple[str, ...]:
        """The classes that are known without reading the data."""
        own = self.spec.label_names if self.keep_head else ()
        return tuple(map(label_name, self.classes or self.config.task.labels or own))

    @property
    def settings(self) -> dict[str, Any]:
        return {**super().settings, "odd_classes": sorted(filter(labelling.is_missing, self.named))}

    def faults(self, chunk: Chunk) -> Iterable[Fault]:
        return [*super().faults(chunk), *missing_labels(chunk, self.named)]

    def surveyed(self, found: LabelSurvey) -> LabelSurvey:
        """Asks about doubtful labels before any time is spent on tokenizing."""
        found.refuse_doubts(self.named)
        return found

    def check_prepared(self, folder: str, manifest: Manifest) -> None:
        super().check_prepared(folder, manifest)
        lost = set(manifest.settings.get("unlabelled", ())) & set(self.named)
        if lost and manifest.counts.get("unlabelled"):
            reason = f"was prepared with the label {min(lost)} left out, as unlabelled"
            raise unsuitable(folder, reason)

    def settled(self, train: Manifest | None) -> Self:
        found = train.labels if train else None
        keep_head, classes = self._head_for(found)
        task = dataclasses.replace(self, keep_head=keep_head, classes=classes)
        if train:
            task.lookup_table(train)
        if found and found.names and self.label_form != "set":
            is_named = self.config.task.labels or keep_head
            if len(classes if is_named else found.names) < 2:
                raise UsageError(
                    f"{found.places[0]}: every example has the label {found.written[0]!r}. "
                    "Check --label_column, or list others in --labels."
                )
        return task

    def _head_for(self, found: LabelSurvey | None) -> tuple[bool, tuple[str, ...]]:
        """Whether the checkpoint's head stays, and the classes."""
        asked, own, keep = self.config.task.labels, self.spec.label_names, self.keep_head
        may_drop = self.config.model.ignore_mismatched_sizes
        same = [name.casefold() for name in asked] == [name.casefold() for name in own]
        if keep:
            is_placeholder = labelling.are_unnamed(own)
            if asked and not same and not (is_placeholder and len(asked) == len(own)):
                if not may_drop:
                    raise UsageError(
                        f"--labels are {labelling.describe(asked)}, but the model was trained with "
                        f"{labelling.describe(own)}. "
                        "Drop --labels, or `train` a new head with --ignore_mismatched_sizes."
                    )
                keep = False
            elif found and not asked and may_drop:
                keep = set(self.match(found, own)) == set(range(len(own)))
            if is_placeholder and found and not asked and len(found.declared) == len(own):
                asked = () if set(found.declared) == set(own) else tuple(found.declared)
        if keep:
            return True, own if not asked or same else asked
        return False, asked or (found.classes() if found else ("0", "1"))

    def match(self, found: LabelSurvey, classes: Sequence[str] = ()) -> list[int | None]:
        """The index among `classes`, by default the model's, of each label that was `found`."""
        classes, notes = classes or self.classes, self.spec.config.get("tpukit")
        # 0.1.0 dropped leading zeros, and knew a ClassLabel by its numbers alone.
        is_old = bool(self.keep_head and notes and not notes.get(AS_WRITTEN))
        if is_old and labelling.are_unnamed(classes):
            found = dataclasses.replace(found, declared=[])
        return found.match(classes, listed=is_old or bool(self.config.task.labels))

    def lookup_table(self, manifest: Manifest) -> np.ndarray:
        """The model's class for each id that these records hold."""
        found = manifest.labels
        if found is None:
            return np.zeros(1, np.int32)
        remedy = "Correct it, or list every class in --labels."
        if self.keep_head and not self.config.task.labels:
            remedy = "Correct it, or `train` a new head with --ignore_mismatched_sizes."
        return np.array(found.lookup_table(self.classes, remedy, self.match(found)), np.int32)

    def describe(self) -> str:
        return f"{self.name}, with the classes {labelling.describe(self.classes)}"


def missing_labels(chunk: Chunk, classes: Sequence[str]) -> list[Fault]:
    rows = [row if isinstance(row, tuple) else (row,) for row in chunk.labels or ()]
    names = {label: label_name(label) for label in set().union(*rows)}
    missing = {x for x, name in names.items() if labelling.is_missing(name) and name not in classes}
    return [
        Fault(at, _no_label(names[label]))
        for at, row in enumerate(rows if missing else ())
        for label in missing.intersection(row)
    ]


def _no_label(name: str) -> str:
    if not name:
        return "the label is missing"
    return f"the label is {name!r}, which means a missing value unless --labels lists it"


def first_tokens(features: Features, labels: tf.Tensor) -> Batch:
    """A batch in which the first token of each example is scored."""
    import tensorflow as tf

    from tpukit.data.packing import Batch

    ids = features["input_ids"]
    positions = tf.RaggedTensor.from_tensor(tf.zeros([ids.nrows(), 1], tf.int64))
    return Batch(ids, features["token_type_ids"], positions, labels)


def f1_score(right: int, true: int, guessed: int) -> float:
    return 2 * right / max(true + guessed, 1)
