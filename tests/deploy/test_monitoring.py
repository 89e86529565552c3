"""`/metrics` and the alert rules, with a real Prometheus, and the server's log as JSON."""

import json
import re
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from prometheus_client.parser import text_string_to_metric_families
from support.harness import until
from support.object_store import DIRECT
from support.ports import free_port

RULES = Path(__file__).parents[2] / "deploy/prometheus"
FIRING = 'ALERTS{alertstate="firing"}'
SALES = """
@asset(partitions={"customer": partitions(["secret-a", "secret-b", "secret-c"])})
def orders(customer):
    if customer == "secret-c" and (OUT / "broken").exists():
        raise ValueError("secret error")
    return "secret value"

@asset(inputs={"orders": collect(orders)})
def total(orders): return len(orders)

@check(total, blocking=False)
def many(total): assert total > 3, "secret count"

@task()
def slow(): gate()
"""


class Scrape:
    def __init__(self, server):
        status, _, body = server.request("GET", "/metrics", token=None)
        assert status == 200
        self.text = body.decode()
        self.samples = [s for family in text_string_to_metric_families(self.text) for s in family.samples]

    def __call__(self, name, node=None, **labels):
        """None if there is no such series."""
        labels |= {"node": f"pipeline.py:{node}"} if node else {}
        return next((s.value for s in self.samples if (s.name, s.labels) == (f"barca_{name}", labels)), None)


def first_scrape(server):
    """On a busy machine the ledger may answer too late for the very first."""
    until(lambda: Scrape(server)("project_readable"))
    return Scrape(server)


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@contextmanager
def prometheus(folder, target):
    """Yields a function from a query to its series."""
    port, config = free_port(), folder / "prometheus.json"
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES / "alerts.yaml")],
        "scrape_configs": [{"job_name": "barca", "static_configs": [{"targets": [f"127.0.0.1:{target}"]}]}],
    }
    config.write_text(json.dumps(settings))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data"]
    process = subprocess.Popen(
        ["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"], stderr=subprocess.DEVNULL
    )

    def query(text):
        with (
            suppress(OSError),
            DIRECT.open(f"http://127.0.0.1:{port}/api/v1/query?query={quote(text)}") as reply,
        ):
            return [series["metric"] for series in json.load(reply)["data"]["result"]]

    try:
        yield query
    finally:
        process.kill()
        process.wait()


def test_the_metrics_follow_the_runs_and_outlast_a_restart(project, s3):
    """orders (three keys) -> total"""
    project.pipeline(SALES)
    project.env |= s3
    server = project.serve("--max-runs", "1", "--capacity", "2")
    before = first_scrape(server)
    assert before("runs_total", status="failed") == before("steps_total", "orders", status="failed") == 0
    assert before("check_failures_total", "many") == 0
    assert before("last_success_timestamp_seconds", "total") is None

    (project.outside / "broken").touch()
    assert server.outcome(server.submit("get", "total"))["status"] == "failed"
    (project.outside / "broken").unlink()
    began = time.time()
    for _ in range(2):
        assert server.outcome(server.submit("get", "total"))["status"] == "success"
    ended = time.time()
    now = Scrape(server)
    assert (now("runs_total", status="success"), now("runs_total", status="failed")) == (2, 1)
    assert [now("steps_total", "orders", status=status) for status in ("success", "failed")] == [3, 1]
    assert (now("cache_hits_total", "orders"), now("cache_hits_total", "total")) == (2 + 3, 1)
    assert (now("step_duration_seconds_count", "orders"), now("run_duration_seconds_count")) == (3, 3)
    assert now("transfers_total", direction="upload") == 4
    assert now("transfer_bytes_total", direction="upload") == 3 * len('"secret value"') + len("3")
    assert began < now("last_success_timestamp_seconds", "total") < ended
    assert now("check_failures_total", "many") == 2
    assert "secret" not in now.text

    runs = [server.submit("run", "slow") for _ in range(3)]
    until(lambda: Scrape(server)("steps_in_progress") == 1)
    now = Scrape(server)
    assert (now("runs_in_progress"), now("max_runs"), now("queue_depth")) == (1, 1, 2)
    assert (now("capacity"), now("capacity_in_use"), now("capacity_waiting_runs")) == (2, 1, 0)
    promtool("check", "metrics", text=now.text)
    named = re.findall(r"\bbarca_\w+", (RULES / "alerts.yaml").read_text())
    assert [name for name in named if f"# TYPE {name} " not in now.text] == []
    (project.outside / "go").touch()
    server.outcome(runs[-1])

    (project.outside / "broken").touch()
    server.outcome(server.submit("get", "orders", refresh=["orders"], partition={"customer": ["secret-c"]}))
    server.stop()
    project.write("other.py", "from barca import asset\n@asset(\n")
    server = project.serve()
    now = first_scrape(server)
    assert (now("runs_total", status="success"), now("load_errors"), now("pending_uploads")) == (0, 1, 0)
    assert all(began < now("last_success_timestamp_seconds", node) < ended for node in ("orders", "total"))
    until(lambda: Scrape(server)("cache_bytes"))


