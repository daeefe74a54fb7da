"""What is particular to one family, against PyTorch."""

import numpy as np
import torch
from keras import ops
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

from tests import samples
from tests.training.rig import Rig, relative_error
from tpukit.models.families import mpnet


def test_mpnet_puts_every_distance_in_the_bucket_that_transformers_does():
    distances = np.arange(-600, 601, dtype=np.int32)
    expected = MPNetEncoder.relative_position_bucket(torch.tensor(distances).long())
    np.testing.assert_array_equal(mpnet._buckets(ops.array(distances)), expected)


def test_mpnets_bias_is_the_same_packed_and_recomputed(tiny_model):
    def gradients(**flags):
        return Rig(
            samples.data("tagging"), model=tiny_model("mpnet"), task="tagging", **flags
        ).gradients()[1]

    plain, packed = gradients(packing=False), gradients(recompute="full", micro_batch_size=2)
    assert relative_error(packed, plain) < 1e-5
    name = "embeddings/distance/embeddings"
    assert relative_error({name: packed[name]}, {name: plain[name]}) < 1e-4
