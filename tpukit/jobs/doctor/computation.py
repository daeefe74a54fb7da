"""Has every replica compute something small, and gives up on hosts that do not come."""

import multiprocessing
from multiprocessing.connection import Connection

from tpukit import engines
from tpukit.config import Mechanics
from tpukit.console import duration, say
from tpukit.devices import cluster
from tpukit.errors import TpukitError

PATIENCE_SECONDS = 240  # JAX aborts at 300
_LEAVING_SECONDS = 60  # Hosts also wait for each other as they exit.
_IS_HELD = "Stop any other process that holds the device, or recreate the VM."
_EVERY_HOST = (
    "Run this command on every host at once. On a pod, that is "
    "`gcloud compute tpus tpu-vm ssh NAME --worker=all --command=...`, with --tpu=NAME."
)
_EVERY_WORKER = "Check that --tpu names the pod's workers, and that their image has TensorFlow."


def check(mechanics: Mechanics, backend: str, kind: str) -> str:
    if mechanics.tpu and backend == "tensorflow":
        return _in_time(mechanics, _EVERY_WORKER)
    # On a host of a pod, libtpu waits for the others even if there is no --tpu.
    if cluster.described()[0] or (backend, kind) == ("jax", "tpu"):
        return _in_time(mechanics, _EVERY_HOST)
    return _compute(mechanics)


def _compute(mechanics: Mechanics) -> str:
    engine = engines.connect(mechanics)
    replicas = engine.accelerator.replicas
    try:
        sums = engine.replica_sums()
    except TpukitError as error:
        raise TpukitError(f"{error}\n{_IS_HELD}") from None
    if sums != {replicas * (replicas + 1) / 2}:
        raise TpukitError(f"The replicas gave the wrong sums: {sorted(sums)}.\n{_IS_HELD}")
    return f"right on {engine.describe()}"


def _in_time(mechanics: Mechanics, remedy: str) -> str:
    """Computes in another process, as nothing interrupts a wait in native code."""
    limit = duration(PATIENCE_SECONDS)
    say(f"Waiting    up to {limit} for the devices, and for any other hosts")
    context = multiprocessing.get_context("spawn")
    answers, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(mechanics, theirs))
    with theirs:
        process.start()
    try:
        if not answers.poll(PATIENCE_SECONDS):
            raise TpukitError(f"The devices gave no answer in {limit}.\n{remedy}")
        process.join(_LEAVING_SECONDS)
        answer = answers.recv()
    except EOFError:
        crash = f"The process that used the devices died with status {process.exitcode}."
        raise TpukitError(f"{crash} What it wrote is above.\n{_IS_HELD}") from None
    finally:
        process.kill()
        process.join()
        answers.close()
    if isinstance(answer, TpukitError):
        raise answer
    return answer


def _answer(mechanics: Mechanics, answers: Connection) -> None:
    try:
        answers.send(_compute(mechanics))
    except TpukitError as error:
        answers.send(error)
