"""`barca logs`: what a run's steps printed."""

from barca.commands.base import Command, CommandContext, Count
from barca.commands.history import matches_node
from barca.commands.report import JsonObject, check_choices
from barca.errors import NotFound, UsageError, join_truncated, suggest
from barca.planner.node_state import split_step_id, step_id
from barca.store.ledger import history
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.retention import retention_progress
from barca.store.ledger.runs import Run
from barca.text.formats import precise, utc

_MAX_CHUNKS = 2**32 - 1


class LogLine(JsonObject, gc=False):
    node_id: str | None  # None for Barca's own note that the rest was not recorded
    stream: str
    ts: str
    line: str


class LogsReport(JsonObject):
    run_id: str
    status: str
    command: str
    target: str | None
    started_at: str
    dropped: bool  # whether retention has deleted this run's lines
    logs: list[LogLine]
    next: int


class Logs(Command[LogsReport], frozen=True, kw_only=True):
    """Read a run's log, by default the latest run's. To follow it, pass each report's `next` as `after`."""

    run_id: str | None = None
    step: str | None = None
    stream: str | None = None
    prefer_running: bool = False
    after: Count | None = None

    def execute(self, context: CommandContext) -> LogsReport:
        check_choices([self.stream] if self.stream else [], "--stream", ("stdout", "stderr"))
        with context.ledger() as ledger:
            run = self._find_run(ledger)  # before its lines, or the last ones could be missed
            if self.step is not None and self.after is None:
                _check_step(ledger, run, self.step)
            chunks = list(history.log_chunks(ledger, run.number, min(self.after or 0, _MAX_CHUNKS)))
            dropped = run.number < retention_progress(ledger).logs_from
        lines: list[LogLine] = []
        for step, stream, milliseconds, texts in (burst for chunk in chunks for burst in chunk):
            if step is None or self._selects(step, stream):
                timestamp = precise(milliseconds / 1000)
                lines += [LogLine(step, stream, timestamp, text) for text in texts]
        return LogsReport(
            run_id=run.run_id,
            status=run.status,
            command=run.command,
            target=run.target,
            started_at=utc(run.started),
            dropped=dropped,
            logs=lines,
            next=(self.after or 0) + len(chunks),
        )

    def _selects(self, step: str, stream: str) -> bool:
        return self.stream in (None, stream) and (self.step is None or _matches_step(self.step, step))

    def _find_run(self, ledger: Ledger) -> Run:
        if self.run_id is not None:
            return history.find_run(ledger, self.run_id)
        unfinished = map(ledger.run, sorted(ledger.running(), reverse=True) if self.prefer_running else ())
        running = (run for run in unfinished if run and run.status == "running")
        if run := next(running, None) or next(ledger.runs(), None):
            return run
        raise NotFound("no run is recorded yet", "Start one with `barca get` or `barca run`.")


def _check_step(ledger: Ledger, run: Run, name: str) -> None:
    """Raise unless `name` picks out one node that the run executed, or may still execute."""
    steps = {step_id(record.node, record.key) for record in history.records_of_run(ledger, run.number)}
    steps.update(b.step for chunk in history.log_chunks(ledger, run.number) for b in chunk if b.step)
    nodes = sorted({split_step_id(step)[0] for step in steps if _matches_step(name, step)})
    if len(nodes) > 1:
        raise UsageError(f"'{name}' could be {join_truncated(nodes)}", "Give the full id.")
    if not nodes and run.status != "running":
        executed = sorted({split_step_id(step)[0] for step in steps})
        raise UsageError(
            f"run {run.run_id} did not execute '{name}'. It executed: {join_truncated(executed)}",
            "A cached step prints nothing: find the run that computed it with `barca stats NAME`."
            + suggest(name, [node.rpartition(":")[2] for node in executed]),
        )


def _matches_step(name: str, step: str) -> bool:
    """Tell whether `name` selects a step. A name without a partition key matches every key."""
    (wanted, wanted_key), (node, key) = split_step_id(name), split_step_id(step)
    return wanted_key in ("", key) and matches_node(wanted, node)
