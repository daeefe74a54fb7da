"""`tpukit export`: a trained model as ONNX or a SavedModel, checked before it is put in place."""

import importlib.util
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tpukit import storage
from tpukit.config import Config
from tpukit.console import say
from tpukit.devices import backends, startup
from tpukit.errors import TpukitError, UsageError
from tpukit.hub.export import MODEL_FILES, write_pretrained
from tpukit.hub.tokenizer import TOKENIZER_FILES
from tpukit.jobs.job import Job
from tpukit.jobs.trained import load_network, settle_task, trained_job
from tpukit.models.heads.modules import Modules
from tpukit.models.spec import ModelSpec

if TYPE_CHECKING:
    from tpukit.engines.tensorflow.portable import Portable, Runner

_FILES = {  # the first is the one that a program opens
    "onnx": ("model.onnx", "model.onnx_data"),
    "saved_model": ("saved_model.pb", "variables", "fingerprint.pb"),
}
_ONNX_PACKAGES = ("onnx", "onnxruntime", "tf2onnx")
_LONGEST_PROBE = 1100  # past any window, and several of attention's blocks with a part of one
_TOLERANCE = 1e-3  # of the largest output; float32's rounding comes to about a hundredth of that


def export(config: Config) -> dict[str, Any]:
    """Returns the graph's `path`, `inputs` and `outputs`, and its largest `difference`."""
    folder, kind = config.require("output_dir"), config.files.format
    if kind == "onnx" and not all(map(importlib.util.find_spec, _ONNX_PACKAGES)):
        raise UsageError(
            f"--format=onnx needs {', '.join(_ONNX_PACKAGES)}. In tpukit's folder, run "
            "`pip install '.[onnx]'`."
        )
    if backends.settle(config.mechanics) != "tensorflow":
        return _in_new_process(config)
    job = trained_job(config, predicting=True)
    _replaceable(config)  # before the work, and again once the folder is held
    settle_task(job)
    modules = Modules.of_config(job.task.head_config())
    if modules.do_lower_case or (any(modules.prompts.values()) and not modules.include_prompt):
        raise UsageError(
            f"{job.source} lower-cases text before its tokenizer, or leaves its prompts out of the "
            "pooling. A graph would do neither, so serve it with tpukit.load."
        )
    storage.check_writable(folder)
    with storage.sole_writer(folder), tempfile.TemporaryDirectory() as scratch:
        outdated = _replaceable(config)
        result = _convert(job, scratch)
        vital = [name for name in outdated if "." in name]  # a folder is replaced file by file
        with storage.replacing(folder, vital, outdated) as staged:
            for file in filter(pathlib.Path.is_file, pathlib.Path(scratch).rglob("*")):
                storage.download(str(file), storage.join(staged, str(file.relative_to(scratch))))
            _describe(job, staged)
    path = storage.join(folder, _FILES[kind][0]) if kind == "onnx" else folder
    say(f"Checked    against the model: the outputs differ by {result['difference']:.1e} at most")
    if (settings := job.task.settings).get("pooled"):
        say(
            f"Note       The model reads a document in windows of {settings['max_seq_length']:,} "
            f"tokens that share {settings['doc_stride']:,}. The graph scores one window in a row: "
            "average a document's logits by their numbers of tokens."
        )
    say(f"Saved      {path}")
    return {"path": path, **result}


def _replaceable(config: Config) -> list[str]:
    """What the export takes the place of. Beside weights, a graph would outlive its model."""
    folder = config.require("output_dir")
    storage.settle(folder)
    present = set(storage.list_folder(folder))
    if present & set(MODEL_FILES) - {"config.json"}:
        raise UsageError(
            f"{folder} holds a model's weights. An export needs a folder of its own: give another "
            "--output_dir."
        )
    kinds = [kind for kind in _FILES if kind == config.files.format or _FILES[kind][0] in present]
    names = [*(name for kind in kinds for name in _FILES[kind]), "config.json", *TOKENIZER_FILES]
    if (lost := sorted(present & set(names))) and not config.output.overwrite_output_dir:
        raise UsageError(
            f"{folder} already holds {', '.join(lost)}. Choose another --output_dir, or add "
            "--overwrite_output_dir to replace that."
        )
    return names


