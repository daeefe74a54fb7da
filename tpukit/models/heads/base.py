"""What a head must say. Nothing here or in a head's file imports a framework."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, Literal

from tpukit.models import kernels, layers, ops, shapes
from tpukit.models.heads.batch_losses import BatchLoss
from tpukit.models.heads.scale import TargetScale
from tpukit.models.mode import Mode
from tpukit.models.ops import Tensor, Tensors
from tpukit.models.spec import ModelSpec


@dataclasses.dataclass(frozen=True)
class Head(abc.ABC):
    task: ClassVar[str]
    reads: ClassVar[Literal["first", "some", "all"]]  # of an example's tokens
    suffix: ClassVar[str]  # ends the name of transformers' class
    problem_type: ClassVar[str | None] = None  # transformers', where one class has several losses
    peft_task: ClassVar[str | None] = None
    last_layer: ClassVar[str | None] = None  # tied to one set of labels, so a new head has its own
    takes_labels: ClassVar[bool] = True  # whether the user says what its outputs are
    output_name: ClassVar[str] = "logits"  # in an exported graph
    scores_words: ClassVar[bool] = False  # whether it multiplies by the word embeddings

    spec: ModelSpec
    labels: tuple[str, ...] = ()

    @classmethod
    def sized(cls, spec: ModelSpec, outputs: int) -> "Head":
        return cls(spec, unnamed(outputs)) if cls.takes_labels else cls(spec)

    @classmethod
    def is_in(cls, spec: ModelSpec) -> bool:
        """Whether the checkpoint's own head can serve as this one."""
        return spec.has_head(cls.suffix) and cls.problem_type in (None, spec.problem_type)

    @property
    def outputs(self) -> int:
        """The logits at each scored position."""
        return len(self.labels)

    @property
    def scale(self) -> TargetScale:
        return TargetScale()

    @property
    def pools(self) -> bool:
        """Whether a slot is made of all the tokens of its example, by `pooled`."""
        return False

    @property
    def batch_loss(self) -> BatchLoss | None:
        """What it is trained by in place of `loss`, if that compares the texts of a batch."""
        return None

    def config(self) -> dict[str, Any]:
        """What config.json must say about it."""
        named = {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {name: index for index, name in enumerate(self.labels)},
        }
        return {
            "architectures": [self.spec.family.architecture + self.suffix],
            "problem_type": self.problem_type,
            **(named if self.labels else {}),
        }

    @abc.abstractmethod
    def layers(self) -> shapes.Layers: ...

    @functools.cached_property
    def weights_for_slot(self) -> int:
        """How many weights each slot is multiplied by."""
        own = shapes.size(each["kernel"] for each in self.layers().values() if "kernel" in each)
        return own + self.scores_words * self.spec.embedding_size * self.outputs

    def pooled(self, states: Tensor, rows: Tensors) -> Tensor:
        """The hidden states of the slots, from those of all the tokens: by default, the mean."""
        own = ops.cast(members(rows), "float32")
        shares = own / ops.maximum(ops.sum(own, -1, keepdims=True), 1.0)
        return ops.matmul(ops.cast(shares, states.dtype), states)

    @abc.abstractmethod
    def logits(self, own: Any, embeddings: Any, x: Tensor, mode: Mode) -> Tensor:
        """Turns the hidden states of the slots into float32. `own` has `layers` as attributes."""

    @abc.abstractmethod
    def loss(self, logits: Tensor, rows: Tensors) -> tuple[Tensor, Any]:
        """The loss of each slot, and its weight in the mean. Empty slots are masked elsewhere."""

    def emphasis(self, rows: Tensors) -> Any:
        """A further weight for each slot, in training only."""
        return 1.0

    def keras_loss(self, losses: Any) -> Any:
        """For those in `HEADS`: the same loss over padded batches, from `keras.losses`."""
        raise NotImplementedError

    def _transform_layers(self) -> shapes.Layers:
        spec = self.spec
        return {
            "transform": shapes.linear(
                spec.hidden_size, spec.embedding_size, 0, spec.transform_bias
            ),
            "norm": shapes.norm(spec.embedding_size, spec.norm_bias),
        }

    def _transformed(self, own: Any, x: Tensor, mode: Mode) -> Tensor:
        x, name = layers.linear(own.transform, x, mode), self.spec.transform_activation
        x = mode.apply(kernels.activate, x, layers.bias(own.transform), name=name)
        return layers.norm(own.norm, x, mode, self.spec.norm_epsilon, ops.dtype(x))

    def _dropout(self, x: Tensor, site: int, rate: float, mode: Mode) -> Tensor:
        lines, columns = mode.lines(x), mode.columns(part=self.spec.layers + 1)[site]
        return kernels.dropout(
            kernels.wide(x), None if lines is None else lines[:, 0], columns, rate
        )


def members(rows: Tensors) -> Tensor:
    """[rows, slots, places]: whether a token is of a slot's example."""
    return ops.equal(rows["slot_examples"][:, :, None], rows["example_ids"][:, None, :])


def unnamed(outputs: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(outputs))


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return -ops.sum(ops.log_softmax(logits) * ops.one_hot(labels, logits.shape[-1]), axis=-1)
