"""The `tpukit` command: runs one job, prints its result, and turns failures into exit statuses."""

import gc
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

import tpukit
from tpukit.cli import flags
from tpukit.config import Config
from tpukit.console import say
from tpukit.errors import TpukitError, UsageError

_HELP = {"--help", "-h", "--helpfull", "--helpshort"}


def run() -> NoReturn:
    """`main` as a whole process. Sweeping TensorFlow's modules for garbage would cost it 2 s."""
    gc.set_threshold(50_000)
    status = main()
    gc.freeze()
    sys.exit(status)


def main(argv: list[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    # Until the training loop listens for it, SIGTERM has nothing to save: unwind and leave.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if command == "--version":
            print(f"tpukit {tpukit.__version__}")
        elif command in _HELP:
            print(flags.help_text())
        elif command not in _RUNNERS:
            raise UsageError(f"There is no command {command!r}.\n\n{flags.help_text()}")
        elif _HELP.intersection(arguments):
            print(flags.help_text(command))
        else:
            return _RUNNERS[command](flags.parse(command, arguments)) or 0
        return 0
    except TpukitError as error:
        say(f"tpukit: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `tpukit predict | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    finally:
        signal.signal(signal.SIGTERM, previous)


def _train(config: Config) -> None:
    from tpukit.jobs.train import train

    train(config)


def _evaluate(config: Config) -> None:
    from tpukit.jobs.infer import evaluate

    print(json.dumps(evaluate(config)))


def _predict(config: Config) -> None:
    from tpukit.jobs.infer import predict

    for answer in predict(config):
        if config.files.output_file is None:
            print(json.dumps(answer))


def _plan(config: Config) -> int:
    from tpukit.cli.plan_view import show
    from tpukit.jobs.plan import plan

    result = plan(config)
    print(json.dumps(result)) if config.plan.json else show(result)
    return 0 if result["fits"] else 1


def _prepare(config: Config) -> None:
    from tpukit.jobs.prepare import prepare

    prepare(config)


def _tokenizer(config: Config) -> None:
    from tpukit.jobs.tokenizer import train_tokenizer

    train_tokenizer(config)


def _doctor(config: Config) -> int:
    from tpukit.jobs.doctor import examine

    healthy = True
    for finding in examine(config):
        print(finding, flush=True)
        healthy &= finding.fix is None
    return 0 if healthy else 1


_RUNNERS: dict[str, Callable[[Config], int | None]] = {
    "train": _train,
    "evaluate": _evaluate,
    "predict": _predict,
    "plan": _plan,
    "prepare": _prepare,
    "tokenizer": _tokenizer,
    "doctor": _doctor,
}
