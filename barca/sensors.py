"""Helpers that observe external state, to call inside a `@sensor`."""

from __future__ import annotations

from barca import current_worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from os import PathLike


def file_versions(pattern: str | PathLike[str], /) -> dict[str, str]:
    """Return `{path: version}` for the files that match a local or fsspec glob, or that are in a folder.

    A version changes whenever its file's content does. Each path begins as the pattern does.
    """
    import os

    if worker := current_worker.get():
        return worker.file_versions(os.fspath(pattern))
    from barca.store.file_versions import versions_of

    return versions_of(os.fspath(pattern), os.getcwd(), None)
