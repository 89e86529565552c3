"""Runs as traces, as Datadog's own test agent receives them."""

import json
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.harness import until
from support.object_store import DIRECT
from support.ports import free_port, listening

from barca.errors import UsageError
from barca.settings.telemetry import Datadog, load_telemetry
from barca.telemetry import datadog as intake
from barca.telemetry.datadog import KEYS_PER_NODE

ON = {"BARCA_TELEMETRY": "datadog"}
SALES = """
@asset()
def orders():
    time.sleep(0.05)
    return [1, 2]

@asset(inputs={"orders": orders})
def total(orders): return sum(orders)

@task(inputs={"total": total})
def publish(total): return "the value stays here"

sales = group("Sales", members=[orders], output=orders)
finance = group("Finance", members=[sales, total], output=total)
"""


class Agent:
    def __init__(self, port, socket_path):
        self.url, self.socket_url = f"http://127.0.0.1:{port}", f"unix://{socket_path}"

    def ask(self, path):
        with DIRECT.open(self.url + path) as response:
            return json.load(response)

    def trace(self, run_id):
        """The run's spans by name and node."""

        def spans():
            traces = self.ask("/test/traces")
            return [span for trace in traces for span in trace if span["meta"]["barca.run_id"] == run_id]

        until(spans)
        return {(s["name"], s["meta"].get("barca.node_id", "").partition(":")[2]): s for s in spans()}


