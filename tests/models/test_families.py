"""What is particular to one family, against PyTorch."""

import numpy as np
import pytest
import torch
from keras import ops
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

from tests import samples, tiny
from tests.training.rig import Rig, relative_error
from tpukit.errors import UsageError
from tpukit.hub.layouts import read_spec
from tpukit.hub.source import ModelSource
from tpukit.models.families import deberta, mpnet
from tpukit.models.spec import ModelSpec


def test_mpnet_puts_every_distance_in_the_bucket_that_transformers_does():
    distances = np.arange(-600, 601, dtype=np.int32)
    expected = MPNetEncoder.relative_position_bucket(torch.tensor(distances).long())
    np.testing.assert_array_equal(mpnet._buckets(ops.array(distances)), expected)


@pytest.mark.parametrize(("buckets", "farthest"), [(256, 512), (8, 16), (32, 300)])
def test_deberta_gives_every_distance_the_entry_that_transformers_does(buckets, farthest):
    settings = {"position_buckets": buckets, "max_relative_positions": farthest}
    spec = ModelSpec.from_config({"model_type": "deberta-v2", **settings})
    distances = np.arange(-2048, 2049)
    expected = make_log_bucket_position(torch.tensor(distances), buckets, farthest) + buckets
    found = deberta._entries(distances, spec)
    np.testing.assert_array_equal(found, expected.clamp(0, 2 * buckets - 1))


@pytest.mark.slow
@pytest.mark.both_engines
@pytest.mark.parametrize("family", ["mpnet", "electra", "deberta-v2", "modernbert"])
def test_dropout_is_the_same_when_it_is_recomputed(tiny_model, family):
    model = tiny_model(family, dropout=0.2, conv_kernel_size=3)
    plain, again = (
        Rig(samples.data("tagging"), model=model, task="tagging", recompute=x).gradients()[1]
        for x in ("none", "full")
    )
    assert relative_error(again, plain) < 1e-5


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("bert", "position_embedding_type", "relative_key"),
        ("electra", "is_decoder", True),
        ("modernbert", "rope_scaling", {"rope_type": "yarn"}),
        ("modernbert", "rope_parameters", {"full_attention": {"rope_type": "linear"}}),
        ("modernbert", "rope_parameters", {"full_attention": {"type": "linear"}}),
        ("modernbert", "sliding_window", 1),
        ("modernbert", "is_causal", True),
        ("camembert", "is_causal", True),
        ("modernbert", "layer_types", ["sliding_attention", "full_attention"]),
        ("modernbert", "classifier_pooling", "max"),
        ("modernbert", "local_attention", "wide"),
        ("modernbert", "global_attn_every_n_layers", 0),
        ("modernbert", "mlp_dropout", 1.5),
        ("deberta-v2", "conv_groups", 2),
        ("deberta-v2", "conv_kernel_size", 4),
        ("deberta-v2", "attention_head_size", 16),
        ("deberta-v2", "embedding_size", 128),
    ],
)
def test_maths_that_a_family_lacks_is_refused_by_name(family, key, value):
    with pytest.raises(UsageError, match=key):
        ModelSpec.from_config({"model_type": family, key: value})


def test_modernberts_export_says_the_same_in_the_keys_of_transformers_4():
    config = tiny.config("modernbert", global_attn_every_n_layers=2, local_rope_theta=5.0).to_dict()
    old = {"global_attn_every_n_layers": 2, "local_rope_theta": 5.0, "global_rope_theta": 160_000.0}
    spec = ModelSpec.from_config({key: x for key, x in config.items() if key not in old})
    exported = spec.family.exported_config(spec)
    assert exported == {**old, **{key: config[key] for key in ("layer_types", "rope_parameters")}}


def test_an_override_beats_the_keys_of_transformers_5(tiny_model):
    overrides = {"global_rope_theta": "1e6", "global_attn_every_n_layers": "2"}
    spec = read_spec(ModelSource(tiny_model("modernbert"), None, ""), overrides)
    exported = spec.family.exported_config(spec)
    assert [x["rope_theta"] for x in exported["rope_parameters"].values()] == [1e6, 1e4]
    assert [spec.family.window(spec, index) for index in range(3)] == [None, 2, None]
