"""The commands as Python calls. Each takes its flags as keyword arguments and raises on failure.

In place of files, each takes data in memory: a DataFrame, a dict of columns or a Dataset.
"""

import functools
import gc
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from tpukit.config import Config

if TYPE_CHECKING:
    from tpukit.jobs.predictor import Predictor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _freeing(call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A model and its graphs form cycles, which Python alone would let pile up over many calls."""

    @functools.wraps(call)
    def freeing(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return call(*arguments, **keywords)
        finally:
            gc.collect()

    return freeing


@_freeing
def train(
    *,
    train_data: Any = None,
    validation_data: Any = None,
    test_data: Any = None,
    callbacks: Sequence[Any] = (),
    **flags: Any,
) -> dict[str, Any]:
    """Trains or resumes. Returns `steps`, `train_loss` and the scores on any held-out data."""
    from tpukit.jobs.train import train

    if callbacks:
        from tpukit.keras_fit.keras_model import SavesAsPretrained

        callbacks = [SavesAsPretrained(), *callbacks]
    return train(Config.from_options(**flags), train_data, test_data, callbacks, validation_data)


@_freeing
def evaluate(*, test_data: Any = None, data: Any = None, **flags: Any) -> dict[str, float]:
    """Returns `examples`, `loss` and the task's metrics."""
    from tpukit.jobs.infer import evaluate

    return evaluate(Config.from_options(**flags), data if test_data is None else test_data)


@_freeing
def predict(*, data: Any = None, **flags: Any) -> list[dict[str, Any]]:
    """Returns a dict for each input, in order, with the answer under `prediction`."""
    from tpukit.jobs.infer import predict

    return list(predict(Config.from_options(**flags), data))


@_freeing
def load(model: str | os.PathLike[str], **flags: Any) -> "Predictor":
    """Loads a trained model once, and returns a callable that gives `predict`'s answers."""
    from tpukit.jobs.predictor import Predictor

    return Predictor(Config.from_options(model=model, **flags))


@_freeing
def export(model: str | os.PathLike[str], **flags: Any) -> dict[str, Any]:
    """Writes a checked ONNX file or SavedModel. Returns its `path`, `inputs` and `outputs`."""
    from tpukit.jobs.export import export

    return export(Config.from_options(model=model, **flags))


@_freeing
def mine(*, data: Any = None, **flags: Any) -> list[dict[str, Any]]:
    """Returns each query and its positive, with hard negatives."""
    from tpukit.jobs.mine import mine

    return list(mine(Config.from_options(**flags), data))


def plan(*, train_data: Any = None, **flags: Any) -> dict[str, Any]:
    """Returns what `tpukit plan --json` prints. Being over budget is an answer, not an error."""
    from tpukit.jobs.plan import plan

    return plan(Config.from_options(**flags), train_data)


def prepare(*, data: Any = None, **flags: Any) -> dict[str, Any]:
    """Writes shuffled records to `output_dir`, and returns their counts."""
    from tpukit.jobs.prepare import prepare

    return prepare(Config.from_options(**flags), data)