@pytest.fixture(scope="module")
def agent():
    port = free_port()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        process = subprocess.Popen(
            [
                Path(sys.executable).with_name("ddapm-test-agent"),
                *("--host=127.0.0.1", f"--port={port}", f"--trace-uds-socket={folder}/apm"),
                *(f"--otlp-http-port={free_port()}", f"--otlp-grpc-port={free_port()}"),
            ],
            # No other variable: with a developer's DD_API_KEY it would call Datadog.
            env={"ENABLED_CHECKS": "trace_count_header,meta_tracer_version_header,trace_content_length"},
            cwd=folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            until(lambda: listening(port))
            yield Agent(port, f"{folder}/apm")
        finally:
            process.kill()
            process.wait()


@pytest.fixture
def traced(project, agent):
    project.env = {name: value for name, value in project.env.items() if not name.startswith("DD_")}
    project.env |= ON | {"DD_TRACE_AGENT_URL": agent.url}
    return project


def last_run(project):
    return project.json("history")["runs"][0]["run_id"]


def test_a_run_is_one_trace_with_a_span_per_node(traced, agent):
    """orders -> total -> publish"""
    traced.pipeline(SALES)
    given = {"DD_SERVICE": "sales", "DD_ENV": "prod", "DD_VERSION": "7", "DD_TAGS": "team:data,tier:a b"}
    spans = agent.trace(traced.json("run", "publish", **given)["run_id"])
    run, orders = spans["barca.run", ""], spans["barca.step", "orders"]
    assert len(spans) == 4
    assert (run["resource"], run["error"], run["meta"]["barca.status"]) == ("run publish", 0, "success")
    assert (run["metrics"]["barca.steps.executed"], run["metrics"]["_sampling_priority_v1"]) == (3, 2)
    for span in spans.values():
        assert (span["service"], span["trace_id"]) == ("sales", run["trace_id"])
        assert [span["meta"][tag] for tag in ("env", "version", "team", "tier")] == [
            "prod",
            "7",
            "data",
            "a b",
        ]
        assert span is run or span["parent_id"] == run["span_id"]
    assert (orders["resource"], orders["meta"]["barca.outcome"]) == ("orders", "ran")
    assert orders["meta"]["barca.group"] == "Finance/Sales"
    assert run["duration"] >= orders["duration"] >= 50_000_000
    assert spans["barca.step", "total"]["meta"]["barca.upstream"] == "pipeline.py:orders"
    assert "the value stays here" not in json.dumps(list(spans.values()))

    # The same runner may answer this one, and must not remember the last one's variables.
    spans = agent.trace(traced.json("get", "total", DD_TRACE_AGENT_URL=agent.socket_url)["run_id"])
    assert {span["service"] for span in spans.values()} == {"barca"}
    assert [spans["barca.step", n]["meta"]["barca.outcome"] for n in ("orders", "total")] == ["cached"] * 2
    assert {request["url"].rpartition("/v")[2] for request in agent.ask("/test/session/requests")} == {
        "0.4/traces"
    }


def test_a_failed_key_has_a_span_however_many_keys_ran(traced, agent):
    traced.pipeline("""
        @asset(partitions={"n": partitions([str(n) for n in range(1100)])})
        def part(n):
            if n == "1099":
                raise ValueError("no answer from postgres://me:" + "hunter" + "2@db/sales")
            return n

        @asset(inputs={"parts": collect(part)})
        def whole(parts): return len(parts)
    """)
    assert traced.error("get", "whole")["kind"] == "step_failed"
    spans = agent.trace(last_run(traced))
    run, node = spans["barca.run", ""], spans["barca.step", "part"]
    key = spans["barca.partition", "part[n=1099]"]
    assert run["meta"]["error.message"] == "part[n=1099]: no answer from postgres://<redacted>@db/sales"
    assert (run["error"], node["error"], key["error"]) == (1, 1, 1)
    counts = [
        node["metrics"][f"barca.partitions.{each}"] for each in ("total", "executed", "cached", "failed")
    ]
    assert counts == [1100, 1100, 0, 1]
    assert (key["resource"], key["parent_id"]) == ("part", node["span_id"])
    assert key["meta"]["error.type"] == "ValueError" and "in part" in key["meta"]["error.stack"]
    assert len(spans) == 3 + KEYS_PER_NODE
    assert spans["barca.step", "whole"]["meta"]["barca.outcome"] == "skipped"
    assert "hunter2" not in json.dumps(list(spans.values()))


def test_a_check_that_only_warns_is_an_error_of_its_span_alone(traced, agent):
    traced.pipeline(SALES + "@check(orders, blocking=False)\ndef many(orders): assert len(orders) > 2")
    spans = agent.trace(traced.json("get", "total")["run_id"])
    assert (spans["barca.run", ""]["error"], spans["barca.step", "many"]["error"]) == (0, 1)


def test_a_run_of_the_python_api_is_sent(traced, agent):
    traced.pipeline(SALES)
    script = "import barca; barca.get('total')"
    subprocess.run([sys.executable, "-c", script], cwd=traced.root, env=traced.env, check=True)
    assert agent.trace(last_run(traced))["barca.run", ""]["resource"] == "get total"


def test_the_servers_log_names_the_trace_of_its_run(traced, agent):
    traced.pipeline(SALES)
    server = traced.serve(BARCA_LOG="json")
    run = agent.trace(server.submit("get", "total"))["barca.run", ""]
    assert run["meta"]["barca.trigger"] == "api"
    until(lambda: f'"dd.trace_id":"{run["trace_id"]}"' in server.log.read_text())


def test_a_cancelled_run_is_sent(traced, agent):
    traced.pipeline("@asset()\ndef slow(): gate()")
    process = traced.start("get", "slow")
    until((traced.outside / "waiting").exists)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    run = agent.trace(last_run(traced))["barca.run", ""]
    assert (run["meta"]["barca.status"], run["meta"]["error.type"]) == ("cancelled", "Cancelled")


def test_an_agent_that_is_down_or_silent_costs_only_a_warning(traced):
    traced.pipeline(SALES)
    with socket.socket() as down, socket.create_server(("127.0.0.1", 0)) as silent:
        down.bind(("127.0.0.1", 0))
        for server in (down, silent):
            place = f"127.0.0.1:{server.getsockname()[1]}"
            done = traced.cli("get", "total", "-o", "value", DD_TRACE_AGENT_URL=f"http://{place}")
            assert (done.returncode, done.stdout) == (0, "3\n")
            assert "did not receive run" in done.stderr and f"the Datadog Agent at {place}" in done.stderr


def test_a_name_that_takes_long_to_look_up_does_not_hold_the_run(monkeypatch):
    here, there = socket.socketpair()

    def look_up(*_):
        there.recv(1)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    with here:
        assert intake.post(("localhost", 1), []).endswith("did not answer within 0.5s")


@pytest.mark.parametrize(
    ("given", "agent"),
    [
        ({}, ("localhost", 8126)),
        ({"DD_AGENT_HOST": "fd00::1", "DD_TRACE_AGENT_PORT": "9"}, ("fd00::1", 9)),
        ({"DD_TRACE_AGENT_URL": "http://[::1]:9/", "DD_AGENT_HOST": "other"}, ("::1", 9)),
        ({"DD_TRACE_AGENT_URL": "unix:///run/apm.socket"}, "/run/apm.socket"),
        ({"DD_TRACE_AGENT_URL": "", "DD_AGENT_HOST": "datadog.monitoring"}, ("datadog.monitoring", 8126)),
    ],
)
def test_the_agent_is_found_as_datadogs_libraries_find_it(given, agent):
    assert load_telemetry(ON | given) == Datadog(agent, "barca", {})


def test_switched_off_nothing_is_checked():
    assert load_telemetry({"DD_AGENT_HOST": "no host"}) is None
    assert load_telemetry(ON | {"DD_AGENT_HOST": "no host", "DD_TRACE_ENABLED": "false"}) is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("BARCA_TELEMETRY", "datadgo"),
        ("DD_TRACE_AGENT_URL", "agent:8126"),
        ("DD_TRACE_AGENT_URL", "http://me:hunter2@agent:8126"),
        ("DD_TRACE_AGENT_URL", "http://agent:99999"),
        ("DD_AGENT_HOST", "agent:8126"),
        ("DD_AGENT_HOST", "a..b"),
        ("DD_TRACE_AGENT_PORT", "eighty"),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(UsageError, match=name) as raised:
        load_telemetry(ON | {name: value})
    assert "hunter2" not in str(raised.value)
