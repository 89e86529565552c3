"""The caller's side of the Python API: sending the arguments to a runner, and loading the results.

With no engine up, a call goes to a child process that has no Ray, so a script that finds everything cached
waits for no engine. A second call suggests that more will follow, and starts one for them.
"""

from __future__ import annotations

import os
import sys

from barca import branches
from barca.daemon import rpc
from barca.errors import InfraError, NotReady, StepFailed, UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from types import FrameType
    from typing import Any

    from barca.api.display import Display

    Document = dict[str, Any]

_CHILD = (
    "import gc; gc.set_threshold(100_000); from barca.api import handler; handler.handle_without_engine()"
)
"""Nearly all that imports and planning allocate lives on, so frequent collections would only cost time."""
_PLAIN_TYPES = (type(None), bool, int, float, str)
_has_called = False


def get_or_run(function: str, targets: object, files: tuple[object, ...], keywords: Document) -> Any:
    """Carry out `barca.get` or `barca.run`, and return what that function returns."""
    if branches.in_barcas_process and not keywords.get("dry_run"):
        raise _nested_call_error(function)
    arguments = {"targets": targets, "files": files}
    if keywords.get("dry_run") or keywords.get("output", "value") != "value":
        return call(function, arguments, keywords)["returned"]
    if not keywords.get("server") or function == "load" or keywords.get("at"):
        return _load_values(function, arguments, keywords)
    from tempfile import TemporaryDirectory

    with TemporaryDirectory(prefix="barca-") as folder:
        return _load_values(function, arguments | {"downloads": folder}, keywords)


def drawn(function: str, arguments: Document, keywords: Mapping[str, object]) -> Document:
    """Return the report of `call`. In a notebook, it is a dict that draws itself."""
    report = call(function, arguments, keywords)
    if not _ipython_shell():
        return report
    from barca.api.drawing import DRAWN

    return DRAWN[function](report)


def call(
    function: str,
    arguments: Document,
    keywords: Mapping[str, object],
    while_waiting: Callable[[], object] = lambda: None,
) -> Document:
    """Have `handler.py` carry out an API function, and return its report.

    `arguments` are the function's named parameters, and `keywords` its `**` ones, which the handler checks.
    """
    if not (shell := _ipython_shell()):
        return _send(function, arguments, keywords, while_waiting)
    from barca.api.notebook.saving import with_cells

    with with_cells(shell, function, arguments, keywords) as (arguments, keywords):
        return _send(function, arguments, keywords, while_waiting)


def _ipython_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _send(
    function: str, arguments: Document, keywords: Mapping[str, object], while_waiting: Callable[[], object]
) -> Document:
    global _has_called
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise InfraError("the current directory no longer exists", "Change to one that does.") from None
    request = rpc.PYTHON_API, (function, _plain(arguments), _plain(keywords)), cwd, dict(os.environ)
    mode, listener = os.environ.get("BARCA_ENGINE") or "on", _Listener(bool(keywords.get("quiet")))
    is_repeated, _has_called = _has_called, True
    with rpc.Call(*request) as first:
        if mode != "on" or not first.send_if_engine_is_up():
            first.send_to_child(_CHILD)
            if is_repeated and mode == "on":
                from barca.daemon.control import start_in_background

                start_in_background()
        listener.wait_for(first, while_waiting)
        if not listener.needs_engine:
            return listener.report_of(first)
    with rpc.Call(*request) as second:
        second.send_to_engine(eager=not listener.needs_engine["on_cluster"])
        listener.wait_for(second, while_waiting)
        return listener.report_of(second)


