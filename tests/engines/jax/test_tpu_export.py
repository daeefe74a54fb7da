"""The real steps, exported for eight TPU cores, which needs no TPU."""

import dataclasses
import math
import re

import jax
import numpy as np
import pytest

from tests import samples
from tests.training.rig import Rig
from tools.bench.jax_program import update_program
from tpukit.devices import backends, table
from tpukit.engines.jax.connect import connect

MECHANICS = {
    "classification": {"shard_optimizer": True, "layout": {"full_passes": 1, "spill_rows": 1}},
    "regression": {"recompute": "attention"},
    "multilabel": {"recompute": "full", "lora_rank": 2},
    "tagging": {"packing": False},
    "qa": {"micro_batch_size": 8},
    "mlm": {"recompute": "full", "shard_optimizer": True},
    "embedding": {"shard_optimizer": True, "layout": {"full_passes": 1, "spill_rows": 1}},
    "reranking": {"loss": "listwise"},
}


def exported(program, arguments):
    return jax.export.export(program, platforms=["tpu"])(*arguments)


def matmuls(text):
    """The shape and dtype of both operands of each."""
    pairs = re.findall(r"stablehlo\.dot_general.*: \(tensor<(\S+)>, tensor<(\S+)>\)", text)
    return [[(list(map(int, x.split("x")[:-1])), x.split("x")[-1]) for x in pair] for pair in pairs]


@pytest.mark.parametrize("task", MECHANICS)
def test_is_a_static_tpu_program_with_bfloat16_matmuls(tiny_model, task):
    tpu = backends.driving("jax", table.lookup("v5e-8"))
    flags = {"batch_size": 64, "micro_batch_size": 2, "precision": "auto", "weight_decay": 0.01}
    rig = Rig(
        engine=dataclasses.replace(connect("cpu:8"), accelerator=tpu),
        **samples.for_tpu(tiny_model, task),
        **{**flags, **samples.flags(task), **MECHANICS[task]},
    )
    update = exported(*update_program(rig.step, next(rig.packed()), group=16))
    inference = rig.inference()
    forward = inference.step.builder.forward_program(inference.step.infer, rig.network.weights)
    weights = [np.zeros(x.shape, np.float32) for x in rig.network.weights]
    for each in (
        update,
        exported(forward, (weights, next(iter([*inference.passes.values()][-1])))),
    ):
        text = each.mlir_module()
        assert (each.platforms, each.nr_devices) == (("tpu",), 8)
        assert not re.search(r"tensor<[\dx]*\?|stablehlo\.(case|if)\b|callback", text)
        assert len(matmuls(text)) > 10
        wide = [(a, b) for (a, x), (b, y) in matmuls(text) if {x, y} != {"bf16"} and min(a + b) > 4]
        assert len(wide) <= 5 * (task == "embedding"), wide  # its pooling and its scores

    text = update.mlir_module()
    matrices = sum(len(x.shape) == 2 for x in rig.optimizer.weights.values())
    scatters = matrices * len(rig.layout.stages) * rig.layout.sharded
    assert text.count("stablehlo.reduce_scatter") == scatters
    constants = re.findall(r"stablehlo\.constant dense<[\[\"].*: tensor<([\dx]+)x\w+>", text)
    most = 2 * rig.layout.row_length + 1 if rig.task.architecture.bias_terms else 16  # distances
    assert all(math.prod(map(int, shape.split("x"))) <= most for shape in constants)
