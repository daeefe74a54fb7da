"""Which jobs take JAX, and how the workers of a pod start, stop and fail together under it."""

import json
import shlex
import socket
import sys
from pathlib import Path

import pytest

from tests import runs
from tools import launch as launcher
from tools.launcher import CHECKOUT, job, route
from tools.launcher.logs import Logs
from tpukit import storage
from tpukit.cli import flags
from tpukit.config import Mechanics

POD = ("--tpu_type=v3-16", "--name=pod")  # of two workers
TRAINS = "touch ~/training; sleep 60 & wait"
DEAF = f"trap '' TERM; {TRAINS}"  # as in a collective, whose other end has died
TENSORFLOWS = "tpu-vm-tf-2.19.1-pod-pjrt"


def until(worker, file):
    return f"until [[ -e $VM_ROOT/../{worker}/home/me/{file} ]]; do sleep 0.02; done"


def starts(cloud):
    return [len(cloud.arguments(step)) for step in ("train", "train-1")]


@pytest.mark.parametrize(
    ("tpu", "given", "backend", "image"),
    [
        ("v2-8", {}, "tensorflow", "v2-alpha-tpuv5"),
        ("v6e-8", {}, "tensorflow", "v2-alpha-tpuv6e"),
        ("v3-8", {"backend": "jax"}, "jax", "tpu-ubuntu2204-base"),
        ("v2-8", {"shard_optimizer": "true"}, "jax", "tpu-ubuntu2204-base"),
        ("v4-16", {}, "jax", "tpu-ubuntu2204-base"),
        ("v5e-16", {}, "jax", "v2-alpha-tpuv5-lite"),
        ("v5p-16", {}, "jax", "v2-alpha-tpuv5"),
        ("v6e-16", {}, "jax", "v2-alpha-tpuv6e"),
    ],
)
def test_the_default_backend_and_image(tpu, given, backend, image):
    chosen = route.choose(tpu, None, Mechanics(**given), {})
    assert (chosen.backend, chosen.image) == (backend, image)


@pytest.mark.parametrize(
    ("arguments", "backend"),
    [
        ([], "tensorflow"),
        (["--env=KERAS_BACKEND"], "jax"),
        (["--env=KERAS_BACKEND", "--", "--backend=tensorflow"], "tensorflow"),
        (["--tpu_type=v3-16", f"--runtime_version={TENSORFLOWS}"], "tensorflow"),
        (["--tpu_type=v3-16", "--runtime_version=mine"], "jax"),
    ],
)
def test_the_job_is_planned_for_the_vms_backend(launch, planner, monkeypatch, arguments, backend):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    planner.returncode = 1
    assert f"The backend is {backend}" in launch(*arguments).err
    assert flags.parse("plan", planner.commands[0][4:]).mechanics.backend == backend


