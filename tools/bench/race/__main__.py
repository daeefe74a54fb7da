"""Times tpukit and its peers in turn on the CPU, and checks that they compute the same.

    python -m tools.bench.race DATA_FOLDER [CASE ...] [--interface=python] [--chart=FILE.svg]

Training on a sample is timed once it is warm. The other cases are timed as whole processes or, with
--interface=python, from after the imports. The exit status is 1 if a peer's losses or answers
differ from tpukit's.
"""

import argparse
import dataclasses
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from tools.bench.race import cases, chart
from tools.bench.race.cases import CASES, Setup
from tools.bench.race.job import Job, Result
from tpukit.devices import host

OURS = "tpukit"
LOSS_TOLERANCE = 0.03  # of the first loss; bfloat16 rounds differently on each side
FLOAT32_TOLERANCE = 0.003
VECTOR_TOLERANCE = 0.01  # of each number, in a vector of length 1
LEAST_AGREEMENT = 0.97


def commands(options: argparse.Namespace) -> dict[str, list[str]]:
    def module(python: str, name: str, *arguments: str) -> list[str]:
        return [python, "-m", f"tools.bench.race.{name}", *arguments]

    return {
        OURS: module(sys.executable, "ours", options.interface),
        cases.TUNED: module(sys.executable, "pytorch_training", "tuned"),
        cases.DEFAULTS: module(sys.executable, "pytorch_training", "defaults"),
        cases.SORTED: module(sys.executable, "pytorch_inference"),
        cases.SEARCH: module(sys.executable, "peer_search", "plain"),
        cases.CACHED: module(sys.executable, "peer_search", "cached"),
        cases.SCRIPT: module(options.legacy_python, "tf_script"),
    }


def run(command: list[str], job: Job, with_imports: bool = True) -> Result:
    started = time.perf_counter()
    request = json.dumps(dataclasses.asdict(job))
    done = subprocess.run(command, input=request, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr)
    result = Result(**json.loads(done.stdout.splitlines()[-1]))
    if job.steady:
        return result
    seconds = seconds if with_imports else result.seconds
    return dataclasses.replace(result, speeds=[len(job.rows()) / seconds])


def agree(ours: Any, theirs: Any) -> bool:
    is_vector = np.asarray(ours).dtype.kind == "f"
    return bool(np.allclose(ours, theirs, 0, VECTOR_TOLERANCE) if is_vector else ours == theirs)


def compare(ours: Result, theirs: Result, tolerance: float = LOSS_TOLERANCE) -> tuple[bool, str]:
    if ours.predictions:
        pairs = zip(ours.predictions, theirs.predictions, strict=True)
        share = statistics.mean(agree(mine, other) for mine, other in pairs)
        return share >= LEAST_AGREEMENT, f"{share:.1%} of answers agree"
    first, last = ours.losses[0], ours.losses[-1]
    same = np.allclose(ours.losses, theirs.losses, 0, tolerance * first)
    learned = len(ours.losses) == 1 or last < (1 - 3 * LOSS_TOLERANCE) * first
    return same and learned, f"loss {theirs.losses[-1]:.4f} against {last:.4f}, from {first:.4f}"


def compare_training(
    job: Job, ours: list[str], peers: dict[str, list[str]]
) -> dict[str, tuple[bool, str]]:
    """Losses that end together, and only part on the way, are compared again in float32.

    In bfloat16, ModernBERT's gradient of a small batch is a sixth off on either side.
    """
    mine, exact, checks = run(ours, job), dataclasses.replace(job, precision="float32"), {}
    for peer, command in peers.items():
        theirs = run(command, job)
        same, evidence = compare(mine, theirs)
        if not same and abs(mine.losses[-1] - theirs.losses[-1]) <= LOSS_TOLERANCE * mine.losses[0]:
            same, evidence = compare(run(ours, exact), run(command, exact), FLOAT32_TOLERANCE)
            evidence += ", in float32"
        checks[peer] = same, evidence
    return checks


def race(name: str, options: argparse.Namespace) -> tuple[dict[str, list[float]], bool]:
    """Each contender's speeds, and whether all of them computed the same."""
    case, programs, whole = CASES[name], commands(options), options.interface == "command"
    speeds: dict[str, list[float]] = {contender: [] for contender in (OURS, *case.peers)}
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(case, options.data, Path(folder))
        setup.rows = setup.rows[:: options.every]
        for _ in range(options.rounds):
            jobs = ((each, setup.timed(each, options.epochs)) for each in speeds)
            results = {each: run(programs[each], job, whole) for each, job in jobs}
            for contender, result in results.items():
                speeds[contender] += result.speeds
        if case.command == "train":
            peers = {peer: programs[peer] for peer in case.peers}
            checks = compare_training(setup.repeatable(), programs[OURS], peers)
        else:
            checks = {peer: compare(results[OURS], results[peer]) for peer in case.peers}

    unit = "tokens/s" if case.steady else "inputs/s"
    ours = speeds[OURS]
    print(f"\n{name}\n  {OURS:18}{statistics.harmonic_mean(ours):8,.1f} {unit}")
    for peer in case.peers:
        theirs = speeds[peer]
        ratio = statistics.harmonic_mean(ours) / statistics.harmonic_mean(theirs)
        same, evidence = checks[peer]
        print(
            f"  {peer:18}{statistics.harmonic_mean(theirs):8,.1f} {unit}   tpukit is {ratio:.2f}x "
            f"({min(ours) / max(theirs):.2f} to {max(ours) / min(theirs):.2f})   "
            f"{evidence}{'' if same else '   DIFFERENT'}",
            flush=True,
        )
    return speeds, all(same for same, _ in checks.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds sst2/, mrpc/ and the other sets")
    parser.add_argument("cases", nargs="*", help=f"all by default: {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3, help="of which the first is not timed")
    parser.add_argument("--every", type=int, default=1, help="use only every nth input")
    parser.add_argument("--interface", choices=("command", "python"), default="command")
    parser.add_argument("--legacy_python", default=".venv-legacy/bin/python")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    print(f"This CPU's fastest precision is {host.cpu().precision}.")
    outcomes = {name: race(name, options) for name in options.cases or CASES}
    if options.chart:
        chart.draw({name: speeds for name, (speeds, _) in outcomes.items()}, OURS, options.chart)
    return 0 if all(same for _, same in outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
