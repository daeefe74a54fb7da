import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("0.1.0"), tmp_path / "stored"))
