import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import tpukit
from tests import tiny
from tests.pytorch import load_pytorch
from tpukit.errors import UsageError

TEXTS = ["w1 w2", "w3 w4", "w5 w4", "w6 w7"]
SIZES = np.array([1.0, 2.0, 4.0, 9.0])


def prices(labels):
    return {"text": TEXTS * 4, "label": list(labels) * 4}


def train(model, folder, labels, **flags):
    flags = {"learning_rate": 3e-3, "max_steps": 80, "test_data": prices(labels), **flags}
    flags.update(task="regression", device="cpu", precision="float32")
    return tpukit.train(model=model, output_dir=folder, train_data=prices(labels), **flags)


def pytorch_answers(folder):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, return_tensors="pt")
    with torch.no_grad():
        return load_pytorch(folder, "regression")(**inputs).logits[:, 0].numpy()


@pytest.fixture(scope="module")
def priced(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("priced")
    cache = tmp_path_factory.mktemp("cache")
    return folder, train(tiny_model(num_hidden_layers=1), folder, SIZES * 1e5, cache_dir=cache)


def test_large_labels_are_fitted_and_the_export_needs_no_scaling(priced):
    folder, results = priced
    answers = pytorch_answers(folder)
    assert answers == pytest.approx(SIZES * 1e5, abs=1e4)
    errors = answers - SIZES * 1e5
    assert results["mae"] == pytest.approx(np.abs(errors).mean(), abs=1)
    assert results["rmse"] == pytest.approx(np.square(errors).mean() ** 0.5, abs=1)
    assert results["loss"] == pytest.approx(results["rmse"] ** 2, rel=1e-3)
    ours = tpukit.predict(model=folder, data={"text": TEXTS}, device="cpu", precision="float32")
    assert [answer["prediction"] for answer in ours] == pytest.approx(answers, rel=1e-5)


def test_an_export_goes_on_from_its_own_answers(priced, tmp_path):
    train(priced[0], tmp_path, SIZES * 2e5, max_steps=1, learning_rate=0)
    assert pytorch_answers(tmp_path) == pytest.approx(pytorch_answers(priced[0]), rel=1e-5)


def test_an_export_learns_labels_on_another_scale(priced, tmp_path, capsys):
    labels = (10 - SIZES) * 1e-6 + 1e-3
    train(priced[0], tmp_path, labels, metric_for_best_model="mae", eval_steps=40)
    assert pytorch_answers(tmp_path) == pytest.approx(labels, abs=2e-7)
    said = capsys.readouterr().err
    assert "another scale" in said and "for everything" not in said


def test_a_head_of_unknown_scale_is_not_scaled_a_second_time(priced, tmp_path, capsys):
    foreign = shutil.copytree(priced[0], tmp_path / "foreign")
    config = json.loads((foreign / "config.json").read_text())
    del config["target_scale"]
    (foreign / "config.json").write_text(json.dumps(config))
    assert train(foreign, tmp_path / "run", SIZES * 1e5, max_steps=1)["mae"] < 4e5
    assert "get a new head" in capsys.readouterr().err


def test_a_run_resumes_in_the_units_that_it_began_with(tiny_model, tmp_path, monkeypatch):
    """A run of 0.1.0 has no scale, and its run.json does not say so."""
    with monkeypatch.context() as patch:
        patch.setattr("tpukit.tasks.regression.Regression.study", lambda *_: {})
        train(tiny_model(num_hidden_layers=1), tmp_path, SIZES * 1e5, max_steps=1, learning_rate=0)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["studied"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    before = pytorch_answers(tmp_path)
    assert (
        train(tiny_model(num_hidden_layers=1), tmp_path, SIZES * 1e5, max_steps=2, learning_rate=0)[
            "steps"
        ]
        == 2
    )
    assert pytorch_answers(tmp_path) == pytest.approx(before)


def test_a_run_that_predicts_one_number_says_so_without_test_data(tiny_model, tmp_path, capsys):
    data = {"text": tiny.sentences(1) * 4, "label": SIZES.tolist()}
    flags = {"task": "regression", "device": "cpu", "max_steps": 1}
    tpukit.train(
        model=tiny_model(num_hidden_layers=1), output_dir=tmp_path, train_data=data, **flags
    )
    assert "for everything" in capsys.readouterr().err


def test_a_label_whose_error_could_overflow_is_refused(encode):
    with pytest.raises(UsageError, match=r"row 2: the label 1e\+20 is over the limit"):
        encode("regression", {"text": TEXTS[:2], "label": [1.5, 1e20]})
