import signal
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import tpukit
from tests import tiny
from tests.callbacks import runs
from tpukit import storage
from tpukit.callbacks import Checkpoint, SavePretrained, Throughput
from tpukit.errors import UsageError
from tpukit.planner import speed

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True`")


def test_a_run_stopped_by_sigterm_resumes_from_a_bucket_to_the_same_weights(bucket):
    runs.check_resume_is_exact(keras, bucket.url, dropout=0.3)


def test_sigterm_in_an_epochs_last_step_lets_that_epochs_callbacks_run(tmp_path):
    runs.check_resume_is_exact(keras, tmp_path, dropout=0.0, stop=5)


def test_a_resumed_fit_that_fails_leaves_the_model_as_it_was(tmp_path):
    runs.check_failed_resume_leaves_no_trace(keras, tmp_path)


def test_throughput_memory_and_results(tmp_path, monkeypatch):
    runs.check_logs(keras, tmp_path, monkeypatch)


def test_save_steps_and_a_finished_run(tmp_path):
    def fit(model):
        callbacks = [Checkpoint(tmp_path, save_steps=3, save_total_limit=9)]
        model.fit(runs.batches(), verbose=0, callbacks=callbacks)
        return model

    first = fit(runs.regressor(keras))
    assert storage.list_folder(str(tmp_path)) == [f"step-{step:09d}" for step in (3, 6, 7)]
    np.testing.assert_array_equal(
        fit(runs.regressor(keras)).get_weights()[0], first.get_weights()[0]
    )

    other = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
    other.compile("adam", "mse")
    with pytest.raises(UsageError, match="another model"):
        fit(other)


def test_signals_have_their_usual_effect_after_fit_has_failed(tmp_path, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's & ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    fail = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: 1 / 0)
    checkpoint = Checkpoint(tmp_path)
    with pytest.raises(ZeroDivisionError):
        runs.regressor(keras).fit(runs.batches(), verbose=0, callbacks=[checkpoint, fail])
    with pytest.raises(KeyboardInterrupt):
        interrupt = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: signal.raise_signal(signal.SIGINT)
        )
        runs.regressor(keras).fit(runs.batches(), verbose=0, callbacks=[interrupt])
    checkpoint.on_train_end()


def test_save_pretrained_to_a_bucket_and_mfu(tiny_model, bucket):
    model, ids = tpukit.from_pretrained(tiny_model()), np.full((4, 8), 7)
    model.compile("sgd", run_eagerly=True)
    callbacks = [
        SavePretrained(f"{bucket.url}/model", tokenizer=tiny.tokenizer()),
        Throughput(sequence_length=8, accelerator="v3-8"),
    ]
    logs = model.fit(ids, np.ones(4), batch_size=2, verbose=0, callbacks=callbacks).history
    np.testing.assert_array_equal(tpukit.from_pretrained(f"{bucket.url}/model")(ids), model(ids))
    assert storage.exists(f"{bucket.url}/model/tokenizer.json")
    flops = logs["examples_per_second"][0] * speed.row_flops(model.architecture, 8, 1)
    assert logs["mfu"] == pytest.approx([flops / (8 * 61.5e12 / 2)])


def test_save_pretrained_replaces_older_files_and_ends_with_those_that_load(tmp_path, monkeypatch):
    def writer(*names):
        return lambda folder: [Path(folder, name).write_text("new") for name in names]

    def save(write_model):
        tokenizer = SimpleNamespace(save_pretrained=writer("vocab.txt", "tokenizer_config.json"))
        callback, model = SavePretrained(tmp_path, tokenizer), keras.Model()
        model.save_pretrained = write_model
        callback.set_model(model)
        callback.on_train_end()

    older = ["config.json", "model.safetensors", "tokenizer.json"]
    writer(*older)(tmp_path)
    with pytest.raises(ZeroDivisionError):
        save(lambda _: 1 / 0)
    assert storage.list_folder(str(tmp_path)) == older

    written, writing = [], storage.writing
    monkeypatch.setattr(storage, "writing", lambda x: written.append(Path(x).name) or writing(x))
    save(writer("config.json", "tf_model.h5"))
    assert written[2:] == ["vocab.txt", "config.json"]
    assert storage.list_folder(str(tmp_path)) == sorted(written)


def test_save_pretrained_fails_before_the_first_step(tmp_path):
    model = runs.regressor(keras)
    with pytest.raises(UsageError, match="no save_pretrained"):
        model.fit(runs.batches(), verbose=0, callbacks=[SavePretrained(tmp_path)])
    assert model.optimizer.iterations.numpy() == 0