def _convert(job: Job, folder: str) -> dict[str, Any]:
    startup.load_tensorflow()
    from tpukit.engines.tensorflow import portable

    tokenizer = _tokenizer(job)
    given = getattr(tokenizer, "model_input_names", ["token_type_ids"])
    has_types = job.task.spec.type_vocab_size > 1 and "token_type_ids" in given
    names = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
    with portable.on_cpu(), startup.quietly():
        network = load_network(job, "float32", portable.on_cpu, portable.on_cpu)
        model = portable.Portable(network, names, job.task.output)
        exported = getattr(model, f"write_{job.config.files.format}")(folder)
        return {"inputs": names, **_checked(model, exported)}


def _checked(model: "Portable", exported: "Runner") -> dict[str, Any]:
    """Compares each row of some padded batches with what the model makes of that row alone."""
    worst = 0.0
    for batch in _probes(model.network.spec, model.inputs):
        found = exported(batch)
        for row, length in enumerate(batch["attention_mask"].sum(1)):
            alone = model({name: x[row : row + 1, :length] for name, x in batch.items()})
            for name, (expected,) in alone.items():
                expected = np.asarray(expected)
                difference = float(np.abs(found[name][row][: len(expected)] - expected).max())
                if not difference <= _TOLERANCE * np.abs(expected).max() + 1e-5:
                    raise TpukitError(
                        f"The exported {name} differ from the model's by {difference:.3g}, on "
                        f"{length} tokens. Nothing was written. Either the weights are not finite, "
                        "or the libraries that convert and run the graph do not go together."
                    )
                worst = max(worst, difference)
    return {"outputs": list(alone), "difference": worst}


def _probes(spec: ModelSpec, names: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
    """Random tokens in batches of several sizes, with padding, both long and short."""
    random = np.random.default_rng(0)
    for lengths in ([min(spec.max_length, _LONGEST_PROBE)], [min(spec.max_length, 11), 2, 4]):
        real = np.arange(lengths[0]) < np.array(lengths)[:, None]
        batch = {
            "input_ids": np.where(real, random.integers(spec.vocab_size, size=real.shape), 0),
            "attention_mask": real,
            "token_type_ids": real * random.integers(2, size=real.shape),
        }
        yield {name: batch[name].astype(np.int64) for name in names}


def _tokenizer(job: Job) -> Any | None:
    return job.task.tokenizing.as_trained(by_word=job.task.label_form == "tags")


def _describe(job: Job, folder: str) -> None:
    if (tokenizer := _tokenizer(job)) is not None:
        write_pretrained(folder, tokenizer)
    config = {**job.task.spec.config, **job.task.head_config()}
    storage.write_bytes(storage.join(folder, "config.json"), json.dumps(config, indent=2).encode())


def _in_new_process(config: Config) -> dict[str, Any]:
    """The graph is TensorFlow's, and a process has only one backend of Keras."""
    own = ["--backend=tensorflow", "--shard_optimizer=auto", "--device=cpu", "--tpu="]
    flags = [*config.to_flags(), f"--format={config.files.format}", *own]
    paths = [str(pathlib.Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    settings = {backends.VARIABLE: "tensorflow", "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    done = subprocess.run(
        [sys.executable, "-m", "tpukit", "export", *flags],
        env={**os.environ, **settings},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        kind = UsageError if done.returncode == UsageError.exit_status else TpukitError
        message = f"\n{done.stderr}".rpartition("\ntpukit: ")[2].strip()
        raise kind(message or f"The export ended with status {done.returncode}.")
    say(done.stderr.rstrip())
    return json.loads(done.stdout.splitlines()[-1])
