"""The engine on the oldest JAX that it supports, with Keras 3.12 and no PyTorch."""

import importlib.util

import jax
import pytest

import tpukit
from tests import tiny
from tests.training.rig import Rig, relative_error
from tpukit.devices.backends import OLDEST_JAX

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("tf_keras"), reason="`make test-legacy` has the oldest JAX"
)

DATA = tiny.reviews(64)
SURPRISING = {"text": DATA["text"][:21], "label": DATA["label"][21:42]}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    base, trained, cache = map(tmp_path_factory.mktemp, ("base", "trained", "cache"))
    tiny.config(dropout=0.1).save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    flags = {"from_scratch": True, "learning_rate": 5e-3, "max_steps": 100, "cache_dir": cache}
    tpukit.train(model=base, train_data=DATA, output_dir=trained, device="cpu", **flags)
    return trained


@pytest.fixture(scope="module")
def rig(trained):
    off = "hidden_dropout_prob=0,attention_probs_dropout_prob=0"
    return lambda **flags: Rig(SURPRISING, model=trained, config_overrides=off, **flags)


@pytest.fixture(scope="module")
def oracle(rig):
    return rig(packing=False, micro_batch_size=32, recompute="none").gradients()


def test_this_is_the_oldest():
    assert jax.__version__ == OLDEST_JAX


def test_it_learns_and_predicts(trained):
    answers = tpukit.predict(model=trained, data=DATA, device="cpu")
    assert [answer["prediction"] for answer in answers] == DATA["label"]


@pytest.mark.parametrize(("sharded", "recompute"), [("false", "full"), ("true", "none")])
def test_packed_replicas_give_the_oracles_gradient(rig, oracle, sharded, recompute):
    split = rig(device="cpu:4", micro_batch_size=1, shard_optimizer=sharded, recompute=recompute)
    assert (split.layout.packing, split.layout.sharded) == (True, sharded == "true")
    loss, gradients = split.gradients()
    assert loss == pytest.approx(oracle[0], rel=1e-5)
    assert relative_error(gradients, oracle[1]) < 1e-5
