"""Two processes that train together over loopback."""

import contextlib
import json
import os
import socket

from tests import runs


@contextlib.contextmanager
def two_hosts(flags):
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in "ab"]
        cluster = {"worker": [f"127.0.0.1:{port.getsockname()[1]}" for port in ports]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in (0, 1)]
    hosts = [runs.start(flags, env={**os.environ, "TF_CONFIG": json.dumps(c)}) for c in configs]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.wait()


def ended(hosts, status=0):
    """What each has said."""
    said = [host.communicate(timeout=300)[1] for host in hosts]
    assert [host.returncode for host in hosts] == [status] * 2, said
    return said
