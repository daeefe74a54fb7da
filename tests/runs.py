"""Starts runs as a user does, and reads what they leave."""

import json
import os
import subprocess
import sys

import safetensors.numpy

from tests.forking import Forked
from tpukit import storage
from tpukit.options import as_flag


def command(name, **flags):
    return [sys.executable, "-m", "tpukit", name, *(as_flag(*item) for item in flags.items())]


def start(flags, env=None):
    """A process that trains. Only on the other backend does it import everything anew."""
    line, backend = command("train", **flags), os.environ["KERAS_BACKEND"]
    if flags.get("backend", backend) != backend:
        return subprocess.Popen(line, stderr=subprocess.PIPE, text=True, env=env)
    return Forked(line[line.index("train") :], env)


def weights(folder, name="model.safetensors"):
    return safetensors.numpy.load(storage.read_bytes(f"{folder}/{name}"))


def lines(folder):
    return list(map(json.loads, storage.read_bytes(f"{folder}/metrics.jsonl").splitlines()))


def checkpoints(folder):
    return [int(name[5:]) for name in storage.list_folder(f"{folder}/checkpoints")]
