"""Runs the `tpukit` command in a process of its own, without the ten seconds of its imports.

The process is forked from a server that has imported the frameworks and computed nothing.
"""

import atexit
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor

_FORKING = multiprocessing.get_context("forkserver")
_FORKING.set_forkserver_preload(
    [
        *("tensorflow", "keras", "tpukit.jobs.train", "tpukit.jobs.fit"),
        "transformers.models.auto.tokenization_auto",
    ]
)


def _command(arguments, environment, stderr):
    from tests import hurry
    from tpukit.cli.main import run

    os.dup2(stderr.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    hurry.compiling()
    hurry.tracing()
    sys.argv[1:] = arguments
    try:
        run()
    finally:
        atexit._run_exitfuncs()  # which multiprocessing would skip


class Forked:
    """What tests use of `subprocess.Popen`, with stderr piped as text."""

    def __init__(self, arguments, env=None):
        reading, writing = _FORKING.Pipe(duplex=False)
        with reading, writing:
            given = arguments, dict(env or os.environ), writing
            self._process = _FORKING.Process(target=_command, args=given)
            self._process.start()
            self.stderr = os.fdopen(os.dup(reading.fileno()))

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise TimeoutError(f"the command still runs after {timeout} seconds")
        return self.returncode

    def communicate(self, timeout=None):
        reader = ThreadPoolExecutor(1)
        said = reader.submit(self.stderr.read)
        reader.shutdown(wait=False)
        self.wait(timeout)
        return None, said.result()

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stderr.close()
        self.wait()
