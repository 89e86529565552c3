"""Passing file descriptors over a `multiprocessing` connection, and noticing that it is closed.

`multiprocessing` can pass them, but from Python 3.14 it waits for an acknowledgement on the same
connection, and mistakes any other message for one.
"""

import fcntl
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection


def send_descriptor(connection: Connection, descriptor: int) -> None:
    with as_socket(connection) as channel:
        socket.send_fds(channel, [b"."], [descriptor])


def receive_descriptor(connection: Connection) -> int:
    with as_socket(connection) as channel:
        descriptors = socket.recv_fds(channel, 1, 1)[1]
    if not descriptors:
        raise EOFError
    return descriptors[0]


def as_socket(connection: Connection) -> socket.socket:
    return socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)


def is_closed(connection: Connection) -> bool:
    with as_socket(connection) as peek:
        try:
            return not peek.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except OSError:
            return True


def signal_input(descriptor: int) -> int:
    """Have SIGIO sent to this process when the socket becomes readable. Return its earlier flags."""
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_ASYNC)
    return flags


@contextmanager
def exiting_if_closed(connection: Connection) -> Iterator[None]:
    """End this process as soon as the other side closes, during work that does not read the connection."""

    def check(*_: object) -> None:
        if is_closed(connection):
            os._exit(1)

    handler = signal.signal(signal.SIGIO, check)
    flags = signal_input(connection.fileno())
    try:
        check()
        yield
    finally:
        fcntl.fcntl(connection.fileno(), fcntl.F_SETFL, flags)
        signal.signal(signal.SIGIO, handler)