def test_a_backend_that_tpukit_lacks_costs_nothing(launch, cloud, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    result = launch("--env=KERAS_BACKEND")
    assert (result.status, cloud.calls(), "KERAS_BACKEND=torch" in result.err) == (2, [], True)


@pytest.mark.parametrize("own_cache", [False, True])
def test_one_host_keeps_its_programs_in_the_bucket(launch, cloud, bucket, own_cache):
    cloud.script("train", 'echo "$JAX_COMPILATION_CACHE_DIR" >"$FAKE_CLOUD/programs"')
    assert launch("--", "--backend=jax", *[f"--cache_dir={bucket.url}/c"] * own_cache).status == 0

    wanted = "" if own_cache else f"{bucket.url}/run/cache/jax-programs"
    assert (cloud.folder / "programs").read_text().strip() == wanted
    assert cloud.arguments("pip")[-1][-1] == ".[jax-tpu]"
    mechanics = flags.parse("train", cloud.arguments("train")[0]).mechanics
    assert (mechanics.backend, mechanics.tpu) == ("jax", None)


@pytest.mark.parametrize("how", [["--spot"], ["--spot", "--queued"]], ids=" ".join)
def test_a_pod_runs_through_a_preemption(launch, cloud, monkeypatch, how):
    monkeypatch.setenv("HF_TOKEN", "hf_s3cret")
    cloud.script("train", TRAINS, "echo resumed")
    chief = "echo resumed; sleep 0.3; echo saved with $HF_TOKEN"
    cloud.script("train-1", f"{until(0, 'training')}; touch ~/preempt-me; sleep 60", chief)
    result = launch(*POD, *how, "--env=HF_TOKEN")

    assert (result.status, len(cloud.calls("create")), cloud.resources()) == (0, 2, [])
    assert result.out.endswith("] resumed\n[1] saved with [hidden]\n")
    assert (result.out.count("resumed"), "No watchdog" in result.out) == (1, False)
    command = cloud.arguments("train")[0]
    for step in ("doctor", "doctor-1", "train", "train-1"):
        assert cloud.arguments(step) == [command, command]
    mechanics = flags.parse("train", command).mechanics
    assert (mechanics.backend, mechanics.tpu) == ("jax", "pod")


@pytest.mark.slow
def test_a_real_job_on_two_workers_resumes(launch, cloud, bucket, tiny_model, monkeypatch):
    """The workers are CPU hosts, which meet on loopback."""
    from tests import tiny  # which imports PyTorch

    for file in Path(tiny_model(num_hidden_layers=1)).iterdir():
        storage.write_bytes(f"{bucket.url}/model/{file.name}", file.read_bytes())
    rows = "".join(f"{text},{n % 2}\n" for n, text in enumerate(tiny.sentences(64)))
    storage.write_bytes(f"{bucket.url}/train.csv", f"text,label\n{rows}".encode())
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]}
    for index, step in enumerate(["train", "train-1"]):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        variables = f"TF_CONFIG={shlex.quote(config)} PYTHONPATH={shlex.quote(str(CHECKOUT))}"
        train = f'{variables} exec {sys.executable} -m tpukit train "$@" --tpu= --device=cpu'
        cloud.script(step, train, train)
    run, compiled, wait = f"{bucket.url}/run", [], launcher.Vm.wait

    def programs():
        return [x for x in storage.list_folder(f"{run}/cache/jax-programs") if "updates" in x]

    def preempt_once(vm, polls=1):
        if not compiled and len(runs.checkpoints(run)) > 1:
            compiled.extend(programs())
            (cloud.home("pod", 1) / "preempt-me").touch()
        wait(vm, polls)

    monkeypatch.setattr(launcher.Vm, "wait", preempt_once)
    emulator = ["STORAGE_EMULATOR_HOST", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"]
    passed = [f"--env={x}" for x in (*emulator, "NO_GCE_CHECK", "TPU_SKIP_MDS_QUERY", "XLA_FLAGS")]
    small = ["--batch_size=8", "--max_steps=60", "--save_steps=2", "--logging_steps=1"]
    result = launch(*POD, "--spot", "--poll_seconds=0.5", *passed, "--", *small)

    assert (result.status, starts(cloud), cloud.resources()) == (0, [2, 2], []), result.out
    assert "2 replicas on 2 hosts, with JAX" in result.out
    assert "Resuming   from step" in result.out
    assert [line["step"] for line in runs.lines(run)] == list(range(1, 61))
    assert programs() == compiled != []


@pytest.mark.parametrize(
    ("other", "event", "vms"),
    [
        (DEAF, "kill -KILL 0", 1),
        (TRAINS, "trap 'exit 134' TERM; kill -TERM 0", 1),
        (TRAINS, "touch ~/cut-me-off; sleep 60", 2),
    ],
    ids=["reboots", "crashes as it is shut down", "stops answering"],
)
def test_all_workers_start_again_if_one(launch, cloud, monkeypatch, other, event, vms):
    monkeypatch.setattr(job, "_BROKEN_POD_SECONDS", 0.2)
    cloud.script("train", other)
    cloud.script("train-1", f"{until(0, 'training')}; {event}")
    assert (launch(*POD).status, starts(cloud)) == (0, [2, 2])
    assert (len(cloud.calls("create")), cloud.resources()) == (vms, [])


@pytest.mark.parametrize("other", ["sleep 60", "exit 1"], ids=["hangs", "fails too"])
def test_the_status_is_that_of_the_worker_at_fault(launch, cloud, other):
    cloud.script("train", f"touch ~/training; {until(1, 'tpukit-job/status')}; {other}")
    cloud.script("train-1", f"{until(0, 'training')}; echo no room; exit 4")
    result = launch(*POD)
    assert (result.status, starts(cloud), cloud.resources()) == (4, [1, 1], [])
    assert "[1] no room" in result.out


def test_no_worker_goes_on_until_all_have_installed(launch, cloud):
    cloud.script("pip-1", f"{until(0, 'tpukit-job/installed')}; sleep 0.5; exit 1")
    assert (launch(*POD).status, cloud.arguments("doctor"), cloud.resources()) == (1, [], [])


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_pod_is_rejoined_only_if_it_is_whole(launch, cloud, monkeypatch, is_whole):
    def leave(self):
        self._ssh("go")
        cloud.wait_until(lambda: starts(cloud) == [1, 1])
        return 0

    def finish(self):
        (cloud.folder / "finish").touch()
        return follow(self)

    until_rejoined = 'until [[ -e "$FAKE_CLOUD/finish" ]]; do sleep 0.05; done'
    cloud.script("train", until_rejoined if is_whole else TRAINS)
    cloud.script("train-1", until_rejoined if is_whole else "exit 1")
    follow = launcher.Job.follow
    monkeypatch.setattr(launcher.Job, "follow", leave)
    launch(*POD, "--keep_vm")
    monkeypatch.setattr(launcher.Job, "follow", finish)
    assert (launch(*POD).status, starts(cloud)) == (0, [1, 1] if is_whole else [2, 2])


def test_ctrl_c_lets_every_worker_save(launch, cloud, monkeypatch):
    def interrupt(vm, polls=1):
        if all((cloud.home("pod", worker) / "training").exists() for worker in (0, 1)):
            raise launcher.Interrupted(2)

    for step in ("train", "train-1"):
        cloud.script(step, f"trap 'sleep 0.1; echo saved $WORKER; exit 143' TERM; {TRAINS}")
    monkeypatch.setattr(launcher.Vm, "wait", interrupt)
    result = launch(*POD)
    assert (result.status, cloud.resources()) == (130, [])
    assert {"[0] saved 0", "[1] saved 1"} <= set(result.out.splitlines())


def test_a_line_is_shown_as_often_as_any_one_worker_says_it():
    logs = Logs(2)
    assert logs.take(1, b"a\nb\nb\nhalf") == b"[1] a\n[1] b\n[1] b\n"
    assert logs.take(0, b"a\nb\nc\nb\nb\n") == b"[0] c\n[0] b\n"
    assert logs.offsets == [10, 6]
    assert logs.take(1, b"half a line\n") == b"[1] half a line\n"
