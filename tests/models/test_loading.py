import json
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from tpukit.errors import UsageError
from tpukit.models.network import Network
from tpukit.models.source import ModelSource
from tpukit.models.spec import SEQUENCE, Architecture, read_spec


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("bert", "ForSequenceClassification"), tmp_path / "model")


def load(folder, keep_head=True, **overrides):
    source = ModelSource(str(folder), None, "unused")
    network = Network(Architecture(read_spec(source, overrides), SEQUENCE, 2), "float32")
    network.load(source, keep_head, seed=0)
    return {name: weight.numpy() for name, weight in network.named_weights().items()}


def rewrite(folder, change):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(path)), path)


def as_pickle(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    torch.save({k: torch.tensor(x) for k, x in tensors.items()}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def as_shards(folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="20KB")
    assert len(list(folder.glob("model-*"))) > 2


def with_old_names(folder):
    def old(name):
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    rewrite(folder, lambda tensors: {old(name): x for name, x in tensors.items()})


@pytest.mark.parametrize("convert", [as_pickle, as_shards, with_old_names])
def test_other_ways_of_saving_load_exactly(folder, convert):
    expected = load(folder)
    convert(folder)
    np.testing.assert_equal(load(folder), expected)
    assert np.abs(expected["block_1/output_norm/gamma"] - 1).min() > 0


def test_a_bfloat16_checkpoint_loads(folder):
    expected = {
        name: x.astype(ml_dtypes.bfloat16).astype(float) for name, x in load(folder).items()
    }
    rewrite(folder, lambda tensors: {k: x.astype(ml_dtypes.bfloat16) for k, x in tensors.items()})
    np.testing.assert_equal(load(folder), expected)


def test_a_new_head_keeps_the_pooler(folder):
    kept, new = load(folder), load(folder, keep_head=False)
    changed = {name for name in kept if (kept[name] != new[name]).any()}
    assert changed == {"head/classifier/kernel", "head/classifier/bias"}


@pytest.mark.parametrize(
    "name", ["bert.encoder.layer.1.attention.self.key.bias", "classifier.weight"]
)
def test_a_missing_tensor_is_named(folder, name):
    rewrite(folder, lambda tensors: {k: x for k, x in tensors.items() if k != name})
    with pytest.raises(UsageError, match=name):
        load(folder)


def test_a_pickle_without_torch_names_both_ways_out(folder, monkeypatch):
    as_pickle(folder)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UsageError, match=r"pip install torch.*--revision"):
        load(folder)


def test_a_cut_off_file_is_named(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UsageError, match=r"model\.safetensors .* cut off"):
        load(folder)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"intermediate_size": "64"}, "--from_scratch"),
        ({"n_layers": "1"}, "n_layers, which this model does not have"),
        ({"hidden_act": "mish"}, "hidden_act must be one of"),
        ({"num_attention_heads": "5"}, "do not divide"),
        ({"hidden_dropout_prob": "high"}, "hidden_dropout_prob must be"),
    ],
)
def test_impossible_overrides_are_refused(folder, overrides, message):
    with pytest.raises(UsageError, match=message):
        load(folder, **overrides)


@pytest.mark.parametrize(
    "change", [{"model_type": "gpt2"}, {"position_embedding_type": "relative_key"}]
)
def test_other_architectures_are_refused(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    with pytest.raises(UsageError, match=next(iter(change.values()))):
        load(folder)
