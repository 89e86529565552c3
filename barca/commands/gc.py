"""`barca gc`, and the eviction that follows a run which finds `.barca/` over its size limit."""

from collections import Counter
from functools import cached_property

from barca.commands.base import Command, CommandContext
from barca.commands.report import JsonObject
from barca.errors import BarcaError, UsageError
from barca.planner.kept_keys import is_dropped
from barca.planner.nodes import Node
from barca.planner.plan import Plan
from barca.planner.planning import input_rows
from barca.planner.records import RUN_SHIFT
from barca.runtime.events import Observer
from barca.runtime.graphs import read_graph
from barca.runtime.project import Project
from barca.settings.config import Settings
from barca.settings.sizes import Limit, format_size, parse_limit
from barca.store import disk_usage
from barca.store.disk_usage import CacheUsage
from barca.store.eviction.policy import TIERS, Item, Kind, target_of
from barca.store.eviction.sweep import Sweep, every_ledger, is_alone, sweeping
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.runs import Run
from barca.store.ledger.usage import Usage, sources_of_keys
from barca.text.formats import count

_MAX_SECONDS_AFTER_RUN = 5
NOUNS = {
    "leftovers": ("leftover", "leftovers"),
    "superseded": ("superseded result", "superseded results"),
    "store_held": ("local copy held by the store", "local copies held by the store"),
    "current": ("least recently read result", "least recently read results"),
}
_RESTRICTED = "another command is using this .barca/, so only leftovers and superseded results may go"
_NEVER_EVICTED = ("metadata", "db_copies", "backups")


class TierTotal(JsonObject):
    tier: str  # a key of NOUNS
    files: int
    bytes: int


class EvictedFile(JsonObject, gc=False):
    tier: str
    path: str
    bytes: int
    node: str = ""


class FailedDeletion(JsonObject):
    path: str
    error: str


class HeldSpace(JsonObject):
    what: str
    bytes: int
    evictable: bool


class GcReport(JsonObject):
    dry_run: bool
    size_bytes: int
    limit_bytes: int | None
    target_bytes: int | None
    after_bytes: int
    evicted_files: int
    evicted_bytes: int
    tiers: list[TierTotal]
    restricted: str | None
    evicted: list[EvictedFile]
    failed: list[FailedDeletion]
    held: list[HeldSpace]


class Gc(Command[GcReport], frozen=True, kw_only=True):
    max_size: str | None = None  # in place of the configured limit
    one_env: bool = False  # whether to keep the results of the other environments
    dry_run: bool = False

    def execute(self, context: CommandContext) -> GcReport:
        settings = context.settings
        limit = settings.max_size if self.max_size is None else parse_limit(self.max_size, "--max-size")
        # A silent observer: gc covers every environment, so the note that names one would mislead.
        with CommandContext(settings, Observer()).ledger() as ledger:
            return collect(settings, ledger, limit, self.one_env, self.dry_run, context.observer)


def collect(
    settings: Settings, ledger: Ledger, max_size: Limit, one_env: bool, dry_run: bool, observer: Observer
) -> GcReport:
    """Evict down to the limit's target size. With `one_env`, the other environments keep their results."""
    with sweeping(settings, ledger, wait=True) as sweep:
        assert sweep
        if sweep.unreadable:
            raise sweep.unreadable[0]
        before = sweep.size
        limit = max_size.bytes_at(f"{settings.root}/.barca" if before else settings.root)
        chosen = sweep.choose(
            limit,
            lambda item: one_env and item.home != settings.state_folder,
            _IrreplaceableCopy(settings, sweep, observer),
        )
        if dry_run:
            sweep.pretend(chosen)
        else:
            sweep.delete(chosen)
            sweep.record_size(None)
    _warn_of_failures(sweep, observer)
    return GcReport(
        dry_run=dry_run,
        size_bytes=before,
        limit_bytes=limit,
        target_bytes=target_of(limit),
        after_bytes=sweep.size,
        evicted_files=len(sweep.evicted),
        evicted_bytes=sum(freed for _, freed in sweep.evicted),
        tiers=_tiers(sweep.evicted),
        restricted=None if sweep.alone else _RESTRICTED,
        evicted=[EvictedFile(item.kind.tier, item.path, freed, item.node) for item, freed in sweep.evicted],
        failed=[FailedDeletion(item.path, error) for item, error in sweep.failed],
        held=[HeldSpace(what, size, what not in _NEVER_EVICTED) for what, size in sweep.held().most_common()],
    )


