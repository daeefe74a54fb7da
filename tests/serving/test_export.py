import os

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import torch
import transformers
from scipy.special import expit

import tpukit
from tests import samples, tiny
from tests.conftest import ON_JAX
from tests.pytorch import load_pytorch
from tpukit import storage
from tpukit.errors import TpukitError, UsageError

QUICK = [
    ("onnx", "tagging", "roberta"),
    ("onnx", "qa", "distilbert"),
    ("onnx", "mlm", "mpnet"),
    ("saved_model", "classification", "bert"),
]
EVERY = [
    pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow)
    for kind in ("onnx", "saved_model")
    for task in samples.HEADS
    for family in ("bert", "roberta", "distilbert", "mpnet")
    for case in [(kind, task, family)]
] + [
    pytest.param("onnx", task, family, marks=pytest.mark.slow)
    for task in ("classification", "qa", "mlm")
    for family in ("modernbert", "deberta-v2", "electra")
]


def run(path, inputs):
    if not path.endswith(".onnx"):
        loaded = tf.saved_model.load(path)
        return loaded.signatures["serving_default"](**tf.nest.map_structure(tf.constant, inputs))
    session = onnxruntime.InferenceSession(path)
    assert {tuple(each.shape) for each in session.get_inputs()} == {("batch", "length")}
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def check_against_pytorch(result, source, task, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for number, longest in ((1, 2), (5, 28)):
        texts = tiny.sentences(number, 0, longest), tiny.sentences(number, 1, longest)
        inputs = dict(tokenizer(*texts, padding=True, return_tensors="np"))
        assert sorted(inputs) == sorted(result["inputs"])
        with torch.no_grad():
            expected = load_pytorch(source, task)(**{k: torch.tensor(x) for k, x in inputs.items()})
        found = run(result["path"], inputs)
        assert sorted(found) == sorted(expected) == sorted(result["outputs"])
        real = inputs["attention_mask"] > 0 if task in ("tagging", "qa", "mlm") else ...
        for name, theirs in expected.items():
            np.testing.assert_allclose(np.array(found[name])[real], theirs.numpy()[real], atol=1e-4)


@pytest.mark.parametrize(("kind", "task", "family"), EVERY)
def test_the_graph_gives_pytorchs_logits_at_any_shape(trained, tmp_path, kind, task, family):
    source = trained(task, family)
    result = tpukit.export(source, task=task, format=kind, output_dir=tmp_path / "out")
    check_against_pytorch(result, source, task, tmp_path / "out")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").model_type == family


@pytest.mark.parametrize(
    ("task", "flags"),
    [("embedding", {"truncate_dim": 8}), pytest.param("reranking", {}, marks=pytest.mark.slow)],
)
def test_a_model_for_search_gives_its_answers(trained, tmp_path, task, flags):
    columns = [tiny.sentences(4, seed) for seed in range(1 + (task == "reranking"))]
    result = tpukit.export(trained(task), task=task, output_dir=tmp_path, **flags)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    found = run(result["path"], dict(tokenizer(*columns, padding=True, return_tensors="np")))
    found = found["sentence_embedding"] if flags else expit(found["logits"][:, 0])
    answers = tpukit.load(trained(task), task=task, precision="float32", **flags)(*columns)
    np.testing.assert_allclose(found, [answer["prediction"] for answer in answers], atol=1e-4)


@pytest.mark.slow
@pytest.mark.both_engines
def test_either_backend_exports_and_explains(trained, tiny_model, tmp_path):
    result = tpukit.export(trained(), output_dir=tmp_path / "out")
    check_against_pytorch(result, trained(), "classification", tmp_path / "out")
    with pytest.raises(UsageError, match=r"^--model=\S+ has no trained head"):
        tpukit.export(tiny_model(), task="tagging", output_dir=tmp_path / "other")
    assert os.environ["KERAS_BACKEND"] == ("jax" if ON_JAX else "tensorflow")


def test_a_wrong_graph_replaces_nothing(trained, tmp_path, monkeypatch):
    """This one takes the padding for text, which only a padded batch shows."""
    run = onnxruntime.InferenceSession.run

    def unmasked(session, names, inputs):
        return run(session, names, {**inputs, "attention_mask": 0 * inputs["input_ids"] + 1})

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", unmasked)
    (tmp_path / "model.onnx").write_text("old")
    with pytest.raises(UsageError, match=r"already holds model\.onnx"):
        tpukit.export(trained(), output_dir=tmp_path)
    with pytest.raises(TpukitError, match="logits differ from the model's"):
        tpukit.export(trained(), output_dir=tmp_path, overwrite_output_dir=True)
    assert storage.list_folder(str(tmp_path)) == ["model.onnx"]
    assert (tmp_path / "model.onnx").read_text() == "old"


def test_a_large_model_has_its_weights_in_a_second_file(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("tpukit.engines.tensorflow.portable._LARGEST_PROTO", 0)
    result = tpukit.export(trained(), output_dir=tmp_path)
    check_against_pytorch(result, trained(), "classification", tmp_path)
    assert (tmp_path / "model.onnx_data").stat().st_size > 10_000


@pytest.mark.slow
def test_it_says_that_a_graph_does_not_pool_windows(trained, tmp_path, capfd):
    tpukit.export(trained(), output_dir=tmp_path, max_seq_length=16, doc_stride=4)
    assert "windows of 16 tokens that share 4" in capfd.readouterr().err


def test_a_models_folder_is_refused(trained):
    with pytest.raises(UsageError, match="a folder of its own"):
        tpukit.export(trained(), output_dir=trained(), overwrite_output_dir=True)


@pytest.mark.slow
def test_a_saved_model_replaces_onnx_in_a_bucket(trained, bucket):
    storage.write_bytes(f"{bucket.url}/out/model.onnx", b"old")
    flags = {"output_dir": f"{bucket.url}/out", "overwrite_output_dir": True}
    tpukit.export(trained(), format="saved_model", **flags)
    names = set(storage.details(f"{bucket.url}/out"))
    assert "model.onnx" not in names
    assert {"saved_model.pb", "variables/variables.index", "config.json"} < names
