"""The server's Prometheus metrics.

They need no token, so they reveal nothing of the project but node names.

Counters follow the events of this server's runs. Each starts at 0 as soon as its node is known, since
Prometheus sees no increase in a series' first value. Gauges are read when they are scraped.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily

from barca import __version__
from barca.commands.metrics import MetricsQuery, ProjectMetrics
from barca.commands.report import Document
from barca.errors import BarcaError
from barca.server.queue import QueueEntry
from barca.server.service import Service

FRESH_SECONDS = 10
"""However often it is scraped, the ledger is read no more often than this."""
_WAIT_SECONDS = 3
_STATUSES = ("success", "skipped", "failed", "error", "cancelled", "interrupted")
_BUCKETS = (0.01, 0.1, 1, 5, 15, 60, 300, 900, 3600, 4 * 3600)
_SCHEDULE_GAUGES = (
    ("lag_seconds", "lag_seconds", "How late the last tick was queued, or the next is overdue."),
    ("failures", "failures", "Ticks that have failed in a row."),
    ("stopped", "failing", "1 once max_failures is reached."),
    ("paused", "paused", "1 while the schedule is paused."),
)


class Metrics:
    def __init__(self, service: Service) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._service = service
        self.registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"barca_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"barca_{name}_seconds", meaning, labels, buckets=_BUCKETS, registry=registry)

        self._runs = counter("runs", "Runs that have ended.", "status")
        self._run_seconds = histogram("run_duration", "From a run's start to its end.")
        self._wait_seconds = histogram("queue_wait", "From a run's acceptance to its start.")
        self._steps = counter("steps", "Steps that ran. Each key is a step.", "node", "status")
        self._step_seconds = histogram("step_duration", "How long the steps that succeeded took.", "node")
        self._hits = counter("cache_hits", "Steps that came from the cache.", "node")
        self._failed_checks = counter("check_failures", "Failures of a data check, blocking or not.", "node")
        self._transfers = counter("transfers", "Artifacts moved to or from the store.", "direction")
        self._transfer_bytes = counter("transfer_bytes", "Bytes moved to or from the store.", "direction")
        for status in _STATUSES:
            self._runs.labels(status)
        for direction in ("upload", "download"):
            self._transfers.labels(direction)
            self._transfer_bytes.labels(direction)
        self._succeeded: dict[str, float] = {}  # by every node that has series, and 0 for never
        self._project: ProjectMetrics | None = None  # None while the project cannot be read
        self._has_warned = False
        self._reading: asyncio.Task[None] | None = None
        self._read_at = 0.0
        self._gauges: list[GaugeMetricFamily] = []
        registry.register(self)
        ProcessCollector(registry=registry)
        service.queue.subscribe(self._on_event)

    def collect(self) -> list[GaugeMetricFamily]:
        return self._gauges

    async def refresh(self) -> None:
        """Update the gauges, so that any thread can read the registry.

        If the ledger is slow, its gauges keep their old values.
        """
        if not self._reading or (self._reading.done() and time.monotonic() > self._read_at + FRESH_SECONDS):
            self._reading, self._read_at = asyncio.create_task(self._read_project()), time.monotonic()
        await asyncio.wait([self._reading], timeout=_WAIT_SECONDS)
        self._gauges = list(self._read_gauges())

    def _on_event(self, entry: QueueEntry, event: Document) -> None:
        if event["type"] == "step_finished" and not event.get("cached"):
            self._count_step(event)
        elif event["type"] == "transferred":
            self._transfers.labels(event["direction"]).inc(event["artifacts"])
            self._transfer_bytes.labels(event["direction"]).inc(event["bytes"])
        elif event["type"] == "run_started" and entry.run.attempt.number == 1:
            self._wait_seconds.observe(max(0, time.time() - entry.run.queued_at))
        elif event["type"] == "run_finished":
            self._runs.labels(event["outcome"]["status"]).inc()
            if entry.started_at:
                self._run_seconds.observe(max(0, time.time() - entry.started_at))
            for step in event["outcome"].get("steps", ()):
                if (
                    hits := step["partitions"]["cached"]
                    if "partitions" in step
                    else step["status"] == "cached"
                ):
                    self._succeeded.setdefault(step["id"], 0)
                    self._hits.labels(step["id"]).inc(hits)

    def _count_step(self, event: Document) -> None:
        node = event["node"]
        if "not_ready" in event:
            self._steps.labels(node, "not_ready").inc()
            return
        self._steps.labels(node, "success" if event["ok"] else "failed").inc()
        if event["ok"]:
            self._step_seconds.labels(node).observe(event["elapsed_seconds"])
            self._succeeded[node] = time.time()
        else:
            self._succeeded.setdefault(node, 0)
            if event["kind"] == "check":
                self._failed_checks.labels(node).inc()

    async def _read_project(self) -> None:
        try:
            project = await self._service.runners.execute(MetricsQuery(files=self._service.options.files))
        except BarcaError as error:
            if not self._has_warned:
                self._service.log(f"warning: the metrics cannot read the project: {error.message}")
            self._project, self._has_warned = None, True
            return
        self._project, self._has_warned = project, False
        for node, found in project.nodes.items():
            self._succeeded[node] = max(found.last_success, self._succeeded.get(node, 0))
            self._steps.labels(node, "success")
            self._steps.labels(node, "failed")
            if found.kind == "check":
                self._failed_checks.labels(node)
        if not project.load_errors:  # or a node that is missing may only be broken
            for node in self._succeeded.keys() - project.nodes.keys():
                del self._succeeded[node]
                self._remove_series(node)

    def _remove_series(self, node: str) -> None:
        series: list[tuple[Counter | Histogram, tuple[str, ...]]] = [
            *((self._steps, (node, status)) for status in ("success", "failed", "not_ready")),
            *((metric, (node,)) for metric in (self._step_seconds, self._hits, self._failed_checks)),
        ]
        for metric, labels in series:
            with suppress(KeyError):  # which an older prometheus_client raises if there is none
                metric.remove(*labels)

    def _read_gauges(self) -> Iterator[GaugeMetricFamily]:
        service, queue, project = self._service, self._service.queue, self._project
        queue.refresh()
        oldest = min((entry.run.queued_at for entry in queue.pending.values()), default=time.time())
        capacity: Document = queue.capacity.report(0, with_runs=False) if queue.capacity else {}
        steps = sum(len(entry.progress["running"]) for entry in queue.running.values() if entry.progress)
        plain = (
            ("steps_in_progress", "Steps that are running.", steps),
            ("capacity", "The weight that all runs' steps may have together.", capacity.get("total")),
            ("capacity_in_use", "The weight of the running steps.", capacity.get("in_use")),
            ("capacity_waiting_runs", "Runs that wait for capacity.", capacity.get("waiting")),
            ("runs_in_progress", "Runs that are running.", len(queue.running)),
            ("max_runs", "How many runs may run at once.", queue.max_runs),
            ("queue_depth", "Runs that wait to start.", len(queue.pending)),
            ("queue_oldest_seconds", "The longest that any of them has waited.", round(time.time() - oldest)),
            ("queue_paused", "1 while the queue is paused.", queue.paused_at is not None),
            ("cache_bytes", "The size of .barca/.", service.cache_size.size_bytes),
            ("cache_limit_bytes", "The limit on the size of .barca/.", service.cache_size.limit_bytes),
            (
                "pending_uploads",
                "Results that are not yet in the store.",
                project.pending_uploads if project else None,
            ),
            (
                "load_errors",
                "Files and nodes that cannot be loaded.",
                project.load_errors if project else None,
            ),
            ("project_readable", "0 if the project or its ledger cannot be read.", bool(project)),
        )
        for name, meaning, value in plain:
            if value is not None:
                yield GaugeMetricFamily(f"barca_{name}", meaning, value)
        yield _gauge("build_info", "Barca's version.", "version", {__version__: 1})
        succeeded = {node: at for node, at in self._succeeded.items() if at}
        yield _gauge("last_success_timestamp_seconds", "When a step last succeeded.", "node", succeeded)
        schedules = service.scheduler.entries()
        for name, key, meaning in _SCHEDULE_GAUGES:
            yield _gauge(f"schedule_{name}", meaning, "node", {each["id"]: each[key] for each in schedules})


def _gauge(name: str, meaning: str, label: str, values: dict[str, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"barca_{name}", meaning, labels=[label])
    for text, value in values.items():
        family.add_metric([text], value)
    return family
