"""A `barca serve` on loopback, with a token of its own."""

import http.client
import json
import secrets
import socket
import subprocess
import time
from contextlib import closing, suppress

from harness.scratch import Failure, end


class Served:
    def __init__(self, barca, root, env=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.barca, self.root, self.url = barca, root, f"http://127.0.0.1:{self.port}"
        self.token = {"BARCA_TOKEN": secrets.token_hex(16)}
        self.env = self.token | (env or {})
        self.start()

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = self.barca.start(
            self.root, "barca", "serve", "--port", self.port, env=self.env, **quiet
        )
        with self.barca.limited(self.process):
            while self.process.poll() is None:
                with suppress(Failure):
                    self.request("/health")
                    break
                time.sleep(0.05)

    def close(self):
        end(self.process)

    def request(self, path, body=None):
        """The response's bytes. Of a run's events, those of the last."""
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

    def ask(self, path, body=None):
        return json.loads(self.request(path, body))
