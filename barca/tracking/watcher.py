"""Turning the accesses recorded during a step into its observed dependencies.

Barca watches code, packages, files and environment variables, whoever reads them. A step depends on what it
read itself, and on the cached reads that it inherits from imports and memoised helpers that ran earlier in
this worker: see `cached_reads`.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from barca.planner import observed, variables, written_files
from barca.planner.analysis.reach import Code
from barca.planner.hashing import digest
from barca.planner.observed import CODE, FILE, PACKAGE, UNKNOWN, VARIABLE, Digests, Item
from barca.planner.snapshot import Snapshot
from barca.store.values import Packed
from barca.tracking import hooks
from barca.tracking.cached_reads import UNPLANNED, Holder
from barca.tracking.file_access import files_of
from barca.tracking.hooks import report
from barca.tracking.implicit import SETTINGS_FILES, NodeTraits, PackageChanges
from barca.tracking.inherited_reads import HeldReads, ReadIds
from barca.tracking.kernel import watch
from barca.tracking.recorder import (
    BRANCH,
    BY_CHILD,
    BY_LIBRARY,
    BY_NAME,
    COPIED,
    HINTS,
    SPAWNED,
    Recorder,
    Watched,
)

_TIME_ZONE = (VARIABLE, "TZ")


class Watcher(Recorder):
    """Watches a worker's steps. Call `begin` before each step and `end` after it."""

    def __init__(
        self, snapshot: Snapshot, environ: dict[str, str], digests: Digests, own_folders: Iterable[str] = ()
    ) -> None:
        """`own_folders` are those that Barca or Ray use while a step runs."""
        super().__init__(snapshot, environ, digests, own_folders)
        self.ids = ReadIds(self._origin, self._places.first_party)
        self.writes: list[written_files.Write] = []  # of the last step
        self._held: dict[Holder, HeldReads] = {}
        self._traits, self._package_changes = NodeTraits(snapshot), PackageChanges(snapshot)
        self._results: list[Packed] = []
        with hooks.paused():
            self._settings_files = {name: self._here.take(FILE, name) for name in SETTINGS_FILES.values()}

    @property
    def kind(self) -> str | None:
        """The kind of the step that is running."""
        return self._spec.kind if self._spec else None

    @property
    def has_written(self) -> bool:
        """Whether the last step may have changed files."""
        return bool(self._files.written) or self._ran_unwatched or self._is_watched_coarsely

    def needs_fresh_worker(self, spec: Watched) -> bool:
        """Return whether this step must run in another worker.

        A task may need `sudo`, which the kernel watch prevents. An asset or a sensor must not inherit what
        a task read unwatched.
        """
        if spec.kind != "task":
            return self._ran_unwatched
        return self._kernel.is_on and os.geteuid() != 0 and self._traits.of(spec).may_start_programs

    def begin(self, spec: Watched) -> None:
        """Start recording a step, with the kernel watch on if the step may use native code."""
        if self._is_used:
            self._forget_step()
        self._spec = spec
        report.activity.clear()
        traits = self._traits.of(spec)
        if self._kernel.is_on or self._held or report.unhooked_code or traits.has_unhooked_package:
            with hooks.paused():
                self._holders.note_processes()
                for held in self._serving(spec.code):
                    for name in held.databases:  # a kept connection is used without being opened again
                        self._files.see_database(name)
                        self._is_used = True
                if self._kernel.is_on:
                    self._kernel.begin(spec.code)
                elif traits.has_unhooked_package or self._may_use_unhooked_code(spec):
                    self.unhooked()

    def imported(self) -> None:
        """Note that the step's module has been imported and its function is about to be called."""
        if self._kernel.is_on:
            with hooks.paused():
                self._kernel.imported()

    def resume(self, computation: str, path: str, start_afresh: Callable[[], None]) -> None:
        """Take on the reads that earlier attempts logged at `path`, and log this one's there too.

        If they were of another `computation`, or have changed, call `start_afresh` first. Call this with the
        hooks paused.
        """
        from barca.tracking.read_log import ReadLog, earlier_reads

        spec = self._spec
        assert spec
        computation = digest(computation, *self._variables(self._named_in(spec.code)).values())
        if not (earlier := earlier_reads(path, computation, self.fingerprints)):
            start_afresh()
        log = self._log = ReadLog(path, self.fingerprints)
        if not earlier:
            log.begin(computation)
        self._kernel.log_to(log.descriptor)
        if self._kernel.has_accesses:
            self._kernel.collect()
        for name in list(self._files.written):
            log.wrote(name, self._files.was_read_first(name))
        for item in self._own.union(*self._by_candidate.values(), *self._serving(spec.code)):
            self._log_read(log, item, spec)
        for item in earlier[0] if earlier else ():
            if item[0] == CODE:  # which this attempt need not import
                self._loaded.setdefault(os.path.join(self._places.root, item[1]), self._here.take(*item))
            self._note(*item)
        for access in earlier[1] if earlier else ():
            self._seen_by_kernel(access, watch.Cause([], False))

    def returned(self, result: Packed) -> None:
        """Keep a result, so that `end` can tell which written files it names."""
        self._results.append(result)

    def end(self, keys: object = None) -> tuple[str, ...]:
        """Stop recording, and return the ids of the step's own reads followed by those that it inherits.

        `keys` distinguish the step from the node's other steps. Call this with the hooks paused.
        """
        spec, self.writes = self._spec, []
        assert spec
        try:
            if self._kernel.has_accesses:
                self._kernel.collect()
            self._spec = None
            ids = self._conclude(spec, keys) if self._is_used or self._held else ("",)
            if implied := self._implied(spec):
                ids += (self.ids.of(implied),)
            return ids if any(ids) else ()
        except Exception:
            self.missed()
            return (self.ids.of(observed.MISSED),)
        finally:
            self._spec = None
            self._kernel.end()
            self._results.clear()
            if log := self._log:
                self._log = None
                with suppress(OSError):
                    log.end(list(self._files.written))
                    self._kernel.log_to()

    def _origin(self) -> str:
        return self._here.take(*observed.ORIGIN)

    def _may_use_unhooked_code(self, spec: Watched) -> bool:
        """Return whether the step may call native code that an earlier step loaded."""
        uses_packages = self._traits.of(spec).packages or spec.code.loads_code
        spared = set() if uses_packages or not self._kernel.is_refused else {report.IN_A_PACKAGE}
        return bool(report.unhooked_code - spared)

    @property
    def _is_watched_coarsely(self) -> bool:
        return (observed.TREE, "") in self._own

    def _implied(self, spec: Watched) -> dict[Item, str]:
        """Return the dependencies that no access shows: those in `implicit`, and the root's path."""
        traits, found = self._traits.of(spec), dict(observed.MISSED) if self._missed else {}
        if traits.uses_local_time:
            found[_TIME_ZONE] = self._here.take(*_TIME_ZONE)
        for name in traits.settings_files:
            found[FILE, name] = self._settings_files[name]
        if traits.packages:
            changed = self._package_changes.among(traits.packages, report.SPAWNED in report.activity)
            found |= dict.fromkeys(((PACKAGE, name) for name in changed), UNKNOWN)
        for result in self._results if spec.kind == "asset" else ():
            if result.has_path(self._snapshot.root):
                found[observed.ROOT] = self._snapshot.root
                break
        return found

    def _serving(self, code: Code) -> list[HeldReads]:
        """Return the cached reads that a step with this code inherits."""
        everyone = UNPLANNED if self._unplanned_serves_all else None
        serves = self._holders.serves
        return [held for holder, held in self._held.items() if holder == everyone or serves(holder, code)]

    def _conclude(self, spec: Watched, keys: object) -> tuple[str, ...]:
        """Fingerprint the step's reads and writes, and store those that later steps will inherit."""
        code, files = spec.code, self._files
        if self._native.in_children or self._is_watched_coarsely:
            self._end_joblib_workers()
        if self._native.in_process or self._native.in_children:
            self._native.simplify([self._own, *self._by_candidate.values()], files)
        files.settle_updates()
        own = list(self._own)  # a thread that the step left running may still add to it
        hints = {item for item in own if item[0] in HINTS}
        reads = self._inputs(item for item in own if item[0] not in HINTS)
        for candidate, holder in self._holders.confirmed(list(self._by_candidate), code):
            self._hold(holder, list(self._by_candidate[candidate]), reads)
        inherited, serving = set(), self._serving(code)
        written = (
            {
                item
                for name in files.written
                for kind in observed.ON_DISK
                if files.is_output(item := (kind, name))
            }
            if self._held
            else set()
        )
        if UNPLANNED in self._held and (BY_NAME in hints or any(BY_NAME in held.hints for held in serving)):
            serving.append(self._held[UNPLANNED])
        for held in serving:
            hints |= held.hints
            inherited.add(held.inherit(written))
            if held.is_connection:
                inherited.add(self.ids.of(self._inputs(i for name in held.databases for i in files_of(name))))
                self._written_by_import.difference_update(
                    i[1] for name in held.databases for i in files_of(name)
                )
        inherited.update(name for kind, name in hints if kind == BRANCH)
        if SPAWNED in hints:
            inherited.add(self.ids.of(self._variables(self._named_in(code))))
        reads |= self._variables(self._hinted_variables(hints, code, reads))
        if files.written and spec.kind == "asset":
            reads |= self._outputs(digest(spec.module, spec.function, repr(keys))[:12])
        return (self.ids.of(reads), *sorted(inherited - {""}))

    def _end_joblib_workers(self) -> None:
        if self._is_watched_coarsely or any(kind == FILE for kind, _ in self._native.in_children):
            watch.end_joblib_workers()

    def _outputs(self, writer: str) -> dict[Item, str]:
        """Return the files that the step wrote. A branch or a Ray task counts as having returned None."""
        results, found = self._results, {}

        def is_named(text: str, whole: bool) -> bool:
            return any(result.has_text(text, whole) for result in results)

        returns_nothing = all(result.data == b"null" for result in results)
        for write, role in self._files.writes(writer, is_named, returns_nothing, self._written_by_import):
            self.writes.append(write)
            found[observed.OUTPUT, write.name] = str(written_files.Output(role, writer, write.span.left))
        return found

    def _inputs(self, items: Iterable[Item]) -> dict[Item, str]:
        """Return the fingerprints of those items that are not the step's own output."""
        on_disk, found = [], {}
        for item in items:
            kind, name = item
            if kind in observed.ON_DISK:
                if not self._files.is_output(item):
                    on_disk.append(item)
            elif kind == CODE:
                found[item] = self._loaded[os.path.join(self._places.root, name)]
            elif item in observed.MISSED:
                found[item] = UNKNOWN
            else:
                found[item] = self._here.take(kind, name)
                if kind == PACKAGE and self._package_changes.among(_distributions_in(found[item]), False):
                    found[item] = UNKNOWN
        return found | self._files.confirmed(on_disk, self._is_watched_coarsely)

    def _hold(self, holder: Holder, items: list[Item], confirmed: dict[Item, str]) -> None:
        """Add reads to those that a holder has cached for later steps."""
        files = self._files
        held = self._held.get(holder) or self._held.setdefault(holder, HeldReads(self.ids, self.fingerprints))
        if databases := files.databases.intersection(name for _, name in items):
            held.databases |= databases
            held.is_connection = self._holders.is_connection(holder)
        live = {item for name in databases for item in files_of(name)} if held.is_connection else set()
        if files.written and self._holders.is_connection(holder):  # its tables last only as long as the step
            live.update(item for item in items if files.is_scratch(item[1]))
        held.hints.update(item for item in items if item[0] in HINTS)
        items = [item for item in items if item[0] not in HINTS and item not in live]
        fresh = {item: confirmed[item] for item in items if item in confirmed}
        fresh |= self._inputs(item for item in items if item not in confirmed)
        for item in items:
            if item not in fresh and item[1] in files.written and item[1] not in self._written_by_holders:
                fresh[item] = files.first.get(item, UNKNOWN)  # the step has written what the holder read
        held.extend(fresh)

    def _named_in(self, code: Code) -> list[Item]:
        """Return the variables that a child process may read, going by the strings in the step's code."""
        words = (word for word in code.words if word.isupper() or word in self._environ)
        return [_TIME_ZONE, *((VARIABLE, word) for word in words if variables.is_tracked(word))]

    def _hinted_variables(self, hints: set[Item], code: Code, reads: Iterable[Item]) -> list[Item]:
        """Return the variables, of all that libraries and children could see, that the step's files name."""
        names = [name for kind, name in hints if kind == BY_LIBRARY and name in code.words]
        names += self.fingerprints.variables_in([name for kind, name in hints if kind == BY_CHILD], True)
        if COPIED not in hints:
            return [(VARIABLE, name) for name in names]
        names += self.fingerprints.variables_in([name for kind, name in reads if kind == FILE], False)
        return [(observed.ENVIRONMENT, variables.vocabulary(code.words)), *((VARIABLE, n) for n in names)]

    def _variables(self, items: Iterable[Item]) -> dict[Item, str]:
        return {item: self._here.take(*item) for item in items}


def _distributions_in(fingerprint: str) -> list[tuple[str, str]]:
    return [entry.partition("=")[::2] for entry in fingerprint.split()]
