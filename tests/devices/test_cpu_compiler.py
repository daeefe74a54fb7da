import subprocess
import sys

import pytest

# XLA splits a long sum into a tree, unless it was told not to.
SCRIPT = """
import os, sys, tpukit
if sys.argv[1] == "connect":
    tpukit.connect("cpu")
else:
    tpukit.predict(model=sys.argv[1], data={"text": ["w1"]})
import tensorflow as tf
total = tf.function(lambda x: tf.reduce_sum(x), jit_compile=True)
program = total.experimental_get_compiler_ir(tf.ones(4096))(stage="optimized_hlo")
print("reduce-window" in program, repr(os.environ.get("XLA_FLAGS", "")))
"""


@pytest.mark.parametrize("trainer", [False, True])
def test_only_the_trainer_changes_xlas_flags_and_no_child_inherits_them(tiny_model, trainer):
    wide = tiny_model(head="ForSequenceClassification", hidden_size=256)
    command = [sys.executable, "-c", SCRIPT, wide if trainer else "connect"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.split() == [str(not trainer), "''"]
