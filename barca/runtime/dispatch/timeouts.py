"""What time does to a task in flight: its lease ends, its step times out, and its grace runs out.

A step is stopped in two stages. An interrupt raises `KeyboardInterrupt` in it, so that its `finally`
blocks run. If it has not ended after a grace period, its worker is killed.
"""

import time
from collections.abc import Callable
from math import inf

from barca.runtime.dispatch.pool import Pool
from barca.runtime.dispatch.running_task import RunningTask, Write, name_of, node_state_of
from barca.runtime.events import Observer

TIMEOUT_GRACE_SECONDS = 2
CANCEL_GRACE_SECONDS = 10


def interrupt(flight: RunningTask, grace: float) -> None:
    if not flight.interrupted and flight.worker:
        flight.worker.interrupt()
    flight.kill_at = min(flight.kill_at, time.monotonic() + grace)


class Timeouts:
    def __init__(
        self,
        pool: Pool,
        observer: Observer,
        progress_seconds: float,
        hand_back: Callable[[RunningTask, int], None],
    ) -> None:
        """`hand_back` takes a flight's jobs away from it, from a position on."""
        self._pool, self._observer, self._hand_back = pool, observer, hand_back
        self._interval = progress_seconds or inf

    def check(self, flight: RunningTask, now: float) -> float:
        """Act on whatever time has brought, and return when to look again."""
        if flight.interrupted:
            if now >= flight.kill_at and flight.worker:
                flight.worker.kill()
            return max(flight.kill_at, now + 0.05)
        work = flight.current
        if not flight.worker or not work:
            return inf
        recall_at = flight.began + flight.lease if len(flight.work) > flight.done + 1 else inf
        limit = inf if flight.large or isinstance(work, Write) else node_state_of(work).node.timeout_seconds
        if now >= min(recall_at, flight.since + limit):
            # The run itself may have been held up, or a report be on its way from another node.
            if not self._pool.has_heard(
                flight.worker, recall_at if now >= recall_at else flight.since + limit
            ):
                return inf
            if now >= recall_at and not flight.over:
                # The worker looks at the clock after each report. So of the jobs that have not reported
                # by now, only the first can have started, and the rest are taken back without a word.
                self._hand_back(flight, flight.done + 1)
            elif flight.current is work and not flight.large:
                flight.timed_out = work
                interrupt(flight, TIMEOUT_GRACE_SECONDS)
            return now
        if now >= flight.announced + self._interval:
            flight.announced = now
            self._observer.note(f"still running ({now - flight.since:.0f}s): {name_of(work)}")
        return min(recall_at, flight.since + limit, flight.announced + self._interval)
