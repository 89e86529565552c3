"""Where measured programs run: scratch folders, a clean environment, an engine of their own, a time limit."""

import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

DRIVERS = Path(__file__).resolve().with_name("drivers")
GRACE_SECONDS = 10
# Users' interpreters cache bytecode, so the measured ones do. No setting of the caller's may
# point at a real store, server, cluster or collector.
_LEFT_OUT = ("PYTHON", "BARCA_", "AWS_", "FSSPEC_", "DD_", "RAY_", "DAGSTER_", "HAMILTON_", "MAKE")
_NO_TELEMETRY = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "HAMILTON_TELEMETRY_ENABLED": "false",
}
ENV = {name: value for name, value in os.environ.items() if not name.startswith(_LEFT_OUT)} | _NO_TELEMETRY


class Failure(Exception):
    """A contender gave no right answer. `label` goes in its cell, and the message below the table."""

    def __init__(self, message, label="failed"):
        super().__init__(message)
        self.label = label


def expect(found, right):
    if found != right:
        raise Failure(f"got {found!r:.200}, not {right!r:.200}", "wrong")


@contextmanager
def folder(short=False):
    """`short` is for one that holds sockets, whose paths are limited to about 100 bytes."""
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/tmp" if short else None) as path:
        yield Path(path).resolve()


class Installation:
    """A virtual environment, whose programs are timed from their start to their exit."""

    def __init__(self, path, limit):
        self.bin, self.limit = Path(path).absolute() / "bin", limit
        self.env = ENV | {"PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}"}

    def start(self, root, program, *arguments, env=None, **streams):
        command, env = [self.bin / program, *map(str, arguments)], self.env | (env or {})
        return subprocess.Popen(command, cwd=root, env=env, text=True, start_new_session=True, **streams)

    def call(self, root, *command, env=None):
        """Its seconds and its standard output."""
        start = time.perf_counter()
        process = self.start(root, *command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        with self.limited(process):
            out, errors = process.communicate()
            seconds = time.perf_counter() - start
        if process.returncode:
            last = errors.strip().rpartition("\n")[2]
            raise Failure(f"exit {process.returncode}: {last:.300}")
        return seconds, out

    def ask(self, root, *arguments, env=None):
        """The seconds and the document of a `barca` command."""
        seconds, out = self.call(root, "barca", *arguments, "--json", env=env)
        return seconds, json.loads(out)

    @contextmanager
    def limited(self, process):
        """End the process if the block outlasts the limit, or is interrupted."""
        deadline = time.monotonic() + self.limit
        timer = threading.Timer(self.limit, end, [process])
        timer.start()
        try:
            yield
        except KeyboardInterrupt:
            end(process)
            raise
        finally:
            timer.cancel()
            timer.join()
        if time.monotonic() >= deadline:
            raise Failure("", f"over {self.limit:g} s")


def end(process):
    """Interrupt a process that `Installation.start` made, as Ctrl-C would, then kill what is left of it."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def cpu_seconds(pids):
    """Of those that are alive."""
    ticks = 0
    for pid in pids:
        with suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            ticks += int(fields[11]) + int(fields[12])
    return ticks / os.sysconf("SC_CLK_TCK")


class Engine:
    """The engine of one installation of Barca, apart from any that its user has. Linux only."""

    def __init__(self, barca, path, pause):
        self.barca, self.path, self.pause = barca, path, pause
        self.used = float("-inf")
        barca.env["BARCA_ENGINE_DIR"] = str(path)

    def settle(self):
        """Let the engine make its next workers, so that this is in nobody's time."""
        time.sleep(max(0, self.used + self.pause - time.monotonic()))

    def note_run(self):
        self.used = time.monotonic()

    def stop(self):
        self.barca.ask(self.path, "engine", "stop")
        self.used = float("-inf")

    def describe(self):
        return self.barca.ask(self.path, "engine", "status")[1]["engines"][0]


@contextmanager
def own_engine(barca, pause):
    with folder(short=True) as path:
        engine = Engine(barca, path, pause)
        try:
            yield engine
        finally:
            engine.stop()