def test_the_rules_pass_their_own_tests():
    promtool("check", "rules", RULES / "alerts.yaml")
    promtool("test", "rules", RULES / "alerts_test.yaml")


def test_prometheus_alerts_on_a_schedule_that_fails(project, tmp_path):
    project.pipeline("""
        @task(freshness=Schedule("* * * * * *", max_failures=1))
        def poll(): assert not (OUT / "broken").exists()
    """)
    server = project.serve()
    with prometheus(tmp_path, server.port) as query:
        until(lambda: query("barca_runs_total"))
        assert query(FIRING) == []
        (project.outside / "broken").touch()
        until(lambda: len(query(FIRING)) == 2)
        assert {(alert["alertname"], alert.get("node") or alert["status"]) for alert in query(FIRING)} == {
            ("BarcaRunFailed", "failed"),
            ("BarcaScheduleStopped", "pipeline.py:poll"),
        }
    now = Scrape(server)
    assert (now("schedule_failures", "poll"), now("schedule_paused", "poll")) == (1, 0)
    assert now("schedule_lag_seconds", "poll") >= 0


def test_a_node_that_is_gone_leaves_no_series(project):
    project.pipeline("@asset()\ndef before(): return 1")
    server = project.serve()
    server.outcome(server.submit("get", "before"))
    project.edit("before", "after")
    now = first_scrape(server)
    assert now("steps_total", "after", status="success") == 0 and "pipeline.py:before" not in now.text


def test_a_project_that_cannot_be_read_is_a_number_and_no_text(project):
    project.pipeline(SALES)
    server = project.serve()
    project.write("barca.toml", "secret = 1")
    now = Scrape(server)
    assert (now("project_readable"), now("queue_depth")) == (0, 0) and "secret" not in now.text
    until(lambda: "the metrics cannot read the project" in server.log.read_text())


def test_the_log_as_json_names_the_run_and_the_step(project):
    project.pipeline("""
        @task()
        def noisy():
            print('a "quoted" line')
            raise ValueError("two\\nlines")
    """)
    assert project.error("serve", "--port", "0", BARCA_LOG="yaml")["kind"] == "usage"
    server = project.serve(BARCA_LOG="json")
    server.outcome(run_id := server.submit("run", "noisy"))
    server.stop()
    lines = [json.loads(line) for line in server.log.read_text().splitlines()]
    of_step = [(line["level"], line["msg"]) for line in lines if line.get("node") == "pipeline.py:noisy"]
    assert of_step[0] == ("info", 'a "quoted" line')
    assert of_step[-1][0] == "error" and of_step[-1][1].endswith("ValueError: two\nlines")
    assert {line["run_id"] for line in lines if "node" in line} == {run_id}
