"""`get` and `run` from request to report, for every way of asking."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

from barca.commands.reports.outputs import outputs_of, pointers_in
from barca.commands.reports.results import results_report
from barca.commands.reports.steps import dry_run_report, notes_before, run_error, run_report
from barca.commands.reports.wording import Document
from barca.errors import BarcaError, InfraError
from barca.planner.scope import Request
from barca.runtime.attempts import RunAttempt, resume
from barca.runtime.events import Observer
from barca.runtime.project import Project, announce_environment
from barca.runtime.run import Workers, execute
from barca.runtime.size_limit import keep_under_limit

if TYPE_CHECKING:
    from barca.client.team.posting import Poster


class Wanted(NamedTuple):
    """What `final_output` is to hold besides, or in place of, the artifacts' paths."""

    values: bool = False
    links: bool = False
    expires: str | None = None


def with_the_team(
    project: Project, request: Request, observer: Observer
) -> AbstractContextManager["Poster | None"]:
    if not project.settings.server:
        return nullcontext()
    from barca.client.team.sharing import sharing

    return sharing(project, request, observer)


def answer(
    project: Project,
    request: Request,
    wanted: Wanted,
    observer: Observer,
    workers: Workers | None,
    started: float,
    ticket: RunAttempt | None = None,
) -> tuple[Document, BarcaError | None]:
    """A run that fails or is cancelled has a report as well as its error."""
    if wanted.links:
        from barca.store.remote.links import lifetime

        seconds = lifetime(project.settings, wanted.expires)
    announce_environment(project.settings, observer)
    so_far = resume(project.cache.ledger, project.graph, ticket) if ticket else None
    with with_the_team(project, request, observer) as poster:
        plan = project.plan(request, progress=so_far)
        sinks = None
        if project.graph.has_sinks:
            from barca.runtime.sinks import Sinks

            sinks = Sinks(project, plan, observer, started)
        for note in notes_before(project, plan):
            observer.note(note)
        if request.dry_run:
            report = dry_run_report(project, plan)
            return sinks.preview(plan, report) if sinks else report, None
        meanwhile = poster.post_meanwhile if poster else None
        plan, run = execute(project, plan, observer, workers, started, ticket, meanwhile, sinks)
    if project.cache.ledger.locks.is_gone():
        raise InfraError(
            f"{project.settings.state_folder} was deleted during the run, and its results with it",
            "Run the command again to compute them. Any task that ran has had its effect.",
        )
    for node in poster.differing if poster else ():
        if project.graph.nodes[node].deterministic and project.graph.nodes[node].freshness != "manual":
            plan.progress.tallies[node].bytes_changed = True
    for name, text in plan.expander.unmatched():
        observer.note(f"warning: --partition {name}={text} names a key that does not exist")
    report = run_report(project, plan, run, wanted.values, observer)
    if sinks:
        sinks.add_removals(report)
    if wanted.links and run.status != "cancelled":
        from barca.runtime.uploads import add_links

        pointers = [each for output in outputs_of(report).values() for _, each in pointers_in(output)]
        add_links(project, plan, pointers, seconds)
    if request.loads and run.status == "success":
        report["results"] = results_report(project, plan)
    observer.finished(plan, run.status)
    return report | keep_under_limit(project, plan, run, observer), run_error(project, plan, run)
