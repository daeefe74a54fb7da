"""Reads the weights that TensorFlow programs saved, under the names that PyTorch gives them."""

import functools
import os
import re
import tempfile
from collections.abc import Mapping

import numpy as np

from tpukit import storage
from tpukit.devices import startup
from tpukit.errors import UsageError
from tpukit.hub.source import ModelSource
from tpukit.hub.tensor_files import Tensors

_USUAL_INDEXES = ("bert_model.ckpt.index", "model.ckpt.index")


def open_h5(path: str, name: str) -> Tensors:
    """A tf_model.h5 of transformers, which has each weight at layer/model/layer/.../kernel:0."""
    import h5py

    tensors = {}

    def note(place: str, item: object) -> None:
        if isinstance(item, h5py.Dataset):
            layer, *parts = place.removesuffix(":0").split("/")
            inner = parts[parts.index(layer) + 1 :] if layer in parts else parts[1:] or parts
            ours = "/".join([layer.rpartition("___")[2], *inner]).replace("_._", "/")
            tensors[_renamed(ours)] = lambda: _laid_out(ours, item[()])

    try:
        h5py.File(path).visititems(note)
    except OSError as error:
        raise UsageError(f"{name} is damaged or cut off: {error}") from None
    return tensors


def checkpoint_files(source: ModelSource) -> list[str]:
    """The index and data of a checkpoint of google-research/bert: the last, if it has several."""
    if source.on_hub:
        stems = [name.removesuffix("index") for name in _USUAL_INDEXES if source.fetch(name)]
        return [stem + end for stem in stems[:1] for end in ("index", "data-00000-of-00001")]
    names = storage.list_folder(source.location)
    indexes = [name for name in names if re.search(r"ckpt.*\.index$", name)]
    if not indexes:
        return []
    last = max(indexes, key=lambda name: list(map(int, re.findall(r"\d+", name))))
    data = last.removesuffix("index") + "data-"
    return [last, *([name for name in names if name.startswith(data)] or [f"{data}*"])]


def open_checkpoint(files: Mapping[str, str], name: str) -> Tensors:
    startup.load_tensorflow()
    import tensorflow as tf

    with tempfile.TemporaryDirectory() as folder:  # a cache keeps the files under other names
        for file, path in files.items():
            os.symlink(os.path.abspath(path), os.path.join(folder, file))
        try:
            reader = tf.train.load_checkpoint(
                f"{folder}/{next(iter(files))}".removesuffix(".index")
            )
            values = {
                key: reader.get_tensor(key)
                for key in reader.get_variable_to_shape_map()
                if key.startswith(("bert/", "cls/")) and "adam" not in key.lower()
            }
        except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
            raise UsageError(f"{name} is damaged or cut off: {error}") from None
    return {_renamed(key): functools.partial(_laid_out, key, x) for key, x in values.items()}


def _renamed(name: str) -> str:
    name = re.sub(r"/layer_(\d+)/", r"/layer/\1/", name)
    name = re.sub(r"_embeddings(/embeddings)?$", "_embeddings/weight", name)
    name = re.sub(r"/kernel$", "/weight", name).replace("/output_bias", "/bias")
    return name.replace("/", ".")


def _laid_out(name: str, value: np.ndarray) -> np.ndarray:
    return value.T if name.endswith("/kernel") else value
