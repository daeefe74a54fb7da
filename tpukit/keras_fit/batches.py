"""The dataset that `tpukit.dataset` returns, which suits itself to the model that reads it."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tpukit.errors import UsageError
from tpukit.keras_fit import calls, class_names
from tpukit.keras_fit.sources import Source

_ORDERS = 4096
_AHEAD = 4
_plain = tf.autograph.experimental.do_not_convert  # converting would only slow the start


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The arguments of `tpukit.dataset`."""

    source: Source
    batch_size: int
    seed: int
    labels: tuple[str, ...]
    shuffle: bool = False
    repeat: bool = False
    skip: int = 0
    drop_remainder: bool = False

    @property
    def classes(self) -> tuple[str, ...]:
        survey = self.source.survey
        return (self.labels or survey.classes()) if survey else ()

    def ids(self, classes: Sequence[str]) -> list[int] | None:
        """For each label that a record can hold, its place in `classes`."""
        if not (survey := self.source.survey):
            return None
        matched = survey.match(classes, listed=bool(self.labels))
        return survey.lookup_table(classes, "List every class in labels.", matched)

    def suited_to(self, model: Any, method: str) -> "Recipe":
        """The same input as `model`'s `fit`, `evaluate` or `predict` needs it."""
        self.check_task(model, method)
        recipe = self
        if method != "fit":
            recipe = Recipe(self.source.for_scoring(), self.batch_size, self.seed, self.labels)
        if method == "predict":
            recipe.check_order_is_known()
        elif (classes := recipe.classes_for(model, method)) != recipe.classes:
            recipe = dataclasses.replace(recipe, labels=classes)
        return recipe

    def classes_for(self, model: Any, method: str) -> tuple[str, ...]:
        """The classes in `model`'s order. Raises if that is unknown, or is not the order given."""
        if not self.source.survey:
            return ()
        given = bool(self.labels or self.source.survey.declared)
        classes = class_names.agree(model, self.classes, given, trains=method == "fit")
        if self.ids(classes) != self.ids(self.classes) and self.labels:
            raise class_names.mismatch(classes, self.classes)
        return classes

    def check_task(self, model: Any, method: str) -> None:
        """Scores from 1 to 5 that were taken for classes would train a regression on their ids."""
        assumed = self.source.assumed_task
        own = model.task if calls.is_a(model, "PretrainedModel") else assumed
        if assumed and own != assumed and method != "predict":
            raise UsageError(
                f"The model is for {own}, and {self.source.name} was read for {assumed}. "
                f"Say which is meant: tpukit.dataset(..., task={own!r})."
            )

    def check_order_is_known(self) -> None:
        if misfit := self.source.misfit:
            raise UsageError(
                f"Answers for {self.source.name} would not line up with its input: {misfit}. "
                "Give predict the tokenized texts, or use tpukit.predict on the original files."
            )

    def build(self) -> tf.data.Dataset:
        source, within = self.source, self.skip * self.batch_size
        if self.repeat:
            # Whole epochs need not be read to be skipped.
            first, within = divmod(within, source.examples) if source.examples else (0, within)
            epoch = source.shuffled if self.shuffle else lambda _: source.stored
            records = tf.data.Dataset.counter(first).flat_map(_plain(epoch)).skip(within)
        elif self.shuffle:
            orders = tf.data.Dataset.range(_ORDERS).shuffle(_ORDERS, self.seed)  # new each time
            records = orders.take(1).flat_map(_plain(source.shuffled))
        else:
            records = source.in_order()
        if source.examples and not self.repeat:
            records = records.apply(tf.data.experimental.assert_cardinality(source.examples))

        self.ids(self.classes)  # which refuses a label that they lack
        parse = _plain(source.parser(self.classes, listed=bool(self.labels)))
        batches = records.batch(self.batch_size, self.drop_remainder).enumerate(self.skip)
        parsed = batches.map(parse, _AHEAD, deterministic=True)
        options = tf.data.Options()
        options.autotune.enabled = False  # the tuner can take a minute to stop, after each epoch
        sharding = options.experimental_distribute  # by batch, as hosts may outnumber the files
        sharding.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
        return parsed.prefetch(_AHEAD).with_options(options)


class Batches(tf.data.Dataset):
    """Its recipe's batches, except to a Keras model that was given it: that reads `suited_to`.

    Keras has no hook that tells a dataset who reads it, and without that `predict` would answer in
    a shuffled order. All of tf.data reaches a dataset through `_variant_tensor` and `element_spec`,
    so those ask `calls`. What `map` or `take` make of this is an ordinary dataset.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self._own = recipe, recipe.build()
        self._variants: dict[Recipe, Batches] = {}  # kept, since each counts its epochs
        super().__init__(self._own._variant_tensor)

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes, in id order."""
        return self.recipe.classes

    def suited_to(self, model: Any, method: str) -> "Batches":
        recipe = self.recipe.suited_to(model, method)
        if recipe != self.recipe and recipe not in self._variants:
            self._variants[recipe] = Batches(recipe)
        return self._variants.get(recipe, self)

    def check_derived(self, model: Any, method: str) -> None:
        """A dataset that was made from this one cannot be made again to suit `model`."""
        recipe, examples = self.recipe, self.recipe.source.examples
        recipe.check_task(model, method)
        drops = recipe.drop_remainder and (examples is None or examples % recipe.batch_size)
        faults = {
            "shuffle=False": recipe.shuffle and method == "predict",
            "repeat=False": recipe.repeat,
            "drop_remainder=False": drops and not recipe.repeat,
        }
        if method != "fit" and (remedies := [remedy for remedy, found in faults.items() if found]):
            raise UsageError(
                f"{method} must take each example once and in order, and this dataset was made "
                f"from a tpukit.dataset for training. Give that {' and '.join(remedies)}."
            )
        if method == "predict":
            recipe.check_order_is_known()
        elif len(self.classes) <= len(model.labels):  # or a `map` has merged some, under its ids
            classes = recipe.classes_for(model, method)
            if recipe.ids(classes) != recipe.ids(self.classes):
                raise class_names.mismatch(classes, self.classes)

    @property
    def element_spec(self) -> Any:
        return self._read.element_spec

    @property
    def _variant_tensor(self) -> tf.Tensor:
        return self._read._variant_tensor

    @property
    def _read(self) -> tf.data.Dataset:
        reader = calls.reader_of(self)
        return (self.suited_to(*reader) if reader else self)._own

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._own]


def lineage(data: Any) -> Iterator[tf.data.Dataset]:
    """A dataset and those that it was made from, as far back as `Batches`. Other data has none."""
    pending = [getattr(data, "_original_dataset", data)]  # that of a distributed one
    while pending:
        if isinstance(dataset := pending.pop(), tf.data.Dataset):
            yield dataset
            pending += () if isinstance(dataset, Batches) else dataset._inputs()
