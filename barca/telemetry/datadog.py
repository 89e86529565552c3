"""Sending a finished run to a Datadog Agent as one trace. A failure to send never fails the run.

The spans are `barca.run`, a `barca.step` per node, and a `barca.partition` per partition key that ran. A
key is never part of a resource name, and the number of key spans is limited, so that Datadog's metrics per
resource and the size of a trace stay bounded.

The trace is posted directly to the Agent, with no proxy or redirect. `ddtrace` reads its settings once per
process and keeps threads, neither of which suits a runner, and takes 170 ms to send a first span.
"""

import os
import socket
from collections import defaultdict
from contextlib import closing
from hashlib import sha256
from http.client import HTTPConnection, HTTPException
from threading import Thread

from msgspec import Struct, msgpack

from barca import __version__
from barca.planner.node_state import NodeState, step_id
from barca.planner.plan import Plan
from barca.planner.records import RUN_SHIFT, Failure, Record
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.settings.telemetry import Datadog
from barca.store.ledger.runs import Run
from barca.system import timing
from barca.text.redaction import redact

KEYS_PER_NODE = 200
KEYS_PER_RUN = 2000
_TRACEBACKS_PER_NODE = 20
_MAX_MESSAGE, _MAX_TRACEBACK = 2000, 4000
_KEEP = 2
"""The sampling priority that stands for "kept by the user"."""
DEADLINE = 0.5
"""The most seconds that a slow Agent can add to a run."""
_HEADERS = {
    "Content-Type": "application/msgpack",
    "Datadog-Meta-Lang": "python",
    "Datadog-Meta-Tracer-Version": f"barca-{__version__}",
    "X-Datadog-Trace-Count": "1",
}
Tags = dict[str, str | float | None]


class Span(Struct, kw_only=True):
    trace_id: int
    span_id: int
    parent_id: int
    name: str
    resource: str
    service: str
    type: str = "worker"
    start: int  # nanoseconds
    duration: int
    error: int
    meta: dict[str, str]
    metrics: dict[str, float]


def send_run(project: Project, plan: Plan, run: Run, observer: Observer) -> None:
    datadog = project.settings.telemetry
    assert datadog
    if problem := post(datadog.agent, Trace(datadog, project, plan, run).spans()):
        observer.note(f"warning: telemetry 'datadog' did not receive run {run.run_id}: {problem}")
    timing.mark("telemetry")


def trace_id(run_id: str) -> int:
    """Derive a run's trace id from its run id, so that a line of the server's log can include it."""
    return int.from_bytes(sha256(run_id.encode()).digest()[:8])


