"""The ways to put a command to Barca, on one project.

`send(command)` returns the seconds and the answer, or None if this way has no such command.
"""

import http.client
import json
import secrets
import socket
import subprocess
import time
from contextlib import closing, suppress

from contenders import stored_value
from scratch import DRIVERS, Failure, end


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
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.env, self.last_run = {"BARCA_TOKEN": secrets.token_hex(16)}, None
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = barca.start(project.root, "barca", "serve", "--port", self.port, env=self.env, **quiet)
        with barca.limited(self.process):
            while self.process.poll() is None:
                with suppress(Failure):
                    self._request("/health")
                    break
                time.sleep(0.05)

    def close(self):
        end(self.process)

    def _request(self, path, body=None):
        headers = {"Authorization": f"Bearer {self.env['BARCA_TOKEN']}", "Content-Type": "application/json"}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, self.barca.limit)) as connection:
            try:
                connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
                response = connection.getresponse()
                if response.status >= 300:
                    raise Failure(f"{path}: {response.status} {response.read(300).decode()}")
                if path.endswith("/events"):
                    return next((line[5:] for line in response if b'"run_finished"' in line), b"{}")
                return response.read()
            except (OSError, http.client.HTTPException) as error:
                raise Failure(f"{path}: {error!r}") from error

    def send(self, command):
        if not command.http:
            return None
        start = time.perf_counter()
        if isinstance(command.http, str):
            reply = self._request(command.http.format(run=self.last_run))
        else:
            reply = self._request("/runs", command.http)
        if not command.gives_value:
            return time.perf_counter() - start, json.loads(reply)
        self.last_run = json.loads(reply)["run_id"]
        reply = self._request(f"/runs/{self.last_run}/events")
        seconds, finished = time.perf_counter() - start, json.loads(reply)
        if not finished.get("ok"):
            raise Failure(f"the run failed: {finished!r:.300}")
        return seconds, stored_value(self.project, finished["outcome"])


class Server(Http):
    """The command line with `--server`."""

    def send(self, command):
        if not command.http or command.cli[0] == "plan":
            return None
        return self._call(command, "--server", f"http://127.0.0.1:{self.port}", env=self.env)


INTERFACES = {each.__name__.lower(): each for each in (Cli, Api, Http, Server)}
