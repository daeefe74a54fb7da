"""The life of a TPU VM, through gcloud."""

import json
import re
import secrets
import shlex
import subprocess
import time
from dataclasses import dataclass, field
from typing import Any

from tools.launcher.terminal import say
from tpukit.errors import TpukitError, UsageError

_OWNER_LABEL = "tpukit-launch"
_NO_CAPACITY = re.compile(r"no more capacity|insufficient capacity", re.IGNORECASE)
_DELETE_ATTEMPTS = 4
_POLLS_PER_PAUSE = 6


class GcloudError(TpukitError):
    """A gcloud call failed or hung. For ssh, `status` can be that of the remote command."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class LostError(TpukitError):
    """The VM or the job was taken away, and starting again will resume the run."""


def run(call: list[str], timeout: float = 1800) -> str:
    """Returns the output of a gcloud call. In its own session, it is safe from a second Ctrl-C."""
    try:
        result = subprocess.run(
            call,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise UsageError("gcloud is not installed: see cloud.google.com/sdk/docs/install") from None
    except subprocess.TimeoutExpired:
        raise GcloudError(f"`{shlex.join(call[:5])}` gave no answer in {timeout:.0f} s.") from None
    if result.returncode:
        message = f"`{shlex.join(call[:5])}` failed:\n{result.stderr.strip()}"
        raise GcloudError(message, result.returncode)
    return result.stdout


@dataclass(frozen=True)
class Tpu:
    type: str
    image: str
    is_pod: bool


@dataclass
class Vm:
    """A named VM, which need not exist. Only one that carries this launch's label is deleted."""

    name: str
    zone: str
    project: str | None
    tpu: Tpu
    spot: bool
    service_account: str | None
    poll_seconds: float
    capacity_seconds: float
    launch_id: str = field(default_factory=lambda: secrets.token_hex(4))
    _is_creating: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", self.name):
            raise UsageError(f"--name={self.name} must be lower-case letters, digits and hyphens.")

    def create_call(self) -> list[str]:
        version = f"--version={self.tpu.image}"
        return self._call("tpu-vm", "create", self.name, version, *self._creation_flags())

    def delete_call(self) -> list[str]:
        return self._delete_call(request=None)

    def ssh_call(self, command: str) -> list[str]:
        return self._call("tpu-vm", "ssh", self.name, "--worker=0", f"--command={command}")

    def scp_call(self, files: list[str]) -> list[str]:
        return self._call("tpu-vm", "scp", *files, f"{self.name}:", "--worker=0")

    def state(self) -> str | None:
        """READY, PREEMPTED and so on, or None if there is no such VM."""
        node = self._find("tpu-vm", self.name)
        return node.get("state", "UNKNOWN") if node else None

    def is_ours(self) -> bool:
        labels = self._find("tpu-vm", self.name).get("labels", {})
        return labels.get(_OWNER_LABEL) == self.launch_id

    def wait(self, polls: int = 1) -> None:
        time.sleep(polls * self.poll_seconds)

    def acquire(self) -> None:
        """Makes the VM ready: uses it if it is, and otherwise creates or replaces it."""
        state = self.state()
        if state == "READY":
            say(f"Using the running VM {self.name}.")
            return
        if state and not self.is_ours():
            raise UsageError(f"{self.name} is {state}. Delete it, or give another --name.")
        deadline = time.monotonic() + self.capacity_seconds
        say(f"Creating {self.name}, a {self.tpu.type} in {self.zone}. This takes minutes.")
        while True:
            self._delete()
            try:
                return self._create()
            except GcloudError as error:
                if not _NO_CAPACITY.search(str(error)):
                    raise
            full = f"{self.zone} has no capacity for a {self.tpu.type}."
            if time.monotonic() >= deadline:
                raise TpukitError(f"{full} Try another zone, or wait in line with --queued.")
            say(f"{full} Trying again.")
            self.wait(_POLLS_PER_PAUSE)

    def release(self, keep: bool) -> bool:
        """Deletes the VM if it should be, or says that it is left. False if that failed."""
        remedy = f"Delete it with:\n  {shlex.join(self.delete_call())}"
        if self._is_creating:
            say(f"If {self.name} appears after all, it costs money. {remedy}")
            self.wait()
        try:
            if not keep:
                self._delete()
            elif self.is_ours():
                say(f"{self.name} IS LEFT RUNNING, with any job on it, as asked. {remedy}")
                return True
            if node := self._find("tpu-vm", self.name):
                request = node.get("queuedResource", "").split("/")[-1]
                say(
                    f"{self.name} IS LEFT AS IT IS, with any job on it, since this launch did not "
                    f"create it. Delete it with:\n  {shlex.join(self._delete_call(request))}"
                )
        except GcloudError as error:
            say(f"{error}\n{self.name} MAY STILL BE RUNNING, and costing money. {remedy}")
            return False
        return True

    def _create(self) -> None:
        self._is_creating = True  # Stays so if the call is cut short, for Google carries on.
        try:
            run(self.create_call())
        except GcloudError as error:
            self._is_creating = error.status is None
            raise
        self._is_creating = False

    def _delete(self) -> None:
        # A VM that is still being created cannot be deleted yet.
        for attempts_left in reversed(range(_DELETE_ATTEMPTS)):
            try:
                if self.is_ours():
                    say(f"Deleting {self.name}.")
                    run(self.delete_call())
                return
            except GcloudError:
                if not attempts_left:
                    raise
                self.wait(_POLLS_PER_PAUSE)

    def _delete_call(self, request: str | None) -> list[str]:
        if request:
            return self._call("queued-resources", "delete", request, "--force")
        return self._call("tpu-vm", "delete", self.name)

    def _creation_flags(self) -> list[str]:
        return [
            f"--accelerator-type={self.tpu.type}",
            f"--labels={_OWNER_LABEL}={self.launch_id}",
            *(["--spot"] if self.spot else []),
            *([f"--service-account={self.service_account}"] if self.service_account else []),
        ]

    def _find(self, group: str, name: str) -> dict[str, Any]:
        """Lists rather than describes, so that absence is never confused with a failed call."""
        found = json.loads(run(self._call(group, "list", "--format=json"), timeout=120))
        return next((item for item in found if item["name"].split("/")[-1] == name), {})

    def _call(self, *arguments: str) -> list[str]:
        project = [f"--project={self.project}"] if self.project else []
        return ["gcloud", "compute", "tpus", *arguments, f"--zone={self.zone}", *project, "--quiet"]


class QueuedVm(Vm):
    """A VM that belongs to a queued request, which is named after this launch."""

    @property
    def request(self) -> str:
        return f"{self.name}-{self.launch_id}"

    def create_call(self) -> list[str]:
        node = [f"--node-id={self.name}", f"--runtime-version={self.tpu.image}"]
        return self._call(
            "queued-resources", "create", self.request, *node, *self._creation_flags()
        )

    def delete_call(self) -> list[str]:
        return self._delete_call(self.request)

    def is_ours(self) -> bool:
        return bool(self._find("queued-resources", self.request))

    def _create(self) -> None:
        super()._create()
        reported = None
        while (state := self._request_state()) != "ACTIVE":
            if state in ("SUSPENDING", "SUSPENDED"):
                raise LostError(f"{self.name} was preempted before it was ready.")
            if state in ("FAILED", "DELETED"):
                raise TpukitError(f"The queued request {self.request} is {state}.")
            if state != reported:
                say(f"The queued request {self.request} is {state}.")
            reported = state
            self.wait()

    def _request_state(self) -> str:
        try:
            request = self._find("queued-resources", self.request)
        except GcloudError:
            return "out of reach"  # A place in the queue is worth outlasting a bad network.
        return request["state"]["state"] if request else "DELETED"
