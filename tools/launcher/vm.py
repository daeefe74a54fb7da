"""The life of a TPU VM, through gcloud."""

import re
import secrets
import shlex
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tools.launcher import gcloud, watchdog
from tools.launcher.gcloud import GcloudError
from tools.launcher.route import Route
from tools.launcher.terminal import say
from tpukit.errors import TpukitError, UsageError

_OWNER_LABEL = "tpukit-launch"
_WATCHDOG_LABEL = "tpukit-unattended-minutes"
_STARTUP_SCRIPT = "tpukit-watchdog.sh"
_ROUTINE_FAILURE = re.compile(
    "no more capacity|insufficient capacity|stockout|resource_pool_exhausted"
    "|an internal error has occurred"  # how a stockout is sometimes reported
    "|while in state PREEMPTED",  # before it was ready
    re.IGNORECASE,
)
_NOT_DELETABLE_YET = re.compile(
    r"not supported (?:when state is|while in state) (CREATING|PROVISIONING|SUSPENDING|DELETING)"
)
_DELETE_ATTEMPTS = 4
_POLLS_PER_PAUSE = 6


class LostError(TpukitError):
    """The VM or the job was taken away, and starting again will resume the run."""


@dataclass(frozen=True)
class Network:
    name: str | None
    subnetwork: str | None
    tags: str | None
    internal_ips: bool
    tunnel_through_iap: bool

    def creation_flags(self) -> list[str]:
        values = {"network": self.name, "subnetwork": self.subnetwork, "tags": self.tags}
        flags = [f"--{flag}={value}" for flag, value in values.items() if value]
        return [*flags, "--internal-ips"] if self.internal_ips else flags

    def connecting(self, call: list[str]) -> list[str]:
        """An ssh or scp call, made to go the way that reaches the VM."""
        if self.tunnel_through_iap:
            return [call[0], "alpha", *call[1:], "--tunnel-through-iap"]
        return [*call, "--internal-ip"] if self.internal_ips else call


