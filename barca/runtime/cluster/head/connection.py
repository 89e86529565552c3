"""A worker on another node, as the run sees it: one TCP connection to the worker's relay."""

import hmac
import pickle
import socket
import struct
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from barca.runtime.cluster import relay
from barca.runtime.cluster.head.artifact_transfer import Incoming
from barca.runtime.cluster.protocol import WorkerBootstrap
from barca.runtime.cluster.relay import HEADER, framed
from barca.runtime.dispatch.output import Lines
from barca.runtime.messages import frame

_NODE_ID_LENGTH = 56
_SEND_SECONDS = 30
_READS_PER_TURN = 16
"""So that a large result on its way in does not hold up the other workers."""


class Caller:
    """A connection that has yet to give the password. Nothing else that it sends is looked at."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.since, self._said = connection, time.monotonic(), b""

    def node(self, invitation: WorkerBootstrap) -> str | None:
        """The id of its node once it is let in, "" until then, and None if it is not to be."""
        length = len(invitation.password)
        try:
            data = self.connection.recv(length + _NODE_ID_LENGTH - len(self._said), socket.MSG_DONTWAIT)
            self._said += data
            if len(self._said) < length + _NODE_ID_LENGTH:
                return "" if data else None
            if not hmac.compare_digest(self._said[:length], invitation.password):
                return None
            self.connection.sendall(invitation.countersign)
        except BlockingIOError:
            return ""
        except OSError:
            return None
        return self._said[length:].decode()


class RelayedWorker:
    def __init__(self, number: int, connection: socket.socket, node: str, incoming: Incoming) -> None:
        self.number, self.connection, self.node, self.incoming = number, connection, node, incoming
        self.streams = {relay.STDOUT: Lines("stdout"), relay.STDERR: Lines("stderr")}
        self.unread = bytearray()
        self.task = 0  # the last that it began
        self.used = self.ended = self.killed = False
        self.syncs: deque[float] = deque()  # the times of the requests that its relay has yet to answer
        self._frames = bytearray()
        relay.keep_alive(connection)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SEND_SECONDS, 0))

    def send(self, message: object) -> None:
        self._order(relay.DATA, frame(pickle.dumps(message, 5)))

    def interrupt(self) -> None:
        self._order(relay.INTERRUPT)

    def kill(self) -> None:
        self.killed = True
        self._order(relay.KILL)

    def sync(self, until: float) -> None:
        self.syncs.append(until)
        self._order(relay.CATCH_UP)

    def frames(self) -> Iterator[tuple[int, bytes]]:
        """Those that have arrived. Afterwards, `ended` says whether there will be no more."""
        frames = self._frames
        try:
            for _ in range(_READS_PER_TURN):
                data = self.connection.recv(1 << 20, socket.MSG_DONTWAIT)
                frames += data
                if not data:
                    self.ended = True
                    break
        except BlockingIOError:
            pass
        except OSError:
            self.ended = True
        while (stop := HEADER + int.from_bytes(frames[1:HEADER])) <= len(frames):
            kind, data = frames[0], bytes(frames[HEADER:stop])
            del frames[:stop]
            yield kind, data

    def _order(self, kind: int, data: bytes = b"") -> None:
        try:
            self.connection.sendall(framed(kind, data))
        except OSError:  # a part of a frame may have gone, so nothing more can be said
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_WR)
