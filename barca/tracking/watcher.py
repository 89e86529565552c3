"""Turning what the hooks report into a step's evidence.

Inside the project Barca watches: each file, listing, pattern and variable is fingerprinted when it
is first read (see `sightings`). What a holder read earlier in this worker (see `holders`) counts for
every step that the holder serves. A holder's reads form a chain, so that each is recorded once.
"""

import ast
import glob
import os
import sys
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Protocol

from barca.planner import evidence, variables
from barca.planner.code.reach import Code
from barca.planner.evidence import CODE, FILE, GLOB, PACKAGE, UNKNOWN, VARIABLE, Digests, Fingerprints, Item
from barca.planner.hashing import bytes_digest
from barca.planner.records import Reads
from barca.planner.snapshot import Snapshot
from barca.tracking import hooks, importing
from barca.tracking.cached_reads import UNPLANNED, Holder, Holders, Suspect
from barca.tracking.file_access import Sightings, Territory, files_of
from barca.tracking.importing import is_users

_PASS_THROUGH = ("<frozen os>", "<frozen _collections_abc>", "<frozen posixpath>")
_BARCA = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_DATABASES = (".db", ".db3", ".ddb", ".duckdb", ".sqlite", ".sqlite3")
_RECHECK_SPACING = 10
"""Checking a holder's files again may take one part in this many of a worker's time."""

# Hints: what they amount to depends on the step that inherits them.
COPIED: Item = ("copied the environment", "")
BY_LIBRARY, _BRANCH = "variable read by a library", "reads of a branch"
_BY_NAME: Item = ("a library reached project code by its name", "")
_HINTS = (COPIED[0], _BY_NAME[0], BY_LIBRARY, _BRANCH)


class Watched(Protocol):
    """What the watcher needs to know of a step's node."""

    kind: str
    code: Code
    spoken_for: frozenset[str]


class _Held:
    def __init__(self) -> None:
        self.chain = ""  # the id of `reads`
        self.reads: dict[Item, str] = {}
        self.hints: set[Item] = set()
        self.databases: set[str] = set()
        self.is_connection = False
        self.recheck_at = 0.0


