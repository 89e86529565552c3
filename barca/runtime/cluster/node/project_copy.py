"""The copy of the project that a run's workers on one node share, and the mapping of paths into it.

What was left out has a placeholder, an empty folder or a broken link, so that listings match the head's.
The copy is nested as deeply as the project, in otherwise empty folders, so that a path with `..` can be
mapped back to the head.
"""

import marshal
import os
import shutil
import stat
from collections.abc import Iterable
from functools import partial
from types import CodeType

from msgspec import structs

from barca.errors import InfraError
from barca.planner.analysis.reach import Code, Place
from barca.planner.snapshot import Snapshot
from barca.runtime.cluster.blobs import BlobCache, write_pieces
from barca.runtime.cluster.protocol import Entry, Tree
from barca.system.file_locks import locked_file

_NOWHERE = "/nonexistent/left-out-by-barca"


class ProjectCopy:
    def __init__(self, run_folder: str, original: str) -> None:
        self._folder, self.original = run_folder, original
        self._top = f"{run_folder}/project"
        self.root = self._top + original.rstrip("/")

    def make(self, tree: Tree, blobs: BlobCache) -> None:
        with locked_file(f"{self._folder}/lock"):
            if os.path.exists(self.root):
                return
            staging = f"{self._folder}/staging"
            shutil.rmtree(staging, ignore_errors=True)
            os.makedirs(f"{staging}/root")
            for digest, blob in tree.blobs.items():
                if not blobs.link(digest, f"{staging}/{digest}", partial(write_pieces, blob.pieces)):
                    raise InfraError("the project was damaged on its way to a node", "Run the command again.")
            for entry in tree.entries:
                _create(entry, staging)
            for entry in reversed(tree.entries):
                os.utime(f"{staging}/root/{entry.name}", ns=(entry.modified,) * 2, follow_symlinks=False)
            os.makedirs(os.path.dirname(self.root), exist_ok=True)
            os.rename(f"{staging}/root", self.root)
            shutil.rmtree(staging)

    def path(self, path: str) -> str:
        """Map a path on the head to the copy. A path outside the project stays as it is."""
        inside = f"{path}/".startswith(os.path.join(self.original, ""))
        return self.root + path.removeprefix(self.original.rstrip("/")) if inside else path

    def above(self, path: str) -> str | None:
        """If a path leaves the copy through `..`, return the path that it means on the head."""
        full = os.path.join(os.path.abspath(path), "")
        climbs = full.startswith(f"{self._top}/") and not full.startswith(f"{self.root}/")
        return os.path.normpath(full.removeprefix(self._top)) if climbs else None

    def snapshot(self, snapshot: Snapshot) -> Snapshot:
        path = self.path
        return structs.replace(
            snapshot,
            root=self.root,
            python_path=list(map(path, snapshot.python_path)),
            search_path=list(map(path, snapshot.search_path)),
            modules={
                name: (file and path(file), folder and path(folder))
                for name, (file, folder) in snapshot.modules.items()
            },
            files={
                path(name): structs.replace(
                    file, code=marshal.dumps(_moved(marshal.loads(file.code), path(name)))
                )
                for name, file in snapshot.files.items()
            },
        )

    def code(self, code: Code) -> Code:
        def moved(places: Iterable[Place]) -> frozenset[Place]:
            return frozenset((self.path(file), line) for file, line in places)

        return structs.replace(code, places=moved(code.places), memoizing=moved(code.memoizing))


def _create(entry: Entry, staging: str) -> None:
    """Create an entry. A file is copied and never linked, since a step may write to it, and a new link
    changes its ctime.
    """
    path = f"{staging}/root/{entry.name}"
    if stat.S_ISDIR(entry.mode):
        os.mkdir(path)
    elif stat.S_ISLNK(entry.mode):
        os.symlink(entry.link or _NOWHERE, path)
    elif entry.secret is not None:
        with open(path, "wb") as file:
            file.write(entry.secret)
    else:
        with open(f"{staging}/{entry.blob}", "rb") as blob, open(path, "wb") as file:
            blob.seek(entry.offset)
            for start in range(0, entry.size, 1 << 20):
                file.write(blob.read(min(1 << 20, entry.size - start)))
        os.chmod(path, stat.S_IMODE(entry.mode) | stat.S_IRUSR)


def _moved(code: CodeType, path: str) -> CodeType:
    constants = tuple(_moved(each, path) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=path, co_consts=constants)
