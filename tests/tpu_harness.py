"""Checks that a step is a valid TPU program, on a machine that has no TPU.

The step is traced under a real eight-core TPUStrategy and put through TensorFlow's TPU bridge.
Nothing runs on a device. Only the tensorflow-tpu build lists the TPU's kernels, so this code runs
in a subprocess that imports that build.
"""

import collections
import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests import hurry
from tpukit.devices import startup

ROOT = Path(__file__).parents[1]
_HOST = "/job:localhost/replica:0/task:0/device:"
_DEVICES = [f"{_HOST}CPU:0", f"{_HOST}TPU_SYSTEM:0", *(f"{_HOST}TPU:{i}" for i in range(8))]
_STRUCTURE = {"Yield", "WhileRegion", "IfRegion"}  # the bridge's own spelling of control flow


def tpu_build():
    """The environment in which a subprocess imports tensorflow-tpu."""
    import pytest

    build = Path(os.environ.get("TPUKIT_TPU_BUILD") or Path(sys.prefix) / "tensorflow-tpu")
    if not build.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"the tensorflow-tpu build is not in {build}; `make test` installs it"
        )
    return {**os.environ, "PYTHONPATH": str(build), "TPU_SKIP_MDS_QUERY": "1"}


def run_on_tpu_build(module, *arguments):
    """Runs `python -m module` with a TPU's compiler flags, and returns its last line's JSON."""
    environment = {**tpu_build(), "TF_XLA_FLAGS": startup.tpu_xla_flags()}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def tpu_strategy():
    import tensorflow as tf
    from tensorflow.python.tpu.tpu_system_metadata import TPUSystemMetadata

    hurry.tracing()
    device = collections.namedtuple("device", "name device_type")
    listed = [device(name, name.split(":")[-2]) for name in _DEVICES]
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec({}))
    resolver.tpu_hardware_feature = None
    resolver.get_tpu_system_metadata = lambda: TPUSystemMetadata(8, 1, 8, None, listed)
    tf.config.set_soft_device_placement(True)
    return tf.distribute.TPUStrategy(resolver)


@dataclasses.dataclass
class Program:
    """What the bridge would hand to the TPU's compiler."""

    programs: int
    ops: dict  # how often each occurs
    ops_in_loops: list
    without_kernel: list
    dynamic_shapes: list  # the ops whose results have an unknown dimension
    outside_compiled: bool
    matmuls: list  # the two operands of each, such as ["bfloat16", 256, 32]


def inspect_program(concrete_function):
    import tensorflow as tf

    module = tf.mlir.experimental.convert_function(concrete_function, pass_pipeline="")
    devices = ", ".join(f'"{name}"' for name in _DEVICES)
    module = module.replace(
        "module attributes {", f"module attributes {{tf.devices = [{devices}], ", 1
    )
    module = tf.mlir.experimental.run_pass_pipeline(module, "tf-replicated-clustering-bridge-v2")
    functions = {
        re.match(r'"?([^("]+)', text)[1]: text
        for text in re.split(r"\n  func\.func (?:private |public )?@", module)[1:]
    }

    def reachable(names):
        seen, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                pending += re.findall(r'= @"?([\w.]+)', functions[name])
        return "\n".join(functions[name] for name in seen)

    entries = re.findall(r'tf_device\.cluster_func.*?func = @"?([\w.]+)', module)
    text = reachable(entries)
    ops = collections.Counter(_ops(text))
    traced = list(_replicated_ops(concrete_function.graph))
    assert traced
    return Program(
        programs=len(entries),
        ops=dict(ops),
        ops_in_loops=sorted(
            {*_ops(reachable(re.findall(r'body = @"?([\w.]+)', text)))} | _looped(text)
        ),
        without_kernel=sorted(ops.keys() - _tpu_kernels() - _STRUCTURE),
        dynamic_shapes=sorted({op.type for op in traced if not all(map(_is_static, op.outputs))}),
        outside_compiled=bool(re.search("_xla_outside_compilation|XlaHostCompute", module)),
        matmuls=[
            [[x.dtype.name, *(x.shape or ())] for x in op.inputs]
            for op in traced
            if "MatMul" in op.type
        ],
    )


def _replicated_ops(graph, inside=False):
    """Shapes are read from the graph, as the bridge learns a variable's only when it runs."""
    for op in graph.get_operations():
        replicated = inside or "_tpu_replicate" in op.node_def.attr
        if replicated and op.type != "Placeholder":
            yield op
        for attribute in op.node_def.attr.values():
            if attribute.func.name:
                function = graph._get_function(attribute.func.name)
                yield from _replicated_ops(function.graph, replicated)


def _is_static(tensor):
    return not tensor.dtype.is_numpy_compatible or tensor.shape.is_fully_defined()


def check_program(concrete_function):
    """Asserts that the function holds one static TPU program with a kernel for every op."""
    program = inspect_program(concrete_function)
    assert program.programs == 1, program.programs
    assert not program.without_kernel, program.without_kernel
    assert not program.dynamic_shapes, program.dynamic_shapes
    assert not program.outside_compiled
    return program


def _ops(text):
    return re.findall(r'"tf\.(\w+)"', text)


def _looped(text):
    regions = re.findall(r'^( +)[^\n]*"tf\.WhileRegion"(.*?)^\1\}\)', text, re.M | re.S)
    return {op for _, region in regions for op in _ops(region)}


def _tpu_kernels():
    import contextlib

    import tensorflow as tf
    from tensorflow.python.framework import kernels

    with contextlib.suppress(tf.errors.OpError):  # the first use of XLA registers its kernels
        tf.function(tf.negative, jit_compile=True)(tf.ones(1))
    registered = kernels.get_all_registered_kernels().kernel
    return {kernel.op for kernel in registered if kernel.device_type == "XLA_TPU_JIT"}
