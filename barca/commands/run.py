"""`get` and `run`, from the user's request to the report.

The CLI, the Python API and `POST /runs` each fill in a `RunRequest`. It checks the arguments and makes
a `RunCommand`, which plans, executes the plan and reports.

To add a flag, add a field to `barca.planner.scope.RunFlags`. The planner then has it, and the Python
API, HTTP, `--server` and the server's queue accept it. Give it a spelling in `barca/cli/run.py`.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from msgspec import convert, field, structs, to_builtins

from barca.commands.alerts import may_alert, send_alerts
from barca.commands.base import CommandContext, ProjectCommand, as_list
from barca.commands.results import results_report
from barca.commands.run_messages import notes_before, run_error
from barca.commands.run_report import (
    DryRunReport,
    RunReport,
    add_links,
    dry_run_report,
    note_skipped,
    run_report,
)
from barca.errors import BarcaError, InfraError, UsageError
from barca.planner.plan import Plan
from barca.planner.scope import Request, RunFlags, parse_batches
from barca.planner.selection import parse_key_set
from barca.runtime.attempts import RunAttempt, outliving_the_server, resume
from barca.runtime.events import Observer
from barca.runtime.project import Project, check_environment, open_ledger
from barca.runtime.run import NeedsEngine, begin_run, end_run
from barca.settings.config import DEFAULT_ENV, FROM_TOML, Settings
from barca.store import disk_usage
from barca.store.disk_usage import CacheUsage
from barca.store.ledger.database import translate_errors
from barca.store.ledger.runs import Run
from barca.system import timing
from barca.system.git import GitQuery

if TYPE_CHECKING:
    from barca.client.team import Poster
    from barca.runtime.dispatch.effects import CapacityClient
    from barca.store.sinks.updater import Sinks


class Output(NamedTuple):
    """What the report's `final_output` holds besides, or instead of, the artifacts' paths."""

    values: bool = False
    links: bool = False  # signed URLs
    expires: str | None = None  # how long the links work


class RunRequest(RunFlags, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The arguments of `barca get` and `barca run`."""

    command: Literal["get", "run"]
    files: list[str] = []
    partition: str | list[str | dict[str, Any]] | dict[str, Any] | None = None
    batch: str | int | list[str] | dict[str, str | int] | None = None
    values: bool = False  # put the values in `final_output`
    agent: bool = False  # emit a line of text for each step

    def to_command(
        self, links: bool = False, expires: str | None = None, loads: bool = False
    ) -> "RunCommand":
        """Check and parse the arguments. The keywords are options that only a local run has.

        `links` asks for signed URLs, and `loads` for the results in the form that the Python API loads.
        """
        if self.command == "run" and not self.targets:
            raise UsageError("`run` needs the name of a task", "Name one. `barca list` shows the tasks.")
        if expires is not None and not links:
            raise UsageError(
                "--expires only goes with -o url", 'Add -o url (in Python, output="url"), or drop the expiry.'
            )
        selection, keys = parse_key_set(as_list(self.partition))
        batch = self.batch
        if isinstance(batch, dict):
            batch = [f"{node}={size}" for node, size in batch.items()]
        request = Request(
            **_flags_of(structs.replace(self, targets=list(dict.fromkeys(self.targets)))),
            selection=selection,
            keys=keys,
            batch=parse_batches(map(str, as_list(batch))),
            loads=loads,
        )
        return RunCommand(files=self.files, request=request, output=Output(self.values, links, expires))


