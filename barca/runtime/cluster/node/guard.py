"""Failing a step on a node where it would behave differently from on the head.

That is when it uses a file that was left out or is outside the project, an environment variable that was
not sent, or another version of a package. It is also when it writes to the project's copy, or its result
has a path into the copy.
"""

import glob
import os
import pickle
import re
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any, NoReturn

from barca.planner import observed, paths, variables
from barca.planner.analysis.packages import ABSENT, installed
from barca.planner.changes import CLUSTER_NODE
from barca.runtime.cluster.node.bootstrap import NodeSession
from barca.runtime.cluster.protocol import IS_SINK, is_sink_path
from barca.runtime.messages import Setup
from barca.store.values import Packed
from barca.tracking import hooks
from barca.tracking.kernel import notifications
from barca.tracking.kernel.watch import Cause
from barca.tracking.recorder import BY_CHILD, BY_LIBRARY, COPIED, Watched, reads_for_the_user
from barca.tracking.watcher import Watcher

_RELATIVE = "Use a path relative to the project's root"


class NotOnCluster(BaseException):
    """A step cannot run on a node. It is no `Exception`, so that the step or a hook does not catch it."""


class GuardedWatcher(Watcher):
    def __init__(self, setup: Setup, session: NodeSession) -> None:
        super().__init__(setup.snapshot, setup.environ, setup.digests, session.own_folders)
        self._session, self._copy, self._tree = session, session.copy, session.bootstrap.tree
        self._entries = {entry.name: entry for entry in self._tree.entries}
        self._sink_folders = {os.path.dirname(pattern) for pattern in self._tree.sinks} - {""}
        self._withheld = dict.fromkeys(session.bootstrap.withheld, "")
        self._packages = installed(tuple(setup.snapshot.python_path))
        self._in_a_copy = session.node_folder + "/run-"
        self._fault = ""

    def begin(self, spec: Watched) -> None:
        self._fault = ""
        super().begin(spec)

    def end(self, keys: object = None) -> tuple[str, ...]:
        """Finish watching the step. An access that is refused only now belongs to a step that has failed
        already.
        """
        with suppress(NotOnCluster, OSError):
            self._kernel.collect()
        return super().end(keys)

    def _origin(self) -> str:
        return "\n".join((CLUSTER_NODE, self._copy.original, self.fingerprints.home))

    def other_version(self, wanted: Iterable[tuple[str, str]]) -> str:
        """Describe the first distribution whose version differs from the head's, or return ""."""
        for name, version in wanted:
            if (here := self._packages.version_of(name)) != version:
                has = f"no {name}" if here == ABSENT else f"{name} {here}"
                return f"the node {self._session.host} has {has}, and the head has " + (
                    "none" if version == ABSENT else f"{name} {version}"
                )
        return ""

    def check(self, packed: Packed | None) -> None:
        """Check a step that has returned. It may have caught an earlier refusal, so that is raised again."""
        with hooks.paused():
            if self._kernel.has_accesses:
                self._kernel.collect()
            if self._fault:
                raise NotOnCluster(self._fault)
            files = [name for kind, name in list(self._own) if kind == observed.FILE and name[0] != "/"]
            written = [name for name in (*self._files.written, *self._files.updatable) if name[0] != "/"]
            unwatched = hooks.report.SPAWNED in hooks.report.activity and not self._kernel.is_on
            if changed := next(filter(self._is_changed, [*written, *(files if unwatched else ())]), None):
                self._refuse(
                    f"it wrote {changed} in the project, of which a node has only a copy. Return the value "
                    "and use @sink, or write to a bucket. For scratch files, use tempfile"
                )
            # A sensor's version replaces these files' fingerprints, so a change would go unnoticed.
            covered = [name for name in files if self._spec and self._spec.cover.has(observed.FILE, name)]
            if changed := next(filter(self._is_changed, covered), None):
                self._refuse(f"it reads {changed}, which another step has changed in the node's copy")
            programs = [name for kind, name in list(self._own) if kind == BY_CHILD]
            self._refuse_withheld(self.fingerprints.variables_in(programs, True))
            self._refuse_withheld(self.fingerprints.variables_in(files if COPIED in self._own else [], False))
            if packed and _holds(packed, self._in_a_copy):
                self._refuse(f"its result holds a path into a node's copy of the project. {_RELATIVE}")

    def listed(self, path: str) -> None:
        self._refuse_above(path)
        super().listed(path)

    def matched(self, pattern: str) -> None:
        self._refuse_above(pattern)
        super().matched(pattern)

    def globbed(self, pattern: str) -> None:
        self._refuse_above(pattern)
        super().globbed(pattern)

    def _wrote(self, path: str, *details: Any, **named: Any) -> str | None:
        self._refuse_above(path)
        return super()._wrote(path, *details, **named)

    def _seen_by_kernel(self, access: notifications.Access, cause: Cause) -> None:
        if access[0] == notifications.LIST:
            self._refuse_above(access[1])
        super()._seen_by_kernel(access, cause)

    def variable(self, name: str) -> None:
        # A node may have credentials of its own.
        needed = variables.is_tracked(name) or not (
            variables.is_machine_specific(name) or name in self._environ
        )
        if self._spec and needed and name in self._withheld and reads_for_the_user():
            self._refuse_withheld([name])
        super().variable(name)

    def check_package(self, module: str) -> None:
        theirs = self._session.bootstrap.packages
        names = [name for name in self._packages.versions(module) if self._packages.is_distribution(name)]
        names += [module] if module in theirs else []
        if fault := self.other_version((name, theirs.get(name, ABSENT)) for name in names):
            self._refuse(f"{fault}. Install the same packages on every node")

    def check_listing(self, pattern: str) -> None:
        """Check a pattern of `file_versions`, which no hook sees. A folder stands for all that is in it."""
        with hooks.paused():
            path = os.path.join(self._copy.root, pattern)
            self._refuse_above(path)
            if "://" not in pattern and (name := self._name(path)):
                self._refuse_left_out(
                    self._left_out_of_matches(f"{name}/**" if os.path.isdir(path) else name, hidden=False)
                )

    def _name(self, path: str) -> str | None:
        name = super()._name(path)
        if (name is None or name[0] == "/") and self._spec and "\0" not in path:
            full = os.path.abspath(path)
            if full.startswith(f"{self._copy.root}/.git/"):
                self._refuse_left_out(self._left_out(observed.FILE, os.path.relpath(full, self._copy.root)))
            # The head's own path may exist here too, with other contents and unwatched.
            if self._copy.path(full) != full and not self._belongs_to_node(full):
                self._refuse(f"it uses {full}, which is the project's path on the head. {_RELATIVE}")
            if there := self._copy.above(full):
                leading = map(str, (there, *PurePath(there).parents))
                if not self._tree.beside.isdisjoint(leading):
                    self._refuse_above(full)
        return name

    def _refuse_above(self, path: str) -> None:
        if self._spec and (there := self._copy.above(path)):
            self._refuse(
                f"it uses {os.path.relpath(there, self._copy.original)}, which is outside the project and "
                "so stayed on the head. Move or link it into the project, or keep it in a bucket"
            )

    def _belongs_to_node(self, path: str) -> bool:
        return self._places.is_environment(path) or path.startswith(self._session.node_folder)

    def _note(self, kind: str, name: str, *details: Any, **named: Any) -> bool:
        if self._spec and (kind, name) not in self._own:
            with hooks.paused():
                self._examine(kind, name, self._spec)
        return super()._note(kind, name, *details, **named)

    def _examine(self, kind: str, name: str, spec: Watched) -> None:
        if kind in observed.ON_DISK:
            self._refuse_left_out(self._left_out(kind, name))
        elif kind == observed.PACKAGE:
            self.check_package(name)
        elif (kind, name) == COPIED:
            self._refuse_withheld(variables.named_by(variables.vocabulary(spec.code.words), self._withheld))
        elif kind == BY_LIBRARY and name in spec.code.words:
            self._refuse_withheld([name])

    def _left_out(self, kind: str, name: str) -> Iterable[tuple[str, str]]:
        left_out = self._tree.left_out
        if os.path.isabs(name):
            is_first_party = kind != observed.PATH and name.startswith(self._places.first_party)
            yield from [(name, "it is outside the project")] if is_first_party else []
            return
        if kind == observed.TREE:
            return
        if kind in (observed.GLOB, observed.NAMES):
            yield from self._left_out_of_matches(name, hidden=True)
            return
        stands_in = kind == observed.PATH and os.path.isdir(os.path.join(self._copy.root, name))
        real = os.path.relpath(os.path.realpath(os.path.join(self._copy.root, name)), self._copy.root)
        for each in (name, real):
            parts = each.split("/")
            above = ("/".join(parts[:end]) for end in range(1, len(parts) + (not stands_in)))
            yield from ((name, left_out[part]) for part in above if part in left_out)
        if is_sink_path(name, self._tree.sinks) or (kind == observed.FOLDER and name in self._sink_folders):
            yield name, IS_SINK

    def _left_out_of_matches(self, pattern: str, hidden: bool) -> Iterable[tuple[str, str]]:
        parts, root = pattern.split("/"), self._copy.root
        for end in range(1, len(parts) + 1):
            for found in glob.iglob(
                "/".join(parts[:end]), root_dir=root, recursive=True, include_hidden=hidden
            ):
                reason = self._tree.left_out.get(found := found.rstrip("/"))
                watched = paths.IGNORED_FOLDERS.isdisjoint(found.split("/"))
                if reason and watched and (end == len(parts) or os.path.isdir(f"{root}/{found}")):
                    yield found, reason
        for sink in self._tree.sinks:
            if fnmatchcase(sink, pattern) or is_sink_path(pattern, [sink]):
                yield sink, IS_SINK

    def _is_changed(self, name: str) -> bool:
        """Return whether a file differs from the head's. A removed temporary file or a new empty folder
        does not.
        """
        path, entry = os.path.join(self._copy.root, name), self._entries.get(name)
        if os.path.isdir(path):
            inside = (os.path.join(folder, each) for folder, _, names in os.walk(path) for each in names)
            return any(self._is_changed(os.path.relpath(each, self._copy.root)) for each in inside)
        if not os.path.lexists(path):
            return entry is not None
        status = os.lstat(path)
        if entry is None:  # unless it is reached through a link, and is there under another name
            real = os.path.relpath(os.path.realpath(path), self._copy.root)
            is_journal = not status.st_size and name.endswith(paths.JOURNALS)
            return not is_journal and (real == name or self._is_changed(real))
        return status.st_mtime_ns != entry.modified

    def _refuse_left_out(self, found: Iterable[tuple[str, str]]) -> None:
        for name, reason in found:
            self._refuse(f"it reads {name}, which was left out of the project's copy: {reason}")

    def _refuse_withheld(self, names: Iterable[str]) -> None:
        for name in (each for each in names if each in self._withheld):
            self._refuse(f'it reads {name}, which is set on the head and was not sent. Add env=["{name}"]')

    def _refuse(self, fault: str) -> NoReturn:
        self._fault = self._fault or fault
        raise NotOnCluster(fault)


def _holds(packed: Packed, text: str) -> bool:
    """Return whether a result has this text. For a table in memory, binary columns and metadata count too."""
    if not packed.is_table_in_memory:
        return packed.has_text(text)
    buffers: list[pickle.PickleBuffer] = []
    head = memoryview(pickle.dumps(packed, 5, buffer_callback=buffers.append))
    pieces = [head, *(each.raw() for each in buffers)]
    return any(re.search(re.escape(os.fsencode(text)), piece) for piece in pieces)
