"""Everything that can be refused before a VM costs money."""

import os
import re
import subprocess
import sys

from tools.launcher import CHECKOUT
from tpukit import storage
from tpukit.config import Config
from tpukit.data.readers import patterns_in
from tpukit.errors import UsageError
from tpukit.jobs.held_out import INPUT_FLAGS

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def check_flags(config: Config) -> None:
    """Refuses a job that needs this machine's disk, or would leave its results on the VM's."""
    for name in ("model", "train_files"):
        config.require(name)
    output_dir = config.require("output_dir")
    if not storage.is_remote(output_dir):
        raise UsageError(
            f"--output_dir={output_dir} would be deleted with the VM. Use gs://BUCKET/FOLDER."
        )
    for name, path in _inputs(config):
        if not storage.is_remote(path):
            raise UsageError(
                f"--{name} names {path}, which the VM will not have. Copy it to a bucket with "
                "`gcloud storage cp --recursive`, and give its gs:// URL."
            )
    if config.data.cache_dir and not storage.is_remote(config.data.cache_dir):
        raise UsageError("--cache_dir is a folder of this machine. Unset it with --cache_dir=.")
    if config.mechanics.tpu or config.mechanics.device not in ("auto", "tpu"):
        raise UsageError("The launcher sets --device and --tpu. Unset them with --device= --tpu=.")


def check_buckets(config: Config) -> None:
    """Finds a mistyped bucket or input. What the VM's account may do is for `doctor` to find."""
    storage.exists(config.require("output_dir"))
    for _, pattern in _inputs(config):
        storage.glob(pattern)


def check_plan(flags: list[str], tpu_type: str) -> None:
    command = [sys.executable, "-m", "tpukit", "plan", f"--accelerator={tpu_type}"]
    status = subprocess.run(command + flags, cwd=CHECKOUT).returncode
    if status == 1:
        raise UsageError(
            "The planner found no fit. Change the job, or try anyway with --skip_plan."
        )
    if status:
        raise UsageError("The planner refused the job, so no VM was created.")


def read_variables(names: list[str]) -> dict[str, str]:
    """The values of `--env`. A wrong argument may be a secret, so no message repeats it."""
    for name in names:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or name not in os.environ:
            raise UsageError(
                "--env takes only the name of an exported variable, since other users can read a "
                "command line. For example: `export HF_TOKEN=...`, then `--env HF_TOKEN`."
            )
    return {name: os.environ[name] for name in names}


def extras(config: Config) -> list[str]:
    """The optional dependencies that the job needs."""
    return ["tfds"] if any(files.startswith("tfds:") for files in _data(config).values()) else []


def _data(config: Config) -> dict[str, str]:
    return {name: config.options()[name] or "" for name in INPUT_FLAGS}


def _inputs(config: Config) -> list[tuple[str, str]]:
    """Each (flag, path) that the job reads. Hub ids and named data sets are not paths."""
    models = [(name, config.options()[name]) for name in ("model", "tokenizer")]
    return [
        *((name, path) for name, path in models if path and not is_hub_id(path)),
        *((name, path) for name, files in _data(config).items() for path in patterns_in(files)),
    ]


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not os.path.exists(name)
