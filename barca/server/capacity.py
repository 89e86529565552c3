"""The limit on the total weight of the running steps of all the server's runs. It does no I/O.

Each run has at most one step waiting, and only the one that has waited longest can be admitted. So freed
weight is kept for a heavy step until it fits, and no stream of light steps can starve it. Only running
steps hold weight, so there is no deadlock. A run's side is `CapacityClient`, in
`runtime/dispatch/effects.py`.
"""

from typing import NamedTuple

from barca.commands.report import Document


class _Waiting(NamedTuple):
    step: str
    weight: int
    since: float


class Capacity:
    """The weight that each run holds, and the steps that wait for some."""

    def __init__(self, total: int, source: str) -> None:
        self.total, self.source = total, source
        self.held: dict[str, int] = {}
        self.waiting: dict[str, _Waiting] = {}

    @property
    def in_use(self) -> int:
        return sum(self.held.values())

    def update(self, run_id: str, event: Document, now: float) -> list[str]:
        """Apply a run's `weight` event, and return the runs whose waiting step may now start."""
        self.held[run_id] = self.held.get(run_id, 0) + event["change"]
        if "wanted" in event:
            self.waiting[run_id] = _Waiting(event["step"], event["wanted"], now)
        return self._admit()

    def leave(self, run_id: str) -> list[str]:
        """Free the weight of a run whose process has ended, and return the runs whose step may now start."""
        self.held.pop(run_id, None)
        self.waiting.pop(run_id, None)
        return self._admit()

    def report(self, now: float, with_runs: bool) -> Document:
        report: Document = {"total": self.total, "in_use": self.in_use, "waiting": len(self.waiting)}
        if with_runs:
            report["source"] = self.source
            report["runs"] = [
                {"run_id": run, "weight": weight} for run, weight in self.held.items() if weight
            ]
            report["waiting"] = [
                {"run_id": run, "node_id": step, "weight": weight, "waiting_seconds": now - since}
                for run, (step, weight, since) in self.waiting.items()
            ]
        return report

    def _admit(self) -> list[str]:
        admitted = []
        for run_id, waiting in list(self.waiting.items()):
            if self.in_use + waiting.weight > self.total:
                break
            self.held[run_id] += self.waiting.pop(run_id).weight
            admitted.append(run_id)
        return admitted
