"""tpukit with its defaults, through the command line or through Python."""

import contextlib
import io
import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import tpukit
from tools.bench.race.job import Job, Result, serve
from tpukit.cli import main
from tpukit.devices import startup

_DATA = {  # each command's flag for a file, and its argument for data in memory
    "train": ("train_files", "train_data"),
    "evaluate": ("test_files", "data"),
    "predict": ("input_files", "data"),
}


def run(job: Job, interface: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        flags = {"model": job.model, "task": job.task, "max_seq_length": job.length}
        flags.update(device="cpu", precision=job.precision, cache_dir=f"{folder}/cache")
        if job.command == "train":
            return _train(job, interface, flags, Path(folder, "run"))
        answers = _call(job, interface, flags)
    if job.command == "evaluate":
        return Result(losses=[answers["loss"]])
    return Result(predictions=[answer["prediction"] for answer in answers])


def _train(job: Job, interface: str, flags: dict[str, Any], folder: Path) -> Result:
    flags.update(
        output_dir=str(folder),
        overwrite_output_dir=True,
        batch_size=job.batch_size,
        learning_rate=job.learning_rate,
        lr_scheduler_type="constant",
        num_train_epochs=job.epochs,
    )
    if job.epochs > 1:
        examples = tpukit.plan(train_files=job.file, accelerator="cpu", **flags)["examples"]
        flags.update(logging_steps=math.ceil(examples / job.batch_size))
    # A rehearsal compiles the kernels for every size of batch, as a long run does early on.
    for _ in range(1 + job.steady):
        _call(job, interface, flags)
    epochs = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    return Result([e["tokens_per_second"] for e in epochs[1:]], [e["loss"] for e in epochs])


def _call(job: Job, interface: str, flags: dict[str, Any]) -> Any:
    flag, argument = _DATA[job.command]
    if interface == "python":
        rows = job.rows()
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        return getattr(tpukit, job.command)(**flags, **{argument: columns})
    sys.argv[1:] = [job.command, *(f"--{k}={v}" for k, v in {**flags, flag: job.file}.items())]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            main.run()
        except SystemExit as end:
            if end.code:
                raise
    if job.command == "predict":
        return list(map(json.loads, printed.getvalue().splitlines()))
    return json.loads(printed.getvalue() or "null")


def _import(job: Job) -> None:
    """What a notebook's first call has imported already."""
    startup.load_tensorflow()
    from transformers import AutoTokenizer  # noqa: F401

    import tpukit.jobs.infer  # noqa: F401


if __name__ == "__main__":
    serve(run, _import if sys.argv[1] == "python" else None)
