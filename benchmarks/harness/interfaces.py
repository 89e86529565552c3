"""The ways to put a command to Barca, on one project.

`send(command)` returns the seconds and the answer, or None if this way has no such command.
"""

import json
import subprocess
import time

from harness.contenders import stored_value
from harness.scratch import DRIVERS, Failure, end
from harness.servers import Served


class Cli:
    """A process per command, timed from its start to its exit."""

    has_server = False

    def __init__(self, barca, project):
        self.barca, self.project = barca, project

    def close(self):
        pass

    def send(self, command):
        if command.is_new and self.barca.name != "Barca":
            return None
        return self._call(command)

    def _call(self, command, *flags, env=None):
        seconds, out = self.barca.call(self.project.root, "barca", *command.cli, *flags, env=env)
        answer = json.loads(out) if out.startswith(("{", "[")) else out
        return seconds, stored_value(self.project, answer) if command.gives_value else answer


class Api(Cli):
    """Calls in one interpreter that has imported `barca`, timed there."""

    def __init__(self, barca, project):
        super().__init__(barca, project)
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = barca.start(project.root, "python", DRIVERS / "call_api.py", **streams)

    def close(self):
        end(self.process)

    def send(self, command):
        if not command.api or self.process.poll() is not None:
            return None
        with self.barca.limited(self.process):
            print(json.dumps(command.api), file=self.process.stdin, flush=True)
            line = self.process.stdout.readline()
        reply = json.loads(line) if line else {"error": f"the interpreter exited with {self.process.wait()}"}
        if reply and "error" in reply:
            raise Failure(" ".join(reply["error"].split())[:300])
        return reply and (reply["seconds"], reply["answer"])


class Http(Cli):
    """Requests to `barca serve` on loopback. A run lasts from its POST to its last event."""

    has_server = True

    def __init__(self, barca, project):
        super().__init__(barca, project)
        self.server, self.last_run = Served(barca, project.root), None

    def close(self):
        self.server.close()

    def send(self, command):
        if not command.http:
            return None
        start = time.perf_counter()
        if isinstance(command.http, str):
            reply = self.server.request(command.http.format(run=self.last_run))
        else:
            reply = self.server.request("/runs", command.http)
        if not command.gives_value:
            return time.perf_counter() - start, json.loads(reply)
        self.last_run = json.loads(reply)["run_id"]
        reply = self.server.request(f"/runs/{self.last_run}/events")
        seconds, finished = time.perf_counter() - start, json.loads(reply)
        if not finished.get("ok"):
            raise Failure(f"the run failed: {finished!r:.300}")
        return seconds, stored_value(self.project, finished["outcome"])


class Server(Http):
    """The command line with `--server`."""

    def send(self, command):
        if not command.http or command.cli[0] == "plan":
            return None
        return self._call(command, "--server", self.server.url, env=self.server.token)


INTERFACES = {each.__name__.lower(): each for each in (Cli, Api, Http, Server)}
