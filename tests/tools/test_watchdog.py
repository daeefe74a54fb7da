"""A VM whose launcher has died deletes itself. Its minutes pass only when a test says so."""

import json
import shutil
import subprocess

import pytest

from tools import launch as launcher
from tpukit import storage
from tpukit.runs import run_folder

TRAINS = "until [[ -e ~/finish ]]; do sleep 0.02; done"
QUICK = "--unattended_hours=0.1"  # 6 minutes


class Death(BaseException):
    pass


@pytest.fixture
def abandon(launch, cloud):
    """Launches, and dies with no cleaning up once the job is training."""

    def die(job):
        job._ssh("go")
        cloud.wait_until(lambda: cloud.arguments("train"))
        raise Death

    def abandon(*more):
        cloud.script("train", TRAINS)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Death):
            patch.setattr(launcher.Job, "follow", die)
            patch.setattr(launcher.Vm, "release", lambda *args, **options: True)
            launch("--name=vm", *more)
        cloud.pass_minutes("vm", 1)  # the one in which the launcher was last in touch

    return abandon


def finish_job(cloud):
    (cloud.home("vm") / "finish").touch()
    subprocess.run(["flock", cloud.home("vm") / "tpukit-job.lock", "true"], check=True)


def ssh(command):
    call = ["gcloud", "compute", "tpus", "tpu-vm", "ssh", "vm", "--zone=us-b"]
    return subprocess.run([*call, f"--command={command}"], capture_output=True, text=True).stdout


def test_a_vm_has_no_real_program_that_could_reach_google(cloud):
    cloud.add_vm("vm", "READY")
    found = ssh("type -ap curl gcloud wget python python3 ssh nc").splitlines()[1:]
    assert found == [str(cloud.folder / "bin" / name) for name in ("curl", "gcloud", "python3")]
    assert shutil.which("gcloud") == found[1]


@pytest.mark.parametrize("how", ["--spot", "--queued"])
def test_the_job_is_left_to_finish_and_then_the_vm_goes(abandon, cloud, how):
    abandon(how)
    cloud.pass_minutes("vm", 35)
    finish_job(cloud)
    cloud.pass_minutes("vm", 29)
    assert "vm" in cloud.resources()
    cloud.pass_minutes("vm", 1)
    assert (cloud.resources(), cloud.lifecycle()) == ([], ["create"])


def test_a_job_that_never_ends_has_a_deadline_which_a_launcher_puts_off(abandon, cloud):
    abandon(QUICK)
    cloud.pass_minutes("vm", 5)
    assert "running" in ssh("bash tpukit-job.sh report")
    cloud.pass_minutes("vm", 6)
    assert cloud.resources() == ["vm"]
    cloud.pass_minutes("vm", 1)
    assert cloud.resources() == []


def test_a_vm_that_comes_out_of_the_queue_after_a_kill_goes_too(spawn, cloud):
    cloud.faults(create=["stall"])
    process = spawn("--name=vm", "--queued", QUICK, until="stalled")
    process.kill()
    process.wait()
    cloud.wait_until(cloud.resources)
    booting = (cloud.folder / "stalled").rename(cloud.folder / "other-workers-booting")
    subprocess.run(["gcloud", "compute", "tpus", "tpu-vm", "list", "--zone=us-b"], check=True)

    cloud.pass_minutes("vm", 7)  # These do not count, as no launcher could have come yet.
    booting.unlink()
    cloud.pass_minutes("vm", 6)
    assert "vm" in cloud.resources()
    cloud.pass_minutes("vm", 1)
    assert (cloud.resources(), cloud.arguments("pip")) == ([], [])


def test_a_refused_deletion_spares_the_job_and_is_tried_again(abandon, cloud):
    abandon(QUICK)
    cloud.grant("roles/tpu.viewer")
    cloud.pass_minutes("vm", 7)
    assert "running" in ssh("bash tpukit-job.sh report").split()
    assert "denied" in (cloud.folder / "disks/vm/0/var/log/tpukit-watchdog.log").read_text()
    cloud.grant("roles/editor")
    cloud.pass_minutes("vm", 7)
    assert cloud.resources() == []


