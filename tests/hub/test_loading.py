import json
import re
import shutil
import sys

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import torch
import transformers

from tpukit.config import Config
from tpukit.errors import UsageError
from tpukit.hub.layouts import read_spec
from tpukit.hub.source import ModelSource
from tpukit.hub.weights import load as load_into
from tpukit.jobs.job import Job
from tpukit.models.architecture import Architecture
from tpukit.models.heads import Classifier
from tpukit.models.network import Network


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("bert", "ForSequenceClassification"), tmp_path / "model")


def load(folder, keep_head=True, **overrides):
    source = ModelSource(str(folder), None, "unused")
    network = Network(Architecture(Classifier.sized(read_spec(source, overrides), 2)), "float32")
    load_into(network, source, keep_head, seed=0)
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


def in_tensorflows_terms(folder):
    """Takes the weights out of `folder`, and names them as google-research/bert does."""
    named = {}
    for name, value in safetensors.numpy.load_file(folder / "model.safetensors").items():
        name = re.sub(r"layer\.(\d)", r"layer_\1", name).replace(".", "/")
        name = name.replace("Norm/weight", "Norm/gamma").replace("Norm/bias", "Norm/beta")
        name = name.replace("_embeddings/weight", "_embeddings").replace("/weight", "/kernel")
        named[name] = value.T if name.endswith("kernel") else value
    (folder / "model.safetensors").unlink()
    return named


def test_a_tf_model_h5_loads_exactly(folder):
    expected = load(folder)
    with h5py.File(folder / "tf_model.h5", "w") as file:
        for name, value in in_tensorflows_terms(folder).items():
            end = "/weight" if "word" in name else "/embeddings" * name.endswith("embeddings")
            file[f"{name.split('/')[0]}/tf_bert/{name.replace('layer_', 'layer_._')}{end}:0"] = (
                value
            )
    np.testing.assert_equal(load(folder), expected)


def test_the_last_tf1_checkpoint_loads_exactly(folder):
    expected, named = load(folder, keep_head=False), in_tensorflows_terms(folder)
    config = json.loads((folder / "config.json").read_text())
    del config["model_type"], config["architectures"]
    (folder / "config.json").rename(folder / "bert_config.json").write_text(json.dumps(config))
    for step, factor in ((900, 0), (1000, 1)):
        tf.raw_ops.SaveV2(
            prefix=f"{folder}/model.ckpt-{step}",
            tensor_names=list(named),
            shape_and_slices=[""] * len(named),
            tensors=[value * factor for value in named.values()],
        )
    np.testing.assert_equal(load(folder, keep_head=False), expected)


def test_weights_in_another_format_are_named(folder):
    (folder / "model.safetensors").rename(folder / "flax_model.msgpack")
    with pytest.raises(UsageError, match=r"holds flax_model\.msgpack") as refusal:
        load(folder)
    assert "scratch" not in str(refusal.value)


def save_adapter(folder, base, **settings):
    """As PEFT saves one. Returns its tensors."""
    draw, query = np.random.default_rng(0), "bert.encoder.layer.1.attention.self.query"
    shapes = {f"{query}.lora_A.weight": (4, 32), f"{query}.lora_B.weight": (32, 4)}
    shapes.update({"classifier.weight": (3, 32), "classifier.bias": (3,)})
    tensors = {f"base_model.model.{k}": draw.normal(size=x).astype("f") for k, x in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "task_type": "SEQ_CLS", "r": 4, "lora_alpha": 2, **settings}
    settings["base_model_name_or_path"] = base
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return tensors.values()


@pytest.mark.parametrize(("use_rslora", "scale"), [(False, 0.5), (True, 1)])
def test_a_lora_adapter_is_merged_into_its_base(tiny_model, tmp_path, use_rslora, scale):
    down, up, head, _ = save_adapter(tmp_path, tiny_model(), use_rslora=use_rslora)
    job = Job(Config.from_options(model=tmp_path), trained=True)
    job.task = job.task.settled(None)
    assert (job.task.keep_head, job.task.head.outputs, len(job.tokenizer)) == (True, 3, 51)
    network = Network(job.task.architecture, "float32")
    load_into(network, job.source, keep_head=True, seed=0)
    found, base = network.named_weights(), load(tiny_model(), keep_head=False)
    change = found["block_1/qkv/kernel"].numpy() - base["block_1/qkv/kernel"]
    np.testing.assert_allclose(change, np.pad(scale * (up @ down).T, ((0, 0), (0, 64))), atol=1e-5)
    np.testing.assert_array_equal(found["head/classifier/kernel"].numpy(), head.T)


@pytest.mark.parametrize(
    "settings", [{"peft_type": "IA3"}, {"use_dora": True}, {"init_lora_weights": "pissa"}]
)
def test_another_kind_of_adapter_is_to_be_merged_first(tiny_model, tmp_path, settings):
    save_adapter(tmp_path, tiny_model(), **settings)
    with pytest.raises(UsageError, match="merge_and_unload"):
        load(tmp_path)
