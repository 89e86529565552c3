"""The engine's loop: it hands commands to runners, forks workers for Ray, and clears up after both.

It has imported Ray and Barca and has one thread, so that forking it is safe and quick. It never
answers a user's command or imports a project, and it holds no truth: killing it loses no recorded result.
"""

import gc
import io
import marshal
import os
import select
import selectors
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import barca
from barca.daemon import fd_passing
from barca.daemon.fork import fork
from barca.daemon.instance import Instance
from barca.daemon.prewarm import PrewarmedJob
from barca.daemon.prewarm_hint import PrewarmHint
from barca.daemon.runner import Command, Runner
from barca.runtime import ray_compat
from barca.runtime.messages import Warm
from barca.system import process_tree
from barca.system.process_tree import kill_group

MAX_RUNS = 5000
"""After this many it makes way for a new engine, which bounds Ray's logs and its table of jobs."""
_KEPT_EXITS = 500
_LULL_SECONDS = 0.15
_TOY_PROJECT = {
    "barca.toml": "",
    "toy.py": """from barca import asset, partitions
@asset(partitions={"k": partitions([])})
def empty(k: str) -> int: return 0
@asset()
def a() -> int: return 1
@asset(inputs={"a": a})
def b(a: int) -> int: return a + 1
""",
}


class _Child:
    """A runner, as the engine sees it."""

    def __init__(self, pid: int, connection: Connection) -> None:
        self.pid, self.connection = pid, connection
        self.busy = False
        self.follows = False  # its command runs no step, and its client can take over from it
        self.warmed: Warm | None = None
        self.job = ""
        self.asked_about = 0


