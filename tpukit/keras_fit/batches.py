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


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The arguments of `tpukit.dataset`."""

    source: Source
    batch_size: int
    shuffle: bool
    seed: int
    repeat: bool
    skip: int
    drop_remainder: bool
    labels: tuple[str, ...]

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

    def build(self) -> tf.data.Dataset:
        source, within = self.source, self.skip * self.batch_size
        if self.repeat:
            # Whole epochs need not be read to be skipped.
            first, within = divmod(within, source.examples) if source.examples else (0, within)
            epoch = source.shuffled if self.shuffle else lambda _: source.stored
            records = tf.data.Dataset.counter(first).flat_map(epoch).skip(within)
        elif self.shuffle:
            orders = tf.data.Dataset.range(_ORDERS).shuffle(_ORDERS, self.seed)  # new each time
            records = orders.take(1).flat_map(source.shuffled)
        else:
            records = source.in_order()
        if source.examples and not self.repeat:
            records = records.apply(tf.data.experimental.assert_cardinality(source.examples))

        schema = dataclasses.replace(source.schema, classes=self.ids(self.classes))
        batches = records.batch(self.batch_size, self.drop_remainder)
        parsed = batches.map(schema.parse, _AHEAD, deterministic=True)
        options = tf.data.Options()
        options.autotune.enabled = False  # the tuner can take a minute to stop, after each epoch
        sharding = options.experimental_distribute  # by batch, as hosts may outnumber the files
        sharding.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
        return parsed.prefetch(_AHEAD).with_options(options)


class Batches(tf.data.Dataset):
    """Its recipe's batches, except to a Keras model that was given it: that reads `suited_to`.

    All of tf.data reaches a dataset through `_variant_tensor` and `element_spec`. So this works for
    any model of either Keras line, and what `map` or `take` make of it is an ordinary dataset.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self._own = recipe, recipe.build()
        self._variants: dict[tuple, Batches] = {}
        super().__init__(self._own._variant_tensor)

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of a prepared folder's classes, in id order."""
        return self.recipe.classes

    def suited_to(self, model: Any, method: str) -> "Batches":
        """The same records as `model`'s `fit`, `evaluate` or `predict` needs them."""
        recipe = self.recipe
        wanted: dict[str, Any] = {}
        if method == "predict":
            self.check_order_is_known()
        elif (classes := self.classes_for(model, method)) != self.classes:
            wanted.update(labels=classes)
        if method != "fit":
            wanted.update(shuffle=False, repeat=False, skip=0, drop_remainder=False)
        changes = {name: value for name, value in wanted.items() if value != getattr(recipe, name)}
        key = tuple(changes.items())
        if changes and key not in self._variants:  # kept, since it counts the epochs
            self._variants[key] = Batches(dataclasses.replace(recipe, **changes))
        return self._variants.get(key, self)

    def classes_for(self, model: Any, method: str) -> tuple[str, ...]:
        """The classes in `model`'s order. Raises if that is unknown, or is not the order given."""
        recipe = self.recipe
        if not recipe.source.survey:
            return ()
        given = bool(recipe.labels or recipe.source.survey.declared)
        classes = class_names.agree(model, self.classes, given, trains=method == "fit")
        if recipe.ids(classes) != recipe.ids(self.classes) and recipe.labels:
            raise class_names.mismatch(classes, self.classes)
        return classes

    def check_order_is_known(self) -> None:
        source = self.recipe.source
        if source.misfit:
            raise UsageError(
                f"Answers for {source.name} would not line up with its input: {source.misfit}. "
                "Give predict the tokenized texts, or use tpukit.predict on the original files."
            )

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
