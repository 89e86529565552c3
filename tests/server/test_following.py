"""`get --server` and `run --server` start one run and follow it to its end, whatever is lost on the way."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support.harness import TOKEN, Project, alive, until

PIPELINE = """
@task()
def ping(): trace("pings")

@task()
def held():
    trace("held")
    print("before the gate", flush=True)
    gate()
    print("after the gate")
    return 7
"""


@pytest.fixture(scope="module")
def one_server(tmp_path_factory, engines):
    project = Project(tmp_path_factory.mktemp("followed"), engines)
    project.pipeline(PIPELINE)
    yield project, project.serve()
    project.close()


@pytest.fixture
def served(one_server):
    for name in ("go", "waiting", "pings", "held"):
        (one_server[0].outside / name).unlink(missing_ok=True)
    return one_server


def engine_pid(project):
    (engine,) = project.json("engine", "status")["engines"]
    return engine["pid"]


def test_a_request_that_is_repeated_with_its_key_is_one_run(served):
    project, server = served

    def post(key, body=b'{"command": "run", "targets": ["ping"]}'):
        return json.loads(server.request("POST", "/runs", body, **{"Idempotency-Key": key})[2])

    server.json("POST", "/queue/pause")
    with ThreadPoolExecutor() as pool:
        first, *repeats = pool.map(post, "aaaa")
    assert (first["status"], first["position"]) == ("pending", 1)
    others = [post("b"), post("a", b'{"command": "run", "targets": ["ping"], "values": true}')]
    assert [other["position"] for other in others] == [2, 3]
    assert [*repeats, post("a")] == [first] * 4
    server.json("POST", "/queue/resume")
    until(lambda: not server.json("GET", "/queue")["running"])
    assert post("a") == first | {"status": "success", "position": None}
    assert len(project.lines("pings")) == 3


@contextmanager
def losing_a_reply(server):
    """The URL of a proxy, and the id of the run whose acceptance it lost."""
    lost = []

    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, _, reply = server.request(self.command, self.path, body, **self.headers)
            if self.command == "POST" and not lost:
                lost.append(json.loads(reply)["run_id"])
            else:
                self.wfile.write(b"HTTP/1.0 %d \r\n\r\n%s" % (status, reply))

        do_GET = do_POST = forward

    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}", lost
        proxy.shutdown()


def test_a_lost_reply_leaves_no_run_behind(served):
    project, server = served
    with losing_a_reply(server) as (url, lost):
        report = project.json("run", "ping", "--server", url)
    assert ([report["run_id"]], project.lines("pings")) == (lost, ["x"])


def test_a_server_that_is_down_is_an_error_at_once(project):
    done = project.cli("get", "--server", "http://127.0.0.1:1", BARCA_SERVER_RECONNECT="600")
    assert (done.returncode, "may have accepted" in done.stderr) == (3, False)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_client_follows_the_same_run_after_its_engine_was_lost(served, lone_project, how):
    project, server = served
    lone_project.pipeline(PIPELINE)
    lone_project.json("run", "ping")
    client = lone_project.start("run", "held", "-o", "value", "--server", server.url, BARCA_TOKEN=TOKEN)
    until(lambda: lone_project.lines("log0"))
    pid = engine_pid(lone_project)
    os.kill(pid, how)
    until(lambda: not alive(pid))
    (project.outside / "go").touch()
    assert client.wait(30) == 0
    shown = [line.rpartition("] ")[2] for line in lone_project.lines("log0") if "steps |" not in line]
    assert "shown again from its start" in shown[1]
    assert shown[:1] + shown[2:] == ["before the gate", "before the gate", "after the gate", "7"]
    assert project.lines("held") == ["x"]


def test_a_client_outlasts_a_restart_that_takes_the_engine_too(lone_project):
    project = lone_project
    project.pipeline(PIPELINE)
    server = project.serve("--drain-timeout", "0")
    client = project.start("run", "held", "-o", "value", "--server", server.url)
    until((project.outside / "waiting").exists)
    assert server.stop() == 0
    project.cli("engine", "stop")
    (project.outside / "go").touch()
    project.serve(port=server.port)
    assert (client.wait(30), project.lines("log1")[-1]) == (0, "7")
    assert len(project.json("history")["runs"]) == 1
