"""Posting to a Slack webhook when a job starts failing, is still failing a day later, or recovers.

A job is a run's set of targets. While Slack's last word on a job is that it is failing, the job has a file
in `slack/` that is as old as that post. So a post that was not delivered is made again after the next run.

The webhook's URL is a secret, and is in no message.
"""

import json
import socket
import ssl
import time
from collections.abc import Iterator, Mapping
from html import escape
from http.client import HTTPException
from pathlib import Path
from threading import Thread
from typing import Any
from urllib import request as urllib
from urllib.parse import quote, urlsplit

from barca.planner.hashing import digest
from barca.planner.records import Record
from barca.planner.snapshot import Snapshot
from barca.settings.config import Settings
from barca.store.ledger.history import records_of_run
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.runs import Run
from barca.store.redactor import Redactor
from barca.text.formats import count, zulu

DEADLINE = 3
"""The most seconds that Slack can add to a run."""
_REMINDER_SECONDS = 24 * 3600
_MODES = ("changes", "failures", "all")
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_MAX_TEXT = 300


def post_run(settings: Settings, ledger: Ledger, run: Run) -> Iterator[str]:
    """Post about a run that succeeded or failed, if it is news. Yields a message for each problem."""
    environ = settings.environ
    if not (url := environ.get("BARCA_SLACK_WEBHOOK_URL", "").strip()):
        return
    if not _is_webhook(url):
        yield "BARCA_SLACK_WEBHOOK_URL is not an https:// URL, so nothing is posted to Slack"
        return
    mode = environ.get("BARCA_SLACK_NOTIFY", "").strip().lower() or "changes"
    if mode not in _MODES:
        yield f"BARCA_SLACK_NOTIFY={mode!r} is not one of {', '.join(_MODES)}, so `changes` applies"
    marker = Path(settings.state_path, "slack", digest(run.job))
    posted_at = marker.stat().st_mtime if marker.exists() else None
    failures = _failures_before(ledger, run, was_posted=posted_at is not None)
    if run.status == "success" and not all(_makes_up_for(ledger, run, each) for each in failures):
        return
    if not (news := news_of(run, bool(failures), posted_at, mode, time.time())):
        return
    if problem := _post(url, _message(settings, ledger, run, news, failures), environ):
        yield f"telemetry 'slack' did not receive run {run.run_id}: {problem}"
    elif run.has_failed:
        marker.parent.mkdir(exist_ok=True)
        marker.touch()
    elif news == "recovered":
        marker.unlink(missing_ok=True)


def news_of(run: Run, was_failing: bool, posted_at: float | None, mode: str, now: float) -> str | None:
    """Return what to say of the run's job, if anything. `posted_at` is when it was last said to fail."""
    if run.has_failed:
        if not was_failing or posted_at is None:
            return "is failing"
        is_due = mode in ("failures", "all") or now - posted_at >= _REMINDER_SECONDS
        return "is still failing" if is_due else None
    if run.status != "success":
        return None
    if was_failing or posted_at is not None:
        return "recovered"
    return "succeeded" if mode == "all" and run.steps_executed else None


def _failures_before(ledger: Ledger, run: Run, was_posted: bool) -> list[Run]:
    """Return the job's failed runs before this one that no success has made up for, newest first.

    An interrupted run may only be queued again, so it counts only if the job was said to be failing.
    """
    failures: list[Run] = []
    successes: list[Run] = []
    for each in ledger.runs():
        if each.job != run.job or each.number >= run.number:
            continue
        if each.status == "success":
            if not was_posted:
                break
            successes.append(each)
        elif each.has_failed and (was_posted or each.status != "interrupted"):
            if any(_makes_up_for(ledger, success, each) for success in successes):
                break
            failures.append(each)
    return failures


def _makes_up_for(ledger: Ledger, success: Run, failure: Run) -> bool:
    """Return whether a successful run shows that an earlier failure of its job is over.

    One with other keys, without a tick's downstream nodes or with the failed node left out shows nothing,
    unless the steps that failed have succeeded since.
    """
    later, earlier = (json.loads(run.request or "{}") for run in (success, failure))
    same_keys = all(later.get(name) in (None, earlier.get(name)) for name in ("selection", "keys"))
    node = (failure.failed_node or "").partition("[")[0]
    file = node.rpartition(":")[0]
    is_broken = file in failure.files and file not in success.files and Path(ledger.root, file).exists()
    is_left_out = is_broken or node in success.skipped or ("tick" in earlier and "tick" not in later and node)
    if same_keys and not is_left_out:
        return True
    failed = [record for record in records_of_run(ledger, failure.number) if record.outcome.failure]
    return bool(failed) and all(_has_succeeded_since(ledger, record) for record in failed)


