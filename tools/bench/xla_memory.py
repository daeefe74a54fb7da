"""Measures an update's memory by XLA's buffer assignment, without running it.

    python -m tools.bench.xla_memory --flagfile=configs/bert_large_v3_8.flags --accelerator=v3-8

It compiles one replica's whole update, optimizer included, for rows of full length. The compiler
is XLA:CPU, which widens bfloat16 to float32, so the figure overstates 16-bit activations.
"""

import dataclasses
import sys
from typing import Any

from tpukit.cli import flags
from tpukit.config import Config
from tpukit.devices import startup, table
from tpukit.devices.table import GIB
from tpukit.jobs.job import Job
from tpukit.jobs.plan import planner_for
from tpukit.models.heads.batch_losses import MARKS
from tpukit.planner.layout import Layout
from tpukit.planner.report import describe_layout
from tpukit.tasks import Task


def buffer_bytes(function: Any, *arguments: Any) -> int:
    """All the memory that a `jit_compile` function needs: arguments, variables and temporaries."""
    from tensorflow.compiler.xla.service import hlo_pb2

    compiled = function.experimental_get_compiler_ir(*arguments)
    program = hlo_pb2.HloProto.FromString(compiled(stage="optimized_hlo_proto_serialized"))
    return sum(buffer.size for buffer in program.buffer_assignment.buffer_allocations)


def unweighted_step(task: Task, layout: Layout, kind: str) -> Any:
    """One replica's train step for a device of this kind, with weights of zero."""
    startup.load_tensorflow()
    import tensorflow as tf

    from tpukit.engines.tensorflow.engine import TensorFlow
    from tpukit.training.step import TrainStep, assemble

    device = dataclasses.replace(table.TPUS["v3"].replica, kind=kind)
    engine = TensorFlow(device, tf.distribute.get_strategy())
    network, optimizer = assemble(
        engine, task.architecture, layout.precision, task.config.maths, 1000
    )
    return TrainStep(engine, network, layout, optimizer)


def compiled_update(task: Task, layout: Layout) -> tuple[Any, dict[str, Any]]:
    """One replica's update as the single program that a TPU runs, and an input for it."""
    step = unweighted_step(task, layout, "tpu")
    import tensorflow as tf

    packed = {
        tier + name: x for tier, own in layout.tiers.items() for name, x in _rows(task, own).items()
    }
    return tf.function(step.update, jit_compile=True, autograph=False), packed


def _rows(task: Task, layout: Layout) -> dict[str, Any]:
    import tensorflow as tf

    tokens = tf.zeros([layout.max_rows, layout.row_length], tf.int32)
    slots = tf.zeros([layout.max_rows, layout.slots], tf.int32)
    marks = tf.zeros([*slots.shape, task.head.outputs if task.name != "mlm" else 0])
    labels = {"multilabel": marks, "qa": marks}
    labels |= dict.fromkeys(("regression", "reranking"), tf.zeros(slots.shape))
    labels["embedding"] = tf.zeros([*slots.shape, MARKS])
    of_texts = ("slot_owners", "slot_lengths") if task.head.batch_loss else ()
    return {
        **dict.fromkeys(("input_ids", "token_type_ids", "position_ids", "example_ids"), tokens),
        **dict.fromkeys(("picks", "slot_examples", *of_texts), slots),
        "labels": labels.get(task.name, slots),
        "rows": tf.constant(layout.max_rows),
    }


def update_bytes(task: Task, layout: Layout) -> int:
    return buffer_bytes(*compiled_update(task, layout))


def main(config: Config) -> None:
    task, planner = planner_for(Job(config))
    plan = planner.choose()
    layout = plan.layout
    print(f"{config.model.model}, {layout.max_rows} rows per replica in {layout.precision}")
    print(f"{describe_layout(plan)}; the planner expects {plan.memory.estimate / GIB:.2f} GiB")
    needed = update_bytes(task, layout) / GIB
    print(f"XLA's buffer assignment: {needed:.2f} GiB of {planner.device.memory_gib:.2f}")


if __name__ == "__main__":
    main(flags.parse("plan", sys.argv[1:]))
