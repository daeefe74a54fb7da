from tests.jobs.conftest import job, test_file  # noqa: F401
