"""The engine's runners: which one takes a command, and which are kept ready for the next.

After a run, the engine prepares for another like it, with two fork servers and two idle runners:

- The *reader* analyses the project, and forks runners that find the unchanged files done.
- The *preloader* imports numpy, pandas and pyarrow if the run used them, and forks workers that have them.
- The *spare* is a runner with prewarmed workers.
- The *standby* has one such worker, and takes a command that arrives while the spare is being replaced.

Whatever is still preparing is passed over, so no command waits for it.
"""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Protocol

from msgspec import structs

from barca.daemon import preloading
from barca.daemon.fork_server import ForkServer, Main
from barca.daemon.prewarm import PrewarmHint, suits
from barca.daemon.runner import send_client
from barca.runtime import ray_compat
from barca.runtime.messages import Warm
from barca.system import linux
from barca.system.process_tree import fork

_PREWARM_DELAY_SECONDS = 0.05
"""Prewarming keeps the cores busy, so a command that follows straight on the last one goes first."""
_SLOW_READING_SECONDS = 0.1
"""A runner that would have to repeat this much analysis is replaced."""


class RunnerState:
    """What the engine knows of one runner."""

    def __init__(self, pid: int, connection: Connection) -> None:
        self.pid, self.connection = pid, connection
        self.busy = False
        self.follows = False  # its command only follows a server's run, and its client can take over
        self.warmed: Warm | None = None
        self.is_spare = False
        self.is_preparing = False
        self.wanted: Warm | None = None  # what its workers may have imported as they start
        self.job = ""  # the id of its Ray job
        self.awaited_pid = 0  # of the worker whose exit status it has asked for

    def send(self, *message: object) -> None:
        with suppress(OSError):  # its exit is noticed by reading
            self.connection.send(message)


class EventLoop(Protocol):
    """What `Runners` needs of the engine."""

    def watch(self, source: Any, action: Callable[[], None]) -> None: ...
    def unwatch(self, source: Any) -> None: ...
    def debug(self, message: str, *arguments: object) -> None: ...
    def handle_message(self, runner: RunnerState) -> None: ...
    def end_runner(self, runner: RunnerState) -> None: ...
    def read_ahead(self, hint: PrewarmHint) -> None: ...
    def run_runner(self, argument: None, descriptor: int) -> None: ...
    def run_worker(self, request: Any, descriptor: int) -> None: ...


