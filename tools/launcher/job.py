"""Sends a job to the VM, starts it detached from ssh, and follows its log. job.sh is the far end.

Flags and variables travel as files, so no shell parses them and no command line holds a secret.
"""

import base64
import io
import re
import secrets
import signal
import sys
import tarfile
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tools.launcher import CHECKOUT
from tools.launcher.gcloud import GcloudError, run
from tools.launcher.logs import Logs
from tools.launcher.terminal import say, write
from tools.launcher.vm import LostError, Vm
from tpukit.errors import UsageError

_SOURCES = ("setup.py", "pyproject.toml", "README.md", "tpukit", "tools")
_SCRIPT = "tpukit-job.sh"
_CHECKOUT = "tpukit-checkout.tar.gz"
_SETTINGS = "tpukit-job.tar.gz"
_BUSY = 75
_TENSORFLOW_PORT = 8470
_REPORT = re.compile(r"^tpukit-job (\d+) (\w+) (\w+) (\d+) end$", re.MULTILINE)
_LOG = re.compile(r"^tpukit-log ([A-Za-z0-9+/=]*) end$", re.MULTILINE)
_LIVE = {"installing", "waiting", "running"}
_STOPPED = {"gone", str(128 + signal.SIGTERM)}
_KNOCK_ON = (1, 128 + signal.SIGABRT)  # how JAX ends a worker when another has failed
# A VM that cannot be reached must be given up before it deletes itself as idle. Its end would look
# like a preemption, and another would be paid for.
_SSH_ATTEMPTS = 10
_SSH_SECONDS = 120
_SSH_AT_ONCE = 8
_SAVE_SECONDS = 300
_BROKEN_POD_SECONDS = 60  # Saving takes all the workers, so there is little to wait for.

T = TypeVar("T")