def _has_succeeded_since(ledger: Ledger, failure: Record) -> bool:
    newest = ledger.candidates(failure.node, failure.key)[:1]
    return any(ledger.record(record_id).created > failure.created for _, record_id in newest)


def _message(settings: Settings, ledger: Ledger, run: Run, news: str, failures: list[Run]) -> dict[str, Any]:
    redact = Redactor(Snapshot(settings.root, [], [], {}, {}), settings.environ, settings.access.options)

    def plain(text: str) -> str:
        """Redact before cutting, since half of a secret would not be recognised."""
        line = redact(text).partition("\n")[0].encode(errors="replace").decode()
        return escape(line if len(line) <= _MAX_TEXT else f"{line[: _MAX_TEXT - 1]}…", quote=False)

    title = f"{'🔴' if run.has_failed else '✅'} {plain(run.job)} {news}"
    details = [*_causes(ledger, run)]
    if failures:
        runs = count(len(failures) + run.has_failed, "run")
        details.append(f"Failing since {zulu(failures[-1].started)} ({runs})")
    details += f"env {settings.env} · host {socket.gethostname()}", f"barca history {run.run_id}"
    texts = [{"type": "plain_text", "text": each} for each in (title, "\n".join(map(plain, details)))]
    if base := settings.environ.get("BARCA_UI_URL", "").strip():
        page = quote(f"{base.rstrip('/')}/#/runs?run={run.run_id}", ":/#%[]?=", errors="replace")
        texts.append({"type": "mrkdwn", "text": f"<{page}|run {run.run_id}>"})
    return {"text": title, "mrkdwn": False, "blocks": [{"type": "section", "text": each} for each in texts]}


def _causes(ledger: Ledger, run: Run) -> Iterator[str]:
    took = f"{run.elapsed or 0:,.1f}s"
    if not run.has_failed:
        yield f"{count(run.steps_executed, 'step')} ran in {took}"
        return
    if run.failed_node:
        failed = [record for record in records_of_run(ledger, run.number) if record.outcome.failure]
        others = f" and {count(len(failed) - 1, 'other')}" if failed[1:] else ""
        attempts = f" after {count(failed[0].attempts, 'attempt')}" if failed else ""
        yield f"Step {run.failed_node}{others} failed{attempts}, in a run of {took}"
    yield run.error or run.status


def _is_webhook(url: str) -> bool:
    """Plain HTTP would give the URL away, except on this machine."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return bool(parts.hostname) and parts.scheme in (
        ("https", "http") if parts.hostname in _LOOPBACK else ("https",)
    )


def _post(url: str, message: dict[str, Any], environ: Mapping[str, str]) -> str | None:
    """Send a message within `DEADLINE`. Returns what went wrong, if anything."""
    problems: list[str | None] = []
    # In a thread, since looking up a host name takes no timeout.
    request = Thread(target=lambda: problems.append(_request(url, message, environ)), daemon=True)
    request.start()
    request.join(DEADLINE)
    return problems[0] if problems else f"no reply within {DEADLINE}s"


def _request(url: str, message: dict[str, Any], environ: Mapping[str, str]) -> str | None:
    """An exception's text may have the URL, so only its kind is told. No redirect is followed."""
    try:
        files = environ.get("SSL_CERT_FILE"), environ.get("SSL_CERT_DIR")
        opener = urllib.OpenerDirector()
        opener.add_handler(urllib.HTTPHandler())
        if url.lower().startswith("https"):
            opener.add_handler(
                urllib.HTTPSHandler(context=ssl.create_default_context(cafile=files[0], capath=files[1]))
            )
        opener.add_handler(urllib.ProxyHandler(_proxies(urlsplit(url).hostname, environ)))
        request = urllib.Request(url, json.dumps(message).encode(), {"Content-Type": "application/json"})
        with opener.open(request, timeout=2 * DEADLINE) as response:
            status = response.status
    except OSError:
        return "connection failed"
    except (HTTPException, ValueError):
        return "request failed"
    return None if 200 <= status < 300 else f"HTTP {status}" + " (rate limited)" * (status == 429)


def _proxies(host: str | None, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the proxy that the caller's variables name for this host. This process has other variables."""
    named = {
        name: environ.get(f"{name}_proxy") or environ.get(f"{name.upper()}_PROXY") for name in ("https", "no")
    }
    proxies = {name: value for name, value in named.items() if value}
    return {} if host in _LOOPBACK or vars(urllib)["proxy_bypass_environment"](host, proxies) else proxies
