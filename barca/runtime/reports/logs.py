"""The result of `logs`: a run's lines, all at once or as they arrive."""

import time
from collections.abc import Iterator

from barca.errors import UsageError, some, suggest
from barca.formats import iso
from barca.planner.tables import step_id
from barca.runtime.reports.history import names_node
from barca.runtime.reports.wording import Document
from barca.store import past
from barca.store.ledger import Ledger
from barca.store.logs import Burst
from barca.store.runs import Run

_POLL_SECONDS = 0.05


def latest_run(ledger: Ledger, prefer_running: bool) -> Run:
    going = (ledger.run(number) for number in sorted(ledger.running(), reverse=True) if prefer_running)
    run = next((run for run in going if run and run.status == "running"), None) or next(ledger.runs(), None)
    if run is None:
        raise UsageError("no run is recorded yet", "Start one with `barca get` or `barca run`.")
    return run


class RunLog:
    def __init__(self, ledger: Ledger, run: Run, step: str | None, stream: str | None) -> None:
        self.run = run
        self._ledger, self._step, self._stream = ledger, step, stream
        self._chunks_read = 0
        if step is not None:
            self._check_step(step)

    def read(self) -> list[Document]:
        """The lines recorded since the last call."""
        lines: list[Document] = []
        for chunk in past.log_chunks(self._ledger, self.run.number, self._chunks_read):
            self._chunks_read += 1
            for step, stream, milliseconds, texts in filter(self._keeps, chunk):
                moment = f"{iso(milliseconds // 1000)}.{milliseconds % 1000:03}Z"
                lines += [{"node_id": step, "stream": stream, "ts": moment, "line": text} for text in texts]
        return lines

    def follow(self) -> Iterator[list[Document]]:
        """Until the run ends, after which `run` says how it did."""
        while True:
            self.run = (
                self._ledger.run(self.run.number) or self.run
            )  # first, or its last lines could be missed
            if lines := self.read():
                yield lines
            if self.run.status != "running" or not self._ledger.get("runs", self.run.number.to_bytes(8)):
                return
            time.sleep(_POLL_SECONDS)

    def _keeps(self, burst: Burst) -> bool:
        """Barca's own note, that the rest was not recorded, concerns every step and stream."""
        return burst.step is None or (
            self._stream in (None, burst.stream)
            and (self._step is None or _names_step(self._step, burst.step))
        )

    def _check_step(self, name: str) -> None:
        number = self.run.number
        steps = {step_id(record.node, record.key) for record in past.records_of_run(self._ledger, number)}
        steps.update(b.step for chunk in past.log_chunks(self._ledger, number) for b in chunk if b.step)
        nodes = sorted({_split(step)[0] for step in steps if _names_step(name, step)})
        if len(nodes) > 1:
            raise UsageError(f"'{name}' could be {some(nodes)}", "Give the full id.")
        if not nodes and self.run.status != "running":
            executed = sorted({_split(step)[0] for step in steps})
            raise UsageError(
                f"run {self.run.run_id} did not execute '{name}'. It executed: {some(executed)}",
                "A cached step prints nothing: find the run that computed it with `barca stats NAME`."
                + suggest(name, [node.rpartition(":")[2] for node in executed]),
            )


def _names_step(name: str, step: str) -> bool:
    """A name without a key stands for all the keys."""
    (wanted, wanted_key), (node, key) = _split(name), _split(step)
    return wanted_key in ("", key) and names_node(wanted, node)


def _split(step: str) -> tuple[str, str]:
    """Into node and key. A file's path may have brackets too."""
    start = step.find("[", step.find(".py:") + 1)
    return (step[:start], step[start:]) if start > 0 and step.endswith("]") else (step, "")
