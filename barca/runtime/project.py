"""A project as a command sees it: its settings, its graph and its cache."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from barca.errors import UsageError, join_truncated
from barca.planner.cache_reader import Evaluated
from barca.planner.nodes import Expression, Node
from barca.planner.plan import Plan
from barca.planner.planning import make_plan
from barca.planner.progress import Progress
from barca.planner.scope import Request, Scope
from barca.runtime.events import Observer
from barca.runtime.graphs import read_graph
from barca.runtime.renames import Renames
from barca.settings.config import Settings, reused_settings
from barca.store.cache import Cache
from barca.store.ledger.database import translate_errors
from barca.store.ledger.history import find_run
from barca.store.ledger.ledger import Ledger
from barca.system import timing

if TYPE_CHECKING:
    from barca.planner.snapshot import Snapshot
    from barca.store.sinks.rendering import RenderJob, Staged


class Project:
    """The project's source and its ledger. Opening one also follows renamed nodes in the ledger."""

    def __init__(
        self,
        settings: Settings,
        files: Sequence[str],
        ledger: Ledger,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        self.settings, self.files = settings, files
        timing.mark("open")
        self.graph = read_graph(settings, files, tolerant=settings.served, overrides=overrides)
        timing.mark("read source")
        remote = None
        if settings.remote:
            from barca.store.remote.read_through import ReadThrough

            remote = ReadThrough(settings, ledger)
        self.cache = Cache(ledger, settings.environ, self._evaluate_keys, settings.ignored_packages, remote)
        self._keys: dict[tuple[str, str], Evaluated] = {}
        self.renames = Renames(settings, self.graph, not files, ledger)
        self.renames.follow()

    def plan(self, request: Request, pins: bool = True, progress: Progress | None = None) -> Plan:
        """Plan a request. Without `pins`, Manual nodes are planned like any other."""
        scope = Scope(self.graph, request, self.cache.has_result, pins, bool(self.cache.reuse))
        if request.executes or request.command == "accept":
            self.renames.note_run(scope.order)
        progress = progress or Progress()
        if request.retry_of:
            progress.retried = find_run(self.cache.ledger, request.retry_of).number
        plan = make_plan(scope, self.cache, progress)
        if self.cache.reuse:  # the check of who owns a sink opens the same ledgers
            self.cache.reuse.close()
        timing.mark("plan")
        return plan

    @contextmanager
    def reusing(self, flag: str | None, observer: Observer) -> Iterator[None]:
        """Let plans take the results of the environment that the flag, or else the setting, names."""
        if not (other := reused_settings(self.settings, flag)):
            yield
            return
        from barca.store.reuse.results import Reuse

        self.cache.reuse = Reuse(
            self.settings, other, self.cache, lambda: self.renames.declared, observer.note
        )
        with closing(self.cache.reuse):
            yield
        self.cache.reuse.report()

    @cached_property
    def snapshot(self) -> "Snapshot":
        from barca.planner.snapshot import snapshot_of

        return snapshot_of(self.graph)

    def ask(self, question: str, *arguments: Any) -> Any:
        """Evaluate something that needs the user's code, in another process (`barca.runtime.probe`)."""
        from barca.runtime import probe

        return probe.ask(self.snapshot, self.settings.environ, question, *arguments)

    def render_pickles(self, jobs: "list[RenderJob]") -> "list[list[Staged] | str]":
        """Render sink files from pickles in a separate process, since loading one runs the project's code."""
        from barca.runtime.probe import Unanswered

        try:
            return list(self.ask("rendered", self.settings.root, jobs))
        except Unanswered as error:
            return [str(error)] * len(jobs)

    def _evaluate_keys(self, node: Node, expression: Expression) -> Evaluated:
        from barca.runtime.probe import Unanswered

        source = (node.module, expression.text)
        if source not in self._keys:
            try:
                self._keys[source] = self.ask("keys", *source)
            except Unanswered as error:
                raise UsageError(
                    f"{node.place}: cannot evaluate the keys of {node.name}: {error}",
                    f"Fix `{expression.text}`.",
                ) from None
        return self._keys[source]


def check_environment(settings: Settings, observer: Observer) -> None:
    """Refuse an unnamed environment if one is required, or say which is used if there are several."""
    if not settings.env_is_named:
        used = settings.environments()
        if settings.require_env:
            raise UsageError(
                f"this project requires a named environment. Those used so far: {join_truncated(used)}",
                "Pass --env NAME, or set BARCA_ENV.",
            )
        if len(used) > 1:
            observer.note(
                f"note: no --env given, so this uses env {settings.env} ({settings.env_source}); "
                f"this project has {len(used)} environments ({join_truncated(used)}). Pass --env "
                "NAME or set BARCA_ENV; require_env = true in barca.toml makes it required"
            )


@contextmanager
def open_ledger(settings: Settings) -> Iterator[Ledger]:
    """Open the environment's ledger, turning its failures into errors for the user."""
    folder = f"{settings.state_path}/ledger"
    with translate_errors(folder), closing(Ledger(settings.root, settings.state_folder)) as ledger:
        yield ledger
