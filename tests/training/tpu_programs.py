"""Prints what the TPU bridge makes of each job's steps. The argument is a JSON list of flags."""

import dataclasses
import json
import sys

from tpukit.devices import startup

startup.load_tensorflow()

import tensorflow as tf  # noqa: E402

from tests.tpu_harness import check_program, inspect_program, tpu_strategy  # noqa: E402
from tests.training.rig import Rig  # noqa: E402
from tpukit.engines.tensorflow.connect import tpu_engine  # noqa: E402
from tpukit.engines.tensorflow.engine import sum_over_replicas  # noqa: E402


def programs(engine, flags):
    rig = Rig(engine=engine, **flags)
    train = rig.step.builder.graph(rig.step.update).get_concrete_function(
        rig.updates(), tf.constant(5)
    )
    inference = rig.inference()
    forward = inference.step.builder.forward_graph(inference.step.infer)
    infer = forward.get_concrete_function([*inference.passes.values()][-1].element_spec)
    return {
        "train": dataclasses.asdict(inspect_program(train)),
        "infer": dataclasses.asdict(inspect_program(infer)),
        "tiers": min(len(rig.layout.tiers), len(inference.passes)),
        "variables": len(rig.optimizer.weights),
        "host_loops": sum(op.type == "While" for op in train.graph.get_operations()),
    }


if __name__ == "__main__":
    engine = tpu_engine(tpu_strategy(), "v3")
    check_program(sum_over_replicas(engine.strategy).get_concrete_function())
    print(json.dumps([programs(engine, flags) for flags in json.loads(sys.argv[1])]))
