"""Helpers that observe external state, to call inside a `@sensor`."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from os import PathLike


def _outside_a_run(pattern: str) -> dict[str, str]:
    import os

    from barca.store.file_versions import versions_of

    return versions_of(pattern, os.getcwd(), None)


list_versions: Callable[[str], dict[str, str]] = _outside_a_run
"""A worker replaces it with one that knows the digests of earlier runs."""


def file_versions(pattern: str | PathLike[str], /) -> dict[str, str]:
    """`{path: version}` for the files that match a local or fsspec glob, or that are in a folder.

    A version changes whenever its file's content does. Each path begins as the pattern does.
    """
    import os

    return list_versions(os.fspath(pattern))
