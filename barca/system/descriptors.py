"""Passing file descriptors over a `multiprocessing` connection.

`multiprocessing` can pass them, but from Python 3.14 it waits for an acknowledgement on the same
connection, and mistakes any other message for one.
"""

import socket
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
