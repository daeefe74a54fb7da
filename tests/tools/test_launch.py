import re
import shlex
import signal
from types import SimpleNamespace

import pytest

from tools import launch as launcher
from tools.launcher import job
from tpukit.cli import flags

SOURCES = job._SOURCES
SECRET = "hf_s3cret*[value] $HOME"
PREEMPTED = "echo step 1; touch ~/preempt-me; sleep 20"
SAVES_ON_SIGTERM = (
    "trap 'sleep 0.2; echo saved; exit 143' TERM; touch \"$FAKE_CLOUD/training\"; sleep 20 & wait"
)


class TestARun:
    def test_plans_installs_checks_trains_and_deletes(self, launch, cloud, planner, monkeypatch):
        monkeypatch.setattr(job, "_SOURCES", SOURCES)
        cloud.script("pip", "", "test -f setup.py -a -f tpukit/config.py || exit 1")
        cloud.script("doctor", "echo healthy")
        cloud.script("train", "echo step 1 é; sleep 0.2; echo step 2 >&2; printf end")
        cloud.grant("roles/tpu.admin", "a@p")
        result = launch("--project=p", "--service_account=a@p", "--", "--batch_size=128")

        assert result.status == 0
        assert result.out.endswith("\nhealthy\nstep 1 é\nstep 2\nend\n")
        assert result.out.count("step 1") == 1
        assert (cloud.lifecycle(), cloud.resources()) == (["create", "delete"], [])
        assert all("--project=p" in call for call in cloud.calls())
        assert {"plan", "--accelerator=v3-8", "--batch_size=128"} <= set(planner.commands[0])
        assert cloud.arguments("doctor") == cloud.arguments("train")
        config = flags.parse("train", cloud.arguments("train")[0])
        assert (config.maths.batch_size, config.mechanics.device) == (128, "tpu")
        assert config.mechanics.tpu is None

    def test_values_arrive_intact(self, launch, cloud):
        name = """ it's  "a" $(touch x) `b`; * é & %TPU% """
        assert launch("--", f"--run_name={name}", '--labels=a b,"c,d"').status == 0
        config = flags.parse("train", cloud.arguments("train")[0])
        assert (config.output.run_name, config.task.labels) == (name, ("a b", "c,d"))

    def test_tensorflow_drives_a_pod_from_its_first_worker(self, launch, cloud):
        cloud.script("train", PREEMPTED)
        image = "tpu-vm-tf-2.19.1-pod-pjrt"
        assert launch("--tpu_type=v3-16", "--name=pod", f"--runtime_version={image}").status == 0
        assert f"--version={image}" in cloud.calls("create")[0]
        assert cloud.arguments("pip-1") == []
        assert all("--worker=0" in call for call in cloud.calls("ssh", "scp"))
        first, second = (flags.parse("train", x).mechanics.tpu for x in cloud.arguments("train"))
        assert first != second
        for workers in (first, second):
            assert re.fullmatch(r"grpc://(127\.0\.\d+)\.1:8470,grpc://\1\.2:8470", workers)

    @pytest.mark.parametrize("how", ["--spot", "--queued", "--tunnel_through_iap"])
    def test_network_flags_reach_gcloud(self, launch, cloud, how):
        network = ["--network=net", "--subnetwork=sub", "--tags=a,b"]
        assert launch(how, *network, "--internal_ips").status == 0
        assert {*network, "--internal-ips"} <= set(cloud.calls("create")[0])
        way_in = "--tunnel-through-iap" if "iap" in how else "--internal-ip"
        assert all(way_in in call for call in cloud.calls("ssh", "scp"))

    @pytest.mark.parametrize(
        ("end", "shown"), [("exit 1", True), ("kill -ABRT $$", True), ("exit 2", False)]
    )
    def test_libtpus_log_is_shown_before_it_is_deleted(self, launch, cloud, end, shown):
        log = r"I0102 10:00 chatter\nE0102 10:01 /dev/accel0 is busy\n"
        cloud.script("doctor", f"printf '{log}' >\"$TPU_LOG_DIR/tpu_driver.INFO\"; {end}")
        result = launch()
        assert ("/dev/accel0 is busy" in result.out, "chatter" in result.out) == (shown, False)
        assert (result.status != 0, cloud.resources()) == (True, [])

    def test_a_named_data_set_brings_its_extra(self, launch, cloud):
        assert launch("--", "--train_files=tfds:glue/mrpc:train").status == 0
        assert cloud.arguments("pip")[-1][-1] == ".[tpu,tfds]"

    @pytest.mark.parametrize(("step", "status"), [("pip", 1), ("doctor", 1), ("train", 3)])
    def test_a_failure_ends_the_launch(self, launch, cloud, step, status):
        cloud.script(step, f"echo {step} broke; exit {status}")
        result = launch("--spot")
        assert result.status == status
        assert f"{step} broke" in result.out
        assert len(cloud.arguments("train")) == (step == "train")
        assert (cloud.lifecycle(), cloud.resources()) == (["create", "delete"], [])

    def test_a_secret_reaches_the_job_and_nothing_else(self, launch, cloud, monkeypatch):
        monkeypatch.setenv("HF_TOKEN", SECRET)
        monkeypatch.setenv("LEVEL", "1")
        cloud.script("train", 'echo "$LEVEL: $HF_TOKEN."; rev <<<"$HF_TOKEN"')
        options = ["--env", "HF_TOKEN", "--env=LEVEL", "--keep_vm"]
        dry, real = launch(*options, "--dry_run"), launch(*options)

        assert real.out.endswith(f"1: [hidden].\n{SECRET[::-1]}\n")
        assert "s3cret" not in dry.out + dry.err + real.out + real.err
        (home,) = cloud.folder.glob("disks/*/*/home/me")
        assert not list(home.glob("*.gz"))
        # The cloud's files include the VM's disk and the arguments of every stand-in.
        files = [path for path in cloud.folder.rglob("*") if path.is_file()]
        files = [path for path in files if not path.is_symlink()]
        assert not [path for path in files if b"s3cret" in path.read_bytes()]

    def test_a_dry_run_prints_the_calls_and_contacts_nothing(self, launch, cloud, bucket, planner):
        bucket.requests.clear()
        result = launch("--dry_run", "--tpu_type=v5e-8", "--spot")
        calls = [shlex.split(line) for line in result.out.splitlines()]

        assert [call[4] for call in calls] == ["create", "scp", "ssh", "ssh", "delete"]
        wanted = {"--accelerator-type=v5litepod-8", "--version=v2-alpha-tpuv5-lite", "--spot"}
        assert wanted <= set(calls[0])
        assert (result.status, cloud.calls(), bucket.requests, planner.commands) == (0, [], [], [])


