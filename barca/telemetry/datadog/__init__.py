"""Sending a finished run to a Datadog Agent as one trace. It never fails the run.

The trace is posted to the Agent's intake directly. `ddtrace` reads its settings once per process
and keeps threads, neither of which suits a runner, and takes 170 ms to send a first span.
"""

from barca.planner.plan import Plan
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.store.ledger.runs import Run
from barca.system import timing
from barca.telemetry.datadog.agent import post
from barca.telemetry.datadog.spans import Trace


def send_run(project: Project, plan: Plan, run: Run, observer: Observer) -> None:
    datadog = project.settings.telemetry
    assert datadog
    if problem := post(datadog.agent, Trace(datadog, project, plan, run).spans()):
        observer.note(f"warning: telemetry 'datadog' did not receive run {run.run_id}: {problem}")
    timing.mark("telemetry")
