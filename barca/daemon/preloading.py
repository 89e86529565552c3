"""Importing packages once, in the fork server that workers are then forked from.

Only packages that are known to survive a fork are imported, and none is used before it. polars, for
one, starts threads that a fork would lack, so each worker imports it and any other package itself.
"""

import os
import sys

from barca.daemon.prewarm import suits
from barca.runtime.messages import Warm
from barca.runtime.worker.task import import_packages, set_environment

_IMPORTS = {
    "numpy": ("numpy",),
    "pandas": ("pandas", "pyarrow.parquet"),
    "pyarrow": ("pyarrow", "pyarrow.parquet"),
}
"""For each package that a run uses, the modules that its steps and their storage need."""


def packages_for(warm: Warm) -> list[str]:
    """Return the modules to import ahead for a run like this one."""
    return sorted({name for each in warm.packages for name in _IMPORTS.get(each.partition(".")[0], ())})


def helps(preloaded: Warm, wanted: Warm) -> bool:
    """Return whether a run uses some of the preloaded packages, and would import them the same way."""
    return not set(preloaded.packages).isdisjoint(packages_for(wanted)) and suits(preloaded, wanted)


def preload(warm: Warm) -> None:
    """Import the packages under the run's variables, and then restore those that Ray starts a worker with."""
    engines = dict(os.environ)
    set_environment(warm.environ)
    import_packages(warm)
    os.environ.clear()
    os.environ.update(engines)
    os.chdir("/")


def reseed() -> None:
    """Give a fork its own random numbers. Python does this for `random`, but numpy does not."""
    if random := sys.modules.get("numpy.random"):
        random.set_bit_generator(random.MT19937())  # a new state would keep the seed that `spawn` uses
