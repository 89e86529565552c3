"""A worker has no terminal, so a step that opens pdb is stopped before it can wait for one."""

from barca.planner.records import BREAKPOINT
from barca.tracking.hooks.patching import Hook


class Breakpoint(BaseException):
    """No `Exception`, which the step might catch and so carry on."""

    def __str__(self) -> str:
        return BREAKPOINT.partition(": ")[2]


def _stop(*_: object, **__: object) -> None:
    raise Breakpoint


# `breakpoint()` calls the first, unless PYTHONBREAKPOINT says otherwise. Every prompt opens in the second.
HOOKS = [Hook("pdb", "set_trace Pdb.interaction", _stop)]
