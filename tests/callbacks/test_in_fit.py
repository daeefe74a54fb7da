import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import keras
import numpy as np
import pytest
from keras.callbacks import LambdaCallback

import tpukit
from tests import tiny
from tests.callbacks import runs
from tests.keras_fit.records import numbered, write_records
from tpukit import storage
from tpukit.callbacks import Checkpoint, SavePretrained, Throughput
from tpukit.callbacks.checkpoint import variables_of
from tpukit.errors import BusyError, StorageError, UsageError
from tpukit.hub import export
from tpukit.keras_fit.lines import line_of
from tpukit.planner import speed
from tpukit.runs.store import CheckpointStore

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True`")


@pytest.mark.both_engines
def test_a_run_stopped_by_sigterm_resumes_from_a_bucket_to_the_same_weights(bucket):
    runs.check_resume_is_exact(keras, bucket.url, dropout=0.3)


@pytest.mark.both_engines
@pytest.mark.slow_on_jax
def test_sigterm_in_an_epochs_last_step_lets_that_epochs_callbacks_run(tmp_path):
    runs.check_resume_is_exact(keras, tmp_path, dropout=0.0, stop=5)


@pytest.mark.both_engines
@pytest.mark.parametrize(
    "name",
    [x if "the end" in x else pytest.param(x, marks=pytest.mark.slow_on_jax) for x in runs.PLAIN],
)
def test_plain_data_resumes_exactly_and_callbacks_hear_each_step_once(tmp_path, name):
    runs.check_plain_data_resumes(keras, tmp_path, name, replicas=1 + (name == "repeated"))


@pytest.mark.both_engines
@pytest.mark.slow_on_jax
def test_another_run_is_refused(tmp_path):
    runs.check_another_run_is_refused(keras, tmp_path)


def test_other_pretrained_weights_or_records_are_another_run(tiny_model, tmp_path):
    files = write_records(tmp_path / "records", numbered(range(5, 13)))

    def fit(nudge=0.0, epochs=1, **options):
        model = tpukit.from_pretrained(tiny_model(num_hidden_layers=1))
        gamma = model.network.named_weights()["embeddings/norm/gamma"]
        gamma.assign(gamma + nudge)
        model.compile("sgd", run_eagerly=True)
        data = tpukit.dataset(files, 4, repeat=True, **options)
        callbacks = [Checkpoint(tmp_path / "run")]
        return model.fit(data, epochs=epochs, steps_per_epoch=2, verbose=0, callbacks=callbacks)

    fit()
    others = {
        "pretrained weights": {"nudge": 1},
        "data has changed": {"seed": 1},
        "skips 1": {"skip": 1},
    }
    for message, change in others.items():
        with pytest.raises(UsageError, match=message):
            fit(**change)
    assert fit(epochs=2, skip=2).epoch == [1]


def stop_after(steps):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = self.model.optimizer.iterations.numpy() >= steps

    return Stop()


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.both_engines
@pytest.mark.slow_on_jax
def test_a_checkpoint_of_0_1_0_resumes(tmp_path, skips):
    def fit(*callbacks, skip=0):
        model, data = runs.regressor(keras), runs.batches().repeat().skip(skip)
        model.fit(data, epochs=2, steps_per_epoch=5, verbose=0, callbacks=list(callbacks))
        return model

    variables = variables_of(line_of(fit(stop_after(8))))
    store = CheckpointStore(str(tmp_path), 2)
    store.save(8, variables, {"epoch": 1, "batch": 3, "variables": len(variables)}, keep=None)
    store.wait()
    checkpoint = Checkpoint(tmp_path)
    resumed = fit(checkpoint, skip=checkpoint.step if skips else 0)
    np.testing.assert_array_equal(resumed.get_weights()[0], fit().get_weights()[0])


def test_a_pretrained_models_variables_are_in_the_order_that_checkpoints_rely_on(tiny_model):
    model = tpukit.from_pretrained(tiny_model(num_hidden_layers=1))
    names = {id(weight): name for name, weight in model.network.named_weights().items()}
    layers = [names.get(id(x), "seed/").rpartition("/")[0] for x in model.variables]
    block = ("qkv", "attention_output", "attention_norm", "expand", "contract", "output_norm")
    assert list(dict.fromkeys(layers)) == [
        "seed",
        *(f"embeddings/{name}" for name in ("word", "position", "token_type", "norm")),
        *(f"block_0/{name}" for name in block),
        *("head/pooler", "head/classifier"),
    ]


@pytest.mark.both_engines
@pytest.mark.slow_on_jax
def test_a_run_that_a_callback_cut_short_goes_on_within_its_epoch(tmp_path):
    def fit(*callbacks):
        model, data = runs.regressor(keras), runs.batches()
        model.compile(keras.optimizers.SGD(0.1), "mse", steps_per_execution=2)
        model.fit(data, epochs=2, verbose=0, callbacks=list(callbacks))
        return model.get_weights()[0]

    fit(Checkpoint(tmp_path), stop_after(11))
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.step  # looking at it does not move the data
    np.testing.assert_array_equal(fit(checkpoint), fit())


@pytest.mark.both_engines
@pytest.mark.slow_on_jax
def test_a_resumed_fit_that_fails_leaves_the_model_as_it_was(tmp_path):
    runs.check_failed_resume_leaves_no_trace(keras, tmp_path)


@pytest.mark.both_engines
def test_throughput_memory_and_results(tmp_path, monkeypatch):
    runs.check_logs(keras, tmp_path, monkeypatch)


@pytest.mark.both_engines
@pytest.mark.parametrize("steps_per_execution", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_throughput_counts_real_tokens(steps_per_execution):
    runs.check_real_tokens(keras, steps_per_execution)


@pytest.mark.both_engines
@pytest.mark.slow_on_jax
def test_a_finite_dataset_that_skips_is_read_to_its_end(tmp_path):
    def fit(*callbacks, skip=0):
        model, data = runs.regressor(keras), runs.batches().repeat(2).skip(skip)
        model.fit(data, epochs=2, steps_per_epoch=7, verbose=0, callbacks=list(callbacks))
        return model.optimizer.iterations.numpy()

    fit(Checkpoint(tmp_path), stop_after(10))
    checkpoint = Checkpoint(tmp_path)
    assert fit(checkpoint, skip=checkpoint.step) == 14


@pytest.mark.both_engines
@pytest.mark.slow_on_jax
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
    fail = LambdaCallback(on_epoch_begin=lambda *_: 1 / 0)
    checkpoint = Checkpoint(tmp_path)
    with pytest.raises(ZeroDivisionError):
        runs.regressor(keras).fit(runs.batches(), verbose=0, callbacks=[checkpoint, fail])
    with pytest.raises(KeyboardInterrupt):
        interrupt = LambdaCallback(on_epoch_begin=lambda *_: signal.raise_signal(signal.SIGINT))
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


@pytest.mark.slow
def test_mfu_credits_a_language_models_head_only_for_the_labelled_tokens(tiny_model):
    model, ids = tpukit.from_pretrained(tiny_model(num_hidden_layers=1), "mlm"), np.full((2, 8), 7)
    model.compile("sgd")
    labels = np.where(np.arange(8) < 2, ids, -100)
    logs = model.fit(ids, labels, verbose=0, callbacks=[Throughput(accelerator="v3-8")]).history
    flops = logs["examples_per_second"][0] * speed.row_flops(model.architecture, 8, 2)
    assert logs["mfu"] == pytest.approx([flops / (8 * 61.5e12 / 2)])


def test_save_pretrained_replaces_older_files_only_with_whole_ones(tmp_path):
    def writer(*names):
        return lambda folder: [Path(folder, name).write_text("{}") for name in names]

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

    save(writer("config.json", "tf_model.h5"))
    newer = ["config.json", "tf_model.h5", "tokenizer_config.json", "vocab.txt"]
    assert storage.list_folder(str(tmp_path)) == newer


def test_a_full_disk_leaves_the_model_of_the_epoch_before(tiny_model, tmp_path, monkeypatch):
    model, ids = tpukit.from_pretrained(tiny_model(num_hidden_layers=1)), np.full((2, 8), 7)
    model.compile("sgd", run_eagerly=True)
    answers = []

    def fill_the_disk(epoch, logs):
        answers.append(model(ids))
        if epoch == 1:
            monkeypatch.setattr(export, "save_tensors", Mock(side_effect=StorageError("full")))

    callbacks = [LambdaCallback(on_epoch_end=fill_the_disk), SavePretrained(tmp_path, None, True)]
    with pytest.raises(StorageError):
        model.fit(ids, np.ones(2), epochs=2, verbose=0, callbacks=callbacks)
    with pytest.raises(StorageError):
        model.save_pretrained(tmp_path)
    np.testing.assert_array_equal(tpukit.from_pretrained(tmp_path)(ids), answers[0])


def test_save_pretrained_takes_the_weights_that_a_later_callback_restores(tiny_model, tmp_path):
    model, ids = tpukit.from_pretrained(tiny_model(num_hidden_layers=1)), np.full((2, 8), 7)
    model.compile("sgd", run_eagerly=True)
    first = keras.callbacks.EarlyStopping("loss", min_delta=100, restore_best_weights=True)
    model.fit(ids, np.ones(2), epochs=2, verbose=0, callbacks=[SavePretrained(tmp_path), first])
    np.testing.assert_array_equal(tpukit.from_pretrained(tmp_path)(ids), model(ids))


@pytest.mark.parametrize("kind", [Checkpoint, SavePretrained])
def test_a_folder_has_one_writer_until_its_fit_ends_or_fails(kind, tmp_path):
    def fit(*others):
        model = runs.regressor(keras)
        model.save_pretrained = lambda folder: Path(folder, "config.json").touch()
        model.fit(runs.batches().take(1), verbose=0, callbacks=[kind(tmp_path), *others])

    def from_another_thread(*_):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fit).result()

    with pytest.raises(BusyError):
        fit(LambdaCallback(on_epoch_begin=from_another_thread))
    fit()
    from_another_thread()


def test_save_pretrained_fails_before_the_first_step(tmp_path):
    model = runs.regressor(keras)
    with pytest.raises(UsageError, match="no save_pretrained"):
        model.fit(runs.batches(), verbose=0, callbacks=[SavePretrained(tmp_path)])
    assert model.optimizer.iterations.numpy() == 0


@pytest.mark.both_engines
@pytest.mark.slow_on_jax
def test_a_rate_set_between_two_fits_is_kept(tmp_path):
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    data = {"x": np.ones((4, 1)), "y": np.ones((4, 1)), "verbose": 0}
    model.fit(**data, epochs=1, callbacks=[Checkpoint(tmp_path)])
    model.optimizer.learning_rate = 0.001
    model.fit(**data, initial_epoch=1, epochs=2, callbacks=[Checkpoint(tmp_path)])
    assert float(model.optimizer.learning_rate.numpy()) == pytest.approx(0.001)