class Trace:
    def __init__(self, datadog: Datadog, project: Project, plan: Plan, run: Run) -> None:
        self._service, self._project, self._plan, self._run = datadog.service, project, plan, run
        self._id = trace_id(run.run_id)
        self._ended = run.finished or run.started
        self._keys_left = KEYS_PER_RUN
        self._failed: defaultdict[str, list[Record]] = defaultdict(list)
        for record in (*plan.progress.failed.values(), *plan.progress.tolerated.values()):
            self._failed[record.node].append(record)
        self._shared: Tags = {
            **datadog.tags,
            "component": "barca",
            "span.kind": "internal",
            "barca.run_id": run.run_id,
            "barca.job": run.job,
            "barca.version": __version__,
            "barca.project": os.path.basename(project.settings.root),
            "barca.env": project.settings.env,
        }

    def spans(self) -> list[Span]:
        spans = [self._root()]
        # Failed nodes come first, so that their keys get spans before the run's limit is reached.
        for state in sorted(self._plan.states.values(), key=lambda state: state.node.id not in self._failed):
            spans += self._node(state, spans[0])
        return spans

    def _root(self) -> Span:
        run, failed = self._run, self._plan.progress.failed
        targets = ",".join(sorted({node.name for node in self._plan.scope.targets.values()}))
        tags: Tags = {
            "_sampling_priority_v1": _KEEP,
            "_dd.p.dm": "-4",
            "barca.command": run.command,
            "barca.target": run.target,
            "barca.targets": targets or None,
            "barca.files": ",".join(run.files),
            "barca.status": run.status,
            "barca.trigger": run.triggered_by,
            "barca.scheduled_at": run.scheduled_at,
            "barca.schedule_id": run.schedule_id,
            "barca.steps.total": run.steps_total,
            "barca.steps.executed": run.steps_executed,
            "barca.steps.cached": run.steps_cached,
            "barca.steps.failed": sum(map(len, self._failed.values())),
            "barca.steps.skipped": max(0, run.steps_total - run.steps_executed - run.steps_cached),
        }
        if run.status == "failed":
            record = next(iter(failed.values()))
            name = self._project.graph.nodes[record.node].name
            tags |= _error(record.outcome.failure, f"{step_id(name, record.key)}: ")
            tags |= {"barca.failed_asset": name, "barca.failed_node_id": run.failed_node}
        elif run.status not in ("success", "skipped"):
            kind = "Cancelled" if run.status == "cancelled" else "RunFailed"
            tags |= _error(Failure(f"{kind}: {run.error or run.status}"))
        return self._span("run", f"{run.command} {targets or 'all'}", None, run.started, self._ended, tags)

    def _node(self, state: NodeState, root: Span) -> list[Span]:
        node, tally = state.node, self._plan.progress.tallies.get(state.node.id)
        upstream = sorted({edge.upstream for edge in state.edges})
        tags: Tags = {
            "_dd.measured": 1,
            "barca.asset": node.name,
            "barca.node_id": node.id,
            "barca.file": node.file,
            "barca.kind": node.kind,
            "barca.group": self._groups(node.id) or None,
            "barca.freshness": node.freshness,
            "barca.schedule": node.schedule.cron if node.schedule else None,
            "barca.upstream": ",".join(upstream) or None,
        }
        successes, failures = (tally.successes, tally.failures) if tally else (0, 0)
        if node.dimensions and state.opened:
            tags |= {
                "barca.partitions.total": len(state.rows),
                "barca.partitions.executed": successes + failures,
                "barca.partitions.cached": max(0, len(state.rows) - len(state.steps) - successes),
                "barca.partitions.failed": failures,
            }
        failed = self._failed[node.id]
        records = failed + (tally.records if tally else [])
        if not records:
            at = self._run.started if state.ended else self._ended
            tags |= {"barca.outcome": "skipped"}
            tags |= {"barca.outcome": "cached", "barca.cached": "true"} if state.ended else {}
            tags |= {"barca.outcome": "not_ready"} if tally and node.kind == "sensor" else {}
            return [self._span("step", node.name, root, at, at, tags)]
        start, end = min(record.started for record in records), max(record.created for record in records)
        if not node.dimensions:
            return [self._span("step", node.name, root, start, end, tags | _outcome(records[0]))]
        if successes > len(records) - len(failed):  # a tally holds only the first records
            last = self._project.cache.history(node.id).last
            if last >> RUN_SHIFT == self._run.number:
                end = max(end, self._project.cache.ledger.record(last).created)
        tags["barca.outcome"] = "failed" if failed else "ran"
        for record in failed[:1]:
            tags |= _error(record.outcome.failure, f"{failures:,} of the keys failed, first {record.key}: ")
        span = self._span("step", node.name, root, start, end, tags)
        shown = records[: min(KEYS_PER_NODE, self._keys_left)]
        self._keys_left -= len(shown)
        return [span, *(self._key(record, span, n < _TRACEBACKS_PER_NODE) for n, record in enumerate(shown))]

    def _groups(self, member: str) -> str:
        """Return the names of the groups that contain `member`, outermost first."""
        graph = self._project.graph
        if group := graph.parents.get(member):
            return "/".join(filter(None, (self._groups(group), graph.groups[group].name)))
        return ""

    def _key(self, record: Record, node: Span, with_traceback: bool) -> Span:
        tags = _outcome(record) | {
            "barca.asset": node.resource,
            "barca.node_id": step_id(record.node, record.key),
            "barca.partition": record.key,
        }
        if not with_traceback:
            tags["error.stack"] = None
        return self._span("partition", node.resource, node, record.started, record.created, tags)

    def _span(
        self, name: str, resource: str, parent: Span | None, start: float, end: float, own: Tags
    ) -> Span:
        tags = self._shared | own
        start = max(start, self._run.started)
        return Span(
            trace_id=self._id,
            span_id=int.from_bytes(os.urandom(8)) | 1,
            parent_id=parent.span_id if parent else 0,
            name=f"barca.{name}",
            resource=resource,
            service=_utf8(self._service),
            start=int(start * 1e9),
            duration=int(max(0, end - start) * 1e9),
            error=int("error.message" in own),
            meta={_utf8(tag): _utf8(value) for tag, value in tags.items() if isinstance(value, str)},
            metrics={tag: float(value) for tag, value in tags.items() if isinstance(value, int | float)},
        )


