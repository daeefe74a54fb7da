import csv
import json

import keras
import numpy as np
import pytest

import tpukit
from tests import tiny
from tpukit.planner import speed


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """Stops after the third epoch of two steps, since no score can improve by 100."""
    folder, theirs, ours = tmp_path_factory.mktemp("run"), keras.callbacks, tpukit.callbacks
    callbacks = [
        theirs.LearningRateScheduler(lambda epoch, rate: rate / 10 if epoch == 1 else rate),
        theirs.ReduceLROnPlateau("val_loss", factor=0.5, patience=1, min_delta=100),
        theirs.EarlyStopping("val_loss", min_delta=100, patience=2, restore_best_weights=True),
        theirs.ModelCheckpoint(f"{folder}/epoch-{{epoch}}.keras"),
        theirs.ModelCheckpoint(
            f"{folder}/best.weights.h5", save_best_only=True, save_weights_only=True
        ),
        theirs.TensorBoard(f"{folder}/curves", histogram_freq=1),
        theirs.TerminateOnNaN(),
        ours.Throughput(),
        ours.Memory(),
        ours.EvalResults(folder, "during"),
        ours.SavePretrained(folder / "copy"),
        ours.Checkpoint(folder / "unused"),
        theirs.CSVLogger(f"{folder}/log.csv"),
    ]
    results = tpukit.train(
        model=tiny_model(num_hidden_layers=1),
        train_data=tiny.reviews(16),
        test_data=tiny.reviews(8, seed=1),
        output_dir=f"{folder}/out",
        cache_dir=f"{folder}/cache",
        batch_size=8,
        num_train_epochs=9,
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        device="cpu",
        precision="float32",
        callbacks=callbacks,
    )
    with open(folder / "log.csv") as file:
        epochs = [{name: float(x) for name, x in row.items()} for row in csv.DictReader(file)]
    return folder, results, epochs


def test_early_stopping_stops_and_its_weights_are_exported(run):
    _, results, epochs = run
    assert (results["steps"], len(epochs)) == (6, 3)
    assert results["loss"] == pytest.approx(epochs[0]["val_loss"])


def test_callbacks_set_the_learning_rate(run):
    lines = (run[0] / "out" / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["learning_rate"] for line in lines] == pytest.approx(
        [1e-2, 1e-3, 5e-4]
    )


def test_the_saved_models_are_the_trained_one(run):
    folder, ids = run[0], np.array([[2, 5, 9, 3]])
    expected = tpukit.from_pretrained(folder / "out")(ids)
    loaded = keras.saving.load_model(folder / "epoch-1.keras")
    np.testing.assert_array_equal(loaded(ids), expected)
    np.testing.assert_array_equal(tpukit.from_pretrained(folder / "copy")(ids), expected)
    assert loaded.labels == ("neg", "pos")
    assert (folder / "best.weights.h5").exists()


def test_the_logs_are_written(run):
    folder, _, epochs = run
    assert all(epoch["host_peak_gib"] > 0 < epoch["tokens_per_second"] for epoch in epochs)
    scores = json.loads((folder / "during_eval_res.json").read_text())
    assert scores["loss"] == pytest.approx(epochs[-1]["val_loss"])
    assert {path.parent.name for path in folder.glob("curves/*/events*")} == {"train", "validation"}


def test_save_pretrained_takes_the_best_weights_where_the_run_exports_them(
    tiny_model, tmp_path, capsys
):
    data = tiny.reviews(8)
    opposite = {**data, "label": ["neg" if label == "pos" else "pos" for label in data["label"]]}
    tpukit.train(
        model=tiny_model(num_hidden_layers=1),
        train_data=data,
        test_data=opposite,
        output_dir=tmp_path / "out",
        metric_for_best_model="loss",
        max_steps=12,
        eval_steps=4,
        learning_rate=1e-2,
        device="cpu",
        callbacks=[tpukit.callbacks.SavePretrained(tmp_path / "copy")],
    )
    assert "Taking the best weights, from step 4" in capsys.readouterr().err
    exported, saved = (tmp_path / name / "model.safetensors" for name in ("out", "copy"))
    assert saved.read_bytes() == exported.read_bytes()


def test_mfu_credits_a_language_models_head_only_for_the_masked_tokens(tiny_model, tmp_path):
    history = keras.callbacks.History()
    tpukit.train(
        model=tiny_model(num_hidden_layers=1),
        task="mlm",
        train_data={"text": ["w1 " * 18] * 4},
        line_by_line=True,
        mlm_probability=0.1,
        output_dir=tmp_path,
        num_train_epochs=1,
        device="cpu",
        precision="bfloat16",
        callbacks=[tpukit.callbacks.Throughput(accelerator="v3-8"), history],
    )
    logs, shape = history.history, tpukit.from_pretrained(tmp_path, "mlm").architecture
    flops = logs["examples_per_second"][0] * speed.row_flops(shape, 20, 2)
    assert logs["mfu"] == pytest.approx([flops / (8 * 61.5e12)])
