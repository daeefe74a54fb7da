"""A stand-in for gcloud, whose cloud is the folder $FAKE_CLOUD.

It accepts only flags from gcloud's reference pages. Each worker of a VM is a folder, in which its
startup script and ssh commands really run. `faults.json` maps a verb to what happens on its next
calls, one entry a call. A job brings on other events by making a file in its home:

preempt-me   the whole VM is preempted
cut-me-off   this worker stops answering, though the VM stays READY
"""

# A launch starts this dozens of times, and importing subprocess or shutil would double the cost.
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

SIGKILL = 9
CLOUD = Path(os.environ["FAKE_CLOUD"])
CREATE = (
    "accelerator-type= labels= service-account= spot async metadata-from-file= "
    "network= subnetwork= tags= internal-ips"
)
FLAGS = {
    "tpu-vm create": f"{CREATE} version= preemptible",
    "tpu-vm delete": "async",
    "tpu-vm list": "filter=",
    "tpu-vm scp": "worker= recurse internal-ip",
    "tpu-vm ssh": "worker= command= ssh-flag= internal-ip",
    "queued-resources create": f"{CREATE} node-id= runtime-version=",
    "queued-resources delete": "async force",
    "queued-resources list": "filter=",
}
ALPHA_FLAGS = {"tpu-vm scp": "tunnel-through-iap", "tpu-vm ssh": "tunnel-through-iap"}
EVERYWHERE = "zone= project= format= quiet"
OFFLINE = "There was a problem connecting to tpu.googleapis.com."
REFUSALS = {  # of a VM, as people have reported them
    "no capacity": (8, 'There is no more capacity in the zone "us-central1-b"'),
    "no quota": (8, "RESOURCE_EXHAUSTED: Quota limit has been exceeded."),
    "internal": (13, "an internal error has occurred"),
    "preempted": (3, "update is not supported while in state PREEMPTED"),
}
DELETABLE = ["ACCEPTED", "WAITING_FOR_RESOURCES", "SUSPENDED", "FAILED"]
ROLES = {
    "roles/editor": ["tpu.nodes.get", "tpu.nodes.delete"],
    "roles/tpu.admin": ["tpu.nodes.get", "tpu.nodes.delete"],
    "roles/tpu.viewer": ["tpu.nodes.get"],
    "projects/p/roles/deleter": ["tpu.nodes.delete"],
    "organizations/7/roles/deleter": ["tpu.nodes.delete"],
}
DEFAULT_ACCOUNT = "123-compute@developer.gserviceaccount.com"


def fail(message, status=1):
    print(f"ERROR: (gcloud) {message}", file=sys.stderr)
    sys.exit(status)


def refuse(code, message):
    print("Waiting for operation to complete...\n.....failed.", file=sys.stderr)
    fail(json.dumps({"code": code, "message": message}, indent=2))


def load(kind, name):
    path = CLOUD / kind / name
    return json.loads(path.read_text()) if path.exists() else None


def save(kind, name, resource):
    new = CLOUD / f"saving-{os.getpid()}"
    new.write_text(json.dumps({**resource, "name": f"projects/p/{kind}/{name}"}))
    new.replace(CLOUD / kind / name)


def next_fault(verb):
    faults = load("", "faults.json")
    if not faults.get(verb):
        return None
    fault = faults[verb].pop(0)
    save("", "faults.json", faults)
    return fault


def disk(name, worker=0):
    return CLOUD / "disks" / name / str(worker)


def start(name, worker, script, path=(), **options):
    """Runs a script in a worker's home. Its PATH has nothing but the stand-ins' folders."""
    home = disk(name, worker) / "home/me"
    home.mkdir(parents=True, exist_ok=True)
    os.chdir(home)
    environment = {
        "PATH": os.pathsep.join(str(CLOUD / folder) for folder in (*path, "bin")),
        "HOME": str(home),
        "FAKE_CLOUD": str(CLOUD),
        "VM_ROOT": str(disk(name, worker)),
        "WORKER": str(worker),
    }
    return os.posix_spawn(CLOUD / "bin/bash", ["bash", "-c", script], environment, **options)


