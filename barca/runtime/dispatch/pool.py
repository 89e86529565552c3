"""The interface between a run and its workers, and the parts that its two implementations share.

`local_pool.LocalPool` has workers on this machine, and `cluster.head.pool.ClusterPool` on other nodes.
"""

import os
import pickle
import select
import selectors
import socket
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from msgspec import msgpack

from barca.planner.nodes import Needs
from barca.runtime.dispatch.events import Event, Limits, Start
from barca.runtime.messages import Logged, Report, Setup
from barca.runtime.worker.task import perform
from barca.settings.config import Settings
from barca.system import log

Redact = Callable[[str], str]
_decode = msgpack.Decoder(Report).decode
_BUSY_SECONDS = 0.004
"""While steps are cheap, their reports are left to pile up this long: waking costs more than a step."""


class Pool(Protocol):
    """A Ray job and its workers. A method that acts on a worker does nothing if that worker is gone."""

    events: deque[Event]
    """What has happened, oldest first. The caller removes what it has handled."""
    poller: "Poller"

    def start(self, setup: Setup, settings: Settings, redact: Redact) -> Limits:
        """Give every worker, present and future, the run's setup. `redact` is applied to their output."""

    def poll(self, timeout: float, busy: bool = False) -> None:
        """Wait for something to happen, and add all that has to `events`."""

    def submit(self, start: Start) -> None: ...
    def withdraw(self, task: int) -> None: ...
    def send(self, worker: int, message: object) -> None: ...
    def interrupt(self, worker: int) -> None: ...
    def kill(self, worker: int) -> None: ...
    def sync(self, worker: int, until: float) -> None: ...
    def exit_status(self, worker: int) -> int | None: ...

    def finish(self) -> None:
        """Ask the workers that ran user code to run its exit handlers and then disconnect."""

    def is_finishing(self) -> bool:
        """Return whether any of those workers is still connected."""


class Poller:
    """A selector that calls a function for each readable descriptor, and that any thread can wake."""

    def __init__(self) -> None:
        self._woken, self._wake = os.pipe()
        self._selector = selectors.DefaultSelector()
        self.watch(self._woken, lambda: os.read(self._woken, 4096))

    def watch(self, source: socket.socket | int, on_readable: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, on_readable)

    def unwatch(self, source: socket.socket | int) -> None:
        self._selector.unregister(source)

    def wake(self) -> None:
        """End a `wait` early. This is safe in any thread or signal handler."""
        os.write(self._wake, b".")

    def wait(self, timeout: float, busy: bool) -> None:
        if busy and timeout:
            select.select([self._woken], [], [], _BUSY_SECONDS)
        for key, _ in self._selector.select(timeout):
            if self._selector.get_map().get(key.fd) is key:  # an earlier function may have closed it
                key.data()


class RayTask:
    """A submitted call of `perform`, with the references to its two return values."""

    def __init__(self, number: int, done: Any, value: Any) -> None:
        self.number, self.done, self.value = number, done, value
        self.error: BaseException | None = None


class Submitter:
    """Submits Ray tasks, and collects them in `ended` as Ray reports their ends."""

    def __init__(self, poller: Poller) -> None:
        self.ended: deque[RayTask] = deque()
        self._poller = poller
        self._functions: dict[tuple[int, Needs, str], Any] = {}

    def submit(
        self,
        address: str,
        number: int,
        work: object,
        shared: list[Any],
        cpus: int,
        needs: Needs = (),
        node: str = "",
    ) -> RayTask:
        """`address` tells the worker how to reach the run, and `node` is where it would best run."""
        if (shape := (cpus, needs, node)) not in self._functions:
            self._functions[shape] = _remote_function(*shape)
        task = RayTask(number, *self._functions[shape].remote(address, number, pickle.dumps(work, 5), shared))
        log.debug("submitted Ray task %d, asking for %d CPUs", number, cpus)
        # Not the task itself: with the future it would form a cycle, which delays freeing a large value.
        pending = [task]

        def on_end(future: Any) -> None:
            pending[0].error = future.exception()
            self.ended.append(pending.pop())
            self._poller.wake()

        task.done.future().add_done_callback(on_end)
        return task


def take_reports(unread: bytearray) -> list[Report]:
    """Remove and decode the whole reports in a worker's buffer. Lines of the debug log are printed here."""
    start, reports = 0, []
    while (stop := start + 8 + int.from_bytes(unread[start : start + 8])) <= len(unread):
        report, start = _decode(unread[start + 8 : stop]), stop
        if type(report) is Logged:
            log.relay("worker", report.pid, report.created, report.message)
        else:
            reports.append(report)
    del unread[:start]
    return reports


def resource_options(cpus: int, needs: Needs) -> dict[str, Any]:
    """Return the options of `ray.remote` that ask for these resources."""
    options: dict[str, Any] = {"num_cpus": cpus}
    if own := dict(needs):
        options |= {"num_gpus": own.pop("GPU", 0), "memory": own.pop("memory", None), "resources": own}
    return options


def _remote_function(cpus: int, needs: Needs, node: str) -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    options: Any = resource_options(cpus, needs) | {"num_returns": 2, "max_retries": 0}
    if node:
        options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=True)
    return ray.remote(**options)(perform)