class Watcher:
    """A `hooks.Listener`, for one step at a time."""

    def __init__(self, snapshot: Snapshot, environ: dict[str, str], digests: Digests) -> None:
        self._snapshot, self._environ = snapshot, environ
        self._territory, self._holders = Territory(snapshot), Holders(snapshot)
        self.fingerprints = Fingerprints(snapshot.root, environ, digests.get)
        self.unsent: dict[str, Reads] = {}
        self._sent: set[str] = set()
        self._held: dict[Holder, _Held] = {}
        self._loaded: dict[str, str] = {}  # the digest of each first-party file as it was imported
        self._dotenv_files: set[Item] = set()
        self._unplanned_serves_all = self._missed = False
        self._spec: Watched | None = None
        self._sightings = Sightings(self.fingerprints)
        self._own: set[Item] = set()
        self._suspected: dict[Suspect, set[Item]] = {}
        self._made_by_holders: set[str] = set()
        self.on_read: Callable[[Item], None] | None = None  # takes them in place of the step
        importing.watch(self._imported, self._not_found)

    @property
    def written(self) -> set[str]:
        return self._sightings.written

    @property
    def kind(self) -> str | None:
        """Of the step that is running."""
        return self._spec.kind if self._spec else None

    def begin(self, spec: Watched) -> None:
        self._sightings = Sightings(self.fingerprints)
        self._own, self._suspected, self._made_by_holders = set(), {}, set()
        hooks.report.activity.clear()
        for held in self._serving(spec.code) if self._held else ():
            for name in held.databases:  # a kept connection is used without being opened again
                with hooks.paused():
                    self._sightings.see_database(name)
        self._spec = spec

    def end(self) -> tuple[str, ...]:
        """The ids of the step's reads: its own, then those it inherits."""
        spec, self._spec = self._spec, None
        assert spec
        if not (self._own or self._suspected or self._held or self.written or self._missed):
            return ()
        try:
            return self._conclude(spec.code)
        except Exception:
            self.missed()
            return (self._identify(evidence.MISSED),)

    def taken_now(self, item: Item, code: Code) -> dict[Item, str]:
        """The evidence that one read amounts to, where there is no end of a step to wait for."""
        items = self._variables({item}, code, ()) if item[0] in _HINTS else [item]
        return {
            each: self._fingerprint(each) if each[0] == CODE else self.fingerprints.take(*each)
            for each in items
            if not self._sightings.is_output(each)
        }

    def missed(self) -> None:
        """A holder may have kept the read, so nothing that this worker makes from now on can be reused."""
        self._missed = True

    def loaded(self, path: str, data: bytes) -> None:
        """A first-party file is being imported."""
        self._loaded[path] = bytes_digest(data)[:32]
        file, item = self._snapshot.files.get(path), (CODE, path.removeprefix(self._territory.root))
        if file and file.has_nodes:
            return
        items = [item]
        if not file:
            self._holders.unplanned.add(path)
            items += filter(None, map(self._package, _imports(data)))
            importing_now = False
            for each in items:
                importing_now = self._note(*each)
            # Loaded in a way that the source does not show (a pickle, an entry point): any step may do so.
            self._unplanned_serves_all |= not (importing_now or self._spec and self._spec.code.loads_code)
        self._suspected.setdefault(UNPLANNED, set()).update(items)

    def uses_package(self, module: str) -> None:
        """The step gets an object of this package without importing it, as with a table input."""
        if (
            self._spec
            and f"package {module}" not in self._spec.code.parts
            and (item := self._package(module))
        ):
            self._own.add(item)

    def branched(self, ids: Iterable[str]) -> None:
        for each in filter(None, ids):
            self._note(_BRANCH, each)

    def read(self, path: str) -> None:
        if not (name := self._name(path)):
            return
        if variables.is_dotenv(name):
            self._dotenv_files.add((evidence.DOTENV, name))
            self._note(evidence.DOTENV, name)
            return
        for suffix in ("", *evidence.JOURNALS) if name.endswith(_DATABASES) else ("",):
            self._note(FILE, name + suffix)

    def opened(self, path: str) -> None:
        if name := self._name(path):
            for item in self._sightings.see_database(name):
                self._note(*item)

    def listed(self, path: str) -> None:
        if name := self._name(path):
            self._note(evidence.FOLDER, name)

    def probed(self, path: str) -> None:
        if (name := self._name(path)) and name != ".":
            self._territory.follow(name)
            self._note(evidence.PATH, name)

    def sized(self, path: str) -> None:
        if name := self._name(path):
            self._note(evidence.SIZE, name)

    def dated(self, path: str) -> None:
        if name := self._name(path):
            self._note(evidence.TIME, name)

    def matched(self, pattern: str) -> None:
        pattern = os.path.normpath(os.path.join(glob.escape(os.getcwd()), pattern))
        root = self._territory.root
        if pattern.startswith(glob.escape(root)):
            pattern = root + pattern.removeprefix(glob.escape(root))
        if name := self._name(pattern):
            self._note(GLOB, name)

    def wrote(self, path: str) -> None:
        if (name := self._name(path)) and (spec := self._spec):
            self.written.add(name)
            if any(isinstance(each, Holder) for each in self._holders.on_stack(spec.code)[0]):
                self._made_by_holders.add(name)

    def mentioned(self, path: str) -> None:
        """No evidence, since most such words are no paths."""

    def variable(self, name: str) -> None:
        if not self._spec:
            return
        if variables.counts(name):
            self._note(VARIABLE if reads_for_the_user() else BY_LIBRARY, name)
            if (
                self._dotenv_files
                and reads_for_the_user()
                and os.environ.get(name) != self._environ.get(name)
            ):
                for item in list(self._dotenv_files):  # an earlier step may have loaded it
                    self._note(*item)

    def environment(self) -> None:
        if self._spec and reads_for_the_user():
            self._note(*COPIED)

    def unpickled(self, name: str) -> None:
        module, _, member = name.partition(":")
        path = self._snapshot.modules.get(module, (None, None))[0]
        if not (path and (spec := self._spec)):
            return
        label = path.removeprefix(self._territory.root)
        is_kept = any(isinstance(each, Holder) for each in self._holders.on_stack(spec.code)[0])
        if is_kept or f"helper {label}:{member}" not in spec.code.parts:
            self._note(*_BY_NAME)
            self._imported(module, path)

    def _imported(self, module: str, path: str) -> None:
        if path in self._loaded:
            self._note(*_BY_NAME)
            self._note(CODE, path.removeprefix(self._territory.root))
        elif item := self._package(module):
            self._note(*item)

    def _not_found(self, module: str, paths: list[str]) -> None:
        with hooks.paused():
            self._imported(module, "")
            for path in paths:
                self.probed(path)

    def _package(self, module: str) -> Item | None:
        top = module.partition(".")[0]
        known = top in sys.stdlib_module_names or top == "barca" or top in self._snapshot.modules
        return None if known else (PACKAGE, top)

    def _name(self, path: str) -> str | None:
        return self._territory.name(path) if self._spec else None

    def _note(self, kind: str, name: str) -> bool:
        """Returns whether an import made the read."""
        spec, item = self._spec, (kind, name)
        if not spec:
            return False
        if self.on_read:
            self.on_read(item)
            return False
        suspects, importing_now = self._holders.on_stack(spec.code)
        if kind in evidence.ON_DISK:
            spoken_for = kind in evidence.SPOKEN and name in spec.spoken_for
            # These need no fingerprint, which spares reading a large file twice, unless a holder keeps them.
            if not (spoken_for or self._sightings.is_output(item)) or any(
                isinstance(each, Holder) for each in suspects
            ):
                self._sightings.see(item)
        if not importing_now:
            self._own.add(item)
        for suspect in suspects:
            self._suspected.setdefault(suspect, set()).add(item)
        return importing_now

    def _serving(self, code: Code) -> list[_Held]:
        everyone = UNPLANNED if self._unplanned_serves_all else None
        return [held for holder, held in self._held.items() if holder == everyone or holder.serves(code)]

    def _conclude(self, code: Code) -> tuple[str, ...]:
        sightings = self._sightings
        sightings.settle_databases()
        own = list(self._own)  # a thread that the step left running may still add to it
        hints = {item for item in own if item[0] in _HINTS}
        reads = self._inputs(item for item in own if item not in hints)
        for suspect, holder in self._holders.confirmed(list(self._suspected), code):
            self._hold(holder, list(self._suspected[suspect]), reads)
        inherited = set()
        for held in self._serving(code):
            hints |= held.hints
            inherited.add(self._inherit(held))
            if held.is_connection:
                files = (item for name in held.databases for item in files_of(name))
                inherited.add(self._identify(self._inputs(files)))
        if _BY_NAME in hints and UNPLANNED in self._held:
            inherited.add(self._inherit(self._held[UNPLANNED]))
            hints |= self._held[UNPLANNED].hints
        inherited.update(name for kind, name in hints if kind == _BRANCH)
        reads |= {item: self._fingerprint(item) for item in self._variables(hints, code, reads)}
        if self.written:
            reads[evidence.WROTE] = ""
        if self._missed:
            reads |= evidence.MISSED
        ids = (self._identify(reads), *sorted(inherited - {""}))
        return ids if any(ids) else ()

    def _inputs(self, items: Iterable[Item]) -> dict[Item, str]:
        return {item: self._fingerprint(item) for item in items if not self._sightings.is_output(item)}

    def _fingerprint(self, item: Item) -> str:
        kind, name = item
        if kind == CODE:
            return self._loaded[os.path.join(self._territory.root, name)]
        return self._sightings.confirmed(item) if kind in evidence.ON_DISK else self.fingerprints.take(*item)

    def _hold(self, holder: Holder, items: list[Item], confirmed: dict[Item, str]) -> None:
        held, sightings, fresh = self._held.setdefault(holder, _Held()), self._sightings, {}
        if databases := sightings.databases.intersection(name for _, name in items):
            held.databases |= databases
            held.is_connection = self._holders.is_connection(holder)
        live = {item for name in databases for item in files_of(name)} if held.is_connection else ()
        for item in items:
            if item[0] in _HINTS:
                held.hints.add(item)
            elif item in live:
                continue
            elif not sightings.is_output(item):
                fresh[item] = confirmed.get(item) or self._fingerprint(item)
            elif item[1] not in self._made_by_holders:
                fresh[item] = sightings.first.get(item, UNKNOWN)
        self._extend(held, fresh)

    def _extend(self, held: _Held, reads: dict[Item, str]) -> None:
        if fresh := {item: value for item, value in reads.items() if held.reads.get(item) != value}:
            held.reads |= fresh
            held.chain = self._identify(fresh, held.chain)

    def _inherit(self, held: _Held) -> str:
        """A holder may be lazy, as a scan is, so a file that has changed under it is unknown."""
        if (started := time.perf_counter()) >= held.recheck_at:
            files = [item for item, then in held.reads.items() if item[0] in (FILE, GLOB) and then != UNKNOWN]
            self._extend(held, {i: UNKNOWN for i in files if self.fingerprints.take(*i) != held.reads[i]})
            held.recheck_at = started + _RECHECK_SPACING * (time.perf_counter() - started)
        outputs = {(kind, name) for name in self.written for kind in evidence.ON_DISK} & held.reads.keys()
        if any(map(self._sightings.is_output, outputs)):
            return self._identify(
                {i: then for i, then in held.reads.items() if not self._sightings.is_output(i)}
            )
        return held.chain

    def _variables(self, hints: set[Item], code: Code, reads: Iterable[Item]) -> list[Item]:
        """Of the variables that passed through libraries and copies, those that this step could mean."""
        found = [(VARIABLE, name) for kind, name in hints if kind == BY_LIBRARY and name in code.words]
        if COPIED in hints:
            found.append((evidence.ENVIRONMENT, variables.vocabulary(code.words)))
            for kind, name in reads:
                if kind == FILE:
                    path = os.path.join(self._territory.root, name)
                    found += [(VARIABLE, each) for each in variables.placeholders_in(path)]
        return found

    def _identify(self, items: dict[Item, str], earlier: str = "") -> str:
        if not items:
            return ""
        reads = Reads(tuple(sorted((kind, name, value) for (kind, name), value in items.items())), earlier)
        identity = evidence.reads_id(reads)
        if identity not in self._sent:
            self._sent.add(identity)
            self.unsent[identity] = reads
        return identity


def _imports(source: bytes) -> Iterable[str]:
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:
        return  # compiling it is about to say so
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def reads_for_the_user() -> bool:
    """Whether the environment is being touched by project code, or by a library that does so on request."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        path = frame.f_code.co_filename
        if not (path in _PASS_THROUGH or path.startswith(_BARCA) or frame.f_code.co_name == "<barca hook>"):
            return is_users(path) or variables.is_settings_library(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    return False
