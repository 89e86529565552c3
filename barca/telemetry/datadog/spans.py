"""A run as spans: `barca.run`, a `barca.step` per node, and a `barca.partition` per key that ran.

A key is never part of a resource, and only so many keys get a span, so that Datadog's metrics per
resource and the size of a trace stay bounded.
"""

import os
from collections import defaultdict
from hashlib import sha256

from msgspec import Struct

from barca import __version__
from barca.planner.node_state import NodeState, step_id
from barca.planner.plan import Plan
from barca.planner.records import RUN_SHIFT, Failure, Record
from barca.runtime.project import Project
from barca.settings.telemetry import Datadog
from barca.store.ledger.runs import Run
from barca.text.redaction import redact

KEYS_PER_NODE = 200
KEYS_PER_RUN = 2000
_TRACEBACKS_PER_NODE = 20
_MESSAGE, _TRACEBACK = 2000, 4000
_KEEP = 2
"""The sampling priority that stands for "kept by the user"."""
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


def trace_id(run_id: str) -> int:
    """It follows from the run's id, so that a line of the server's log can name it."""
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
        # Those that failed come first, and so have the first call on the spans for keys.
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
        elif run.status != "success":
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
        made, failures = (tally.successes, tally.failures) if tally else (0, 0)
        if node.dimensions and state.opened:
            tags |= {
                "barca.partitions.total": len(state.rows),
                "barca.partitions.executed": made + failures,
                "barca.partitions.cached": max(0, len(state.rows) - len(state.steps) - made),
                "barca.partitions.failed": failures,
            }
        failed = self._failed[node.id]
        records = failed + (tally.records if tally else [])
        if not records:
            at = self._run.started if state.ended else self._ended
            tags |= {"barca.outcome": "skipped"}
            tags |= {"barca.outcome": "cached", "barca.cached": "true"} if state.ended else {}
            return [self._span("step", node.name, root, at, at, tags)]
        start, end = min(record.started for record in records), max(record.created for record in records)
        if not node.dimensions:
            return [self._span("step", node.name, root, start, end, tags | _outcome(records[0]))]
        if made > len(records) - len(failed):  # a tally holds only the first records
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
        """The names of those that it is in, outermost first."""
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
    """Credentials come out before the text is cut, which could part one from what marks it."""
    if failure is None:
        return {}
    kind, message = failure.type_and_message
    message, stack = redact(message), redact(failure.traceback or "")
    return {
        "error.type": kind or "StepFailed",
        "error.message": prefix + (f"{message[:_MESSAGE]} [cut]" if len(message) > _MESSAGE else message),
        "error.stack": (f"[cut] {stack[-_TRACEBACK:]}" if len(stack) > _TRACEBACK else stack) or None,
    }


def _utf8(text: str) -> str:
    """A variable or a folder's name can hold bytes that are no text."""
    return text if text.isascii() else text.encode(errors="replace").decode()
