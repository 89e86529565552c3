"""The HTTP API and `--server`, against one server."""

import json
import re
import signal
import socket
import stat
from urllib.parse import quote

import pytest
from support.harness import TOKEN, Project, until

PIPELINE = """
@asset()
def raw():
    print("reading")
    return {"n": 1}

@asset(inputs={"raw": raw}, partitions={"k": partitions(["a", "b"])})
def keyed(raw, k): return k * raw["n"]

@asset()
def bad(): raise ValueError("no good")

@task(inputs={"raw": raw})
def ping(raw):
    trace("pings")
    print("pinging")
    return raw["n"]

@task()
def held(): gate()
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory, engines):
    project = Project(tmp_path_factory.mktemp("served"), engines)
    project.pipeline(PIPELINE)
    yield project, project.serve("--max-runs", "1")
    project.close()


@pytest.fixture
def gated(served):
    """A run of `held` is in progress."""
    project, server = served
    for name in ("go", "waiting"):
        (project.outside / name).unlink(missing_ok=True)
    run_id = server.submit("run", "held")
    until((project.outside / "waiting").exists)
    yield run_id
    (project.outside / "go").touch()
    server.events(run_id)


def test_a_run_has_events_logs_an_outcome_and_an_output(served):
    project, server = served
    run_id = server.submit("get", "raw", refresh=["raw"])
    events = [event for event in server.events(run_id) if event["type"] not in ("running", "line")]
    assert [event["type"] for event in events] == ["run_started", "log", "step_finished", "run_finished"]
    assert (events[1]["node_id"], events[1]["line"]) == ("pipeline.py:raw", "reading")
    run = server.json("GET", f"/runs/{run_id}")
    assert (run["status"], run["triggered_by"], run["outcome"]) == ("success", "api", events[-1]["outcome"])
    assert [line["line"] for line in server.json("GET", f"/runs/{run_id}/logs")["logs"]] == ["reading"]
    assert server.json("GET", f"/runs/{run_id}/output") == {"n": 1}
    assert project.json("history", run_id)["run"]["status"] == "success"

    (project.root / run["outcome"]["final_output"]["_barca_artifact"]["path"]).write_text('{"n":2}')
    assert "evicted or changed" in server.json("GET", f"/runs/{run_id}/output", status=404)["error"]
    assert server.outcome(server.submit("get", "raw", values=True))["final_output"] == {"n": 1}


def test_a_stream_goes_on_after_the_last_event_seen(served):
    _, server = served
    run_id = server.submit("run", "ping")
    whole = server.request("GET", f"/runs/{run_id}/events")[2]
    first, rest = whole.split(b"\n\n", 1)
    last_seen = first.splitlines()[0].removeprefix(b"id: ").decode()
    assert server.request("GET", f"/runs/{run_id}/events", **{"Last-Event-ID": last_seen})[2] == rest


def test_a_run_from_a_shell_can_be_followed_too(served):
    project, server = served
    events = server.events(project.json("run", "ping")["run_id"])
    assert (events[-2]["line"], events[-1]["ok"]) == ("pinging", True)


def _plain(text):
    return re.sub(r"\b[0-9a-f]{12}\b|\d+\.\d+(e-\d+)?", "#", text)


@pytest.mark.parametrize(
    "command",
    [
        "run ping --agent",
        "run ping --pretty",
        "get bad",
        "get bad --pretty",
        "get keyed -o value --partition k=b --refresh keyed",
        "get keyed,raw --dry-run --fields id,action",
        "get ping",
        "get nothing",
        "status keyed pipeline.py --pretty",
        "list --limit 2",
        "list --groups",
        "graph keyed",
        "status --state cached,never-run --problems",
        "stats raw",
        "stats pipeline.py:raw",
        "history --all --target keyed --triggered-by manual",
        "history -l 2 --status success",
        "history --status nonsense",
        "logs --pretty",
    ],
)
def test_a_command_prints_the_same_from_the_server(served, command):
    project, server = served
    project.cli("get", "keyed,bad")
    here, there = (project.cli(*command.split(), *flags) for flags in ((), ("--server", server.url)))
    assert there.returncode == here.returncode
    assert (_plain(there.stdout), _plain(there.stderr)) == (_plain(here.stdout), _plain(here.stderr))


def test_a_route_takes_its_commands_flags_as_parameters(served):
    _, server = served
    for targets in "raw,bad", quote('["raw", "bad"]'):
        report = server.json("GET", f"/nodes?targets={targets}&limit=1")
        assert (report["targets"], report["total"], len(report["nodes"])) == (["raw", "bad"], 2, 1)
    whole, narrowed = (server.json("GET", path)["total_steps"] for path in ("/plan", "/plan?partition=k=a"))
    assert narrowed < whole
    parameters = server.json("GET", "/openapi.json")["paths"]["/history"]["get"]["parameters"]
    assert (
        sorted(each["name"] for each in parameters)
        == "all limit notes search since status target triggered_by until".split()
    )


def test_notes_are_in_a_report_only_on_request(served):
    _, server = served
    body = {"command": "get", "dry_run": True}
    assert "notes" not in server.json("POST", "/runs", body)
    assert server.json("POST", "/runs?notes=true", body)["notes"][0].startswith("skipped 2 tasks")


def test_which_server_and_which_environment(served):
    project, server = served
    done = project.cli("get", "--server", "raw", "-o", "value", BARCA_SERVER=server.url + "/")
    assert json.loads(done.stdout) == {"n": 1}
    assert f"[barca] server {server.url} (BARCA_SERVER)" in done.stderr
    assert "no server is configured" in project.error("get", "raw", "--server")["error"]
    assert "--local cannot" in project.error("status", "--server", server.url, "--local")["error"]
    assert "is default, not prod" in project.error("status", "--server", server.url, "--env", "prod")["error"]
    assert "secret" not in str(project.error("status", BARCA_SERVER="http://me:secret@127.0.0.1"))
    assert (
        "token is missing or wrong"
        in project.error("queue", "--server", server.url, BARCA_TOKEN="x")["error"]
    )


def test_a_server_that_is_down_is_named(served):
    project, _ = served
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        error = project.error("history", BARCA_SERVER=url)
        assert (error["code"], url in error["error"], "--local" in error["remediation"]) == (3, True, True)
        assert project.json("history", "--local", BARCA_SERVER=url)["total"] >= 0


def test_every_route_but_two_needs_the_token(served):
    _, server = served
    paths = server.json("GET", "/openapi.json")["paths"]
    assert {"/runs", "/runs/{run_id}/events", "/queue", "/health"} <= set(paths)
    routes = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    for method, path in [*routes, ("GET", "/openapi.json"), ("GET", "/none")]:
        for token in (None, "wrong", TOKEN + "x"):
            status, headers, _ = server.request(method, re.sub("{.*?}", "x", path), token=token)
            assert status == (200 if path in ("/health", "/metrics") else 401), path
            assert "Set-Cookie" not in headers and "Access-Control-Allow-Origin" not in headers


def test_a_chosen_token_stays_out_of_the_log_and_of_health(served):
    project, server = served
    assert TOKEN not in server.log.read_text()
    key = server.link.partition("#token=")[2]
    assert server.json("GET", "/queue", token=key)["max_runs"] == 1
    assert server.request("GET", "/queue", token=key, **{"X-Forwarded-For": "192.0.2.1"})[0] == 401
    assert str(project.root) not in str(health := server.json("GET", "/health", token=None))
    assert "env" not in health and server.json("GET", "/health")["env"] == "default"


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "/runs", b"{", 400),
        ("POST", "/runs", b"\xff\xfe", 400),
        ("POST", "/runs", b"[" * 100_000, 400),
        ("POST", "/runs", b'{"command": "get", "targets": ["\\ud800"]}', 400),
        ("POST", "/runs", b" " * (2 << 20), 413),
        ("POST", "/runs", {"command": "get", "target": "raw"}, 400),
        ("POST", "/runs", {"command": "status"}, 400),
        ("POST", "/runs", {"command": "run"}, 400),
        ("POST", "/runs", {"command": "get", "targets": ["ping"]}, 400),
        ("POST", "/runs", {"command": "get", "targets": ["nothing"]}, 404),
        ("POST", "/runs", {"command": "get", "files": ["../outside"]}, 400),
        ("POST", "/runs", {"command": "get", "files": ["a\0.py"]}, 400),
        ("POST", "/runs", {"command": "get", "partition": "colour=red"}, 400),
        ("POST", "/runs", {"command": "run", "targets": ["ping"], "tick": "ping"}, 400),
        ("GET", "/history?limit=-1", None, 400),
        ("GET", "/history/nothing", None, 404),
        ("GET", "/logs?after=-1", None, 400),
        ("GET", "/nodes?problems=perhaps", None, 400),
        ("GET", "/nodes?sample=10001", None, 400),
        ("GET", "/nodes?targets=[%22raw%22,1]", None, 400),
        ("GET", "/list?files=../outside", None, 400),
        ("GET", "/plan?partition={", None, 400),
        ("GET", "/ledger/history?table=secrets", None, 400),
        ("GET", "/ledger/view", None, 400),
        ("GET", "/runs?limit=many", None, 400),
        ("GET", "/runs?status=fine", None, 400),
        ("GET", "/runs/nothing", None, 404),
        ("GET", "/runs/nothing/events", None, 404),
        ("DELETE", "/runs/nothing", None, 404),
        ("GET", "/nowhere", None, 404),
        ("PUT", "/runs", None, 405),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_the_envelope(served, method, path, body, status):
    error = served[1].json(method, path, body, status)
    assert (set(error), error["kind"]) == ({"error", "code", "kind", "remediation"}, "usage")


def test_runs_wait_in_order_and_can_be_cancelled(served, gated):
    project, server = served
    first, second = server.submit("run", "ping"), server.submit("run", "ping")
    queue = project.json("queue", "--server", server.url)
    assert [run["run_id"] for run in queue["running"]] == [gated]
    assert [(run["run_id"], run["position"]) for run in queue["queued"]] == [(first, 1), (second, 2)]
    listed = server.json("GET", "/runs?limit=3")["runs"]
    assert [run["status"] for run in listed] == ["pending", "pending", "running"]
    assert project.json("history", first, "--server", server.url)["run"]["status"] == "pending"

    pings = len(project.lines("pings"))
    for run_id in (first, gated):
        server.json("DELETE", f"/runs/{run_id}")
        assert server.outcome(run_id)["status"] == "cancelled"
        assert project.json("history", run_id)["run"]["status"] == "cancelled"
    assert server.outcome(second)["status"] == "success"
    assert len(project.lines("pings")) == pings + 1
    assert "already ended" in server.json("DELETE", f"/runs/{second}", status=409)["error"]


def test_ctrl_c_cancels_the_run_on_the_server(served, gated):
    project, server = served
    client = project.start("run", "ping", "--server", server.url)
    until(lambda: server.json("GET", "/queue")["queued"])
    run_id = server.json("GET", "/queue")["queued"][0]["run_id"]
    client.send_signal(signal.SIGINT)
    assert client.wait(30) == 130
    assert server.json("GET", f"/runs/{run_id}")["status"] == "cancelled"


def test_a_served_environment_takes_no_second_server_and_no_reset(served):
    project, _ = served
    for command in (("serve", "--port", "0"), ("state", "reset", "--yes")):
        done = project.cli(*command)
        assert (done.returncode, "`barca serve` is running" in done.stderr) == (3, True)


def test_a_read_only_server_shows_the_queue_and_changes_nothing(served, gated):
    project, _ = served
    reader = project.serve("--read-only")
    assert [run["run_id"] for run in reader.json("GET", "/queue")["running"]] == [gated]
    assert reader.json("POST", "/runs", {"command": "get", "dry_run": True})["dry_run"]
    for method, path in (("POST", "/runs"), ("POST", "/queue/pause"), ("DELETE", f"/runs/{gated}")):
        reader.json(method, path, {"command": "get"}, 403)
    assert reader.stop() == 0


def test_with_no_token_one_is_made_and_found(project):
    project.pipeline('@task()\ndef peek(): return os.getenv("BARCA_" + "TOKEN")')
    project.env["BARCA_TOKEN"] = ""
    server = project.serve()
    file = project.root / ".barca/token"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert server.link == f"{server.url}/#token={file.read_text().strip()}"
    assert project.json("run", "peek", "--server", server.url)["final_output"] is None
    assert server.request("GET", "/queue", token=None, Authorization="Bearer ")[0] == 401


def test_ctrl_c_ends_the_wait_for_a_server_that_is_silent(project):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        client = project.start("get", "--server", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with silent.accept()[0]:
            client.send_signal(signal.SIGINT)
            assert client.wait(60) == 130
