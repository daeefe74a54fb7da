import numpy as np
import pytest
import tensorflow as tf

from tests import tiny
from tpukit.engines.tensorflow.compilers import OpByOp
from tpukit.hub import weights
from tpukit.models import kernels
from tpukit.models.architecture import Architecture
from tpukit.models.heads import MaskedLM, Tagger
from tpukit.models.mode import Mode
from tpukit.models.network import Network
from tpukit.models.spec import ModelSpec


def network(head=Tagger, family="roberta", **config):
    spec = ModelSpec.from_config(tiny.config(family, initializer_range=0.2, **config).to_dict())
    built = Network(Architecture(head.sized(spec, spec.vocab_size)), "float32")
    weights.load(built, None, keep_head=False, seed=0)
    return built


def row(*examples):
    columns = {
        "input_ids": [token for example in examples for token in example],
        "position_ids": [position for example in examples for position in range(len(example))],
        "example_ids": [number for number, example in enumerate(examples, 1) for _ in example],
        "token_type_ids": [],
    }
    return {name: tf.constant([x + [0] * (16 - len(x))]) for name, x in columns.items()}


def test_packed_examples_do_not_see_each_other():
    model = network()
    five, seven, edited = [2, 7, 8, 9, 3], [2, 11, 12, 13, 14, 15, 3], [2, 20, 21, 22, 3]
    packed, alone, other, changed = (
        model(row(*examples), mode=Mode(OpByOp())).numpy()[0]
        for examples in ((five, seven), (five,), (seven,), (edited, seven))
    )
    np.testing.assert_allclose(packed[:5], alone[:5], atol=1e-5)
    np.testing.assert_allclose(packed[5:12], other[:7], atol=1e-5)
    np.testing.assert_array_equal(packed[5:12], changed[5:12])
    assert np.abs(packed[0] - changed[0]).max() > 1e-3


@pytest.mark.parametrize(("epsilon", "expected"), [(1e-12, 1.0), (1e-5, 0.30151)])
def test_every_layer_norm_uses_the_checkpoints_epsilon(monkeypatch, epsilon, expected):
    real, signs, outputs = kernels.layer_norm, np.resize(np.float32([1, -1]), 32), []

    def probe(x, *weights_and_epsilon):
        outputs.append(real(tf.constant(signs * 0.001), *weights_and_epsilon))
        return real(x, *weights_and_epsilon)

    monkeypatch.setattr(kernels, "layer_norm", probe)
    network(MaskedLM, layer_norm_eps=epsilon)(row([2, 7, 3]), mode=Mode(OpByOp()))
    np.testing.assert_allclose(outputs, [signs * expected] * 6, atol=1e-5)