def test_the_first_worker_watches_for_a_whole_pod(abandon, cloud):
    cloud.script("train-1", TRAINS)
    abandon("--tpu_type=v3-16", QUICK)
    assert not (cloud.folder / "disks/vm/1/slept").exists()
    cloud.pass_minutes("vm", 6)
    assert cloud.resources() == []


@pytest.mark.parametrize(("finished", "vms"), [(True, 1), (False, 2)])
def test_a_launcher_that_wakes_to_find_the_vm_gone(
    launch, cloud, bucket, monkeypatch, finished, vms
):
    def record(finished, loss):
        content = {"format": run_folder.FORMAT_VERSION, "maths": {}, "results": {"loss": loss}}
        content["finished"] = finished
        storage.write_bytes(f"{bucket.url}/run/run.json", json.dumps(content).encode())

    def sleep_and_follow(job):
        monkeypatch.setattr(launcher.Job, "follow", follow)
        if finished:
            record(True, loss=1)
        cloud.pass_minutes("vm", 7)
        return follow(job)

    record(True, loss=2)  # of the run that is overwritten
    follow = launcher.Job.follow
    monkeypatch.setattr(launcher.Job, "follow", sleep_and_follow)
    result = launch("--name=vm", QUICK, "--", "--overwrite_output_dir")
    assert (result.status, len(cloud.calls("create")), cloud.resources()) == (0, vms, [])


def test_a_launch_states_the_deadline(launch):
    result = launch()
    assert "30 minutes after its job ends, or after 24 hours" in result.err
    assert "No watchdog" not in result.out


def test_a_launch_that_rejoins_states_the_vms_own_deadline(abandon, launch, cloud):
    abandon("--unattended_hours=5")
    finish_job(cloud)
    result = launch("--name=vm", "--keep_vm")
    assert "did not create it" in result.err
    assert "or after 5 hours" in result.err


def test_a_kept_vm_has_no_watchdog_and_needs_no_rights(launch, cloud):
    cloud.grant("roles/tpu.viewer")
    result = launch("--keep_vm")
    assert (result.status, (cloud.folder / "urls").exists()) == (0, False)
    assert "will not delete itself" in result.err
    assert "No watchdog runs on this VM" in result.out


@pytest.mark.parametrize("option", ["--unattended_hours=0", "--poll_seconds=3600"])
def test_a_vm_cannot_be_set_to_go_between_two_looks(launch, option):
    with pytest.raises(SystemExit, match="2"):
        launch(option)


class TestRights:
    @pytest.fixture(autouse=True)
    def no_job(self, monkeypatch):
        monkeypatch.setattr(launcher, "supervise", lambda *arguments: 0)

    @pytest.mark.parametrize("role", ["projects/p/roles/deleter", "organizations/7/roles/deleter"])
    def test_a_custom_role_will_do(self, launch, cloud, role):
        cloud.grant(role, "a@p")
        result = launch("--service_account=a@p")
        assert (result.status, "DELETE ITSELF" in result.err) == (0, False)

    @pytest.mark.parametrize("account", [[], ["--service_account=a@p"]], ids=["default", "given"])
    def test_without_them_nothing_is_launched_and_the_remedy_works(self, launch, cloud, account):
        cloud.grant("roles/editor" if account else "roles/tpu.viewer")
        refused = launch(*account)
        assert refused.status == 2
        assert "could not delete itself" in refused.err
        assert launch(*account, "--skip_rights_check").status == 0
        cloud.follow_advice(refused.err)
        assert launch(*account).status == 0

    def test_a_policy_that_cannot_be_read_is_said(self, launch, cloud):
        (cloud.folder / "policy.json").unlink()
        result = launch()
        assert result.status == 0
        assert "MAY NOT BE ABLE TO DELETE ITSELF" in result.err
        assert "does not have permission" in result.err

    def test_a_condition_is_said(self, launch, cloud):
        cloud.grant("roles/editor", condition={"expression": "false"})
        assert "only under a condition" in launch().err

    def test_a_project_is_needed(self, launch, monkeypatch):
        monkeypatch.setenv("CLOUDSDK_CORE_PROJECT", "")
        result = launch()
        assert (result.status, "--project" in result.err) == (2, True)
