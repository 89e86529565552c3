"""Report the files and environment variables that running code touches.

The hooks only report: the listener decides what matters. A missed read means a stale result and an extra
report only a recomputation, so in doubt they report. Each report is made in the calling thread, before
the access, and nothing here may change what the observed code returns or raises.
"""

import os
import sys
from functools import cache

from barca.tracking.hooks import (
    arrow,
    audit,
    breakpoints,
    databases,
    dataframes,
    environment,
    native,
    patching,
    report,
)
from barca.tracking.hooks.report import Listener, paused

__all__ = ["Listener", "install", "paused", "report"]


def install(listener: Listener | None) -> None:
    """Send this process's accesses to `listener`, in place of any before. The hooks stay for good."""
    report.listener = listener
    _hook_everything()


@cache
def _hook_everything() -> None:
    with paused():
        environment.mark_listed_names()
        watched = (audit, environment, dataframes, arrow, databases, native, breakpoints)
        patching.watch([hook for module in watched for hook in module.HOOKS])
        sys.addaudithook(audit.on_event)
        os.register_at_fork(after_in_child=_leave_to_the_kernel)


def _leave_to_the_kernel() -> None:
    """A fork's reports would reach nobody, so the monitor has to keep all of its calls."""
    report.listener = report.shared = None