class TestRefusals:
    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ("-- --output_dir=runs/a", "deleted with the VM"),
            ("-- --output_dir=", "--output_dir is required"),
            ("-- --output_dir={url}-typo/run", "bucket does not exist"),
            ("-- --train_files={url}/train.csv,more.csv", "more.csv, which the VM will not have"),
            ("-- --train_files=input_ids={url}/a.npy,labels=b.npy", "names b.npy"),
            ("-- --test_files={url}/dev*", "No file matches"),
            ("-- --model=/models/bert", "--model names /models/bert"),
            ("-- --tokenizer=.", "--tokenizer names ."),
            ("-- --cache_dir=/cache", "--cache_dir"),
            ("-- --device=cpu", "--device"),
            ("-- --batchsize=8", "--batch_size"),
            ("--tpu_type=a100-40", "not a TPU"),
            ("--tpu_type=v9-8", "--tpu_type=v9-8 is not"),
            ("--tpu_type=tpu7x-8", "does not offer TPU7x"),
            ("--tpu_type=v3-32 -- --backend=tensorflow", "--runtime_version"),
            ("--tpu_type=v3-32 --runtime_version=tpu-vm-tf-2-pod -- --backend=jax", "hold the"),
            ("-- --backend=tensorflow --shard_optimizer=true", "needs JAX"),
            ("-- --backend=torch", "--backend"),
            ("-- --task=embedding --corpus_files=c.jsonl", "c.jsonl, which the VM will not have"),
            ("-- --validation_files=dev.csv", "dev.csv, which the VM will not have"),
            ("--name=My_VM", "lower-case"),
            ("--env=HF_TOKEN=s3cret", "only the name"),
            ("--env=s3cret", "only the name"),
        ],
    )
    def test_a_mistake_costs_nothing(self, launch, cloud, bucket, arguments, message):
        result = launch(*arguments.format(url=bucket.url).split())
        assert (result.status, cloud.calls()) == (2, [])
        assert message in result.err
        assert "s3cret" not in result.err

    @pytest.mark.parametrize(("status", "message"), [(1, "--skip_plan"), (2, "refused")])
    def test_the_planner_has_a_veto(self, launch, cloud, planner, status, message):
        planner.returncode = status
        result = launch()
        assert (result.status, cloud.calls()) == (2, [])
        assert message in result.err

    def test_gcloud_is_missing(self, launch, tmp_path, monkeypatch):
        monkeypatch.setenv("PATH", str(tmp_path))
        result = launch()
        assert result.status == 2
        assert "gcloud is not installed" in result.err


