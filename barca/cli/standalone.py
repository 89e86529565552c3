"""Executing a command in the client's process. If a step has to run, the command goes to a new engine."""

import gc
import io
import os
import signal
import sys
from types import FrameType

from barca.cli.console import Console
from barca.daemon import thin_client
from barca.errors import BarcaError, Cancelled, EngineLost, InfraError
from barca.system import log
from barca.system.process_tree import CRASH_SIGNALS

_OBJECTS_BETWEEN_COLLECTIONS = 100_000
"""Nearly all that imports and planning allocate lives on, so Python's usual 700 only costs time."""
_kept_alive: list[object] = []


def run(argv: list[str], code: int | None) -> int:
    """Execute the command if `code` is None, or else report that its runner was lost or cancelled."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # as a runner writes them, whatever the locale
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with log.to_stderr("client", os.environ):
            code = _run_here_or_start_engine(argv) if code is None else code
    except BarcaError as error:
        return _report(argv, error)
    if code == thin_client.LOST:
        return _report(argv, EngineLost())
    return _report(argv, Cancelled()) if code == thin_client.CANCELLED else code


def _report(argv: list[str], error: BarcaError) -> int:
    console = Console(argv, os.environ, sys.stdout, sys.stderr)
    console.error(error)
    console.flush()
    return error.code


def _report_crashes(argv: list[str]) -> None:
    """Report a crash in native code as an error. LMDB trusts its pages, so a damaged one can crash it.

    A handler set with `signal.signal` would run too late: only after the faulting instruction has been
    tried again.
    """
    import ctypes

    @ctypes.CFUNCTYPE(None, ctypes.c_int)  # type: ignore[untyped-decorator]
    def crashed(number: int) -> None:
        os._exit(_report(argv, _crash(signal.Signals(number).name, sys._getframe().f_back)))

    for number in CRASH_SIGNALS:
        ctypes.CDLL(None).signal(number, crashed)
    _kept_alive.append(crashed)


def _crash(signal_name: str, frame: FrameType | None) -> InfraError:
    """Return the error for a crash in native code that `frame` called, or in a library's own thread."""
    from barca.store.ledger.database import reads_the_ledger

    if frame and reads_the_ledger(frame):
        return InfraError(
            f"Barca crashed with {signal_name} as it read the ledger, which may be damaged",
            "Run `barca doctor`, which checks it and says how to rebuild it.",
        )
    caller = f" called from {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
    return InfraError(
        f"the command crashed with {signal_name} in native code{caller}",
        "Check that library's version and its input, and that the machine has memory left.",
    )


def _run_here_or_start_engine(argv: list[str]) -> int:
    if argv[:1] not in (["serve"], ["debug"]):  # these are long-lived, or run steps
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from barca.cli.main import main
    from barca.runtime.run import NeedsEngine

    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise InfraError("the current directory no longer exists", "Change to one that does.") from None
    _report_crashes(argv)
    try:
        return main(argv, cwd, dict(os.environ), None)
    except NeedsEngine as need:
        from barca.daemon.control import run_on_engine

        return run_on_engine(argv, eager=not need.on_cluster)
