"""The weight that the steps of all the server's runs may have together. No I/O.

Each run has at most one step in line, and only the first in line can be admitted. So weight that
comes free is kept for a heavy step until it fits, and no stream of light ones can starve it. Only
running steps hold weight, so the line always moves. `runtime/dispatch/gate.py` is a run's side.
"""

from typing import NamedTuple

from barca.commands.reports.wording import Document


class _Waiting(NamedTuple):
    step: str
    weight: int
    since: float


class Capacity:
    """`hear` and `leave` return the runs whose step may now start."""

    def __init__(self, total: int, source: str) -> None:
        self.total, self.source = total, source
        self.held: dict[str, int] = {}
        self.line: dict[str, _Waiting] = {}

    @property
    def in_use(self) -> int:
        return sum(self.held.values())

    def hear(self, run_id: str, event: Document, now: float) -> list[str]:
        self.held[run_id] = self.held.get(run_id, 0) + event["change"]
        if "wanted" in event:
            self.line[run_id] = _Waiting(event["step"], event["wanted"], now)
        return self._admit()

    def leave(self, run_id: str) -> list[str]:
        """The run's process has ended, in whatever way."""
        self.held.pop(run_id, None)
        self.line.pop(run_id, None)
        return self._admit()

    def report(self, now: float, with_runs: bool) -> Document:
        report: Document = {"total": self.total, "in_use": self.in_use, "waiting": len(self.line)}
        if with_runs:
            report["source"] = self.source
            report["runs"] = [
                {"run_id": run, "weight": weight} for run, weight in self.held.items() if weight
            ]
            report["waiting"] = [
                {"run_id": run, "node_id": step, "weight": weight, "waiting_seconds": now - since}
                for run, (step, weight, since) in self.line.items()
            ]
        return report

    def _admit(self) -> list[str]:
        admitted = []
        for run_id, waiting in list(self.line.items()):
            if self.in_use + waiting.weight > self.total:
                break
            self.held[run_id] += self.line.pop(run_id).weight
            admitted.append(run_id)
        return admitted