class TestRecovery:
    @pytest.mark.parametrize("how", [["--spot"], ["--spot", "--queued"]], ids=" ".join)
    def test_a_preempted_vm_is_replaced(self, launch, cloud, how):
        cloud.script("train", PREEMPTED, "echo resumed")
        result = launch(*how)

        assert result.status == 0
        assert result.out.endswith("resumed\n")
        assert (len(cloud.calls("create")), cloud.resources()) == (2, [])
        assert all("--spot" in call for call in cloud.calls("create"))
        first, second = cloud.arguments("train")
        assert first == second

    def test_restarts_are_limited(self, launch, cloud):
        cloud.script("train", PREEMPTED, PREEMPTED)
        result = launch("--max_restarts=1")
        assert (result.status, len(cloud.arguments("train")), cloud.resources()) == (1, 2, [])
        assert "--max_restarts" in result.err

    @pytest.mark.parametrize("end", ["exit 143", "kill -KILL 0"], ids=["sigterm", "reboot"])
    def test_a_stopped_job_resumes_on_the_same_vm(self, launch, cloud, end):
        cloud.script("train", end)
        assert launch().status == 0
        assert (len(cloud.arguments("train")), cloud.lifecycle()) == (2, ["create", "delete"])

    def test_a_bad_network_neither_restarts_the_job_nor_repeats_its_log(self, launch, cloud):
        cloud.script("train", "echo one; sleep 0.3; echo two")
        outage = ["offline"] * 12
        cloud.faults(ssh=[None, "repeat", *outage, "repeat"], list=[None] * 3 + outage)
        result = launch()
        assert (result.status, len(cloud.arguments("train"))) == (0, 1)
        assert (result.out.count("one\n"), result.out.count("two\n")) == (1, 1)

    def test_a_vm_that_never_answers_is_deleted(self, launch, cloud):
        cloud.faults(scp=["offline"] * 10)
        result = launch()
        assert (result.status, cloud.resources()) == (1, [])
        assert "problem connecting" in result.err

    @pytest.mark.parametrize("how", [["--spot"], ["--spot", "--queued"]], ids=" ".join)
    def test_routine_refusals_are_printed_and_tried_again(self, launch, cloud, how):
        cloud.faults(create=["no capacity", "internal", "preempted"])
        result = launch(*how)
        assert (result.status, len(cloud.calls("create")), cloud.resources()) == (0, 4, [])
        assert re.search("(?s)no more capacity.*internal error.*state PREEMPTED", result.err)
        assert "Waiting for operation" not in result.err

    def test_time_in_the_queue_does_not_use_up_the_retries(self, launch, cloud, monkeypatch):
        clock = SimpleNamespace(now=0)
        clock.monotonic = lambda: clock.now
        clock.sleep = lambda seconds: setattr(clock, "now", clock.now + 3600)
        monkeypatch.setattr("tools.launcher.vm.time", clock)
        cloud.faults(create=["no capacity"])
        assert launch("--queued").status == 0

    @pytest.mark.parametrize(
        ("option", "fault", "message"),
        [
            ("--capacity_minutes=0", "no capacity", "--queued"),
            ("--spot", "no quota", "Quota limit"),
            ("--capacity_minutes=0", "preempted", "state PREEMPTED"),
            ("--queued", "no quota", "is FAILED. RESOURCE_EXHAUSTED: Quota limit"),
        ],
    )
    def test_a_vm_that_cannot_be_had(self, launch, cloud, option, fault, message):
        cloud.faults(create=[fault])
        result = launch(option)
        assert (result.status, len(cloud.calls("create")), cloud.resources()) == (1, 1, [])
        assert message in result.err


