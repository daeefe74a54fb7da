import numpy as np
import pytest
import transformers

import tpukit
from tests import tiny
from tests.keras_fit import cases
from tests.keras_fit.page import run_blocks
from tpukit import storage
from tpukit.errors import UsageError

keras = pytest.importorskip("tf_keras")
pytestmark = pytest.mark.filterwarnings("error::tpukit.InexactWarning")

INPUTS = {"input_ids": cases.IDS, "attention_mask": cases.REAL.astype("int32")}


def with_built_in_loss(head):
    def build(keras):
        config = tiny.config(num_labels=cases.CLASSES, num_hidden_layers=1)
        model = getattr(transformers, f"TFBertFor{head}")(config)
        model.build_in_name_scope()
        model.compile(keras.optimizers.SGD(0.1), metrics=["accuracy"] * (head[0] == "S"))
        return model

    return build


@pytest.mark.parametrize(
    ("head", "labels"), [("SequenceClassification", cases.CLASS), ("MaskedLM", cases.SOME_TAGS)]
)
def test_labels_in_the_inputs_and_a_built_in_loss(head, labels):
    case = cases.Case(with_built_in_loss(head), {**INPUTS, "labels": labels}, static=True)
    case.check(keras, 1)


def test_a_built_in_loss_that_cannot_be_split_is_refused():
    model = tpukit.accumulate(with_built_in_loss("PreTraining")(keras), 2)
    with pytest.raises(UsageError, match="built-in loss of TFBertForPreTraining"):
        model.train_step({**INPUTS, "labels": cases.SOME_TAGS})


def test_save_pretrained_to_a_bucket(tf_bert, bucket, tmp_path):
    model = transformers.TFAutoModelForSequenceClassification.from_pretrained(
        tf_bert, use_safetensors=False
    )
    model.compile("sgd", run_eagerly=True)
    callbacks = [
        tpukit.callbacks.SavePretrained(bucket.url, tiny.tokenizer()),
        tpukit.callbacks.Throughput(sequence_length=cases.LENGTH, accelerator="v3-8"),
    ]
    tpukit.recompute(tpukit.accumulate(model, 35), "attention")
    history = model.fit(INPUTS, cases.CLASS % 2, 35, verbose=0, callbacks=callbacks).history
    assert 0 < history["mfu"][0] < 1

    for name in storage.list_folder(bucket.url):
        storage.download(f"{bucket.url}/{name}", str(tmp_path / name))
    loaded = transformers.TFAutoModelForSequenceClassification.from_pretrained(tmp_path)
    np.testing.assert_array_equal(loaded(INPUTS).logits, model(INPUTS).logits)
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path)) == len(tiny.VOCABULARY)


def test_the_names_of_the_classes_reach_the_config(tf_bert, tmp_path):
    tiny.config().save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    tpukit.prepare(data=tiny.reviews(8), model=tmp_path / "base", output_dir=tmp_path / "ready")
    model = transformers.TFAutoModelForSequenceClassification.from_pretrained(
        tf_bert, use_safetensors=False
    )
    model.compile("sgd", run_eagerly=True)
    model.fit(tpukit.dataset(tmp_path / "ready", 8), verbose=0)
    assert model.config.id2label == {0: "neg", 1: "pos"}


def test_the_code_on_the_page_runs(tf_bert, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        model = run_blocks(True, tf_bert, bucket)["model"]
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert model.metrics[0].count.numpy() == 16  # the mean loss has seen every example
    assert np.isfinite(model.history.history["loss"]).all()
