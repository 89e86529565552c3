"""A run's side of the capacity that all the runs of a server share (`barca/server/capacity.py`).

On the call's socket the run says how the weight that it holds has changed, and what its next step
weighs. A byte comes back when that step may start. Weight that comes free is always given back, so
that the run takes its turn again behind those who were waiting.
"""

import select
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Protocol

from barca.runtime.dispatch.running_task import RunningTask, Work, Write, name_of, node_state_of


class Caller(Protocol):
    """The RPC by which the server started this run."""

    socket: socket.socket

    def send(self, events: list[dict[str, Any]]) -> None: ...


class CapacityClient:
    def __init__(self, server: Caller, total: int) -> None:
        self.server, self._send, self.total = server.socket, server.send, total
        self._held = 0  # as the server counts it
        self._asked = 0

    def admits(self, flights: Iterable[RunningTask], head: Work | None) -> bool:
        """Whether `head` may start now. It is None when the run has nothing that it could start."""
        wanted, granted = self._weight(head) if head else 0, 0
        if self._asked and select.select([self.server], [], [], 0)[0] and self._hear():
            granted, self._asked = self._asked, 0
        admitted = 0 < wanted <= granted
        holding = (
            sum(self._weight(f.work[0]) for f in flights if f.work and not f.waiting) + wanted * admitted
        )
        change, self._held = holding - self._held - granted, holding
        event: dict[str, object] = {"type": "weight", "change": change}
        if head and not admitted and not self._asked:
            self._asked = wanted
            event |= {"wanted": wanted, "step": name_of(head)}
        if change or "wanted" in event:
            self._send([event])
        return admitted

    def _hear(self) -> bool:
        """A server that has died admits nothing more, and the engine ends its runs."""
        with suppress(OSError):
            return bool(self.server.recv(1))
        return False

    def _weight(self, work: Work) -> int:
        return 1 if isinstance(work, Write) else min(node_state_of(work).node.weight, self.total)