class TestNoVmIsForgotten:
    @pytest.mark.parametrize("how", ["--spot", "--queued"])
    def test_a_kept_vm_is_named_and_the_next_launch_borrows_it(self, launch, cloud, how):
        first, second = launch(how, "--keep_vm"), launch(how)

        assert (first.status, second.status, cloud.lifecycle()) == (0, 0, ["create"])
        assert "LEFT RUNNING" in first.err
        assert "did not create it" in second.err
        cloud.follow_advice(second.err)
        assert cloud.resources() == []

    def test_a_kept_vm_that_stops_answering_is_not_replaced(self, launch, cloud):
        cloud.faults(ssh=[None, *["offline"] * 10])
        result = launch("--keep_vm")
        assert (result.status, cloud.lifecycle()) == (1, ["create"])
        assert "LEFT RUNNING" in result.err

    def test_a_failed_delete_is_retried(self, launch, cloud):
        cloud.faults(delete=["offline"])
        assert (launch().status, cloud.resources()) == (0, [])

    def test_a_delete_that_keeps_failing_fails_the_launch(self, launch, cloud):
        cloud.faults(delete=["offline"] * 4)
        result = launch()
        assert result.status == 1
        assert "MAY STILL BE RUNNING" in result.err
        cloud.follow_advice(result.err)
        assert cloud.resources() == []

    def test_someone_elses_vm_is_not_replaced(self, launch, cloud):
        cloud.add_vm("theirs", "READY")
        cloud.script("train", PREEMPTED)
        result = launch("--name=theirs")
        assert (result.status, cloud.lifecycle(), cloud.resources()) == (2, [], ["theirs"])
        assert "theirs is PREEMPTED" in result.err

    def test_a_name_taken_at_the_last_moment_is_not_deleted(self, launch, cloud):
        cloud.faults(create=["taken"])
        result = launch("--name=theirs")
        assert (result.status, cloud.lifecycle(), cloud.resources()) == (1, ["create"], ["theirs"])

    def test_a_bug_in_the_launcher_still_deletes(self, launch, cloud, monkeypatch):
        monkeypatch.setattr(launcher.Job, "start", lambda job: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            launch()
        assert (cloud.lifecycle(), cloud.resources()) == (["create", "delete"], [])

    def test_ctrl_c_lets_the_job_save_and_then_deletes(self, spawn, cloud):
        cloud.script("train", SAVES_ON_SIGTERM)
        process = spawn(until="training")
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=30)

        assert (process.returncode, cloud.resources()) == (130, [])
        assert output.index("saved\n") < output.index("Deleting")
        assert "Traceback" not in output

    def test_sigterm_during_creation_deletes_with_nobody_reading(self, spawn, cloud):
        cloud.faults(create=["hang"])
        process = spawn(until="hanging")
        process.stdout.close()
        process.terminate()
        assert (process.wait(30), cloud.resources()) == (143, [])

    @pytest.mark.parametrize("patient", [True, False])
    def test_a_request_is_waited_for_until_it_can_be_deleted(self, spawn, cloud, patient):
        cloud.faults(create=["stall"])
        process = spawn("--queued", until="stalled")
        cloud.wait_until(cloud.resources)
        process.send_signal(signal.SIGINT)
        cloud.wait_until(lambda: len(cloud.calls("delete")) > 5 or process.poll() is not None)
        if patient:
            (cloud.folder / "stalled").unlink()
        else:
            process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=30)

        assert (process.returncode, cloud.resources() == []) == (130, patient)
        assert output.count("cannot be deleted while it is PROVISIONING") == 1
        assert ("MAY STILL BE RUNNING" in output) != patient

    def test_a_job_outlives_its_launcher_and_can_be_rejoined(self, spawn, launch, cloud):
        until_rejoined = 'until [[ -e ~/rejoined ]]; do sleep 0.05; done; echo "the end"'
        cloud.script("train", f'touch "$FAKE_CLOUD/training"; {until_rejoined}')
        spawn("--name=vm", "--poll_seconds=30", until="training").kill()

        other = launch("--name=vm", "--", "--seed=1")
        assert other.status == 2
        assert "other flags" in other.err

        report = launcher.Job.follow
        with pytest.MonkeyPatch.context() as patch:
            rejoined = cloud.home("vm") / "rejoined"
            patch.setattr(launcher.Job, "follow", lambda job: rejoined.touch() or report(job))
            same = launch("--name=vm")
        assert (same.status, len(cloud.arguments("train"))) == (0, 1)
        assert same.out.endswith("the end\n")