class RunCommand(ProjectCommand[RunReport | DryRunReport], frozen=True, kw_only=True):
    """A checked `get` or `run`. A server's queue stores it by field name."""

    request: Request
    output: Output = field(default=Output(), name="wanted")
    attempt: RunAttempt | None = field(default=None, name="ticket")  # set if a server queued the run
    shared_capacity: int | None = None  # the weight that all of that server's runs share

    def to_request(self, agent: bool) -> RunRequest:
        """Return the body of a `POST /runs` that asks a server for this run."""
        return RunRequest(
            **_flags_of(self.request),
            files=self.files,
            partition=[*self.request.keys] or self.request.selection,
            batch={**self.request.batch},
            values=self.output.values,
            agent=agent,
        )

    def execute(self, context: CommandContext) -> RunReport | DryRunReport:
        """Run what is stale. A run that fails or is cancelled raises an error whose `report` is set."""
        settings = context.settings
        check_environment(settings, context.observer)
        git = GitQuery(settings.root, settings.environ)
        if not self.request.dry_run:
            git.begin()
        with outliving_the_server() if self.attempt else nullcontext(), open_ledger(settings) as ledger:
            try:
                project = Project(settings, self.files, ledger, self.request.params)
                return self._plan_and_run(context, project, git)
            finally:  # a run that failed is part of the history too
                run = ledger.current_run
                if run and not self.attempt and may_alert(settings.environ, run.status):
                    send_alerts(context, ledger, run, self.files)
                context.export_and_back_up(ledger)

    def parse_report(self, document: Any) -> RunReport | DryRunReport:
        return convert(document, DryRunReport) if self.request.dry_run else convert(document, RunReport)

    def _plan_and_run(
        self, context: CommandContext, project: Project, git: GitQuery
    ) -> RunReport | DryRunReport:
        observer, request = context.observer, self.request
        if self.output.links:
            from barca.store.remote.links import lifetime

            link_seconds = lifetime(project.settings, self.output.expires)
        _announce_environment(project.settings, observer)
        progress = resume(project.cache.ledger, project.graph, self.attempt) if self.attempt else None
        with project.reusing(request.reuse, observer), with_the_team(project, request, observer) as poster:
            plan = project.plan(request, progress=progress)
            sinks = None
            if project.graph.has_sinks:
                from barca.store.sinks.updater import Sinks

                ledger, render = project.cache.ledger, project.render_pickles
                sinks = Sinks(project.settings, ledger, plan, context.started, observer.note, render)
            for note in notes_before(project, plan, self.shared_capacity):
                observer.note(note)
            if request.dry_run:
                return dry_run_report(project, plan, sinks)
            plan, run = self._execute_plan(context, project, plan, sinks, poster, git)
        if project.cache.ledger.locks.is_gone():
            raise InfraError(
                f"{project.settings.state_folder} was deleted during the run, and its results with it",
                "Run the command again to compute them. The side effects of any task that ran have happened.",
            )
        for node in poster.differing if poster else ():
            if project.graph.nodes[node].deterministic and project.graph.nodes[node].freshness != "manual":
                plan.progress.tallies[node].bytes_changed = True
        for name, text in plan.expander.unmatched():
            observer.note(f"warning: --partition {name}={text} names a key that does not exist")
        report = run_report(project, plan, run, sinks, self.output.values, observer)
        if self.output.links and run.status != "cancelled":
            add_links(project, plan, report, link_seconds)
        if request.loads and run.status == "success" and not plan.progress.not_ready:
            report.results = results_report(project, plan)
        observer.finished(plan, run.status)
        report.cache = _keep_under_limit(project, plan, run, observer)
        if error := run_error(project, plan, run):
            error.report = to_builtins(report)
            raise error
        return report

    def _execute_plan(
        self,
        context: CommandContext,
        project: Project,
        plan: Plan,
        sinks: "Sinks | None",
        poster: "Poster | None",
        git: GitQuery,
    ) -> tuple[Plan, Run]:
        """Run the plan's steps and record the run. Returns the final plan, which holds the results."""
        observer, workers, reuse = context.observer, context.workers, project.cache.reuse
        # With no engine up, the command starts over once there is one. So it writes no sink and takes no
        # result before then, or the final report would miss that.
        if not workers and (plan.ready or (sinks and _has_steps_to_run(project, plan))):
            raise NeedsEngine(on_cluster=bool(project.settings.cluster))
        if not reuse:
            plan = _catch_up(context, plan, sinks)
        sync = None
        if project.cache.remote:
            from barca.store.remote.uploads import RunUploads

            sync = RunUploads(project.cache.remote, observer, poster.post_progress if poster else None)
        run = begin_run(project, plan, context.started, self.attempt)
        run.git_commit, run.git_branch, run.git_dirty = git.result(0.25 if plan.ready else 0.05)
        try:
            if reuse:  # results are taken only once there is a run, and sinks need their records
                plan = project.plan(self.request, progress=plan.progress) if reuse.begin() else plan
                plan = _catch_up(context, plan, sinks)
            if plan.ready and workers:
                from barca.runtime.dispatch.driver import Driver

                plan = Driver(project, observer, workers, run, sinks, sync, self._capacity(context)).drive(
                    plan
                )
            if sinks:
                sinks.finish(plan, cancelled=run.status == "cancelled")
        except (BarcaError, KeyboardInterrupt) as error:
            run.status = "error" if isinstance(error, BarcaError) else "cancelled"
            run.error = getattr(error, "message", None)
            end_run(project, plan, run, whole=False)
            if sync:
                sync.abandon()
            _send_telemetry(project, plan, run, observer)
            raise
        note_skipped(plan, run)
        end_run(project, plan, run, whole=True)
        if sinks:
            sinks.record_failures(plan)
        if sync:
            sync.finish(run)
        _send_telemetry(project, plan, run, observer)
        return plan, run

    def _capacity(self, context: CommandContext) -> "CapacityClient | None":
        if not (self.shared_capacity and context.caller):
            return None
        from barca.runtime.dispatch.effects import CapacityClient

        return CapacityClient(context.caller, self.shared_capacity)


