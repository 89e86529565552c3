"""Opening a call to a runner. The Python API starts here, so it imports only what is built in."""

from __future__ import annotations

import _socket
import os

from barca.daemon import thin_client

READ_BYTES = 1 << 16


def connect(
    path: str, argv: list[str], cwd: str, environ: dict[str, str], replies: int
) -> _socket.socket | None:
    """The connection, once a runner has accepted the call. It will write to the descriptor `replies`."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    try:
        connection = thin_client.hand_over(path, (argv, cwd, environ, _umask()), (replies, nowhere))
    finally:
        os.close(nowhere)
    accepted = False
    try:
        accepted = bool(connection and connection.recv(1))
    except OSError:
        pass
    finally:
        if connection and not accepted:
            connection.close()
    return connection if accepted else None


def _umask() -> int:
    """`os.umask` can only read it by changing it, under the caller's other threads."""
    with open("/proc/self/status", "rb", 0) as status:
        return int(status.read(4096).partition(b"\nUmask:")[2].split()[0], 8)
