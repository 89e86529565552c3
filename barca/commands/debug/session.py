"""Calling a prepared step under pdb, with the project imported and the inputs loaded as a worker does."""

import inspect
import os
import pdb
import reprlib
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import import_module
from types import CodeType, FrameType, TracebackType
from typing import Any, NoReturn

from barca.commands.debug.preparing import Prepared
from barca.errors import InfraError, StepFailed
from barca.markers import Failed
from barca.planner.records import Outcome
from barca.runtime.worker.execution import awaited
from barca.runtime.worker.inputs import Inputs
from barca.runtime.worker.lazy import LazyInputs
from barca.runtime.worker.results import per_key, stored_value
from barca.runtime.worker.tracebacks import Unreadable, failure_of
from barca.settings.config import ENV_VARIABLES, Settings
from barca.store import artifacts, values
from barca.tracking import importing


class _Quit(BaseException):
    """pdb's own is an `Exception`: a step could catch it, and go on to have its effect."""


class _Debugger(pdb.Pdb):
    """It first stops inside the step's own function, past any decorator, and shows no frame of Barca's."""

    def __init__(self) -> None:
        super().__init__(skip=["barca", "barca.*"])
        self._awaited: Callable[[CodeType], bool] | None = None

    def call(self, work: Callable[[], Any], is_step: Callable[[CodeType], bool]) -> Any:
        self._awaited = is_step
        return self.runcall(work)

    def pause(self, **_: object) -> None:
        """Stands in for `pdb.set_trace`, which would start a debugger of its own."""
        self._awaited = None
        self.set_trace(sys._getframe(1))

    def examine(self, traceback: TracebackType | None) -> None:
        self._awaited = None
        self.reset()
        self.interaction(None, traceback)

    def stop_here(self, frame: FrameType) -> bool:
        return self._awaited(frame.f_code) if self._awaited else super().stop_here(frame)

    def user_call(self, frame: FrameType, argument_list: Any) -> None:
        if self._awaited:
            self._awaited = None  # the first stop is at its first line
        else:
            super().user_call(frame, argument_list)

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[Any], int]:
        stack, position = super().get_stack(f, t)
        own = [at for at, (frame, _) in enumerate(stack) if importing.is_users(frame.f_code.co_filename)]
        if not own:
            return stack, position
        # After an exception, start where the user's code called whatever library raised it.
        return stack[own[0] :], max(0, (position if f else own[-1]) - own[0])

    def set_quit(self) -> NoReturn:
        super().set_quit()
        raise _Quit


def debug(settings: Settings, prepared: Prepared, say: Callable[[str], None]) -> None:
    """It takes over this process, which can do nothing else afterwards. Raises `StepFailed`."""
    os.chdir(settings.root)
    os.environ.update({name: settings.environ.get(name, "") for name in ENV_VARIABLES})
    sys.argv = ["barca"]
    debugger = _Debugger()
    pdb.set_trace = debugger.pause
    importing.install(prepared.snapshot, lambda path, data: None)
    say(f"debugging {prepared.name}; nothing is recorded. `c` continues, `q` quits, `h` lists the rest")
    try:
        with ExitStack() as cleanup:
            try:
                say(f"it returned {_shown(_call(settings, prepared, debugger, cleanup))}")
            except artifacts.Damaged as damaged:
                raise InfraError(
                    f"{damaged.path} is missing or damaged", "`barca get` computes it again."
                ) from None
            except (_Quit, Unreadable):
                raise
            except BaseException as error:
                _post_mortem(prepared, debugger, error, say)
    except _Quit:
        pass


def _call(settings: Settings, prepared: Prepared, debugger: _Debugger, cleanup: ExitStack) -> Any:
    spec, job = prepared.spec, prepared.job
    module = import_module(spec.module)
    function = getattr(module, spec.function)
    inputs = Inputs(settings.root, {}, _nothing_shared, LazyInputs(settings) if settings.remote else None)
    arguments = inputs.arguments(function, spec, job, cleanup)
    returned = debugger.call(
        lambda: awaited(function(**arguments)),
        lambda code: code.co_qualname == spec.function and code.co_filename == module.__file__,
    )
    returned = values.drained(returned)
    # A run would go on to do this, which executes a lazy query and refuses what cannot be stored.
    for value in per_key(spec, job.keys, returned) if spec.batched else [returned]:
        if not isinstance(value, Failed):
            values.pack(stored_value(spec, value, Outcome()), spec.serializer)
    return returned


def _post_mortem(
    prepared: Prepared, debugger: _Debugger, error: BaseException, say: Callable[[str], None]
) -> NoReturn:
    failure = failure_of(error)
    frames = inspect.getinnerframes(error.__traceback__, 0) if error.__traceback__ else []
    if any(importing.is_users(frame.filename) for frame in frames):
        say(f"it raised, and the debugger is now at the exception\n{failure.traceback}")
        with suppress(_Quit):
            debugger.examine(error.__traceback__)
        traceback = None
    else:
        traceback = failure.traceback
    failed = StepFailed(prepared.name, failure.error, traceback, prepared.spec.folder)
    failed.remediation = "Nothing was recorded. Fix it, and debug or run it again."
    raise failed


def _shown(value: object) -> str:
    if values.library_of(value):
        return f"a table:\n{value}"
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 200
    return shortener.repr(value)


def _nothing_shared(position: int) -> NoReturn:
    raise AssertionError("no input comes from the object store")