class _Listener:
    """Shows a call's events, and keeps those that the handler meant for this module."""

    def __init__(self, quiet: bool) -> None:
        self.needs_engine: Document = {}
        self._quiet = quiet
        self._display: Display | None = None
        self._raised: Document = {}  # the exception of a step that failed

    def wait_for(self, call: rpc.Call, while_waiting: Callable[[], object]) -> None:
        """Wait for the answer. Ctrl-C cancels the run, a second stops its steps, a third stops waiting."""
        try:
            try:
                while_waiting()
                call.wait(self._on_events)
            finally:
                if self._display:
                    self._display.clear()
        except BaseException:
            try:
                call.cancel_and_wait()
            except KeyboardInterrupt:
                call.cancel_and_wait()
            raise

    def report_of(self, call: rpc.Call) -> Document:
        try:
            report = call.result()
        except StepFailed as error:
            from barca.api.unpickling import exception_of

            raise error from exception_of(error, self._raised)
        if "type_error" in report:
            raise TypeError(report["type_error"])
        if "not_ready" in report:
            raise NotReady(report["not_ready"])
        return report

    def _on_events(self, events: list[Document]) -> None:
        if events and events[-1]["type"] == "needs_engine":
            self.needs_engine = events.pop()
        if events and events[-1]["type"] == "raised":
            self._raised = events.pop()
        if events and not self._quiet:
            from barca.api.display import Display

            self._display = self._display or Display()
            self._display.show(events)


def _load_values(function: str, arguments: Document, keywords: Document, may_retry: bool = True) -> Any:
    report = call(function, arguments, keywords)
    results = report["results"]
    if any(result["pickles"] for result in results.values()):
        from barca.api.unpickling import load_pickles

        load_pickles(report)
    if any(result["files"] for result in results.values()):
        from barca.api.loading import Gone, load_files

        try:
            load_files(report, keywords.get("reader"))
        except Gone:  # another process evicted it just now. A task is never repeated unasked
            if function == "run" or not may_retry:
                raise
            no_refresh = {"refresh": None, "refresh_all": False, "cascade": True}
            return _load_values(function, arguments, keywords | no_refresh, may_retry=False)
    values = {
        name: each["values"] if each["partitioned"] else each["values"][""] for name, each in results.items()
    }
    return next(iter(values.values()), None) if report["single"] else values


def _nested_call_error(function: str) -> UsageError:
    frame: FrameType | None = sys._getframe(2)
    while frame and (frame.f_code.co_name != "<module>" or frame.f_globals.get("__name__") == "__main__"):
        frame = frame.f_back
    if frame:
        return UsageError(
            f"{frame.f_code.co_filename}:{frame.f_lineno}: barca.{function}() is called when this file is "
            "imported, and Barca imports it to run its steps",
            'Put the call under `if __name__ == "__main__":`.',
        )
    return UsageError(
        f"barca.{function}() is called inside a step, where Barca cannot see what depends on what",
        "Name the other node in `inputs=`, or call its function as plain Python.",
    )


def _plain(value: Any) -> Any:
    """Convert an argument to data that marshal can send.

    Only a function becomes a tuple: its file and name.
    """
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, str):  # a subclass, such as an enum or numpy's
        return str.__str__(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value) + "/" * os.path.isdir(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if hasattr(value, "keys"):
        return {str(name): _plain(value[name]) for name in value}
    if hasattr(value, "__iter__"):
        return [_plain(each) for each in value]
    if callable(value):
        return _file_and_name(value)
    if hasattr(value, "total_seconds"):
        return value.total_seconds()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _file_and_name(function: Any) -> tuple[str, str]:
    """Locate a function. Barca runs what is in the file, so the function only says where to look."""
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    name, code = getattr(function, "__qualname__", ""), getattr(function, "__code__", None)
    path = code.co_filename if code else ""
    if code and not os.path.isfile(path):
        raise UsageError(
            f"`{name}` is defined at a prompt, where no worker can import it",
            "Move it to a .py file, such as pipeline.py, or to a cell of Jupyter or IPython.",
        )
    if not (code and name.isidentifier()):
        raise UsageError(
            f"{name or repr(function)} is not a function at the top level of a file, so it is no node",
            'Define it there. If a decorator without functools.wraps hides it, give its name: "total".',
        )
    return os.path.abspath(path), name
