"""Keeping what a step starts on one machine, threads and Ray tasks, within the run's share of the cores.

Threads. A step's weight does not set their number. With fewer threads a lone step is slower, and BLAS
and OpenMP round differently, so a result would depend on what ran beside it. What slows simultaneous
steps is that idle threads of OpenBLAS and OpenMP keep spinning, so they are told to sleep sooner.

Ray tasks. The engine's Ray has far more logical CPUs than the machine, so that no run blocks another.
A run's nested tasks therefore share a placement group with as many CPUs as the run's capacity. Steps
hold none of those, and a task frees its own while it waits in `ray.get`, so waiting cannot deadlock.
Actors stay outside the group, since they would hold their CPUs for as long as they live.
"""

import functools
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from barca.runtime import ray_compat
from barca.system import limits
from barca.tracking import hooks
from barca.tracking.hooks import patching

_THREAD_COUNT = "OMP_NUM_THREADS"
_GROUP = "barca-capacity"
_MAX_GROUP_CPUS = ray_compat.LOGICAL_CPUS // 4
_NOT_IN_THE_GROUP = ("num_gpus", "memory", "resources", "accelerator_type")
"""A task that asks for one of these is limited by how much of it the machine has."""


def shorten_spinning(environ: Mapping[str, str]) -> None:
    """Make idle threads of libraries that are loaded later sleep sooner, unless the user has chosen."""
    _set_default(environ, "OPENBLAS_THREAD_TIMEOUT", "16")  # a power of two, in clock cycles
    _set_default(environ, "GOMP_SPINCOUNT", None if "OMP_WAIT_POLICY" in environ else "10000")


def set_thread_count(environ: Mapping[str, str]) -> None:
    """Undo the one thread that Ray sets before each task, and apply a container's CPU quota.

    polars and DuckDB find the quota themselves. BLAS, OpenMP and pyarrow would use all the host's cores.
    """
    if _THREAD_COUNT in environ:
        os.environ[_THREAD_COUNT] = environ[_THREAD_COUNT]
    else:
        os.environ.pop(_THREAD_COUNT, None)
        _set_default(environ, _THREAD_COUNT, _quota())


@functools.cache
def _quota() -> str | None:
    cores = limits.cores()
    return str(cores) if cores < limits.visible_cores() else None


def _set_default(environ: Mapping[str, str], name: str, value: str | None) -> None:
    """Set a variable for native code only. `os.environ` stays the shell's, so no result depends on it."""
    if name not in environ:
        os.putenv(name, value) if value else os.unsetenv(name)


def limit_nested_tasks(capacity: int) -> None:
    """Keep the Ray tasks that this process starts to the run's capacity, and report that as Ray's size."""
    import ray

    cpus = min(capacity, _MAX_GROUP_CPUS)
    strategy = functools.cache(lambda: _group_strategy(cpus))

    def put_in_group(options: dict[str, Any]) -> None:
        wanted = options.get("num_cpus")
        if wanted != 0 and not any(map(options.get, _NOT_IN_THE_GROUP)) and not _has_a_group(options):
            with hooks.paused():
                options.update(num_cpus=min(wanted or 1, cpus), scheduling_strategy=strategy())

    def capped(resources: Callable[[], dict[str, float]]) -> Callable[[], dict[str, float]]:
        return lambda: {name: min(n, float(cpus)) if name == "CPU" else n for name, n in resources().items()}

    @functools.cache
    def limit_ray_data() -> None:
        options = ray.data.DataContext.get_current().execution_options
        options.resource_limits = options.resource_limits.copy(cpu=cpus)

    ray_compat.before_submitting(put_in_group)
    for name in ("cluster_resources", "available_resources"):
        setattr(ray, name, capped(getattr(ray, name)))
    patching.watch([patching.Hook("ray.data.context", "DataContext.get_current", limit_ray_data)])


def _has_a_group(options: dict[str, Any]) -> bool:
    """Return whether the task goes in a placement group of the user's: one it names, or its parent's."""
    import ray

    strategy = options.get("scheduling_strategy")
    named = getattr(strategy, "placement_group", None) or options.get("placement_group") not in (
        None,
        "default",
    )
    return bool(named) or (
        strategy is None and ray.get_runtime_context().should_capture_child_tasks_in_placement_group
    )


def _group_strategy(cpus: int) -> Any:
    """Return the strategy that schedules a task in the run's group, which ends with the run's job."""
    from ray.exceptions import RaySystemError
    from ray.util import get_placement_group, placement_group
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    with suppress(RaySystemError):  # another worker of the run has created it
        placement_group([{"CPU": cpus}], name=_GROUP)
    return PlacementGroupSchedulingStrategy(get_placement_group(_GROUP))
