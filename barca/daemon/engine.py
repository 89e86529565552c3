"""The engine's event loop: it hands commands to runners, forks workers for Ray, and cleans up after both.

It has imported Ray and Barca and has one thread, so that forking it is safe and quick. It never
executes a user's command or imports a project, and it stores nothing: killing it loses no result.
`runners.py` has what it prepares between commands.
"""

import gc
import io
import marshal
import os
import selectors
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import barca
from barca.daemon import preloading
from barca.daemon.instance import Instance
from barca.daemon.prewarm import PrewarmedJob, PrewarmHint
from barca.daemon.runner import Handler, Runner
from barca.daemon.runners import Runners, RunnerState
from barca.runtime import ray_compat
from barca.system import linux, process_tree
from barca.system.process_tree import kill_group

MAX_RUNS = 5000
"""After this many runs the engine makes way for a new one, which bounds Ray's logs and its table of jobs."""
_KEPT_EXITS = 500
_KEPT_LOG_LINES = 20
_WARM_UP_PROJECT = {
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


class Engine:
    def __init__(
        self,
        instance: Instance,
        commands: socket.socket,
        host: int,
        start_ray: Callable[[], object],
        ray_ready: int,
        handler: Handler,
        private: bool,
    ) -> None:
        self._instance, self._commands, self._host = instance, commands, host
        self._ray_ready, self._handler, self._private = ray_ready, handler, private
        self._start_ray = start_ray
        self._path = commands.getsockname()
        self._socket_inode = os.stat(self._path).st_ino
        self._installed = [*(path for path in sys.path if path.endswith("-packages")), *_editable_files()]
        self._installed_at = self._modification_times()
        self._runners = Runners(self, ray_ready)
        self._workers: dict[int, tuple[socket.socket, str]] = {}  # by its monitor's pid: its shim, its job
        self._exits: dict[int, int] = {}  # the latest exit statuses, by pid
        self._ended: set[int] = set()  # processes whose logs are yet to be removed
        self._is_warmed_up = False
        self._runs = 0
        self._accepting = True
        self._ray_pids: list[int] = []
        self._log: deque[tuple[float, str, tuple[object, ...]]] = deque(maxlen=_KEPT_LOG_LINES)
        self._selector = selectors.DefaultSelector()
        self._forks = socket.create_server(instance.fork_socket, family=socket.AF_UNIX, backlog=1024)
        self._signals, self._wake = socket.socketpair()
        self._wake.setblocking(False)
        signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        self.watch(commands, self._accept_command)
        self.watch(self._forks, self._fork_worker)
        self.watch(self._signals, self._handle_signals)

    def serve(self, idle_seconds: int, preload: Callable[[], None]) -> None:
        """Handle events until the engine should end. `preload` is called once the first command has begun."""
        try:
            self.debug("started in %s", self._instance.folder)
            self._reap()
            self._handle_events(0)
            preload()
            gc.freeze()
            last_active = time.monotonic()
            while self._host and (self._accepting or self._runners.is_busy()):
                was_busy = self._runners.is_busy()
                due = self._runners.get_ready() if self._accepting else None
                self._handle_events(due or min(idle_seconds / 4, 30))
                if was_busy or self._runners.is_busy():
                    last_active = time.monotonic()
                elif time.monotonic() - last_active > idle_seconds or not self._is_reachable():
                    self._stop_accepting()
        finally:
            self._stop_accepting()
            for pid in self._workers:
                _kill_worker(pid)
            for pid in self._runners.pids():
                kill_group(pid)

    def watch(self, source: Any, action: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, action)

    def unwatch(self, source: Any) -> None:
        self._selector.unregister(source)

    def _handle_events(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            if self._selector.get_map().get(key.fd) is key:  # an earlier action may have closed it
                key.data()

    def debug(self, message: str, *arguments: object) -> None:
        """Keep a line for the debug log. The engine reads no command, so a runner asks for these lines."""
        self._log.append((time.time(), message, arguments))

    def _has_lost_ray(self) -> bool:
        """Look at Ray's processes directly, since the host's exit is reported some milliseconds later."""
        if self._ray_pids and any(map(process_tree.is_ending, (self._host, *self._ray_pids))):
            self._host = 0
        return not self._host

    # Commands.

    def _accept_command(self) -> None:
        client, name = self._commands.accept()
        with client:
            outdated = self._modification_times() != self._installed_at or self._runs >= MAX_RUNS
            if outdated or self._has_lost_ray():
                self._stop_accepting()
                return
            runner = self._runners.give(client, follows=bool(name))
            self.debug("gave a command to runner %d, after %d runs", runner.pid, self._runs)
        if self._private:
            self._stop_accepting()

    def _stop_accepting(self) -> None:
        """Take no more commands. A client that was not accepted starts a new engine."""
        if self._accepting:
            self.debug("takes no more commands")
            self._accepting = False
            if self._is_reachable():
                os.unlink(self._path)
            self._selector.unregister(self._commands)
            self._commands.close()

    def _is_reachable(self) -> bool:
        """Return whether the socket's path still leads to this engine."""
        try:
            return os.stat(self._path).st_ino == self._socket_inode
        except OSError:
            return False

    def _modification_times(self) -> list[int]:
        """Return times that change when a package is installed or removed, or Barca's source is edited."""
        times = []
        for path in self._installed:
            with suppress(OSError):
                times.append(os.stat(path).st_mtime_ns)
        return times

    # Runners.

    def run_runner(self, _: None, descriptor: int) -> None:
        """Be a runner, in a fork of the engine or of the reader."""
        connection = Connection(descriptor)
        job = PrewarmedJob(self._instance, connection, self._ray_ready)
        Runner(connection, job, self._handler, self._warm_up).serve()

    def handle_message(self, runner: RunnerState) -> None:
        if not runner.connection.poll():
            return  # it was read as a worker was forked
        try:
            message = runner.connection.recv()
        except (EOFError, OSError):
            self.debug("runner %d has exited", runner.pid)
            self._runners.command_ended(runner, reusable=False, hint=None)
            return
        match message:
            case ("start ray",):
                self._start_ray()
            case ("attached", job):
                self.debug("runner %d is Ray job %s", runner.pid, job)
                runner.job, self._ray_pids = job, self._ray_pids or process_tree.children(self._host)
            case ("preparing", is_preparing):
                runner.is_preparing = is_preparing
            case ("wanted", wanted):
                runner.wanted = wanted
            case ("burst", root):
                self._runners.note_burst(root)
            case ("exit status", pid):
                runner.awaited_pid = pid
                self._send_exit_status(runner)
            case ("log", since):
                runner.send("log", [line for line in self._log if line[0] > since])
            case ("done", spent, hint):
                self._runs += bool(spent and runner.job)
                self._runners.command_ended(runner, not spent, hint)

    def end_runner(self, runner: RunnerState) -> None:
        """Kill a runner and its job's workers, with whatever their steps started."""
        self.debug("ends runner %d and its workers", runner.pid)
        self._ended.add(runner.pid)
        kill_group(runner.pid, unhurried=True)
        for pid in (pid for pid, (_, job) in self._workers.items() if job == runner.job):
            _kill_worker(pid, unhurried=True)
        with suppress(OSError):
            os.unlink(self._instance.run_socket(runner.pid))

    # Getting ready for the next command. These run in the reader and in idle runners.

    def read_ahead(self, hint: PrewarmHint) -> None:
        if not self._is_warmed_up:
            self._warm_up()
        hint.read_project()

    def _warm_up(self) -> None:
        """Execute some commands on a toy project, in the reader and again in each idle runner.

        A fork's first command is three times slower than its next, since it copies each page that it touches.
        """
        folder, self._is_warmed_up = os.path.join(self._instance.folder, "warm-up"), True
        with suppress(OSError), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            if not os.path.exists(folder):
                os.mkdir(folder)
                for name, text in _WARM_UP_PROJECT.items():
                    Path(folder, name).write_text(text)
                self._handler(["get", "empty", "--json"], folder, {}, None)
            self._handler(["get", "b", "--dry-run", "--json"], folder, {}, None)
            self._handler(["history", "--json"], folder, {}, None)  # it opens the export

    # Workers, where the engine forks them: see `shim`.

    def run_worker(self, request: tuple[list[str], dict[str, str]], unused: int) -> None:
        """Be a monitor and its worker, in a fork of the engine or of the preloader."""
        argv, environ = request
        os.close(unused)
        os.environ.update(environ)
        preloading.reseed()
        ray_compat.become_worker(argv)

    def _fork_worker(self) -> None:
        shim = self._forks.accept()[0]
        try:
            size = int.from_bytes(shim.recv(4, socket.MSG_WAITALL))
            argv, environ = marshal.loads(shim.recv(size, socket.MSG_WAITALL))
        except (EOFError, OSError):
            shim.close()
            return

        def on_shim_exit() -> None:
            self._selector.unregister(shim)
            _kill_worker(monitor)

        job = environ.get(ray_compat.JOB_ID_VARIABLE, "")
        monitor = self._runners.fork_worker(job, (argv, environ))
        self._workers[monitor] = (shim, job)
        with suppress(OSError):
            shim.sendall(monitor.to_bytes(8))
        self.watch(shim, on_shim_exit)
        self.debug("forked a worker for Ray job %s, under monitor %d", job, monitor)

    def _worker_ended(self, monitor: int) -> None:
        shim, _ = self._workers.pop(monitor)
        with suppress(KeyError):
            self._selector.unregister(shim)
        with suppress(OSError), shim:
            shim.sendall(b".")

    # Signals and exits.

    def _handle_signals(self) -> None:
        numbers = set(self._signals.recv(1024))
        self._reap()
        if numbers - {signal.SIGCHLD}:
            self._stop_accepting()
        for runner in self._runners.all if numbers & {signal.SIGTERM, signal.SIGINT} else ():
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
                else:  # a runner, or a worker that the engine adopted as its monitor exited
                    self._record_exit(pid, os.waitstatus_to_exitcode(status))
        if linux.ENABLED:  # a step's child that left its process group has been adopted too
            known = {self._host, *self._workers, *self._runners.pids()}
            for orphan in set(process_tree.children(os.getpid())) - known:
                process_tree.kill(orphan)
        if len(self._ended) >= 20:
            self._instance.remove_logs(self._ended)
            self._ended.clear()

    def _record_exit(self, pid: int, status: int) -> None:
        self.debug("process %d exited with status %d", pid, status)
        self._exits[pid] = status
        if len(self._exits) > _KEPT_EXITS:
            del self._exits[next(iter(self._exits))]
        for runner in self._runners.all:
            self._send_exit_status(runner)

    def _send_exit_status(self, runner: RunnerState) -> None:
        """Send a runner the exit status that it asked for, once that is known.

        Nothing is sent unasked, since a busy runner does not read, nor once Ray is lost, which is no
        step's fault.
        """
        if runner.awaited_pid in self._exits and not self._has_lost_ray():
            runner.send("exit status", runner.awaited_pid, self._exits.pop(runner.awaited_pid))


def _kill_worker(monitor: int, unhurried: bool = False) -> None:
    for pid in (*process_tree.children(monitor), monitor):
        kill_group(pid, unhurried)


def _editable_files() -> list[str]:
    """Return Barca's source files if it is an editable install, which changes outside site-packages."""
    folder = os.path.dirname(barca.__file__)
    if folder.endswith(os.path.join("-packages", "barca")):
        return []
    return [
        os.path.join(each, name)
        for each, _, names in os.walk(folder)
        for name in names
        if name.endswith(".py")
    ]
