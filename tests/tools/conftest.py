import json
import os
import shlex
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

HERE = Path(__file__).parent


class Cloud:
    """The folder behind the stand-ins for gcloud, python3, pip and tpukit."""

    def __init__(self, folder):
        self.folder = folder
        for name in ("bin", "homes", "tpu-vm", "queued-resources"):
            (folder / name).mkdir(parents=True)
        gcloud = shlex.join([sys.executable, "-IS", str(HERE / "gcloud.py")])
        (folder / "bin/gcloud").write_text(f'#!/bin/sh\nexec {gcloud} "$@"\n')
        (folder / "bin/gcloud").chmod(0o755)
        for name in ("python3", "tpukit"):
            (folder / "bin" / name).symlink_to(HERE / "stand_in.sh")
        (folder / "calls").touch()
        self.faults()

    def faults(self, **by_verb):
        (self.folder / "faults.json").write_text(json.dumps(by_verb))

    def script(self, step, *lines):
        """Gives each call of a step (train, doctor, pip, ...) a line of shell to run."""
        (self.folder / f"{step}.script").write_text("\n".join(lines) + "\n")

    def arguments(self, step):
        path = self.folder / f"{step}.calls"
        lines = path.read_text().splitlines() if path.exists() else []
        return [line.split("\0")[:-1] for line in lines]

    def calls(self, *verbs):
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call for call in calls if not verbs or call[3] in verbs]

    def add_vm(self, name, state):
        node = {"name": f"projects/p/nodes/{name}", "state": state}
        (self.folder / "tpu-vm" / name).write_text(json.dumps(node))

    def resources(self):
        return os.listdir(self.folder / "tpu-vm") + os.listdir(self.folder / "queued-resources")


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    cloud = Cloud(tmp_path / "the cloud")
    monkeypatch.setenv("FAKE_CLOUD", str(cloud.folder))
    monkeypatch.setenv("PATH", f"{cloud.folder / 'bin'}{os.pathsep}{os.defpath}")
    yield cloud
    for pid in cloud.folder.glob("homes/*/tpukit-job/pid"):
        if not pid.with_name("status").exists():
            with suppress(ProcessLookupError):
                os.killpg(int(pid.read_text()), signal.SIGKILL)