class Server:
    def __init__(
        self,
        instance: Instance,
        commands: socket.socket,
        host: int,
        start_ray: Callable[[], object],
        ray_ready: int,
        command: Command,
        private: bool,
    ) -> None:
        self._instance, self._commands, self._host = instance, commands, host
        self._ray_ready, self._command, self._private = ray_ready, command, private
        self._start_ray = start_ray
        self._path = commands.getsockname()
        self._socket_identity = os.stat(self._path).st_ino
        self._watched = [*(path for path in sys.path if path.endswith("-packages")), *_own_files()]
        self._installation = self._modification_times()
        self._runners: list[_Child] = []
        self._workers: dict[int, tuple[socket.socket, str]] = {}  # by its monitor's pid: its shim, its job
        self._exits: dict[int, int] = {}  # how the latest processes ended, by pid
        self._ended: set[int] = set()
        self._expected: PrewarmHint | None = None
        self._runs = 0
        self._accepting = True
        self._ray: list[int] = []
        self._selector = selectors.DefaultSelector()
        self._forks = socket.create_server(instance.fork_socket, family=socket.AF_UNIX, backlog=1024)
        self._signals, self._wake = socket.socketpair()
        self._wake.setblocking(False)
        signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        self._watch(commands, self._take_command)
        self._watch(self._forks, self._fork_worker)
        self._watch(self._signals, self._take_signals)

    def serve(self, idle_seconds: int) -> None:
        """Returns when the engine should end."""
        try:
            self._rehearse()
            self._reap()
            last_active = time.monotonic()
            while self._host and (self._accepting or self._is_busy()):
                was_busy = self._is_busy()
                lacks_standby = self._lacks_standby()
                events = self._selector.select(_LULL_SECONDS if lacks_standby else min(idle_seconds / 4, 30))
                if lacks_standby and not events and self._read_ahead():
                    self._fork_runner()
                    for runner in self._runners:  # a spare that was forked in a hurry has not rehearsed
                        with suppress(OSError):
                            runner.connection.send(("rehearse",))
                for key, _ in events:
                    if self._selector.get_map().get(key.fd) is key:  # an earlier action may have closed it
                        key.data()
                if was_busy or self._is_busy():
                    last_active = time.monotonic()
                elif time.monotonic() - last_active > idle_seconds or not self._is_reachable():
                    self._retire()
        finally:
            self._retire()
            for pid in self._workers:
                _kill_worker(pid)
            for runner in self._runners:
                kill_group(runner.pid)

    def _is_busy(self) -> bool:
        return any(runner.busy for runner in self._runners)

    def _has_lost_ray(self) -> bool:
        """Asked directly, since the end of Ray's host is heard of some milliseconds later."""
        if self._ray and any(map(process_tree.is_ending, (self._host, *self._ray))):
            self._host = 0
        return not self._host

    def _watch(self, source: Any, action: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, action)

    def _retire(self) -> None:
        """Take no more commands. A client that was not accepted starts a new engine."""
        if self._accepting:
            self._accepting = False
            if self._is_reachable():
                os.unlink(self._path)
            self._selector.unregister(self._commands)
            self._commands.close()

    def _is_reachable(self) -> bool:
        try:
            return os.stat(self._path).st_ino == self._socket_identity
        except OSError:
            return False

    def _modification_times(self) -> list[int]:
        """Installing or removing a package changes its folder's time."""
        times = []
        for path in self._watched:
            with suppress(OSError):
                times.append(os.stat(path).st_mtime_ns)
        return times

    def _take_command(self) -> None:
        client, name = self._commands.accept()
        with client:
            outdated = self._modification_times() != self._installation or self._runs >= MAX_RUNS
            if outdated or self._has_lost_ray():
                self._retire()
                return
            idle, follows = self._idle_runners(), bool(name)
            if follows and idle and idle[0].warmed:
                del idle[0]  # the run that it follows may need it
            runner = idle[0] if idle else self._fork_runner()
            runner.busy, runner.follows = True, follows
            with suppress(OSError):  # if it has just died, the client sees no acceptance and tries again
                runner.connection.send(("command",))
                fd_passing.give(runner.connection, client)
        if self._private:
            self._retire()

    def _fork_runner(self) -> _Child:
        ours, theirs = Pipe()

        def serve() -> None:
            Runner(
                theirs, PrewarmedJob(self._instance, theirs, self._ray_ready), self._command, self._rehearse
            ).serve()

        runner = _Child(fork(serve, keep=(theirs.fileno(), self._ray_ready)), ours)
        theirs.close()
        self._runners.append(runner)
        self._watch(ours, lambda: self._hear(runner))
        return runner

    def _hear(self, runner: _Child) -> None:
        try:
            kind, *details = runner.connection.recv()
        except (EOFError, OSError):
            kind, details = "gone", []
        if kind == "ray":
            self._start_ray()
            return
        if kind == "hurried":
            self._warm_alongside(details[0])
            return
        if kind == "job":
            runner.job, self._ray = details[0], self._ray or process_tree.children(self._host)
            return
        if kind == "exit":
            runner.asked_about = details[0]
            self._tell_exit(runner)
            return
        was_busy, runner.busy = runner.busy, False
        if kind != "idle":
            self._dismiss(runner)
        if kind == "spent" and runner.job:
            self._runs += 1
        if details:
            self._expected = details[0]
            self._dismiss_mistaken(details[0].warm)
        if was_busy:
            self._keep_one_spare()

    def _rehearse(self) -> None:
        """A command on a toy project. A fork runs its first three times slower, as it copies each page."""
        folder = os.path.join(self._instance.folder, "rehearsal")
        with suppress(OSError), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            if not os.path.exists(folder):
                os.mkdir(folder)
                for name, text in _TOY_PROJECT.items():
                    Path(folder, name).write_text(text)
                self._command(["get", "empty", "--json"], folder, {}, None)
            self._command(["get", "b", "--dry-run", "--json"], folder, {}, None)
            self._command(["history", "--json"], folder, {}, None)  # it opens the export

    def _idle_runners(self) -> list[_Child]:
        return sorted((each for each in self._runners if not each.busy), key=lambda each: not each.warmed)

    def _keep_one_spare(self) -> None:
        idle = self._idle_runners()
        for surplus in idle[2:]:
            self._dismiss(surplus)
        if self._accepting and self._expected:
            self._warm(self._expected, in_burst=False)

    def _warm_alongside(self, root: str) -> None:
        """A run has had to wait for its workers. If it repeats the last one, more are likely to follow."""
        if self._accepting and self._expected and self._expected.warm.root == root:
            self._warm(self._expected.for_a_burst(), in_burst=True)

    def _warm(self, expected: PrewarmHint, in_burst: bool) -> None:
        if not (idle := self._idle_runners()):
            self._read_ahead()
        spare = idle[0] if idle else self._fork_runner()
        if not spare.warmed:
            spare.warmed = expected.warm
            with suppress(OSError):
                spare.connection.send(("warm", expected, in_burst))

    def _dismiss_mistaken(self, wanted: Warm) -> None:
        """Those that were warmed, before this run ended, for another kind of run."""
        for runner in self._idle_runners():
            if runner.warmed and (runner.warmed.root, runner.warmed.packages) != (
                wanted.root,
                wanted.packages,
            ):
                self._dismiss(runner)

    def _lacks_standby(self) -> bool:
        """A second runner, with no workers, answers at once when the spare has just been spent."""
        return bool(self._accepting and self._expected and len(self._runners) < 2 and not self._is_busy())

    def _read_ahead(self) -> bool:
        """Analyse the expected project for all later forks. False if it gave way to a command or a worker."""
        assert self._expected
        gc.disable()  # or it would go over the growing trees again and again
        try:
            for _ in self._expected.read_in_turns():
                if select.select([self._commands, self._forks], [], [], 0)[0]:
                    return False
            self._expected.read_project()
        finally:
            gc.enable()
        gc.collect()
        gc.freeze()
        return True

    def _dismiss(self, runner: _Child) -> None:
        """End a runner and its job's workers, with whatever their steps started."""
        self._runners.remove(runner)
        self._selector.unregister(runner.connection)
        runner.connection.close()
        kill_group(runner.pid, unhurried=True)
        for pid in (pid for pid, (_, job) in self._workers.items() if job == runner.job):
            _kill_worker(pid, unhurried=True)
        with suppress(OSError):
            os.unlink(os.path.join(self._instance.folder, f"run-{runner.pid}"))

    def _fork_worker(self) -> None:
        shim = self._forks.accept()[0]
        try:
            size = int.from_bytes(shim.recv(4, socket.MSG_WAITALL))
            argv, environ = marshal.loads(shim.recv(size, socket.MSG_WAITALL))
        except (EOFError, OSError):
            shim.close()
            return

        def work() -> None:
            os.environ.update(environ)
            ray_compat.become_worker(argv)

        pid = fork(work, keep=())
        self._workers[pid] = (shim, environ.get(ray_compat.JOB_ID_VARIABLE, ""))
        with suppress(OSError):
            shim.sendall(pid.to_bytes(8))

        def on_shim_gone() -> None:
            self._selector.unregister(shim)
            _kill_worker(pid)

        self._watch(shim, on_shim_gone)

    def _take_signals(self) -> None:
        numbers = set(self._signals.recv(1024))
        self._reap()
        if numbers - {signal.SIGCHLD}:
            self._retire()
        for runner in self._runners if numbers & {signal.SIGTERM, signal.SIGINT} else ():
            with suppress(ProcessLookupError):
                os.kill(runner.pid, signal.SIGKILL if runner.follows else signal.SIGINT)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                kill_group(pid)
                self._ended.add(pid)
                if pid == self._host:
                    self._host = 0
                elif pid in self._workers:
                    self._worker_ended(pid)
                else:  # a worker is left to the engine as its monitor ends
                    self._note_exit(pid, os.waitstatus_to_exitcode(status))
        known = {self._host, *self._workers, *(runner.pid for runner in self._runners)}
        for orphan in set(process_tree.children(os.getpid())) - known:  # a step's child that left its group
            process_tree.kill(orphan)
        if len(self._ended) >= 20:
            self._instance.remove_logs(self._ended)
            self._ended.clear()

    def _worker_ended(self, monitor: int) -> None:
        shim, _ = self._workers.pop(monitor)
        with suppress(KeyError):
            self._selector.unregister(shim)
        with suppress(OSError), shim:
            shim.sendall(b".")

    def _note_exit(self, pid: int, status: int) -> None:
        self._exits[pid] = status
        if len(self._exits) > _KEPT_EXITS:
            del self._exits[next(iter(self._exits))]
        for runner in self._runners:
            self._tell_exit(runner)

    def _tell_exit(self, runner: _Child) -> None:
        """Only when asked, since a busy runner does not read. A worker lost with Ray is no step's fault."""
        if runner.asked_about in self._exits and not self._has_lost_ray():
            with suppress(OSError):
                runner.connection.send(("exit", runner.asked_about, self._exits.pop(runner.asked_about)))


def _kill_worker(monitor: int, unhurried: bool = False) -> None:
    for pid in (*process_tree.children(monitor), monitor):
        kill_group(pid, unhurried)


def _own_files() -> list[str]:
    """An editable install of Barca changes without touching the folder that packages are installed in."""
    folder = os.path.dirname(barca.__file__)
    if folder.endswith(os.path.join("-packages", "barca")):
        return []
    return [
        os.path.join(each, name)
        for each, _, names in os.walk(folder)
        for name in names
        if name.endswith(".py")
    ]