def _flags_of(flags: RunFlags) -> dict[str, Any]:
    return {name: getattr(flags, name) for name in RunFlags.__struct_fields__}


def _announce_environment(settings: Settings, observer: Observer) -> None:
    if settings.served:
        return
    if settings.remote or settings.env_source == FROM_TOML:
        store = settings.remote.artifacts if settings.remote else f"local ({settings.state_folder}/artifacts)"
        observer.note(f"env {settings.env} ({settings.env_source}); artifact store {store}")
    if settings.remote and settings.env != DEFAULT_ENV and settings.environ.get("BARCA_ARTIFACT_URI"):
        observer.note(
            f"warning: BARCA_ARTIFACT_URI is used as written, so env {settings.env} has no folder of its "
            "own in it. BARCA_REMOTE_URI gives each environment one"
        )


def with_the_team(
    project: Project, request: Request, observer: Observer
) -> AbstractContextManager["Poster | None"]:
    """With a server configured, use the team's results and post this run to the server."""
    if not project.settings.server:
        return nullcontext()
    from barca.client.team import sharing

    return sharing(project, request, observer)


def _catch_up(context: CommandContext, plan: Plan, sinks: "Sinks | None") -> Plan:
    """Write cached results to their sinks, and ask for an engine if what is left needs one."""
    plan = sinks.catch_up(plan) if sinks else plan
    if (plan.ready or plan.awaited_sinks) and context.workers is None:
        raise NeedsEngine(on_cluster=bool(context.settings.cluster))
    return plan


def _has_steps_to_run(project: Project, plan: Plan) -> bool:
    """Return whether any step has to run, even downstream of nodes whose sinks are not yet inspected."""
    return bool(project.plan(structs.replace(plan.scope.request, dry_run=True)).ready)


def _keep_under_limit(project: Project, plan: Plan, run: Run, observer: Observer) -> CacheUsage | None:
    """Evict results if `.barca/` is over its size limit. An error here never fails the run."""
    settings, ledger = project.settings, project.cache.ledger
    try:
        with translate_errors(f"{settings.root}/.barca"):
            limit = settings.max_size.bytes_at(ledger.folder)
            if limit is None or run.status == "cancelled":
                return None
            reading = disk_usage.read(settings.root, settings.state_folder, ledger)
            if reading.size <= limit and not reading.is_old():
                return None
            from barca.commands.gc import evict_after_run

            return evict_after_run(project, plan, run, reading, limit, observer)
    except BarcaError as error:
        observer.note(f"warning: the cache size limit was not applied: {error.message}")
        return None
    finally:
        timing.mark("check size")


def _send_telemetry(project: Project, plan: Plan, run: Run, observer: Observer) -> None:
    if project.settings.telemetry:
        from barca.telemetry.datadog import send_run

        send_run(project, plan, run, observer)
