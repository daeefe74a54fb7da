import os
from pathlib import Path

import pytest

os.environ.update(TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true")  # no metadata server, ever

pytest_plugins = ["tests.buckets"]


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the real data sets are not in {folder}")
    return folder
