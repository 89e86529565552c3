"""Accounting for what running tasks hold: GPUs, memory, named resources and a server's capacity."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import ceil

from barca.planner.nodes import Needs
from barca.runtime.dispatch.events import Instruction, Limits, ReportCapacity
from barca.runtime.dispatch.running_task import RunningTask, Work, name_of, weight_of

_ROUNDING = 1e-6


class Resources:
    """The resources other than CPUs that a run's tasks hold.

    One that the limits do not list counts as one, so the steps that ask for it take turns. A step that
    asks for more than there is runs alone among those that ask for any. The GPUs that the limits name are
    counted one by one, since a fraction cannot be spread over two.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._held = defaultdict[str, float](float)
        self._gpu_loads = dict.fromkeys(limits.gpus, 0.0)

    def fits(self, needs: Needs) -> bool:
        totals, min_tasks = self.limits.totals, self.limits.min_tasks
        return all(
            bool(self._free_gpus(amount))
            if name == "GPU" and self._gpu_loads
            else self._held[name] + amount <= max(totals.get(name, 1), amount * min_tasks) + _ROUNDING
            for name, amount in needs
        )

    def hold(self, needs: Needs) -> list[str]:
        """Hold what fits, and return the GPUs that were chosen for it."""
        gpus = self._free_gpus(dict(needs).get("GPU", 0)) if self._gpu_loads else []
        self._add(needs, gpus, 1)
        return gpus

    def free(self, needs: Needs, gpus: Sequence[str] = ()) -> None:
        self._add(needs, gpus, -1)

    def _add(self, needs: Needs, gpus: Sequence[str], sign: int) -> None:
        for name, amount in needs:
            self._held[name] += sign * amount
            for gpu in gpus if name == "GPU" else ():
                self._gpu_loads[gpu] += sign * min(amount, 1)

    def _free_gpus(self, amount: float) -> list[str]:
        """Return the least used GPUs if they have room for this amount, and otherwise none."""
        loads = self._gpu_loads
        least = sorted(loads, key=lambda gpu: round(loads[gpu], 6))[: ceil(amount)]
        return least if all(loads[gpu] + min(amount, 1) <= 1 + _ROUNDING for gpu in least) else []


class CapacityShare:
    """A run's share of the capacity that all the runs of a server have in common.

    The run asks for the weight of its next step, and starts it once that is granted. Weight that comes
    free is always given back, so that the run queues again behind those that were waiting.
    """

    def __init__(self, total: int, out: list[Instruction]) -> None:
        self._total, self._out = total, out
        self._held = 0  # as the server counts it
        self._asked = self._granted = 0

    def grant(self) -> None:
        self._granted, self._asked = self._asked, 0

    def admits(self, tasks: Iterable[RunningTask], head: Work | None) -> bool:
        """Return whether `head` may start now. It is None when the run has nothing that it could start."""
        wanted = weight_of(head, self._total) if head else 0
        admitted = 0 < wanted <= self._granted
        active = (task for task in tasks if task.unreported and not task.waiting)
        holding = sum(weight_of(task.work[0], self._total) for task in active) + wanted * admitted
        change, self._held, self._granted = holding - self._held - self._granted, holding, 0
        if head and not admitted and not self._asked:
            self._asked = wanted
            self._out.append(ReportCapacity(change, wanted, name_of(head)))
        elif change:
            self._out.append(ReportCapacity(change))
        return admitted