def evict_after_run(
    project: Project, plan: Plan, run: Run, reading: disk_usage.Reading, limit: int, observer: Observer
) -> CacheUsage | None:
    """Evict what the run did not use. Returns None if nothing was over the limit, or another command is
    evicting.
    """
    settings, ledger = project.settings, project.cache.ledger
    if reading.is_stuck(limit, settings.max_size.text):
        assert reading.stuck
        if not reading.stuck.by_a_run:
            observer.note(_working_set_warning(reading.size, limit))
            return CacheUsage(reading.size, limit)
        with every_ledger(settings, ledger) as (ledgers, _), is_alone(ledgers) as alone:
            if not alone:
                return CacheUsage(reading.size, limit)
    with sweeping(settings, ledger, wait=False) as sweep:
        if sweep is None:
            return None
        before = sweep.size
        if before > limit:
            used = _used_records(plan, run)

            def is_in_use(item: Item) -> bool:
                return item.home == settings.state_folder and any(
                    record in used or record >> RUN_SHIFT == run.number for record in item.records
                )

            sweep.delete(
                sweep.choose(limit, is_in_use, _IrreplaceableCopy(settings, sweep, observer)),
                _MAX_SECONDS_AFTER_RUN,
            )
        stuck = sweep.size > limit and not sweep.out_of_time
        sweep.record_size(
            disk_usage.Stuck(settings.max_size.text, sweep.size, not sweep.alone) if stuck else None
        )
    if before <= limit:
        return None
    for error in sweep.unreadable:
        observer.note(f"warning: nothing is evicted from one environment: {error.message}")
    usage = CacheUsage(sweep.size, limit, len(sweep.evicted), sum(freed for _, freed in sweep.evicted))
    if sweep.evicted:
        observer.note(
            f"cache {format_size(before)} over its {format_size(limit)} limit; "
            f"evicted {count(usage.evicted_files, 'file')} ({format_size(usage.evicted_bytes)}): "
            + ", ".join(f"{t.files:,} {NOUNS[t.tier][t.files > 1]}" for t in _tiers(sweep.evicted))
        )
    _warn_of_failures(sweep, observer)
    if stuck and sweep.alone:
        observer.note(_working_set_warning(sweep.size, limit))
    return usage


class _IrreplaceableCopy:
    """Tells whether a file is the only copy of a `Manual` or kept result, which is never evicted.

    It reads the project's source only if a current result has to be evicted.
    """

    def __init__(self, settings: Settings, sweep: Sweep, observer: Observer) -> None:
        self._settings, self._sweep, self._observer = settings, sweep, observer
        self._unreachable = False
        self._warned: set[str] = set()

    @cached_property
    def _nodes(self) -> dict[str, Node] | None:
        try:
            return read_graph(self._settings, []).nodes
        except UsageError as error:
            self._observer.note(
                f"warning: no current result is evicted, since any could be Manual: {error.message}"
            )
            return None

    def __call__(self, item: Item) -> bool:
        return self._is_irreplaceable(item) and not (item.kind is Kind.STORE_HELD and self._is_in_store(item))

    def _is_in_store(self, item: Item) -> bool:
        try:
            if self._unreachable:
                return False
            if self._sweep.is_in_store(item):
                return True
            why = "the store no longer has it"
        except BarcaError as error:
            self._unreachable, why = True, error.message
        if item.node not in self._warned:
            self._warned.add(item.node)
            self._observer.note(f"warning: the result of {item.node} is not evicted: {why}")
        return False

    def _is_irreplaceable(self, item: Item) -> bool:
        if self._nodes is None:
            return True
        if node := self._nodes.get(item.node):
            return node.freshness == "manual" or (bool(node.keeps) and not is_dropped(node, item.key))
        # It is on another branch, or in a file that is read only when it is named.
        return Usage(self._sweep.ledgers[item.home]).was_manual(item.node)


def _used_records(plan: Plan, run: Run) -> set[int]:
    """Return the ids of the records that the run read or returned."""
    used: set[int] = set()
    for state in (*map(plan.states.__getitem__, plan.scope.outputs), *sources_of_keys(plan)):
        used.update(map(state.index.ids.__getitem__, state.rows if state.opened else ()))
    for state in map(plan.states.__getitem__, plan.progress.tallies):
        ran = [row for row, record in enumerate(state.index.ids) if record >> RUN_SHIFT == run.number]
        used.update(source.index.ids[row] for source, row in input_rows(state, [*ran, *state.steps]))
    return used


def _tiers(evicted: list[tuple[Item, int]]) -> list[TierTotal]:
    files, sizes = Counter[str](), Counter[str]()
    for item, freed in evicted:
        files[item.kind.tier] += 1
        sizes[item.kind.tier] += freed
    return [TierTotal(tier, files[tier], sizes[tier]) for tier in TIERS if files[tier]]


def _working_set_warning(size: int, limit: int) -> str:
    return (
        f"warning: cache working set {format_size(size)} is larger than max_size {format_size(limit)}; "
        "results will be recomputed often"
    )


def _warn_of_failures(sweep: Sweep, observer: Observer) -> None:
    for item, error in sweep.failed[:1]:
        more = f" and {len(sweep.failed) - 1:,} more" if len(sweep.failed) > 1 else ""
        observer.note(f"warning: cannot delete {item.path}{more}: {error}")
