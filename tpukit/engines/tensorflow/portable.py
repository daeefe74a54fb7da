"""Writes a network as a graph that runs without tpukit, and opens such a graph again.

Its inputs are a tokenizer's padded int64 matrices, of any batch size and length.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tpukit.engines.tensorflow import tracing
from tpukit.engines.tensorflow.compilers import OpByOp
from tpukit.models import padded
from tpukit.models.mode import Mode
from tpukit.models.network import Network
from tpukit.models.ops import Tensor, Tensors

Runner = Callable[[Mapping[str, np.ndarray]], dict[str, np.ndarray]]

ONNX_FILE = "model.onnx"
_LARGEST_PROTO = 2**31 - 2**24  # protobuf's limit, less room for the graph itself


class _Flat(OpByOp):
    loops = False  # they are slow to convert, and not every runtime has them


@dataclasses.dataclass(frozen=True)
class Portable:
    network: Network
    inputs: Sequence[str]  # `input_ids`, `attention_mask` and maybe `token_type_ids`
    output: Callable[[Tensor, Tensors], Tensor]  # the task's, which may shorten a vector

    def __call__(self, inputs: Tensors) -> Tensors:
        architecture = self.network.architecture
        ids, real, *types = (tf.cast(inputs[name], tf.int32) for name in self.inputs)
        rows = padded.rows_of(architecture, ids, real, types[0] if types else tf.zeros_like(ids))
        head, logits = architecture.head, self.network(rows, mode=Mode(_Flat()))
        logits = self.output(logits, rows) if head.reads == "first" else logits
        outputs = padded.outputs_of(architecture, logits, real)
        return outputs if isinstance(outputs, dict) else {head.output_name: outputs}

    def write_saved_model(self, folder: str) -> Runner:
        module = tf.Module()
        module.weights = [weight.value for weight in self.network.weights]
        module.serve = tracing.function(self.__call__, input_signature=[self._specs])
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(module, folder, module.serve, options)

        loaded = tf.saved_model.load(folder)

        def run(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            tensors = tf.nest.map_structure(tf.constant, inputs)
            return {
                k: x.numpy() for k, x in loaded.signatures["serving_default"](**tensors).items()
            }

        return run

    def write_onnx(self, folder: str) -> Runner:
        import onnx
        import onnxruntime

        path, weights = os.path.join(folder, ONNX_FILE), self.network.named_weights()
        model = self._onnx_graph()
        graph = model.graph
        for value in list(graph.input):
            if value.name in weights:
                graph.input.remove(value)
                array = weights[value.name].numpy()
                graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
        is_large = 4 * self.network.architecture.parameters > _LARGEST_PROTO
        onnx.save(model, path, save_as_external_data=is_large, location=f"{ONNX_FILE}_data")
        del model, graph

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))

    def _onnx_graph(self) -> Any:
        """With the weights as inputs. As constants, they are copied often, and limited to 2 GB."""
        from tpukit.engines.tensorflow.to_onnx import converted

        weights, width = self.network.named_weights(), len(self.inputs)
        shapes: dict[str, tf.TensorShape] = {}

        def function(*tensors: tf.Tensor) -> Tensors:
            with keras.StatelessScope(list(zip(weights.values(), tensors[width:], strict=True))):
                outputs = self(dict(zip(self.inputs, tensors, strict=False)))
            shapes.update({name: x.shape for name, x in outputs.items()})
            return outputs

        specs = [tf.TensorSpec(x.shape, tf.float32, name) for name, x in weights.items()]
        traced = tracing.function(function).get_concrete_function(*self._specs.values(), *specs)
        model = converted(traced)
        model.graph.name = self.network.architecture.head.task
        shapes.update({name: spec.shape for name, spec in self._specs.items()})
        for value in (*model.graph.input, *model.graph.output):
            if value.name in shapes:
                sizes = zip(shapes[value.name], ("batch", "length", None), strict=False)
                named = [size or axis for size, axis in sizes]
                tensor = value.type.tensor_type
                value.type.CopyFrom(_tensor_type(tensor.elem_type, named))
        return model

    @property
    def _specs(self) -> dict[str, tf.TensorSpec]:
        return {name: tf.TensorSpec([None, None], tf.int64, name) for name in self.inputs}


def _tensor_type(kind: int, shape: Sequence[int | str | None]) -> Any:
    import onnx

    return onnx.helper.make_tensor_type_proto(kind, shape)


def on_cpu() -> Any:
    """A GPU's float32 matmuls round more than the check allows."""
    return tf.device("CPU:0")
