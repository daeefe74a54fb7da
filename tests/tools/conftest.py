import json
import os
import py_compile
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from tools import launch as launcher
from tools.launcher import job, preflight
from tpukit import storage

HERE = Path(__file__).parent
# All that PATH has besides the stand-ins. None opens a connection, so no script can reach Google,
# even on a machine that has gcloud and curl.
REAL_PROGRAMS = (
    "base64 bash cat cmp cp dirname flock grep gzip ln mkdir mv realpath rev rm sed setsid "
    "sleep stat tail tar touch true wc"
)
# The startup script's `sleep`: a minute passes when a test writes a line to the VM's clock.
SLEEP = '#!/bin/sh\nexec 3<>"$VM_ROOT/clock"; echo >>"$VM_ROOT/slept"; read -r _ <&3\n'
RUN = "import sys; sys.path.append({0!r}); import {1}; {1}.main()"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Cloud:
    """The folder behind the stand-ins for gcloud, curl, python3, pip and tpukit."""

    wait_until = staticmethod(wait_until)

    def __init__(self, folder, compiled):
        self.folder = folder
        for name in ("bin", "clock", "disks", "tpu-vm", "queued-resources"):
            (folder / name).mkdir(parents=True)
        for name in REAL_PROGRAMS.split():
            (folder / "bin" / name).symlink_to(shutil.which(name))
        for name in ("gcloud", "curl"):
            command = shlex.join([sys.executable, "-IS", "-c", RUN.format(str(compiled), name)])
            self._add_program(f"bin/{name}", f'#!/bin/sh\nexec {command} "$@"\n')
        self._add_program("clock/sleep", SLEEP)
        self.add_stand_ins("python3", "tpukit")
        (folder / "calls").touch()
        self.faults()
        self.grant("roles/editor")

    def _add_program(self, path, text):
        (self.folder / path).write_text(text)
        (self.folder / path).chmod(0o755)

    def add_stand_ins(self, *names):
        for name in names:
            (self.folder / "bin" / name).symlink_to(HERE / "stand_in.sh")

    def faults(self, **by_verb):
        (self.folder / "faults.json").write_text(json.dumps(by_verb))

    def grant(self, role, account="123-compute@developer.gserviceaccount.com", **more):
        """Makes `role` the account's only one."""
        bindings = [
            {"role": "roles/tpu.admin", "members": ["user:me@example.com"]},
            {"role": role, "members": [f"serviceAccount:{account}"], **more},
        ]
        (self.folder / "policy.json").write_text(json.dumps({"bindings": bindings}))

    def script(self, step, *lines):
        """Gives each call of a step (train, doctor, pip, ...) a line of shell to run."""
        (self.folder / f"{step}.script").write_text("\n".join(lines) + "\n")

    def arguments(self, step):
        path = self.folder / f"{step}.calls"
        lines = path.read_text().splitlines() if path.exists() else []
        return [line.split("\0")[:-1] for line in lines]

    def calls(self, *verbs):
        """The calls of `gcloud compute tpus`."""
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call for call in calls if not verbs or call[3] in verbs]

    def lifecycle(self):
        return [call[3] for call in self.calls("create", "delete")]

    def add_vm(self, name, state):
        node = {"name": f"projects/p/nodes/{name}", "state": state}
        (self.folder / "tpu-vm" / name).write_text(json.dumps(node))

    def resources(self):
        return os.listdir(self.folder / "tpu-vm") + os.listdir(self.folder / "queued-resources")

    def home(self, name, worker=0):
        return self.folder / f"disks/{name}/{worker}/home/me"

    def follow_advice(self, message):
        """Runs the last command that the launcher suggested."""
        advice = [line for line in message.splitlines() if line.startswith("  gcloud")]
        subprocess.run(shlex.split(advice[-1]), check=True)

    def pass_minutes(self, name, minutes):
        """Returns once the VM's startup script has dealt with them, or the VM is gone."""
        disk = self.folder / "disks" / name / "0"

        def sleeps():
            with suppress(FileNotFoundError):
                return (disk / "slept").stat().st_size
            return 0

        wait_until(sleeps)
        goal = sleeps() + minutes
        with open(disk / "clock", "r+b", buffering=0) as clock:
            clock.write(b"\n" * minutes)
            wait_until(lambda: sleeps() == goal or name not in self.resources())

    def switch_off(self):
        jobs = self.folder.glob("disks/*/*/home/me/tpukit-job/pid")
        running = [pid for pid in jobs if not pid.with_name("status").exists()]
        for pid in [*running, *self.folder.glob("disks/*/*/boot.pid")]:
            with suppress(ProcessLookupError):
                os.killpg(int(pid.read_text()), signal.SIGKILL)


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """The stand-ins as bytecode, since Python would otherwise compile them for every call."""
    folder = tmp_path_factory.mktemp("stand-ins")
    for name in ("gcloud", "curl"):
        py_compile.compile(HERE / f"{name}.py", folder / f"{name}.pyc", doraise=True)
    return folder


@pytest.fixture
def only_scripts(monkeypatch):
    """Sends the VM what its stand-ins run, as the whole checkout takes long to pack and unpack."""
    monkeypatch.setattr(job, "_SOURCES", ("tools/install_tpu.sh", "tools/launcher/job.sh"))


@pytest.fixture
def cloud(tmp_path, monkeypatch, compiled):
    cloud = Cloud(tmp_path / "the cloud", compiled)
    monkeypatch.setenv("FAKE_CLOUD", str(cloud.folder))
    monkeypatch.setenv("PATH", str(cloud.folder / "bin"))
    monkeypatch.delenv("CLOUDSDK_CORE_PROJECT", raising=False)
    yield cloud
    cloud.switch_off()


@pytest.fixture
def planner(monkeypatch):
    planner = SimpleNamespace(returncode=0, commands=[])

    def run(command, **options):
        planner.commands.append(command)
        return planner

    monkeypatch.setattr(preflight, "subprocess", SimpleNamespace(run=run))
    return planner


@pytest.fixture
def argv(bucket, tmp_path):
    storage.write_bytes(f"{bucket.url}/train.csv", b"text,label\ngood,1\nbad,0\n")
    for name in ("config.json", "model.safetensors"):
        storage.write_bytes(f"{bucket.url}/model/{name}", b"{}")
    flagfile = tmp_path / "job.flags"
    flagfile.write_text(
        f"# A job.\n--model={bucket.url}/model\n--batch_size=64\n"
        f"--train_files={bucket.url}/*.csv\n--output_dir={bucket.url}/run\n"
    )
    return ["--tpu_type=v3-8", "--zone=us-b", "--poll_seconds=0.01", f"--flagfile={flagfile}"]


@pytest.fixture
def launch(argv, cloud, planner, only_scripts, capfd):
    def launch(*more):
        status = launcher.main([*argv, *more])
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return launch


@pytest.fixture
def spawn(argv, cloud):
    """Starts the launcher as a program, and returns once the file `until` is in the cloud."""
    processes = []

    def spawn(*more, until):
        process = subprocess.Popen(
            [sys.executable, launcher.__file__, "--skip_plan", *argv, *more],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        processes.append(process)
        wait_until(lambda: (cloud.folder / until).exists() or process.poll() is not None)
        assert process.poll() is None, process.stdout.read()
        return process

    yield spawn
    for process in processes:
        process.kill()
        process.wait()
