"""How much a run may have in flight: its slots, its weight, and what steps need besides CPUs.

On one machine nothing hands out GPUs or named resources, so each counts as one and the steps that
ask for it take turns. A step that asks for more than there is runs alone among those that ask for any.
"""

import os
from collections import defaultdict

from barca.planner.nodes import Needs
from barca.settings.config import Settings

_ROUNDING = 1e-6


class ResourceLimits:
    def __init__(self, settings: Settings) -> None:
        self.pool_size, self.capacity = settings.pool_size, settings.capacity
        self.totals: dict[str, float] = {"memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")}
        self.at_least = 1  # so many steps fit, whatever they ask for
        self._held = defaultdict[str, float](float)

    def fits(self, needs: Needs) -> bool:
        return all(
            self._held[name] + amount <= max(self.totals.get(name, 1), amount * self.at_least) + _ROUNDING
            for name, amount in needs
        )

    def hold(self, needs: Needs) -> None:
        for name, amount in needs:
            self._held[name] += amount

    def free(self, needs: Needs) -> None:
        for name, amount in needs:
            self._held[name] -= amount
