"""The serialized records behind `tpukit.dataset`."""

import abc
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tpukit.data.labels import LabelSurvey

Parse = Callable[[tf.Tensor, tf.Tensor], Any]
"""Makes a model's input of a batch's number and its records."""


class Source(abc.ABC):
    """Attributes:
    stored: The records as they lie.
    survey: The labels, where they are classes that have names.
    assumed_task: The task that the records were made for, if nobody named it.
    """

    name: str
    stored: tf.data.Dataset
    examples: int | None = None
    survey: LabelSurvey | None = None
    assumed_task: str | None = None

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Identifies the records, wherever they are kept."""

    @abc.abstractmethod
    def shuffled(self, epoch: tf.Tensor) -> tf.data.Dataset: ...

    def in_order(self) -> tf.data.Dataset:
        """The records in the input's order or, if that is lost, as they are stored."""
        return self.stored

    @property
    def misfit(self) -> str | None:
        """Why those are not the input's rows one for one, if they are not."""
        return None

    def for_scoring(self) -> "Source":
        """What `evaluate` and `predict` read in its place."""
        return self

    @abc.abstractmethod
    def parser(self, classes: tuple[str, ...], listed: bool) -> Parse:
        """A label is its place in `classes`, which the user or the model may have `listed`."""


def on_pod() -> bool:
    """Whether remote workers read the records, which must then be in a bucket."""
    return any("/job:localhost" not in tpu.name for tpu in tf.config.list_logical_devices("TPU"))
