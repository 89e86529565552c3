"""Loopback ports for servers that the tests start, and for addresses where none must answer."""

import os
import socket
from contextlib import suppress
from itertools import count

# Below those that Linux hands out, one of which Ray could take before a slow server has bound it.
# Each process that runs tests has five hundred of its own.
_PORTS = count(20_000 + 500 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")))


def free_port():
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_PORTS))):
            return port


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
