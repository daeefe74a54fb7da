"""What scripts with `fit` stored under tpukit 0.1.0, as `make_keras.py` did, still opens."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest

import tpukit

EXPECTED = json.loads((Path(__file__).with_name("0.1.0") / "keras/expected.json").read_text())
IDS, LABELS = np.array(EXPECTED["ids"]), np.array(EXPECTED["labels"])


def load(task):
    model = tpukit.PretrainedModel
    return keras.saving.load_model(f"keras/{task}.keras", {model.__name__: model})


def fit(model, epochs, *callbacks):
    return model.fit(IDS, LABELS, 1, epochs, shuffle=False, verbose=0, callbacks=list(callbacks))


def assert_answers(model, expected):
    found = model(IDS)
    if isinstance(expected, dict):
        found, expected = ([each[name] for name in expected] for each in (found, expected))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("task", EXPECTED["models"])
def test_a_keras_file_gives_the_answers_that_it_gave(task):
    model, expected = load(task), EXPECTED["models"][task]
    assert_answers(model, expected["logits"])
    assert model.task == task
    if expected["labels"]:
        assert list(model.labels) == expected["labels"]


def test_its_adapters_train_on_with_the_optimizers_state():
    model = load("classification")
    model.run_eagerly = True
    fit(model, 1)
    assert_answers(model, EXPECTED["after_another_epoch"])


def test_a_checkpoint_of_the_callback_ends_as_it_would_have():
    model = tpukit.from_pretrained("model")
    model.compile(keras.optimizers.Adam(0.02, epsilon=1e-3), run_eagerly=True)
    assert fit(model, 3, tpukit.callbacks.Checkpoint("keras/checkpoints")).epoch == [1, 2]
    assert_answers(model, EXPECTED["after_three_epochs"])