class Job:
    """One command on each worker that the route uses. They start, stop and fail together."""

    def __init__(
        self, vm: Vm, *, flags: list[str], variables: dict[str, str], extras: list[str]
    ) -> None:
        self.vm = vm
        self.flags = flags
        self.variables = variables
        self.extras = extras
        self.started = False
        self._target = "all" if vm.route.on_every_worker else "0"
        self._workers = 1
        self._logs = Logs(1)
        # Read once, so that editing the checkout does not change a run when it resumes.
        self._code = {
            _SCRIPT: Path(__file__).with_name("job.sh").read_bytes(),
            _CHECKOUT: _pack_checkout(),
        }

    def calls(self) -> list[list[str]]:
        """The gcloud calls that start and follow the job."""
        send = self.vm.scp_call([*self._code, _SETTINGS], self._target)
        return [send, self._call("start ATTEMPT WORKERS"), self._call("report")]

    def pod_flags(self, addresses: list[str]) -> list[str]:
        if not self.vm.route.is_pod:
            return []
        if self.vm.route.on_every_worker:
            return [f"--tpu={self.vm.name}"]
        # Given a name, TensorFlow would ask a deprecated API.
        return ["--tpu=" + ",".join(f"grpc://{each}:{_TENSORFLOW_PORT}" for each in addresses)]

    def start(self) -> None:
        """Starts the job, unless the VM is running it already."""
        self.started, attempt = False, secrets.token_hex(4)
        self._persist(lambda: self._send_and_start(attempt))
        self.started, self._logs = True, Logs(self._workers)

    def follow(self) -> int:
        """Prints the log until the job ends, and returns its exit status."""
        while (states := self._persist(self._report)) <= {*_LIVE, "0"}:
            if states == {"0"}:
                return 0
            if "waiting" in states and "installing" not in states:
                self._persist(lambda: self._ssh("go"))
            self.vm.wait()
        self.vm.wait()  # A preemption can break the job a moment before it shows.
        self._persist(self._check_vm)
        if states & _LIVE and (states := self._persist(self._report)) & _LIVE:
            say("The job has ended on some workers, so it is being stopped on the others.")
            self._persist(lambda: self.stop(_BROKEN_POD_SECONDS))
        if states & _STOPPED:
            raise LostError(f"The job on {self.vm.name} was stopped from outside.")
        failures = sorted(map(int, states - _LIVE - {"0"}))
        return min(failures, key=lambda status: status in _KNOCK_ON)

    def stop(self, seconds: float = _SAVE_SECONDS) -> None:
        """Asks the job to save and exit, and kills it if it has not after `seconds`."""
        run(self._call(f"stop {seconds}"), timeout=seconds + _SSH_SECONDS)
        self._report()

    def _send_and_start(self, attempt: str) -> None:
        addresses = self.vm.addresses() if self.vm.route.is_pod else []  # new with each pod
        self._workers = len(addresses) if self.vm.route.on_every_worker else 1
        lists = {
            "flags": self.flags + self.pod_flags(addresses),
            "variables": [f"{name}={value}" for name, value in self.variables.items()],
            "extras": self.extras,
        }
        files = {**self._code, _SETTINGS: _pack_lists(lists)}
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, name) for name in files]
            for path in paths:
                path.touch(0o600)
                path.write_bytes(files[path.name])
            run(self.vm.scp_call([str(path) for path in paths], self._target), _SSH_SECONDS)
        try:
            self._ssh(f"start {attempt} {self._workers}")
        except GcloudError as error:
            if error.status == _BUSY:
                message = f"{self.vm.name} is running a job with other flags. Wait, or stop it."
                raise UsageError(message) from None
            raise

    def _report(self) -> set[str]:
        """Prints what is new in the logs, and returns the workers' states, as job.sh names them."""
        # gcloud runs a command again if the connection drops, so a worker's last report counts.
        reports = {int(worker): rest for worker, *rest in _REPORT.findall(self._ssh("report"))}
        if len(reports) != self._workers:
            raise GcloudError(f"Not every worker of {self.vm.name} sent a report on the job.")
        attempts, states, sizes = zip(*(reports[each] for each in sorted(reports)), strict=True)
        grown = [n for n, size in enumerate(sizes) if int(size) > self._logs.offsets[n]]
        with ThreadPoolExecutor(_SSH_AT_ONCE) as pool:
            for worker, log in zip(grown, pool.map(self._fetch_log, grown), strict=True):
                write(sys.stdout, self._logs.take(worker, log))
        # A launcher that rejoins a broken pod starts anew only the workers whose job had ended.
        return {*states, "gone"} if len(set(attempts)) > 1 else set(states)

    def _fetch_log(self, worker: int) -> bytes:
        """One worker a call, as gcloud can mix up long lines from several."""
        logs = _LOG.findall(self._ssh(f"log {self._logs.offsets[worker]}", worker))
        if not logs:
            raise GcloudError(f"Worker {worker} of {self.vm.name} sent no log.")
        return base64.b64decode(logs[-1])

    def _persist(self, action: Callable[[], T]) -> T:
        """Retries `action` while the VM is up, and for as long as this machine is offline."""
        failures = 0
        while failures < _SSH_ATTEMPTS:
            try:
                return action()
            except GcloudError as error:
                failure = error
            try:
                self._check_vm()
                failures += 1
            except GcloudError as error:
                say(f"{error}\nCannot reach Google. {self.vm.name} may be running; trying again.")
            self.vm.wait()
        if not self.started or self.vm.is_kept or not self.vm.is_ours():
            raise failure
        self.started = False
        say(str(failure))
        self.vm.delete()
        raise LostError(f"{self.vm.name} had a worker that stopped answering.")

    def _check_vm(self) -> None:
        if (state := self.vm.state()) != "READY":
            self.started = False
            raise LostError(f"{self.vm.name} is {state or 'gone'}.")

    def _ssh(self, command: str, worker: int | None = None) -> str:
        return run(self._call(command, worker), _SSH_SECONDS)

    def _call(self, command: str, worker: int | None = None) -> list[str]:
        target = self._target if worker is None else worker
        return self.vm.ssh_call(f"bash {_SCRIPT} {command}", target)


def _pack_checkout() -> bytes:
    """An archive of the checkout as it is on disk."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name in _SOURCES:
            archive.add(CHECKOUT / name, f"checkout/{name}", filter=_source_only)
    return buffer.getvalue()


def _pack_lists(lists: dict[str, list[str]]) -> bytes:
    """An archive with a file for each list, which has NUL after every item."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, items in lists.items():
            data = "".join(f"{item}\0" for item in items).encode(errors="surrogateescape")
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o600
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def _source_only(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if Path(member.name).name.startswith((".", "__pycache__")) else member
