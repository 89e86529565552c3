"""The result of `logs`: a run's lines, all at once or as they arrive."""

from barca.commands.reports.history import names_node
from barca.commands.reports.wording import Document
from barca.errors import NotFound, UsageError, join_truncated, suggest
from barca.planner.node_state import split_step_id, step_id
from barca.store.ledger import history
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.retention import place_of
from barca.store.ledger.runs import Run
from barca.text.formats import precise, utc

_MAX_CHUNKS = 2**32 - 1


def logs_report(
    ledger: Ledger,
    run_id: str | None,
    prefer_running: bool,
    step: str | None,
    stream: str | None,
    after: int | None,
) -> Document:
    """`after` is the `next` of an earlier report, whose lines are left out."""
    # The run is read first, or its last lines could be missed.
    run = _latest_run(ledger, prefer_running) if run_id is None else history.find_run(ledger, run_id)
    if step is not None and after is None:
        _check_step(ledger, run, step)
    chunks = list(history.log_chunks(ledger, run.number, min(after or 0, _MAX_CHUNKS)))
    lines: list[Document] = []
    for name, written_to, milliseconds, texts in (burst for chunk in chunks for burst in chunk):
        # Barca's own note, that the rest was not recorded, concerns every step and stream.
        if name is None or (stream in (None, written_to) and (step is None or _names_step(step, name))):
            moment = precise(milliseconds / 1000)
            lines += [{"node_id": name, "stream": written_to, "ts": moment, "line": text} for text in texts]
    return {
        "run_id": run.run_id,
        "status": run.status,
        "command": run.command,
        "target": run.target,
        "started_at": utc(run.started),
        "dropped": run.number < place_of(ledger).logs_from,
        "logs": lines,
        "next": (after or 0) + len(chunks),
    }


def _latest_run(ledger: Ledger, prefer_running: bool) -> Run:
    going = (ledger.run(number) for number in sorted(ledger.running(), reverse=True) if prefer_running)
    run = next((run for run in going if run and run.status == "running"), None) or next(ledger.runs(), None)
    if run is None:
        raise NotFound("no run is recorded yet", "Start one with `barca get` or `barca run`.")
    return run


def _check_step(ledger: Ledger, run: Run, name: str) -> None:
    steps = {step_id(record.node, record.key) for record in history.records_of_run(ledger, run.number)}
    steps.update(b.step for chunk in history.log_chunks(ledger, run.number) for b in chunk if b.step)
    nodes = sorted({split_step_id(step)[0] for step in steps if _names_step(name, step)})
    if len(nodes) > 1:
        raise UsageError(f"'{name}' could be {join_truncated(nodes)}", "Give the full id.")
    if not nodes and run.status != "running":
        executed = sorted({split_step_id(step)[0] for step in steps})
        raise UsageError(
            f"run {run.run_id} did not execute '{name}'. It executed: {join_truncated(executed)}",
            "A cached step prints nothing: find the run that computed it with `barca stats NAME`."
            + suggest(name, [node.rpartition(":")[2] for node in executed]),
        )


def _names_step(name: str, step: str) -> bool:
    """A name without a key stands for all the keys."""
    (wanted, wanted_key), (node, key) = split_step_id(name), split_step_id(step)
    return wanted_key in ("", key) and names_node(wanted, node)
