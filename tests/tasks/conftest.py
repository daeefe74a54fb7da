import pytest

from tpukit.config import Config
from tpukit.data.preparing import Request
from tpukit.jobs.job import Job


@pytest.fixture
def encode(tiny_model):
    """The task, and its records of `data` in order."""

    def encode(task, data, model=None, **flags):
        job = Job(Config.from_options(model=model or tiny_model(), task=task, **flags))
        records = job.records(job.find("train_files", data), Request(False, labelled=True))
        job.task.settle(records.manifest)
        return job.task, records

    return encode
