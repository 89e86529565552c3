"""Driving the `barca` command the way a user does."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

from support.ports import free_port

TOKEN = "a-token-for-the-tests"
BARCA = str(Path(sys.executable).with_name("barca"))
PRELUDE = """import os, time
from pathlib import Path
from barca import *
OUT = Path({outside!r})
def trace(name, text="x"):
    with (OUT / name).open("a") as file:
        file.write(f"{{text}}\\n")
def engine_pid():
    return int(Path(f"/proc/{{os.getppid()}}/stat").read_text().rpartition(")")[2].split()[1])
def gate():
    (OUT / "waiting").touch()
    while not (OUT / "go").exists():
        time.sleep(0.02)
"""


@contextmanager
def engine_folder():
    """Keeps the tests' engines apart from the developer's own."""
    folder = tempfile.mkdtemp(prefix="barca-", dir="/tmp")
    try:
        yield folder
    finally:
        stop = [BARCA, "engine", "stop"]
        subprocess.run(stop, env=os.environ | {"BARCA_ENGINE_DIR": folder}, capture_output=True, check=True)
        shutil.rmtree(folder)


class Project:
    """A project folder, and a folder `outside` it (`OUT` in pipelines) that Barca does not watch."""

    def __init__(self, base, engines, root=None):
        self.root = root or base / "project"
        (cache := Path.home() / ".cache").mkdir(exist_ok=True)
        self.outside = Path(tempfile.mkdtemp(prefix="barca-test-", dir=cache))
        self.write("barca.toml", "")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("BARCA_", "PYTEST_", "RAY_"))}
        self.env |= {"BARCA_ENGINE_DIR": engines, "BARCA_POOL_SIZE": "2", "AWS_EC2_METADATA_DISABLED": "true"}
        self.started = []

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))

    def pipeline(self, text, name="pipeline.py"):
        self.write(name, PRELUDE.format(outside=str(self.outside)) + textwrap.dedent(text))

    def edit(self, old, new, name="pipeline.py"):
        path = self.root / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def cli(self, *args, cwd=None, **env):
        options = {"capture_output": True, "text": True, "timeout": 120}
        return subprocess.run([BARCA, *args], cwd=cwd or self.root, env=self.env | env, **options)

    def json(self, *args, **env):
        done = self.cli(*args, "--json", **env)
        assert done.returncode == 0, done.stderr

        return json.loads(done.stdout)

    def error(self, *args, **env):
        """The error envelope of a command that fails."""
        done = self.cli(*args, "--json", **env)
        envelopes = [json.loads(line) for line in done.stderr.splitlines() if line.startswith('{"error"')]
        assert envelopes and envelopes[-1]["code"] == done.returncode, done.stderr
        return envelopes[-1]

    def value(self, target, *flags, **env):
        return self.json("get", target, "-o", "value", *flags, **env)["final_output"]

    def executed(self, *args, **env):
        return self.json("get", *args, **env)["steps_executed"]

    def status(self, *flags, **env):
        return {node["name"]: node for node in self.json("status", *flags, **env)["nodes"]}

    def states(self, *flags, **env):
        return {name: node["cache"]["state"] for name, node in self.status(*flags, **env).items()}

    def start(self, *args, **env):
        """A command in the background. Its output goes to the file `log<n>` in `outside`."""
        with (self.outside / f"log{len(self.started)}").open("w") as log:
            process = subprocess.Popen(
                [BARCA, *args],
                cwd=self.root,
                env=self.env | env,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.started.append(process)
        return process

    def serve(self, *flags, port=None, **env):
        """`barca serve` on a free port, once it answers. Later commands have its token."""
        self.env.setdefault("BARCA_TOKEN", TOKEN)
        log = self.outside / f"log{len(self.started)}"
        process = self.start("serve", "--port", str(free_port() if port is None else port), *flags, **env)
        until(lambda: "serving on" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return Server(process, log)

    def lines(self, name):
        path = self.outside / name
        return path.read_text().splitlines() if path.exists() else []

    def close(self):
        (self.outside / "go").touch()
        for process in self.started:
            process.kill()
            process.wait()
        shutil.rmtree(self.outside, ignore_errors=True)


class Server:
    """`link` is the one that signs a browser in."""

    def __init__(self, process, log):
        self.process, self.log = process, log
        self.link, self.url, port = re.search(
            r"serving on ((http://\S+:(\d+))/\S*)", log.read_text()
        ).groups()
        self.port = int(port)

    def request(self, method, path, body=None, token=TOKEN, **headers):
        """The status, the headers and the body."""
        if token:
            headers["Authorization"] = f"Bearer {token}"
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            data = body if body is None or isinstance(body, bytes) else json.dumps(body)
            connection.request(method, path, data, headers)
            response = connection.getresponse()
            return response.status, response.headers, response.read()
        finally:
            connection.close()

    def json(self, method, path, body=None, status=200, token=TOKEN):
        found, _, data = self.request(method, path, body, token)
        assert found == status, data
        return json.loads(data)

    def submit(self, command, *targets, **options):
        return self.json("POST", "/runs", {"command": command, "targets": targets} | options, 202)["run_id"]

    def events(self, run_id):
        """All of them, so it waits for the run to end."""
        lines = self.request("GET", f"/runs/{run_id}/events")[2].splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]

    def outcome(self, run_id):
        return self.events(run_id)[-1]["outcome"]

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(60)


def until(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
