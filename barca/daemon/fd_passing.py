"""Handing a client's socket from the engine to a runner.

`multiprocessing` can do this, but from Python 3.14 it waits for an acknowledgement on the same
connection, and takes for it whatever else the runner has sent.
"""

import socket
from multiprocessing.connection import Connection


def as_socket(connection: Connection) -> socket.socket:
    return socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)


def give(connection: Connection, client: socket.socket) -> None:
    with as_socket(connection) as line:
        socket.send_fds(line, [b"."], [client.fileno()])


def take(connection: Connection) -> socket.socket:
    with as_socket(connection) as line:
        descriptors = socket.recv_fds(line, 1, 1)[1]
    if not descriptors:
        raise EOFError
    return socket.socket(fileno=descriptors[0])