def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def create_node(name, flags, **more):
    if load("tpu-vm", name):
        fail("ALREADY_EXISTS")
    subnet = len((CLOUD / "calls").read_text().splitlines())  # no two VMs have the same
    hosts = max(1, int(flags["accelerator-type"].split("-")[1]) // 8)
    node = {
        "state": "READY",
        "labels": dict(pair.split("=") for pair in flags["labels"].split(",")),
        "networkEndpoints": [{"ipAddress": f"127.0.{subnet}.{n}"} for n in range(1, hosts + 1)],
        "flags": flags,
    }
    save("tpu-vm", name, {**node, **more})
    for worker in range(hosts):
        boot(name, worker, flags.get("startup-script"))


def boot(name, worker, script):
    root = disk(name, worker)
    for folder in ("run", "var/log", "home/me"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    if script:
        os.mkfifo(root / "clock")
        pid = start(name, worker, script, path=["clock"], setpgroup=0)
        (root / "boot.pid").write_text(str(pid))
        status_of(pid)
        for _ in range(1000 * (worker == 0)):  # A real VM takes minutes more to be ready.
            if (root / "slept").exists():
                break
            time.sleep(0.01)


def delete_node(name):
    import shutil

    disks = disk(name).parent
    for pid_file in [*disks.glob("*/home/me/tpukit-job/pid"), *disks.glob("*/boot.pid")]:
        with suppress(FileNotFoundError, ProcessLookupError):
            os.killpg(int(pid_file.read_text()), SIGKILL)
    shutil.rmtree(disks, ignore_errors=True)
    (CLOUD / "tpu-vm" / name).unlink(missing_ok=True)


def delete_vm(name):
    if "queuedResource" in (load("tpu-vm", name) or fail("NOT_FOUND")):
        fail("A queued resource's node cannot be deleted by itself.")
    delete_node(name)


def delete_request(name, force):
    request = load("queued-resources", name) or fail("NOT_FOUND")
    state = request["state"]["state"]
    if state not in DELETABLE and not (state == "ACTIVE" and force):
        refuse(9, f"DeleteQueuedResource is not supported when state is {state}")
    (CLOUD / "queued-resources" / name).unlink()
    delete_node(request["node"])


def preempt(name):
    node = load("tpu-vm", name)
    delete_node(name)
    if request := node.get("queuedResource"):
        enqueue(request, name, {}, ["SUSPENDING"] * 5 + ["SUSPENDED"])
    else:
        save("tpu-vm", name, {**node, "state": "PREEMPTED"})


def on_workers(name, flags, begin):
    """Calls `begin` for each worker that answers, and exits with the first status that is not 0."""
    if any(disk(name).parent.glob("*/home/me/preempt-me")):
        preempt(name)
    node = load("tpu-vm", name) or {}
    if node.get("state") != "READY":
        fail("This TPU is not READY.")
    ways_in = {"internal-ip", "tunnel-through-iap"} & flags.keys()
    if len(ways_in) > 1:
        fail("At most one of --internal-ip | --tunnel-through-iap can be specified.", 2)
    if "internal-ips" in node.get("flags", {}) and not ways_in:
        fail("The TPU does not have external IP addresses.")
    workers = range(len(node.get("networkEndpoints", "1")))
    if flags.get("worker") != "all":
        workers = [workers[int(flags.get("worker", 0))]]
    reached = [n for n in workers if not (disk(name, n) / "home/me/cut-me-off").exists()]
    statuses = [status_of(pid) for pid in [begin(worker) for worker in reached]]
    if len(reached) < len(workers):
        fail("[/usr/bin/ssh] exited with return code [255].", 255)
    sys.exit(next(filter(None, statuses), 0))


def ssh(name, flags, fault):
    print("Welcome to Ubuntu", flush=True)
    script = "\n".join([flags["command"]] * (2 if fault == "repeat" else 1))
    on_workers(name, flags, lambda worker: start(name, worker, script))


def scp(name, sources, flags):
    import shlex

    script = shlex.join(["cp", "-p", *map(os.path.abspath, sources), "."])
    on_workers(name, flags, lambda worker: start(name, worker, script))


def enqueue(name, node, flags, states):
    """Each listing moves the request to its next state. A refusal stands for FAILED."""
    request = {"node": node, "flags": flags, "state": {"state": states[0]}, "next": states[1:]}
    save("queued-resources", name, request)


def advance_queue():
    for path in (CLOUD / "queued-resources").iterdir():
        request = json.loads(path.read_text())
        if request["next"] and not (CLOUD / "stalled").exists():
            state = request["next"].pop(0)
            request["state"] = {"state": state}
            if state in REFUSALS:
                error = dict(zip(("code", "message"), REFUSALS[state], strict=True))
                request["state"] = {"state": "FAILED", "failedData": {"error": error}}
            save("queued-resources", path.name, request)
            if state == "ACTIVE":
                create_node(request["node"], request["flags"], queuedResource=path.name)


def create_vm(name, flags, fault):
    if fault == "taken":
        create_node(name, {"labels": "owner=someone-else", "accelerator-type": "v2-8"})
    if fault in (None, "taken", "hang", "preempted"):
        create_node(name, flags)
    if fault == "preempted":
        preempt(name)
    if fault in REFUSALS:
        refuse(*REFUSALS[fault])
    if fault == "hang":
        (CLOUD / "hanging").touch()
        time.sleep(20)


def create_request(name, flags, fault):
    states = ["ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING", fault or "ACTIVE"]
    if fault == "stall":
        states = ["PROVISIONING", "ACTIVE"]
        (CLOUD / "stalled").touch()
    enqueue(name, flags["node-id"], flags, states)


def may_delete(account):
    bindings = load("", "policy.json")["bindings"]
    roles = [each["role"] for each in bindings if f"serviceAccount:{account}" in each["members"]]
    return any("tpu.nodes.delete" in ROLES[role] for role in roles)


def administer(argv):
    """The commands outside `compute tpus`."""
    match argv:
        case ["config", "get-value", "project"]:
            print(os.environ.get("CLOUDSDK_CORE_PROJECT", "p"))
        case ["projects", "describe", "p", "--format=json"]:
            print(json.dumps({"projectId": "p", "projectNumber": "123"}))
        case ["projects", "get-iam-policy", "p", "--format=json"]:
            print(
                json.dumps(load("", "policy.json") or fail("The caller does not have permission"))
            )
        case ["projects", "add-iam-policy-binding", "p", member, role]:
            grant = {"members": [member.split("=")[1]], "role": role.split("=")[1]}
            save("", "policy.json", {"bindings": [*load("", "policy.json")["bindings"], grant]})
        case ["iam", "roles", "describe", role, "--format=json"] if role.startswith("roles/"):
            print(json.dumps({"includedPermissions": ROLES[role]}))
        case ["iam", "roles", "describe", role, owner, "--format=json"]:
            kind, name = owner[2:].split("=")
            print(json.dumps({"includedPermissions": ROLES[f"{kind}s/{name}/roles/{role}"]}))
        case _:
            fail(f"Invalid choice: {argv}", 2)


def parse(argv, is_alpha):
    command = " ".join(argv[2:4])
    if command not in FLAGS:
        fail(f"Invalid choice: {argv}", 2)
    known = f"{FLAGS[command]} {EVERYWHERE} {ALPHA_FLAGS.get(command, '') * is_alpha}".split()
    given = [argument[2:].partition("=") for argument in argv[4:] if argument.startswith("--")]
    for name, equals, _ in given:
        if name + equals not in known:
            fail(f"unrecognized arguments: --{name}", 2)
    flags = {name: value for name, _, value in given}
    if "zone" not in flags or (argv[3] == "delete" and "quiet" not in flags):
        fail("This would prompt, and there is no terminal.", 2)
    if "metadata-from-file" in flags:
        key, path = flags["metadata-from-file"].split("=", 1)
        flags[key] = Path(path).read_text()
    return argv[2], argv[3], [a for a in argv[4:] if not a.startswith("--")], flags


def main():
    argv = sys.argv[1:]
    is_alpha = argv[0] == "alpha"
    argv = argv[is_alpha:]
    if argv[:2] != ["compute", "tpus"]:
        return administer(argv)
    with open(CLOUD / "calls", "a") as calls:
        print(json.dumps(argv), file=calls)
    group, verb, names, flags = parse(argv, is_alpha)
    fault = next_fault(verb)
    if fault == "offline":
        fail(OFFLINE)
    match group, verb:
        case _, "list":
            advance_queue()
            print(json.dumps([load(group, name) for name in os.listdir(CLOUD / group)]))
        case "tpu-vm", "create":
            create_vm(names[0], flags, fault)
        case "queued-resources", "create":
            create_request(names[0], flags, fault)
        case "tpu-vm", "delete":
            delete_vm(names[0])
        case "queued-resources", "delete":
            delete_request(names[0], "force" in flags)
        case _, "scp":
            scp(names[-1].removesuffix(":"), names[:-1], flags)
        case _, "ssh":
            ssh(names[0], flags, fault)
