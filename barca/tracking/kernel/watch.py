"""The worker's side of the kernel watch: turning it on, and fetching the accesses that the monitor saw.

The watch is turned on only when a step starts a process or loads native code that no hook covers, so plain
Python pays nothing. Each access is attributed to the Python statements that may cache what was read (see
`cached_reads`). For the main thread, these are on its stack when the monitor's signal arrives. For a child
or another thread, they are whatever started it, and every memoised helper that was filled meanwhile.
"""

import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import PathFinder
from typing import Any, NamedTuple

from barca.planner.analysis.reach import Code
from barca.system import linux
from barca.tracking import hooks
from barca.tracking.cached_reads import Candidate, Holders, process_holder
from barca.tracking.file_access import WatchedPaths
from barca.tracking.hooks import report
from barca.tracking.kernel import notifications
from barca.tracking.kernel.monitor import Monitor
from barca.tracking.kernel.notifications import MAIN_THREAD, OTHER_THREAD, Access, Shared

_SIGNALS_PER_STEP = 256
"""Each costs about 0.1 ms. Later accesses of the main thread are treated like those of other threads."""


class Cause(NamedTuple):
    """The statements that may cache a read, and whether the project's import made it."""

    candidates: list[Candidate]
    is_import: bool


_NO_CAUSE = Cause([], False)


class KernelWatch:
    def __init__(
        self,
        monitor: Monitor | None,
        places: WatchedPaths,
        holders: Holders,
        on_access: Callable[[Access, Cause], None],
    ) -> None:
        self._monitor, self._places, self._holders, self._on_access = monitor, places, holders, on_access
        self.is_on = False
        self.is_refused = monitor is None or not linux.ENABLED
        self._code: Code | None = None
        self._signals_left = 0
        self._last_call = self._last_spawn = _NO_CAUSE
        self._lock = threading.RLock()
        if monitor:
            signal.signal(notifications.WAKE_SIGNAL, self._woken)
            signal.siginterrupt(notifications.WAKE_SIGNAL, False)

    def turn_on(self, code: Code) -> bool:
        """Turn the watch on and return True, unless the kernel refuses. Call it with the hooks paused."""
        with self._lock:
            if not (self.is_on or self.is_refused) and self._monitor:
                try:
                    self._monitor.listen(*self._places.prefixes())
                except OSError:
                    self.is_refused = True
                    return False
                self.is_on, report.shared = True, self._monitor.shared
                report.shared.mark(report.thread.id, Shared.PAUSED)
                _pause_during_module_search()
                self.begin(code)
        return self.is_on

    def begin(self, code: Code) -> None:
        """Begin a step. What a leftover thread or process did since the last step counts for this one."""
        self._code, self._signals_left = code, _SIGNALS_PER_STEP
        self._last_call = self._last_spawn = _NO_CAUSE
        if code.memoizing:
            list(self._holders.filled(code))
        self._ask_for_a_signal()

    def end(self) -> None:
        self._code = None

    def log_to(self, *descriptor: int) -> None:
        """Have the monitor append each access to a file, or with no descriptor stop doing so."""
        if self.is_on and self._monitor:
            self._monitor.ask("log_to", descriptors=descriptor)

    @property
    def has_accesses(self) -> bool:
        return report.shared is not None and report.shared.bytes[Shared.HAS_ACCESSES] != 0

    def spawning(self) -> None:
        """Note which statements are about to start a process, to attribute its reads to them."""
        if code := self._code:
            self.collect()
            self._last_spawn = Cause(*self._holders.on_stack(code))

    def imported(self) -> None:
        """Note that the step's module has been imported, so that later accesses are the step's own."""
        self.collect()
        self._last_call = self._last_spawn = _NO_CAUSE

    def collect(self, signalled: bool = False) -> None:
        """Pass on the accesses since the last call. Call it with the hooks paused."""
        with self._lock:
            if not (self._monitor and (code := self._code)):
                return
            accesses = self._monitor.accesses()
            filled: list[Candidate] = [*self._holders.filled(code)] if code.memoizing else []
            before = self._last_call
            if signalled:
                self._last_call = Cause(*self._holders.on_stack(code))
            now, spawn = self._last_call, self._last_spawn
            in_a_thread = Cause(
                [*before.candidates, *now.candidates, *filled], before.is_import and now.is_import
            )
            causes = {MAIN_THREAD: now if signalled else in_a_thread, OTHER_THREAD: in_a_thread}
            for access in accesses:
                if (process := access[3]) not in causes:
                    # Native code starts processes too, and then the last call stands for the spawn.
                    started = in_a_thread if spawn is _NO_CAUSE else spawn
                    causes[process] = Cause(
                        [*started.candidates, *filled, process_holder(process)], started.is_import
                    )
                self._on_access(access, causes[process])
            self._ask_for_a_signal()

    def _ask_for_a_signal(self) -> None:
        if report.shared:
            report.shared.bytes[Shared.WANTS_SIGNAL] = self._signals_left > 0

    def _woken(self, *_: object) -> None:
        if report.thread.pauses or not report.listener:
            return
        self._signals_left -= 1
        with hooks.paused():
            try:
                self.collect(signalled=True)
            except Exception:
                report.listener.missed()


def end_joblib_workers() -> None:
    """End joblib's idle processes, or the next step to use them would depend on all their past reads."""
    module = sys.modules.get("joblib.externals.loky.reusable_executor")
    with suppress(AttributeError):
        module._executor.shutdown(wait=True, kill_workers=True)  # type: ignore[union-attr]


def _pause_during_module_search() -> None:
    """Hide the import system's searches, since `importing` reports the modules that it finds or misses."""
    find_spec = PathFinder.find_spec

    def paused_find_spec(*arguments: Any, **keywords: Any) -> Any:
        with hooks.paused():
            return find_spec(*arguments, **keywords)

    PathFinder.find_spec = staticmethod(paused_find_spec)  # type: ignore[method-assign]
