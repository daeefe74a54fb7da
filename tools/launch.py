#!/usr/bin/env python3
"""Trains on a TPU VM: creates it, installs this checkout, resumes after preemption, deletes it.

    python tools/launch.py --tpu_type=v3-8 --zone=europe-west4-a --spot --flagfile=job.flags \\
        -- --output_dir=gs://bucket/run

Flags after -- go to `tpukit train`, and override the flagfile. See docs/tpu.md.
"""

import argparse
import hashlib
import shlex
import signal
import sys
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tools.launcher import preflight
from tools.launcher.job import Job
from tools.launcher.terminal import Interrupted, handling_signals, say
from tools.launcher.vm import GcloudError, LostError, QueuedVm, Vm
from tpukit.cli import flags
from tpukit.errors import TpukitError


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
    add("--runtime_version", help="the VM's image; a pod needs it")
    add("--service_account", help="the account that the VM runs as")
    add("--spot", action="store_true", help="cheaper, but can be preempted")
    add("--queued", action="store_true", help="wait in Google's queue for capacity")
    add("--env", action="append", default=[], metavar="NAME", help="pass this variable to the VM")
    add("--keep_vm", action="store_true", help="leave the VM running at the end")
    add("--skip_plan", action="store_true", help="launch without asking whether the job fits")
    add("--dry_run", action="store_true", help="print the gcloud calls and contact nothing")
    add("--max_restarts", type=int, default=20, help="default: %(default)s")
    add("--capacity_minutes", type=duration, default=60, help="how long to retry a full zone (60)")
    add("--poll_seconds", type=duration, default=10, help="time between looks at the log (10)")
    add("overrides", nargs="*", metavar="-- --flag=value", help="flags of `tpukit train`")
    return parser.parse_args(argv)


def duration(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be 0 or more, not {text}")
    return float(text)


def launch(args: argparse.Namespace) -> int:
    flagfile = [f"--flagfile={args.flagfile}"] if args.flagfile else []
    config = flags.parse("train", flagfile + args.overrides)
    tpu = preflight.choose_tpu(args.tpu_type, args.runtime_version)
    preflight.check_flags(config)
    # The same run gets the same name, so launching it twice does not start two writers.
    output_dir = config.require("output_dir").rstrip("/")
    name = args.name or f"tpukit-{hashlib.sha256(output_dir.encode()).hexdigest()[:8]}"
    vm = (QueuedVm if args.queued else Vm)(
        name=name,
        zone=args.zone,
        project=args.project,
        tpu=tpu,
        spot=args.spot,
        service_account=args.service_account,
        poll_seconds=args.poll_seconds,
        capacity_seconds=60 * args.capacity_minutes,
    )
    job = Job(
        vm,
        flags=[*config.to_flags(), "--device=tpu", *([f"--tpu={name}"] if tpu.is_pod else [])],
        variables=preflight.read_variables(args.env),
        extras=preflight.extras(config),
    )
    if args.dry_run:
        calls = [vm.create_call(), *job.calls(), *([] if args.keep_vm else [vm.delete_call()])]
        print("\n".join(map(shlex.join, calls)))
        say(f"The VM would run: {shlex.join(['tpukit', 'train', *job.flags])}")
        return 0

    preflight.check_buckets(config)
    if not args.skip_plan:
        preflight.check_plan(config, args.tpu_type)
    vm.state()  # Fails now, with nothing to clean up, if gcloud is missing or signed out.
    try:
        status = supervise(vm, job, args.max_restarts)
    except Interrupted:
        with suppress(Interrupted, GcloudError):
            if job.started and not args.keep_vm and vm.is_ours():
                say("Waiting for the job to save. Interrupt again to delete the VM at once.")
                job.stop()
        raise
    finally:
        with handling_signals(signal.SIG_IGN):
            released = vm.release(keep=args.keep_vm)
    say(f"The job failed with status {status}." if status else f"Done: {output_dir}")
    return status or int(not released)


def supervise(vm: Vm, job: Job, max_restarts: int) -> int:
    """Runs the job until it ends by itself, and returns its exit status."""
    for _ in range(1 + max_restarts):
        try:
            vm.acquire()
            job.start()
            return job.follow()
        except LostError as error:
            say(str(error))
    raise TpukitError(f"Gave up after --max_restarts={max_restarts}. The same command resumes.")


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
