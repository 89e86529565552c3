"""Attempts at a run that a server queued. Such a run has its id before it starts.

A later attempt continues the same run in the ledger, so whatever an earlier one recorded stands: a finished
task does not run again, and a refreshed asset is not refreshed twice. A task that was interrupted may have
had side effects, so it runs again only after a drain, or if it has retries.
"""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct, field

from barca.errors import InfraError, NotFound
from barca.planner.graph import Graph
from barca.planner.progress import Progress
from barca.store.ledger import history
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.runs import Run

ORPHAN_SECONDS = 2
"""How long an attempt goes on after its server is killed, so that a short task is not cut off."""


class RunAttempt(Struct, frozen=True, kw_only=True):
    """One attempt at a queued run. The server's queue stores it by field name."""

    run_id: str
    triggered_by: str = "api"
    scheduled_at: str | None = None
    schedule_id: str | None = None
    number: int = field(default=1, name="attempt")
    drained: bool = False  # the attempt before this was stopped on purpose, and so was any task of it

    def stamp(self, run: Run) -> None:
        """Give the ledger's run this id and trigger."""
        run.run_id, run.triggered_by = self.run_id, self.triggered_by
        run.scheduled_at, run.schedule_id = self.scheduled_at, self.schedule_id


@contextmanager
def outliving_the_server() -> Iterator[None]:
    """Keep running for `ORPHAN_SECONDS` after the server dies, when a runner gets SIGHUP."""
    before = signal.signal(signal.SIGHUP, lambda *_: signal.alarm(ORPHAN_SECONDS))
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, before)


def earlier_attempt(ledger: Ledger, run_id: str) -> Run | None:
    """Return the run that an earlier attempt recorded, if any, after waiting for that attempt to end."""
    deadline = time.monotonic() + 5 * ORPHAN_SECONDS
    try:
        number = history.find_run(ledger, run_id).number
    except NotFound:
        return None
    while ledger.locks.is_held(number):
        if time.monotonic() > deadline:
            raise InfraError(f"run {run_id} is still running in another process", "Wait for it to end.")
        time.sleep(0.02)
    return ledger.run(number)


def resume(ledger: Ledger, graph: Graph, attempt: RunAttempt) -> Progress:
    """Return the progress of the earlier attempts. If there were any, their run becomes the current one."""
    progress = Progress()
    run = earlier_attempt(ledger, attempt.run_id) if attempt.number > 1 else None
    if run is None:
        return progress
    progress.run = run.number
    for record in history.records_of_run(ledger, run.number):
        made_by = None if record.reused_from else graph.nodes.get(record.node)
        if made_by and made_by.kind != "sensor":  # it is polled afresh
            progress.note(record, made_by.blocking)
    for node, steps in () if attempt.drained or run.status == "failed" else run.tasks_begun.items():
        tally = progress.tallies.get(node)
        ended = tally.successes + tally.failures if tally else 0
        if node in graph.nodes and ended < steps and graph.nodes[node].retries < attempt.number:
            raise InfraError(
                f"the server or its engine was killed while the task '{node}' ran, so its side effects "
                "may already have happened",
                "Check, and run it again. A task with retries= is run again without asking.",
            )
    run.status, run.finished, run.error, run.tasks_begun = "running", None, None, {}
    ledger.resume(run)
    return progress
