"""A sweep is a loop in one process, so a call must leave nothing of its model behind."""

import gc

import keras
import psutil
import pytest
import tensorflow as tf

import tpukit
from tests import tiny

pytestmark = pytest.mark.both_engines


def train(model, folder):
    data = {"train_data": tiny.reviews(8), "test_data": tiny.reviews(4, seed=1)}
    tpukit.train(model=model, output_dir=folder, max_steps=1, device="cpu", **data)


def predict(model, folder):
    tpukit.predict(model=model, data={"text": ["w1"]}, device="cpu")


def classifier(tiny_model, **shape):
    labels = ("neg", "pos")
    return tiny_model(
        "bert", "ForSequenceClassification", labels=labels, num_hidden_layers=1, **shape
    )


def held():
    """The weights that are alive, and the handles by which graphs would keep their values."""
    found = 0
    for each in gc.get_objects():
        found += issubclass(type(each), (keras.Variable, tf.Variable)) and len(each.shape) > 0
        if issubclass(type(each), tf.Graph):
            found += sum(x.dtype == tf.resource for x, _ in getattr(each, "captures", ()))
    return found


@pytest.mark.parametrize("call", [pytest.param(train, marks=pytest.mark.slow_on_jax), predict])
def test_a_call_frees_its_weights_without_waiting_for_the_collector(tiny_model, tmp_path, call):
    model = classifier(tiny_model)
    gc.collect()
    before = held()
    gc.disable()
    try:
        call(model, tmp_path / "run")
        assert held() <= before
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize(("call", "times"), [(predict, 100), (train, 10)])
def test_memory_is_flat(tiny_model, tmp_path, call, times):
    model, sizes = classifier(tiny_model, vocab_size=2**19), []  # 64 MiB of weights
    for number in range(times):
        call(model, tmp_path / str(number))
        sizes.append(psutil.Process().memory_info().rss / 2**20)
    print(f"MiB after each call: {[round(size) for size in sizes]}")
    fifth = times // 5
    assert min(sizes[-fifth:]) < max(sizes[:fifth]) + 64
