#!/usr/bin/env python3
"""Trains on a TPU VM: creates it, installs this checkout, resumes after preemption, deletes it.

    python tools/launch.py --tpu_type=v3-8 --zone=europe-west4-a --spot --flagfile=job.flags \\
        -- --output_dir=gs://bucket/run

Flags after -- go to `tpukit train`, and override the flagfile. One host trains with TensorFlow and
a pod with JAX, unless they include --backend. See docs/tpu.md.
"""

import argparse
import hashlib
import math
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tools.launcher import gcloud, model, preflight, route, watchdog
from tools.launcher.gcloud import GcloudError
from tools.launcher.job import Job
from tools.launcher.terminal import Interrupted, handling_signals, noting_signals, say
from tools.launcher.vm import LostError, Network, QueuedVm, Vm
from tpukit.cli import flags
from tpukit.config import Config
from tpukit.errors import TpukitError
from tpukit.runs.run_folder import read_record


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--tpu_type", required=True, help="v3-8, v5e-8, v4-32, ...")
    add("--zone", required=True)
    add("--flagfile", help="the flags of `tpukit train`")
    add("--project", help="default: gcloud's")
    add("--name", help="the VM's name; default: made from --output_dir")
    add("--runtime_version", help="the VM's image; default: Google's for the TPU")
    add("--service_account", help="the account that the VM runs as")
    add("--network", help="the VM's network")
    add("--subnetwork", help="the VM's subnetwork")
    add("--tags", help="network tags for firewall rules, separated by commas")
    add("--internal_ips", action="store_true", help="give the VM no external address")
    add("--tunnel_through_iap", action="store_true", help="reach the VM through IAP")
    add("--spot", action="store_true", help="cheaper, but can be preempted")
    add("--queued", action="store_true", help="wait in Google's queue for capacity")
    add("--env", action="append", default=[], metavar="NAME", help="pass this variable to the VM")
    add("--keep_vm", action="store_true", help="leave the VM running at the end")
    add("--unattended_hours", type=duration, default=24, help="the VM's life with no launcher (24)")
    add("--skip_plan", action="store_true", help="do not ask whether the job fits")
    add("--skip_model_check", action="store_true", help="do not ask whether the VM can load it")
    add("--skip_rights_check", action="store_true", help="do not ask if the VM may delete itself")
    add("--dry_run", action="store_true", help="print the gcloud calls and contact nothing")
    add("--max_restarts", type=int, default=20, help="default: %(default)s")
    add("--capacity_minutes", type=duration, default=60, help="how long to retry a full zone (60)")
    add("--poll_seconds", type=duration, default=10, help="time between looks at the log (10)")
    add("overrides", nargs="*", metavar="-- --flag=value", help="flags of `tpukit train`")
    args = parser.parse_args(argv)
    # A VM must not take the pauses of a living launcher for its death.
    if args.unattended_hours < 0.1 or args.poll_seconds > 120:
        parser.error("--unattended_hours must be 0.1 or more, and --poll_seconds 120 or less")
    return args


def duration(text: str) -> float:
    if not 0 <= float(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1000000, not {text}")
    return float(text)


def choose_vm(args: argparse.Namespace, output_dir: str, chosen: route.Route) -> Vm:
    # The same run gets the same name, so launching it twice does not start two writers.
    name = args.name or f"tpukit-{hashlib.sha256(output_dir.encode()).hexdigest()[:8]}"
    return (QueuedVm if args.queued else Vm)(
        name=name,
        zone=args.zone,
        project=args.project,
        route=chosen,
        network=Network(
            args.network, args.subnetwork, args.tags, args.internal_ips, args.tunnel_through_iap
        ),
        spot=args.spot,
        service_account=args.service_account,
        unattended_minutes=None if args.keep_vm else math.ceil(60 * args.unattended_hours),
        poll_seconds=args.poll_seconds,
        capacity_seconds=60 * args.capacity_minutes,
    )


def check(args: argparse.Namespace, config: Config, vm: Vm, job: Job) -> None:
    """Asks all that can be asked for free, and completes the VM and the job with the answers."""
    preflight.check_buckets(config)
    if not args.skip_model_check:
        job.extras += model.check(config, job.variables)
    if not args.skip_plan:
        preflight.check_plan(job.flags, args.tpu_type)
    vm.project = vm.project or gcloud.default_project()
    # This fails now, with nothing to clean up, if gcloud is signed out.
    is_running = vm.state() == "READY"
    if not (is_running or args.keep_vm or args.skip_rights_check):
        watchdog.check_rights(vm.project, vm.service_account)


def launch(args: argparse.Namespace) -> int:
    flagfile = [f"--flagfile={args.flagfile}"] if args.flagfile else []
    config = flags.parse("train", flagfile + args.overrides)
    preflight.check_flags(config)
    output_dir = config.require("output_dir").rstrip("/")
    variables = preflight.read_variables(args.env)
    chosen = route.choose(args.tpu_type, args.runtime_version, config.mechanics, variables)
    vm = choose_vm(args, output_dir, chosen)
    job = Job(
        vm,
        flags=[*config.to_flags(), "--device=tpu", f"--backend={chosen.backend}"],
        variables=chosen.variables(config) | variables,
        extras=["jax"] * (chosen.backend == "jax") + preflight.extras(config),
    )
    say(f"The backend is {chosen.backend}, since {chosen.reason}.")
    if args.dry_run:
        calls = [vm.create_call(), *job.calls(), *([] if args.keep_vm else [vm.delete_call()])]
        print("\n".join(map(shlex.join, calls)))
        command = shlex.join(["tpukit", "train", *job.flags, *job.pod_flags(["ADDRESS", "..."])])
        say(f"{'Each worker' if chosen.on_every_worker else 'The VM'} would run: {command}")
        return 0

    check(args, config, vm, job)
    try:
        status = supervise(vm, job, output_dir, args.max_restarts)
    except Interrupted:
        with suppress(Interrupted, GcloudError):
            if job.started and not args.keep_vm and vm.is_ours():
                say("Waiting for the job to save. Interrupt again to delete the VM at once.")
                job.stop()
        raise
    finally:
        with noting_signals() as interrupted:
            released = vm.release(keep=args.keep_vm, hurried=interrupted)
    say(f"The job failed with status {status}." if status else f"Done: {output_dir}")
    return status or int(not released)


def supervise(vm: Vm, job: Job, output_dir: str, max_restarts: int) -> int:
    """Runs the job until it ends by itself, and returns its exit status."""
    earlier = finished_run(output_dir)
    for _ in range(1 + max_restarts):
        try:
            vm.acquire()
            job.start()
            return job.follow()
        except LostError as error:
            say(str(error))
        # While this machine slept, the VM may have finished the job and deleted itself.
        if finished_run(output_dir) not in (None, earlier):
            say("The run had finished.")
            return 0
    raise TpukitError(f"Gave up after --max_restarts={max_restarts}. The same command resumes.")


def finished_run(output_dir: str) -> dict[str, Any] | None:
    """The record of the run in the folder, if it can be read and the run has finished."""
    with suppress(TpukitError):
        if (record := read_record(output_dir)) and record["finished"]:
            return record
    return None


def main(argv: list[str]) -> int:
    args = parse_arguments(argv)
    try:
        with handling_signals(Interrupted.throw):
            return launch(args)
    except (TpukitError, Interrupted) as error:
        say(str(error))
        return error.exit_status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