@dataclass
class Vm:
    """A named VM, which need not exist. Only one that carries this launch's label is deleted."""

    name: str
    zone: str
    project: str | None
    route: Route
    network: Network
    spot: bool
    service_account: str | None
    unattended_minutes: int | None  # None for a VM that is to be kept
    poll_seconds: float
    capacity_seconds: float
    launch_id: str = field(default_factory=lambda: secrets.token_hex(4))
    _is_creating: bool = field(default=False, init=False)
    _seconds_in_queue: float = field(default=0, init=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", self.name):
            raise UsageError(f"--name={self.name} must be lower-case letters, digits and hyphens.")

    @property
    def is_kept(self) -> bool:
        return self.unattended_minutes is None

    def create_call(self, script: str = _STARTUP_SCRIPT) -> list[str]:
        version = f"--version={self.route.image}"
        return self._call("tpu-vm", "create", self.name, version, *self._creation_flags(script))

    def delete_call(self) -> list[str]:
        return self._delete_call(request=None)

    def ssh_call(self, command: str, worker: int | str) -> list[str]:
        call = self._call("tpu-vm", "ssh", self.name, f"--worker={worker}", f"--command={command}")
        return self.network.connecting(call)

    def scp_call(self, files: list[str], worker: int | str) -> list[str]:
        call = self._call("tpu-vm", "scp", *files, f"{self.name}:", f"--worker={worker}")
        return self.network.connecting(call)

    def state(self) -> str | None:
        """READY, PREEMPTED and so on, or None if there is no such VM."""
        node = self._find("tpu-vm", self.name)
        return node.get("state", "UNKNOWN") if node else None

    def addresses(self) -> list[str]:
        """Those of a pod's workers, in order."""
        endpoints = self._find("tpu-vm", self.name).get("networkEndpoints")
        if not endpoints:
            raise GcloudError(f"Google lists no addresses for the workers of {self.name}.")
        return [each["ipAddress"] for each in endpoints]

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
        say(f"Creating {self.name}, a {self.route.type} in {self.zone}. This takes minutes.")
        say(watchdog.prospect(self.unattended_minutes))
        self.delete()
        began, self._seconds_in_queue = time.monotonic(), 0
        while True:
            try:
                return self._create()
            except GcloudError as error:
                if not _ROUTINE_FAILURE.search(error.reason):
                    raise
                refusal = f"Google gave no {self.route.type} in {self.zone}: {error.reason}"
            if time.monotonic() - began - self._seconds_in_queue >= self.capacity_seconds:
                raise TpukitError(
                    f"{refusal}\nTry another zone, more --capacity_minutes, or a place in line "
                    "with --queued."
                )
            say(f"{refusal}\nTrying again.")
            self.delete()
            self.wait(_POLLS_PER_PAUSE)

    def release(self, keep: bool, hurried: Callable[[], bool]) -> bool:
        """Deletes the VM if it should be, or says that it is left. False if that failed.

        Once `hurried` is true, a VM that cannot be deleted yet is no longer waited for.
        """
        remedy = f"Delete it with:\n  {shlex.join(self.delete_call())}"
        if self._is_creating:
            say(f"If {self.name} appears after all, it costs money. {remedy}")
            self.wait()
        try:
            if not keep:
                self.delete(hurried)
            elif self.is_ours():
                say(f"{self.name} IS LEFT RUNNING, with any job on it, as asked. {remedy}")
                return True
            if node := self._find("tpu-vm", self.name):
                request = node.get("queuedResource", "").split("/")[-1]
                minutes = node.get("labels", {}).get(_WATCHDOG_LABEL)
                say(
                    f"{self.name} IS LEFT AS IT IS, with any job on it, since this launch did not "
                    f"create it. {watchdog.prospect(minutes and int(minutes))} Delete it with:\n"
                    f"  {shlex.join(self._delete_call(request))}"
                )
        except GcloudError as error:
            say(
                f"{error}\n{self.name} MAY STILL BE RUNNING, and costing money. "
                f"{watchdog.prospect(self.unattended_minutes)} {remedy}"
            )
            return False
        return True

    def delete(self, hurried: Callable[[], bool] = lambda: False) -> None:
        """Does nothing unless this launch created the VM."""
        failures, waiting_on = 0, None
        while True:
            try:
                if self.is_ours():
                    if not waiting_on:
                        say(f"Deleting {self.name}.")
                    gcloud.run(self.delete_call())
                return
            except GcloudError as error:
                busy = _NOT_DELETABLE_YET.search(error.reason)
                failures = 0 if busy else failures + 1
                if failures == _DELETE_ATTEMPTS or (busy and hurried()):
                    raise
                if busy and busy[1] != waiting_on:
                    waiting_on = busy[1]
                    say(
                        f"{self.name} cannot be deleted while it is {waiting_on}, which can last "
                        "hours. Waiting; interrupt to leave it behind."
                    )
            self.wait(1 if busy else _POLLS_PER_PAUSE)

    def _resource(self) -> str:
        """What `delete_call` deletes, as the TPU API names it within the zone."""
        return f"nodes/{self.name}"

    def _create(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            script = Path(folder, _STARTUP_SCRIPT)
            if self.unattended_minutes:
                resource = f"projects/{self.project}/locations/{self.zone}/{self._resource()}"
                script.write_text(watchdog.startup_script(resource, self.unattended_minutes))
            self._is_creating = True  # Stays so if the call is cut short, for Google carries on.
            try:
                gcloud.run(self.create_call(str(script)))
            except GcloudError as error:
                self._is_creating = error.status is None
                raise
            self._is_creating = False

    def _delete_call(self, request: str | None) -> list[str]:
        if request:
            return self._call("queued-resources", "delete", request, "--force")
        return self._call("tpu-vm", "delete", self.name)

    def _creation_flags(self, script: str) -> list[str]:
        labels, startup = f"--labels={_OWNER_LABEL}={self.launch_id}", []
        if self.unattended_minutes:
            labels += f",{_WATCHDOG_LABEL}={self.unattended_minutes}"
            startup = [f"--metadata-from-file=startup-script={script}"]
        return [
            f"--accelerator-type={self.route.type}",
            labels,
            *startup,
            *self.network.creation_flags(),
            *(["--spot"] if self.spot else []),
            *([f"--service-account={self.service_account}"] if self.service_account else []),
        ]

    def _find(self, group: str, name: str) -> dict[str, Any]:
        """Lists rather than describes, so that absence is never confused with a failed call."""
        found = gcloud.read(self._call(group, "list"))
        return next((item for item in found if item["name"].split("/")[-1] == name), {})

    def _call(self, *arguments: str) -> list[str]:
        project = [f"--project={self.project}"] if self.project else []
        return ["gcloud", "compute", "tpus", *arguments, f"--zone={self.zone}", *project, "--quiet"]


class QueuedVm(Vm):
    """A VM that belongs to a queued request, which is named after this launch."""

    @property
    def request(self) -> str:
        return f"{self.name}-{self.launch_id}"

    def create_call(self, script: str = _STARTUP_SCRIPT) -> list[str]:
        node = [f"--node-id={self.name}", f"--runtime-version={self.route.image}"]
        return self._call(
            "queued-resources", "create", self.request, *node, *self._creation_flags(script)
        )

    def delete_call(self) -> list[str]:
        return self._delete_call(self.request)

    def is_ours(self) -> bool:
        return bool(self._find("queued-resources", self.request))

    def _resource(self) -> str:
        return f"queuedResources/{self.request}?force=true"

    def _create(self) -> None:
        super()._create()
        joined = time.monotonic()
        try:
            self._wait_in_queue()
        finally:
            self._seconds_in_queue += time.monotonic() - joined

    def _wait_in_queue(self) -> None:
        reported = None
        while (state := (status := self._request_status())["state"]) != "ACTIVE":
            news = f"The queued request {self.request} is {state}."
            if state in ("SUSPENDING", "SUSPENDED"):
                raise LostError(f"{self.name} was preempted before it was ready.")
            if state in ("FAILED", "DELETED"):
                cause = status.get("failedData", {}).get("error", {}).get("message", "")
                raise GcloudError(f"{news} {cause}".strip())
            if state != reported:
                say(news)
            reported = state
            self.wait()

    def _request_status(self) -> dict[str, Any]:
        try:
            request = self._find("queued-resources", self.request)
        except GcloudError:  # A place in the queue is worth outlasting a bad network.
            return {"state": "out of reach"}
        return request.get("state", {"state": "DELETED"})
