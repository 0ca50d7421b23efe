"""Runs a real server on loopback for the length of a test."""

import contextlib
import socket
import time
import urllib.request

from cuco_ray.backends.process import Child


@contextlib.contextmanager
def serving(command, seconds, env=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with Child(command, env=env) as server:
        deadline = time.monotonic() + seconds
        while not _healthy(port):
            assert not server.has_ended(0.2) and time.monotonic() < deadline, server.tail(3000)
        yield f"http://127.0.0.1:{port}/v1"


def _healthy(port):
    try:
        urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
    except OSError:
        return False
    return True
