"""The `tpukit` command: runs one job, prints its result, and turns failures into exit statuses."""

import contextlib
import gc
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import tpukit
from tpukit.cli import flags
from tpukit.config import Config
from tpukit.console import say
from tpukit.devices import imports
from tpukit.errors import StorageError, TpukitError, UsageError

_HELP = {"--help", "-h", "--helpfull", "--helpshort"}


def run() -> NoReturn:
    """`main` as a whole process. Sweeping TensorFlow's modules for garbage would cost it 2 s."""
    gc.set_threshold(50_000)
    imports.own_process()
    status = main()
    gc.freeze()
    sys.exit(status)


def main(argv: list[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    # Until the training loop listens for it, SIGTERM has nothing to save: unwind and leave.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        status = _dispatch(command, arguments)
        with _to_stdout():
            print(end="", flush=True)
        return status
    except TpukitError as error:
        say(f"tpukit: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `tpukit predict | head`
        return 128 + signal.SIGPIPE
    except OSError as error:  # from a library, or a temporary file
        from tpukit.storage import DISK_FAULTS

        if error.errno not in DISK_FAULTS:
            raise
        say(f"tpukit: {error}")
        return StorageError.exit_status
    finally:
        signal.signal(signal.SIGTERM, previous)


def _dispatch(command: str, arguments: list[str]) -> int:
    if command == "--version":
        _print(f"tpukit {tpukit.__version__}")
    elif command in _HELP:
        _print(flags.help_text())
    elif command not in _RUNNERS:
        raise UsageError(f"There is no command {command!r}.\n\n{flags.help_text()}")
    elif _HELP.intersection(arguments):
        _print(flags.help_text(command))
    else:
        return _RUNNERS[command](flags.parse(command, arguments)) or 0
    return 0


def _print(result: object, flush: bool = False) -> None:
    with _to_stdout():
        print(result, flush=flush)


@contextlib.contextmanager
def _to_stdout() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Python flushes stdout again as it exits, and would report the same failure.
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise StorageError(f"Cannot write to stdout: {error.strerror}.") from None


def _train(config: Config) -> None:
    from tpukit.jobs.train import train

    train(config)


def _evaluate(config: Config) -> None:
    from tpukit.jobs.infer import evaluate

    _print(json.dumps(evaluate(config)))


def _predict(config: Config) -> None:
    from tpukit.jobs.infer import predict

    _print_unless_saved(config, predict(config))


def _mine(config: Config) -> None:
    from tpukit.jobs.mine import mine

    _print_unless_saved(config, mine(config))


def _print_unless_saved(config: Config, answers: Iterator[dict[str, Any]]) -> None:
    from tpukit.jobs.answer_files import as_json

    for answer in answers:
        if config.files.output_file is None:
            _print(as_json(answer, ascii_only=True))


def _export(config: Config) -> None:
    from tpukit.jobs.export import export

    _print(json.dumps(export(config)))


def _plan(config: Config) -> int:
    from tpukit.cli.plan_view import show
    from tpukit.jobs.plan import plan

    result = plan(config)
    with _to_stdout():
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
        _print(finding, flush=True)
        healthy &= finding.fix is None
    return 0 if healthy else 1


_RUNNERS: dict[str, Callable[[Config], int | None]] = {
    "train": _train,
    "evaluate": _evaluate,
    "predict": _predict,
    "export": _export,
    "mine": _mine,
    "plan": _plan,
    "prepare": _prepare,
    "tokenizer": _tokenizer,
    "doctor": _doctor,
}
