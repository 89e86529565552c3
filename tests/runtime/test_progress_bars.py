"""A line that a step redraws is shown while the step runs, and only its last state is stored."""

import os
import pty
import subprocess
import sys

import pytest
from support.harness import BARCA, until

from barca.commands.events import EventEmitter

TRAIN = """
    import sys

    @task
    def train():
        for epoch in range(4):
            sys.stderr.write(f"\\r\\x1b[32mepoch {epoch}\\x1b[0m {os.environ['HUB_TOKEN']}")
        gate()
        print("\\rfinished", file=sys.stderr)
"""
LINE = "train] epoch 3 <redacted>"


def training(project):
    project.env["HUB_TOKEN"] = "hub-93f1a7"
    project.pipeline(TRAIN)
    return project


def finish(project, process):
    (project.outside / "go").touch()
    assert process.wait(60) == 0
    assert [each["line"] for each in project.json("logs")] == ["finished"]


@pytest.mark.parametrize("where", ["project", "cluster_project"])
def test_a_plain_log_shows_the_line(request, where):
    project = training(request.getfixturevalue(where))
    process = project.start("run", "train")
    until(lambda: LINE in (project.outside / "log0").read_text(), 90)
    finish(project, process)


def test_a_server_and_its_client_show_the_line(project):
    server = training(project).serve()
    process = project.start("run", "train", "--server", server.url)
    until(lambda: LINE in (project.outside / "log1").read_text() and LINE in server.log.read_text())
    finish(project, process)


def test_the_python_api_shows_the_line(project):
    command = [sys.executable, "-c", "import barca; barca.run('train')"]
    with (log := training(project).outside / "log").open("w") as file:
        process = subprocess.Popen(command, cwd=project.root, env=project.env, stderr=file)
    until(lambda: LINE in log.read_text())
    finish(project, process)


def test_a_terminal_redraws_the_line_above_the_runs_bar(project):
    ours, theirs = pty.openpty()
    environ = training(project).env | {"TERM": "xterm"}
    process = subprocess.Popen([BARCA, "run", "train"], cwd=project.root, env=environ, stderr=theirs)
    shown = b""
    while f"\r\x1b[K\x1b[A\r\x1b[K[{LINE}\r\n[....".encode() not in shown:
        shown += os.read(ours, 4096)
    finish(project, process)
    os.close(ours)
    os.close(theirs)
    assert b"pipeline.py:train] epoch" not in shown


def test_a_log_gets_a_changed_line_at_most_every_ten_seconds(monkeypatch):
    events = []
    emitter = EventEmitter(events.append, lambda: None)
    for second in range(60):
        monkeypatch.setattr("barca.commands.events.time.monotonic", lambda second=second: second)
        emitter.redrawn({"train": str(min(second, 25)), f"quick{second}": "0%"})
    assert [event["line"] for event in events] == ["1", "11", "21", "25"]
