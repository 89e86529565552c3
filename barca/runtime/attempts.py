"""A run that a server accepted. It has its id before it starts, and may take several attempts.

A later attempt carries on the same run in the ledger, so whatever an earlier one recorded stands: a
finished task does not run again, and a refreshed asset is not refreshed twice. A task that was cut
off may have had its effect, so it runs again only after a drain, or if it has retries.
"""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from barca.errors import InfraError, NotFound
from barca.planner.graph import Graph
from barca.planner.progress import Progress
from barca.store.ledger import history
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.runs import Run

ORPHAN_SECONDS = 2
"""How long an attempt goes on after its server is killed, so that a short task is not cut off."""


class RunAttempt(Struct, frozen=True, kw_only=True):
    run_id: str
    triggered_by: str = "api"
    scheduled_at: str | None = None
    schedule_id: str | None = None
    attempt: int = 1
    drained: bool = False  # the attempt before this was stopped on purpose, and so was any task of it

    def stamp(self, run: Run) -> None:
        run.run_id, run.triggered_by = self.run_id, self.triggered_by
        run.scheduled_at, run.schedule_id = self.scheduled_at, self.schedule_id


@contextmanager
def outliving_the_server() -> Iterator[None]:
    """A runner whose caller is gone gets SIGHUP. The alarm then ends it."""
    before = signal.signal(signal.SIGHUP, lambda *_: signal.alarm(ORPHAN_SECONDS))
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, before)


def earlier_attempt(ledger: Ledger, run_id: str) -> Run | None:
    """Once it has ended."""
    deadline = time.monotonic() + 5 * ORPHAN_SECONDS
    try:
        number = history.find_run(ledger, run_id).number
    except NotFound:
        return None
    while ledger.locks.is_held(number):
        if time.monotonic() > deadline:
            raise InfraError(f"run {run_id} is still going in another process", "Wait for it to end.")
        time.sleep(0.02)
    return ledger.run(number)


def resume(ledger: Ledger, graph: Graph, ticket: RunAttempt) -> Progress:
    """What the earlier attempts did. If there were any, their run becomes the ledger's current one."""
    progress = Progress()
    run = earlier_attempt(ledger, ticket.run_id) if ticket.attempt > 1 else None
    if run is None:
        return progress
    progress.run = run.number
    for record in history.records_of_run(ledger, run.number):
        if (made_by := graph.nodes.get(record.node)) and made_by.kind != "sensor":  # it is polled afresh
            progress.note(record, made_by.blocking)
    for node, steps in () if ticket.drained or run.status == "failed" else run.tasks_begun.items():
        tally = progress.tallies.get(node)
        ended = tally.successes + tally.failures if tally else 0
        if node in graph.nodes and ended < steps and graph.nodes[node].retries < ticket.attempt:
            raise InfraError(
                f"the server or its engine was killed while the task '{node}' ran, so it may have had "
                "its effect",
                "Check, and run it again. A task with retries= is run again without asking.",
            )
    run.status, run.finished, run.error, run.tasks_begun = "running", None, None, {}
    ledger.resume(run)
    return progress
