"""The steps of `tf2onnx.convert.from_function`, with a choice of its optimizers."""

import logging
from typing import Any

import tensorflow as tf
from tf2onnx import convert, optimizer, tf_loader, tfonnx

_OPSET = 17
# Not the one for reshapes. It says "as in the input" for a size, and another then swaps that input.
_OPTIMIZERS = {
    "transposes": optimizer.TransposeOptimizer,
    "constants": optimizer.ConstFoldOptimizer,
    "duplicates": optimizer.MergeDuplicatedNodesOptimizer,
    "identities": optimizer.IdentityOptimizer,
    "neighbours": optimizer.BackToBackOptimizer,
    "einsums": optimizer.EinsumOptimizer,
}


def converted(function: Any) -> Any:
    """The ONNX model of a concrete function that reads no variables."""
    logging.getLogger("tf2onnx").setLevel(logging.ERROR)
    inputs, outputs = ([x.name for x in side] for side in (function.inputs, function.outputs))
    frozen = tf_loader.from_function(function, inputs, outputs)
    with tf.Graph().as_default() as theirs:
        tf.import_graph_def(frozen, name="")
        graph = tfonnx.process_tf_graph(
            theirs,
            opset=_OPSET,
            input_names=inputs,
            output_names=outputs,
            tensors_to_rename=convert.tensor_names_from_structed(function, inputs, outputs),
        )
        # To catch errors, it would copy the whole graph before every step.
        return optimizer.optimize_graph(graph, False, _OPTIMIZERS).make_model("")
