"""What the cluster's nodes have, and so how much a run hands to Ray and what each task asks for.

Ray places the tasks. A run hands it about twice what fits, so that no worker waits for the head, and
so that the autoscaler sees demand, also when there is no worker yet.
"""

import time
from collections import Counter
from typing import Any

from barca.errors import InfraError
from barca.planner.declarations.resources import needs_text
from barca.planner.nodes import Needs
from barca.runtime import ray_compat
from barca.runtime.dispatch.events import Limits
from barca.settings.config import Settings

_LEAST_BACKLOG = 64
_LEAST_OF_A_KIND = 8
_HOPEFUL_SECONDS, _HOPELESS_SECONDS = 900, 20


class Nodes:
    def __init__(self, gcs: Any, settings: Settings) -> None:
        assert settings.cluster
        self._gcs, self._settings, self._node_wait = gcs, settings, settings.cluster.node_wait
        self.alive: dict[str, dict[str, float]] = {}  # by id, its resources
        self._once_had: set[Needs] = set()
        self._lacking_since: dict[Needs, float] = {}
        self.survey()

    def survey(self) -> None:
        try:
            found = ray_compat.live_nodes(self._gcs)
        except Exception as error:
            raise InfraError(
                f"the Ray cluster no longer answers: {error}",
                "Run the command again when its head is back: finished steps are cached.",
            ) from None
        self.alive = {node.id: node.resources for node in found}
        totals: Counter[str] = Counter()
        for resources in self.alive.values():
            totals.update(resources)
        settings, cpus = self._settings, int(totals["CPU"])
        size = cpus + max(cpus, _LEAST_BACKLOG) if settings.follows_cluster else 0
        self.limits = Limits(
            size or settings.pool_size,
            size or settings.capacity,
            {name: 2 * amount for name, amount in totals.items()},
            min_tasks=_LEAST_OF_A_KIND,
            max_servers=0,  # an idle worker would hold its node's resources
            loses_objects=True,
        )

    def cpus_for(self, weight: int, needs: Needs) -> int:
        """The weight, or the most that a node with these needs has. 0 if there is no such node."""
        fitting = (
            int(node.get("CPU", 0))
            for node in self.alive.values()
            if all(node.get(name, 0) >= amount for name, amount in needs)
        )
        if most := max(fitting, default=0):
            self._once_had.add(needs)
            self._lacking_since.pop(needs, None)
        return min(weight, most)

    def refusal(self, step: str, needs: Needs) -> InfraError | None:
        """For a step that fits no node: None for as long as one may still come."""
        waited = time.monotonic() - self._lacking_since.setdefault(needs, time.monotonic())
        limit = self._node_wait
        if limit is None:
            limit = _HOPELESS_SECONDS if waited > _HOPELESS_SECONDS and self._is_hopeless(needs) else None
        if waited < (_HOPEFUL_SECONDS if limit is None else limit):
            return None
        return InfraError(
            f"'{step}' needs {wanted(needs)}, and in {waited:.0f} s the cluster had none",
            "Add such a node or a worker group, or ask for less. [cluster] node_wait sets how long to wait.",
        )

    def _is_hopeless(self, needs: Needs) -> bool:
        """Whether no node has ever had them, and there is no autoscaler or it has no group that does."""
        if not needs or needs in self._once_had:
            return False
        return not ray_compat.autoscaler_may_add(self._gcs, {name for name, _ in needs})


def wanted(needs: Needs) -> str:
    return f"a node with {needs_text(needs) or 'a CPU'}"
