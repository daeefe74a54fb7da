"""Prints what the TPU bridge makes of each job's steps. The argument is a JSON list of flags."""

import dataclasses
import json
import sys

from tpukit.devices import startup

startup.load_tensorflow()

import tensorflow as tf  # noqa: E402

from tests.tpu_harness import check_program, inspect_program, tpu_strategy  # noqa: E402
from tests.training.rig import Rig  # noqa: E402
from tpukit.devices.runtime import tpu_runtime  # noqa: E402
from tpukit.jobs.doctor import sum_over_replicas  # noqa: E402


def programs(runtime, flags):
    rig = Rig(runtime=runtime, **flags)
    train = rig.step.run.get_concrete_function(rig.updates(), tf.constant(5))
    inference = rig.inference()
    infer = inference.step.run.get_concrete_function(inference.passes.element_spec)
    return {
        "train": dataclasses.asdict(inspect_program(train)),
        "infer": dataclasses.asdict(inspect_program(infer)),
        "variables": len(rig.optimizer.weights),
        "host_loops": sum(op.type == "While" for op in train.graph.get_operations()),
    }


if __name__ == "__main__":
    runtime = tpu_runtime(tpu_strategy(), "v3")
    check_program(sum_over_replicas(runtime.strategy).get_concrete_function())
    print(json.dumps([programs(runtime, flags) for flags in json.loads(sys.argv[1])]))
