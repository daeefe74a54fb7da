import pytest

from tpukit.config import Config
from tpukit.data.preparing import Request
from tpukit.jobs.job import Job


@pytest.fixture
def load(tiny_model):
    """The settled task and the records of `data`, as training would have them if `shuffled`."""

    def load(data, model=None, shuffled=False, **flags):
        job = Job(Config.from_options(model=model or tiny_model(), **flags))
        records = job.records(job.find("train_files", data), Request(shuffled, labelled=True))
        job.task.check_flags()
        job.task = job.task.settled(records.manifest)
        return job.task, records

    return load
