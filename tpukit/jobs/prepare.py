"""`tpukit prepare`: tokenize once, ahead of training, with no device."""

from typing import Any

from tpukit import storage
from tpukit.config import Config
from tpukit.console import count, say
from tpukit.data import cache
from tpukit.data.manifest import MANIFEST, SKIPPED
from tpukit.data.preparing import Request, write_records
from tpukit.errors import UsageError
from tpukit.jobs.job import Job, describe_records
from tpukit.jobs.own_inputs import protect_inputs


def prepare(config: Config, data: Any = None) -> dict[str, Any]:
    """Returns the number of `examples` and of `shards`, and the counts of the manifest."""
    folder = config.require("output_dir")
    job = Job(config)
    found = job.find("input_files", data)
    if found.source is None:
        raise UsageError(f"{found.folder} is already prepared. Give the files that it came from.")
    with storage.sole_writer(folder):
        storage.settle(folder)
        ours = [name for name in storage.list_folder(folder) if cache.is_prepared_file(name)]
        if MANIFEST in ours and not config.output.overwrite_output_dir:
            raise UsageError(
                f"{folder} already holds a {MANIFEST}. Choose another --output_dir, or add "
                "--overwrite_output_dir to replace it."
            )
        protect_inputs(config, ["input_files"], "output_dir", ours)
        with (
            storage.replacing(folder, [MANIFEST], ours) as staged,
            cache.Cache(config.cache_dir).scratch() as scratch,
        ):
            manifest = write_records(found.source, job.task, Request(True, None), staged, scratch)
    say(describe_records(found.source.name, manifest))
    if config.data.skip_bad_rows:
        say(f"Skipped    rows are listed in {storage.join(folder, SKIPPED)}")
    say(f"Saved      {count(len(manifest.shards), 'shard')} in {folder}")
    return {"examples": manifest.examples, "shards": len(manifest.shards), **manifest.counts}
