"""A stand-in for gcloud, whose cloud is the folder $FAKE_CLOUD.

It accepts only flags from gcloud's reference pages. A VM is a home folder, in which ssh commands
really run. `faults.json` maps a verb to what happens on its next calls, one entry a call.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

CLOUD = Path(os.environ["FAKE_CLOUD"])
CREATE = "accelerator-type= labels= service-account= spot async"
FLAGS = {
    "tpu-vm create": f"{CREATE} version= preemptible",
    "tpu-vm delete": "async",
    "tpu-vm list": "filter=",
    "tpu-vm scp": "worker= recurse",
    "tpu-vm ssh": "worker= command= ssh-flag=",
    "queued-resources create": f"{CREATE} node-id= runtime-version=",
    "queued-resources delete": "async force",
    "queued-resources list": "filter=",
}
EVERYWHERE = "zone= project= format= quiet"
ERRORS = {
    "no capacity": 'There is no more capacity in the zone "us-central1-b"',
    "no quota": "RESOURCE_EXHAUSTED: Quota limit has been exceeded.",
    "offline": "There was a problem connecting to tpu.googleapis.com.",
}


def fail(message, status=1):
    print(f"ERROR: (gcloud) {message}", file=sys.stderr)
    sys.exit(status)


def load(kind, name):
    path = CLOUD / kind / name
    return json.loads(path.read_text()) if path.exists() else None


def save(kind, name, resource):
    (CLOUD / kind / name).write_text(json.dumps({**resource, "name": f"projects/p/{kind}/{name}"}))


def next_fault(verb):
    faults = load("", "faults.json")
    fault = faults[verb].pop(0) if faults.get(verb) else None
    (CLOUD / "faults.json").write_text(json.dumps(faults))
    return fault


def create_node(name, flags, **more):
    if load("tpu-vm", name):
        fail("ALREADY_EXISTS")
    labels = dict(pair.split("=") for pair in flags["labels"].split(","))
    save("tpu-vm", name, {"state": "READY", "labels": labels, **more})


def kill_processes(name):
    with suppress(FileNotFoundError, ProcessLookupError):
        pid = int((CLOUD / "homes" / name / "tpukit-job" / "pid").read_text())
        os.killpg(pid, signal.SIGKILL)


def delete_node(name):
    kill_processes(name)
    shutil.rmtree(CLOUD / "homes" / name, ignore_errors=True)
    (CLOUD / "tpu-vm" / name).unlink(missing_ok=True)


def preempt(name):
    node = load("tpu-vm", name)
    delete_node(name)
    if request := node.get("queuedResource"):
        save("queued-resources", request, {"node": name, "state": {"state": "SUSPENDED"}})
    else:
        save("tpu-vm", name, {**node, "state": "PREEMPTED"})


def home_of(name):
    home = CLOUD / "homes" / name
    if (home / "preempt-me").exists():
        preempt(name)
    if (load("tpu-vm", name) or {}).get("state") != "READY":
        fail("This TPU is not READY.")
    home.mkdir(exist_ok=True)
    return home


def ssh(name, command, fault):
    home = home_of(name)
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "FAKE_CLOUD": str(CLOUD)}
    print("Welcome to Ubuntu", flush=True)
    for _ in range(2 if fault == "repeat" else 1):
        status = subprocess.call(["bash", "-c", command], cwd=home, env=environment)
    sys.exit(status)


def advance_queue():
    for path in (CLOUD / "queued-resources").iterdir():
        request = json.loads(path.read_text())
        if request.get("next"):
            request["state"] = {"state": request["next"].pop(0)}
            save("queued-resources", path.name, request)
            if request["state"]["state"] == "ACTIVE":
                create_node(request["node"], request["flags"], queuedResource=path.name)


def parse(argv):
    command = " ".join(argv[2:4])
    if argv[:2] != ["compute", "tpus"] or command not in FLAGS:
        fail(f"Invalid choice: {argv}", 2)
    given = [argument[2:].partition("=") for argument in argv[4:] if argument.startswith("--")]
    for name, equals, _ in given:
        if name + equals not in f"{FLAGS[command]} {EVERYWHERE}".split():
            fail(f"unrecognized arguments: --{name}", 2)
    flags = {name: value for name, _, value in given}
    if "zone" not in flags or (argv[3] == "delete" and "quiet" not in flags):
        fail("This would prompt, and there is no terminal.", 2)
    return argv[2], argv[3], [a for a in argv[4:] if not a.startswith("--")], flags


def main(argv):
    with open(CLOUD / "calls", "a") as calls:
        print(json.dumps(argv), file=calls)
    group, verb, names, flags = parse(argv)
    fault = next_fault(verb)
    if fault in ERRORS:
        fail(ERRORS[fault])
    match group, verb:
        case _, "list":
            advance_queue()
            print(json.dumps([load(group, name) for name in os.listdir(CLOUD / group)]))
        case "tpu-vm", "create":
            if fault == "taken":
                create_node(names[0], {"labels": "owner=someone-else"})
            create_node(names[0], flags, version=flags["version"])
            if fault == "hang":
                (CLOUD / "hanging").touch()
                time.sleep(20)
        case "queued-resources", "create":
            states = ["WAITING_FOR_RESOURCES", "PROVISIONING", fault or "ACTIVE"]
            save(group, names[0], {"node": flags["node-id"], "flags": flags, "next": states})
        case "tpu-vm", "delete":
            if "queuedResource" in load(group, names[0]):
                fail("A queued resource's node cannot be deleted by itself.")
            delete_node(names[0])
        case "queued-resources", "delete":
            request = load(group, names[0])
            if request["state"]["state"] == "ACTIVE" and "force" not in flags:
                fail("An ACTIVE queued resource needs --force.")
            delete_node(request["node"])
            (CLOUD / group / names[0]).unlink()
        case _, "scp":
            home = home_of(names[-1].removesuffix(":"))
            for source in names[:-1]:
                shutil.copy(source, home)
        case _, "ssh":
            ssh(names[0], flags["command"], fault)


if __name__ == "__main__":
    main(sys.argv[1:])
