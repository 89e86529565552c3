"""Measuring a step's time, CPU time and peak memory.

Asking the kernel costs as much as a cheap step, so it is asked only after a slow one. A cheap step counts
as busy throughout, and as needing the memory that was last seen.
"""

import resource
import sys
import time
from contextlib import suppress

from barca.planner.records import Outcome
from barca.system import linux

_CHEAP_SECONDS = 0.003


class Meter:
    def __init__(self) -> None:
        self._started = 0.0
        self._cpu = 0.0
        self._memory = 0

    def start_chunk(self) -> None:
        self._cpu = time.process_time()

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self, outcomes: list[Outcome]) -> None:
        """Put the measurements into the outcomes. The keys of a batch share its time evenly."""
        cpu = elapsed = time.perf_counter() - self._started
        if elapsed > _CHEAP_SECONDS or not self._memory:
            cpu = max(0.0, time.process_time() - self._cpu)
            self._memory = _take_peak_memory()
        self._cpu += cpu
        for outcome in outcomes:
            outcome.elapsed, outcome.cpu, outcome.memory = (
                elapsed / len(outcomes),
                cpu / len(outcomes),
                self._memory,
            )


def _take_peak_memory() -> int:
    """Return the peak resident memory in bytes: on Linux since the last call, elsewhere since the start."""
    if not linux.ENABLED:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = 1
    with suppress(OSError):
        with open("/proc/self/status", "rb") as status:
            peak = int(status.read().partition(b"VmHWM:")[2].split()[0]) * 1024
        with open("/proc/self/clear_refs", "wb") as reset:
            reset.write(b"5")
    return peak