def _outcome(record: Record) -> Tags:
    outcome = record.outcome
    tags: Tags = {
        "barca.outcome": "failed" if outcome.failure else "ran",
        "barca.run_hash": record.run_hash,
        "barca.attempts": record.attempts,
        "barca.cpu_seconds": outcome.cpu,
        "barca.max_rss_bytes": outcome.peak_memory,
    }
    if outcome.artifact:
        tags |= {"barca.digest": outcome.artifact.digest, "barca.bytes": outcome.artifact.size}
    return tags | _error(outcome.failure)


def _error(failure: Failure | None, prefix: str = "") -> Tags:
    """Return a failure's tags. Text is redacted first, since a cut could hide what marks a secret."""
    if failure is None:
        return {}
    kind, message = failure.type_and_message
    message, stack = redact(message), redact(failure.traceback or "")
    return {
        "error.type": kind or "StepFailed",
        "error.message": prefix
        + (f"{message[:_MAX_MESSAGE]} [cut]" if len(message) > _MAX_MESSAGE else message),
        "error.stack": (f"[cut] {stack[-_MAX_TRACEBACK:]}" if len(stack) > _MAX_TRACEBACK else stack) or None,
    }


def _utf8(text: str) -> str:
    """Replace the bytes that are not UTF-8, which a variable or a folder's name can contain."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def post(agent: tuple[str, int] | str, spans: list[Span]) -> str | None:
    """Send spans to the Agent within `DEADLINE`. Returns what went wrong, if anything."""
    body, problems = msgpack.encode([spans]), []
    # In a thread, since looking up a host name takes no timeout.
    request = Thread(target=lambda: problems.append(_request(agent, body)), daemon=True)
    request.start()
    request.join(DEADLINE)
    problem = problems[0] if problems else f"did not answer within {DEADLINE}s"
    place = agent if isinstance(agent, str) else f"{agent[0]}:{agent[1]}"
    return problem and f"the Datadog Agent at {place} {problem}"


def _request(agent: tuple[str, int] | str, body: bytes) -> str | None:
    host, port = ("localhost", None) if isinstance(agent, str) else agent
    try:
        with closing(HTTPConnection(host, port, timeout=2 * DEADLINE)) as connection:
            if isinstance(agent, str):
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(connection.timeout)
                connection.sock.connect(agent)
            connection.request("PUT", "/v0.4/traces", body, _HEADERS)
            with connection.getresponse() as response:
                response.read(2**16)
                return None if response.status == 200 else f"answered HTTP {response.status}"
    except OSError as error:
        return f"cannot be reached: {error.strerror or error}"
    except HTTPException:
        return "did not answer in HTTP"