class Runners:
    def __init__(self, engine: EventLoop, ray_ready: int) -> None:
        self.all: list[RunnerState] = []
        self._engine, self._ray_ready = engine, ray_ready
        self._hint: PrewarmHint | None = None
        self._reader: ForkServer[PrewarmHint] | None = None
        self._preloader: ForkServer[Warm] | None = None
        self._prewarm_at: float | None = None  # unless a command comes first
        self._in_burst = False

    def pids(self) -> list[int]:
        """Return the process ids of the runners and the fork servers."""
        servers = [each.pid for each in (self._reader, self._preloader) if each]
        return [runner.pid for runner in self.all] + servers

    def is_busy(self) -> bool:
        return any(runner.busy for runner in self.all)

    def give(self, client: socket.socket, follows: bool) -> RunnerState:
        """Hand a command to the runner that is best prepared for it."""
        ready = [each for each in self._idle() if not each.is_preparing]
        if follows:  # the run that it follows may need the spare
            ready = [each for each in ready if not each.is_spare]
        runner = ready[0] if ready else self._fork()
        runner.busy, runner.follows = True, follows
        self._prewarm_at = None
        with suppress(OSError):  # if it has just died, the client sees no acceptance and tries again
            send_client(runner.connection, client)
        return runner

    def command_ended(self, runner: RunnerState, reusable: bool, hint: PrewarmHint | None) -> None:
        was_busy, runner.busy = runner.busy, False
        if not reusable:
            self._dismiss(runner)
        if hint:
            self._hint = hint
            for idle in self._idle():
                if idle.warmed and not _is_for(idle.warmed, hint.warm):
                    self._dismiss(idle)
        if was_busy:
            for surplus in self._idle()[2:]:
                self._dismiss(surplus)
            self._prewarm_at = time.monotonic() + _PREWARM_DELAY_SECONDS

    def note_burst(self, root: str) -> None:
        """Note that a run had to wait for its workers. If it repeats the last, more are likely to follow."""
        self._in_burst = bool(self._hint and self._hint.warm.root == root)

    def fork_worker(self, job: str, request: object) -> int:
        """Fork a worker for this Ray job, from the preloader if that suits it. Return its monitor's pid."""
        for runner in self.all[:]:  # a runner says what it wants before it asks Ray for a worker
            while runner in self.all and runner.connection.poll():
                self._engine.handle_message(runner)
        wanted = next((each.wanted for each in self.all if each.job == job), None)
        server = self._preloader
        if (
            wanted
            and server
            and preloading.helps(server.subject, wanted)
            and (pid := server.fork(request, 0))
        ):
            self._engine.debug("the preloader forked monitor %d", pid)
            return pid
        return fork(lambda: self._engine.run_worker(request, os.dup(0)), keep=())

    def get_ready(self) -> float | None:
        """Take the next step in preparing for a run. Return the seconds until another is due, if known."""
        if not (hint := self._hint):
            return None
        if not (self._read(hint) & self._preload(hint.warm)):
            return None
        idle = self._idle()
        has_spare = any(each.is_spare for each in idle)
        in_burst, self._in_burst = self._in_burst, False
        if in_burst and not has_spare:
            self._prewarm(hint.with_workers(hint.at_once), is_spare=True, in_burst=True)
        elif self._prewarm_at is None:
            pass
        elif (wait := self._prewarm_at - time.monotonic()) > 0:
            return wait
        elif not has_spare:
            self._prewarm(hint, is_spare=True, in_burst=False)
        elif not self.is_busy() and not any(each.is_preparing for each in idle):
            self._prewarm_at = None
            if not (idle[1:] and idle[1].warmed):
                for unprepared in idle[1:]:
                    self._dismiss(unprepared)
                self._prewarm(hint.with_workers(1), is_spare=False, in_burst=False)
        return None

    def _idle(self) -> list[RunnerState]:
        """Return the idle runners: the spare, the standby, and then the others, newest first."""
        idle = (each for each in reversed(self.all) if not each.busy)
        return sorted(idle, key=lambda each: (not each.is_spare, not each.warmed))

    def _fork(self) -> RunnerState:
        ours, theirs = Pipe()
        with theirs:
            descriptor = theirs.fileno()
            pid = (self._reader and self._reader.fork(None, descriptor)) or fork(
                lambda: self._engine.run_runner(None, descriptor), keep=(descriptor, self._ray_ready)
            )
        self.all.append(runner := RunnerState(pid, ours))
        self._engine.watch(ours, lambda: self._engine.handle_message(runner))
        self._engine.debug("forked runner %d", pid)
        return runner

    def _prewarm(self, hint: PrewarmHint, is_spare: bool, in_burst: bool) -> None:
        runner = self._fork()
        runner.warmed = runner.wanted = warm = hint.warm
        runner.is_spare, runner.is_preparing = is_spare, not in_burst
        runner.send("prewarm", hint, in_burst)
        self._engine.debug("runner %d prewarms %d workers for %s", runner.pid, warm.workers, warm.root)

    def _dismiss(self, runner: RunnerState) -> None:
        self.all.remove(runner)
        self._engine.unwatch(runner.connection)
        runner.connection.close()
        self._engine.end_runner(runner)

    # The fork servers.

    def _read(self, hint: PrewarmHint) -> bool:
        """Have the reader analyse the hint's project, and return whether it has."""
        if self._reader and not self._reader.is_ready and self._reader.subject.warm.root != hint.warm.root:
            self._end(self._reader)
        if not self._reader:
            self._reader = self._start(hint, self._engine.read_ahead, self._engine.run_runner)
        elif self._reader.is_ready and self._reader.subject is not hint:
            if not self._idle():
                self._fork()  # for a command that comes meanwhile
            self._reader.prepare(hint)
        return self._reader.is_ready

    def _preload(self, warm: Warm) -> bool:
        """Have the preloader import the packages that it can, and return whether that is done."""
        packages = preloading.packages_for(warm)
        subject = structs.replace(warm, packages=packages)
        if not (linux.ENABLED and ray_compat.can_fork_workers() and preloading.helps(subject, warm)):
            return True
        if (old := self._preloader) and not (
            old.subject.packages == packages and preloading.helps(old.subject, warm)
        ):
            self._end(old)
        self._preloader = self._preloader or self._start(subject, preloading.preload, self._engine.run_worker)
        return self._preloader.is_ready

    def _start(self, subject: Any, prepare: Callable[[Any], None], main: Main) -> ForkServer[Any]:
        server = ForkServer(subject, prepare, main, self._ray_ready)
        self._engine.watch(server.connection, lambda: self._prepared(server))
        return server

    def _prepared(self, server: ForkServer[Any]) -> None:
        try:
            seconds = server.finish_preparing()
        except (EOFError, OSError):
            self._end(server)
            self._hint = None  # what ended it may do so again, so only the next run starts another
            return
        self._engine.debug("fork server %d prepared in %.3f s", server.pid, seconds)
        if server is self._reader and seconds > _SLOW_READING_SECONDS:
            for outdated in self._idle():
                self._dismiss(outdated)

    def _end(self, server: ForkServer[Any]) -> None:
        self._engine.unwatch(server.connection)
        server.connection.close()
        server.kill()
        if server is self._reader:
            self._reader = None
        else:
            self._preloader = None


def _is_for(warmed: Warm, wanted: Warm) -> bool:
    """Return whether workers were warmed for the same kind of run."""
    same = (warmed.root, warmed.packages) == (wanted.root, wanted.packages)
    return same and (not warmed.packages or warmed.environ == wanted.environ or suits(warmed, wanted))
