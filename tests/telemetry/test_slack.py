"""Posts to a webhook on loopback."""

import json
import os
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.harness import until

from barca.store.ledger.runs import Run
from barca.telemetry import slack

SECRET = "a1B2c3D4e5F6g7H8i9J0k1L2"
DAY = 86400


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.answers.wait()
        if self.server.status == 200:
            self.server.posts.append(json.loads(body))
        self.send_response(self.server.status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def receiving(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
        server.posts, server.status, server.answers = [], 200, threading.Event()
        server.url = f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}/services/T0/B0/{SECRET}"
        server.answers.set()
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.answers.set()
        server.shutdown()


@pytest.fixture
def webhook():
    with receiving() as server:
        yield server


@pytest.fixture
def nightly(project, webhook):
    project.env |= {"BARCA_SLACK_WEBHOOK_URL": webhook.url, "BARCA_UI_URL": "https://barca.example/barca/"}
    project.pipeline("""
        @task(retries=2)
        def nightly():
            if not (OUT / "fixed").exists():
                raise ValueError(f"<!channel> & {os.environ['BARCA_SLACK_WEBHOOK_URL']} {'x' * 999}\\nmore")
    """)
    return project


def titles(webhook):
    return [post["text"].partition("pipeline.py:nightly ")[2] for post in webhook.posts]


def test_a_job_is_reported_when_it_starts_failing_a_day_later_and_when_it_recovers(nightly, webhook):
    run_id = json.loads(nightly.cli("run", "nightly", "--json").stdout)["run_id"]
    nightly.cli("run", "pipeline.py:nightly")
    assert titles(webhook) == ["is failing"]
    _, details, link = (block["text"]["text"] for block in webhook.posts[0]["blocks"])
    step, error, place, command = details.split("\n")
    assert step.startswith("Step pipeline.py:nightly failed after 2 attempts")
    assert error.startswith("ValueError: &lt;!channel&gt; &amp; &lt;redacted&gt; x")
    assert len(error) < 330 and place.startswith("env default") and command == f"barca history {run_id}"
    assert link == f"<https://barca.example/barca/#/runs?run={run_id}|run {run_id}>"
    (marker,) = (nightly.root / ".barca/slack").iterdir()
    os.utime(marker, (0, marker.stat().st_mtime - DAY))
    nightly.cli("run", "nightly")
    (nightly.outside / "fixed").touch()
    server = nightly.serve()
    for _ in range(2):
        assert server.outcome(server.submit("run", "nightly"))["status"] == "success"
    assert titles(webhook) == ["is failing", "is still failing", "recovered"]
    assert "(3 runs)" in json.dumps(webhook.posts[-1]) and SECRET not in json.dumps(webhook.posts)


def test_a_post_that_is_not_delivered_is_a_warning_and_is_made_after_the_next_run(nightly, webhook):
    webhook.status = 429
    done = nightly.cli("run", "nightly")
    assert done.returncode == 1 and "HTTP 429 (rate limited)" in done.stderr and SECRET not in done.stderr
    done = nightly.cli("run", "nightly", BARCA_SLACK_WEBHOOK_URL=f"hooks/{SECRET}")
    assert "not an https:// URL" in done.stderr and SECRET not in done.stderr
    webhook.status = 200
    assert "`changes` applies" in nightly.cli("run", "nightly", BARCA_SLACK_NOTIFY="often").stderr
    (nightly.outside / "fixed").touch()
    webhook.status = 302
    done = nightly.cli("run", "nightly")
    assert done.returncode == 0 and "HTTP 302" in done.stderr
    webhook.status = 200
    nightly.json("run", "nightly")
    assert titles(webhook) == ["is failing", "recovered"]


def test_a_run_of_other_keys_is_no_recovery_until_the_failed_keys_succeed(nightly, webhook):
    nightly.pipeline("""
        @asset(partitions={"k": partitions(["good", "bad"])})
        def nightly(k): assert k == "good" or (OUT / "fixed").exists()
    """)
    nightly.cli("get", "nightly")
    nightly.json("get", "nightly", "--partition", "k=good")
    nightly.cli("get", "nightly")
    assert titles(webhook) == ["is failing"]
    (nightly.outside / "fixed").touch()
    nightly.json("get", "nightly", "--partition", "k=bad")
    assert titles(webhook) == ["is failing", "recovered"]


def test_a_poll_by_hand_or_a_tick_without_the_failed_file_is_no_recovery(nightly, webhook):
    nightly.pipeline('@sensor(freshness=Schedule("* * * * * *", max_failures=1))\ndef nightly(): return 1')
    load = 'from pipeline import nightly\n@task(inputs={"value": nightly})\ndef load(value): '
    nightly.pipeline(load + "1 / 0", "load.py")
    server = nightly.serve()
    until(lambda: server.json("GET", "/schedule")[0]["failing"])
    nightly.json("get", "nightly")
    nightly.pipeline(load + "(", "load.py")
    until(lambda: server.json("GET", "/schedule")[0]["last_status"] == "success")
    assert titles(webhook) == ["is failing"]
    nightly.pipeline(load + "pass", "load.py")
    until(lambda: titles(webhook) == ["is failing", "recovered"])


def test_a_queued_run_that_cannot_start_is_a_failure_of_the_job_that_later_recovers(nightly, webhook):
    (nightly.outside / "fixed").touch()
    server = nightly.serve()
    nightly.json("queue", "pause", "--server", server.url)
    run_id = server.submit("run", "nightly")
    nightly.edit("def nightly():", "def nightly(:")
    nightly.json("queue", "resume", "--server", server.url)
    assert server.outcome(run_id)["status"] == "error"
    nightly.edit("def nightly(:", "def nightly():")
    assert server.outcome(server.submit("run", "nightly"))["status"] == "success"
    assert titles(webhook) == ["is failing", "recovered"]


def test_a_run_that_a_stopping_server_queued_again_is_no_failure_to_recover_from(nightly, webhook):
    nightly.pipeline("@task\ndef nightly(): gate()")
    server = nightly.serve("--drain-timeout", "0")
    server.submit("run", "nightly")
    until((nightly.outside / "waiting").exists)
    assert server.stop() == 0
    (nightly.outside / "go").touch()
    nightly.json("run", "nightly")
    assert [run["status"] for run in nightly.json("history")["runs"]] == ["success", "interrupted"]
    assert webhook.posts == []


def test_hooks_are_called_even_if_a_post_cannot_be_noted_on_disk(nightly, webhook):
    nightly.pipeline("@on_failure\ndef page(run): trace('paged')", "alerts.py")
    nightly.write(".barca/slack", "not a folder")
    done = nightly.cli("run", "nightly")
    assert done.returncode == 1 and "while sending the alerts" in done.stderr
    assert (titles(webhook), nightly.lines("paged")) == (["is failing"], ["x"])


@pytest.mark.parametrize(
    "status, steps, was_failing, posted_at, news",
    [
        ("failed", 1, False, None, ["is failing"] * 3),
        ("error", 0, True, 1, [None, "is still failing", "is still failing"]),
        ("success", 0, True, None, ["recovered"] * 3),
        ("interrupted", 1, True, 1, [None] * 3),
        ("success", 1, False, None, [None, None, "succeeded"]),
        ("success", 0, False, None, [None] * 3),
    ],
)
def test_what_each_mode_posts(status, steps, was_failing, posted_at, news):
    run = Run(run_id="", command="get", target=None, job="all", files=[], started=0)
    run.status, run.steps_executed = status, steps
    modes = ("changes", "failures", "all")
    assert [slack.news_of(run, was_failing, posted_at, mode, DAY) for mode in modes] == news


def test_a_silent_webhook_is_not_waited_for(webhook, monkeypatch):
    monkeypatch.setattr(slack, "DEADLINE", 0.5)
    webhook.answers.clear()
    assert slack._post(webhook.url, {}, {}) == "no reply within 0.5s"


def test_https_needs_a_certificate_that_is_trusted(tmp_path):
    key, certificate = str(tmp_path / "key"), str(tmp_path / "certificate")
    command = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    with receiving(context) as webhook:
        assert slack._request(webhook.url, {}, {}) == "connection failed"
        assert slack._request(webhook.url, {"text": "x"}, {"SSL_CERT_FILE": certificate}) is None
    assert webhook.posts == [{"text": "x"}]


def test_the_url_is_sent_in_clear_only_on_this_machine():
    urls = [
        "https://hooks.example/x",
        "http://localhost:1/x",
        "http://hooks.example/x",
        "https://[x",
        "https://",
    ]
    assert list(map(slack._is_webhook, urls)) == [True, True, False, False, False]


def test_the_callers_proxy_is_used_unless_it_exempts_the_host():
    environ = {"HTTPS_PROXY": "http://proxy.example", "no_proxy": ".internal"}
    assert slack._proxies("hooks.example", environ)["https"] == "http://proxy.example"
    assert slack._proxies("chat.internal", environ) == slack._proxies("localhost", environ) == {}
