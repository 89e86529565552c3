"""Listing the files that a pattern matches, each with a version that follows its content.

A bucket's own checksum or tag is used where there is one. Anything else is read and digested, since sizes
and times can stay the same through an edit, and differ between two checkouts.

A key that is left out has its files removed from sinks. So a listing is complete or an error, and a missing
folder or bucket is an error too.
"""

import fnmatch
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from typing import Any

from barca.errors import BarcaError
from barca.planner.observed import CODE, Fingerprints
from barca.settings.config import load_settings
from barca.settings.remote import PROTOCOLS, Access
from barca.store.remote import connections
from barca.text.redaction import redact

_TAGS = ("md5Hash", "crc32c", "ETag", "etag")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*(://|::)")
_WILDCARD = re.compile(r"[*?[]")
Listed = dict[str, dict[str, Any]]


def versions_of(
    pattern: str,
    project: str,
    fingerprints: Fingerprints | None,
    untracked: connections.Untracked = nullcontext,
) -> dict[str, str]:
    """Return the version of each file that a pattern matches.

    `project` is any folder of the project. `fingerprints` save reading a large local file that has not
    changed, and `untracked` is a worker's context in which reads are not tracked.
    """
    if not pattern:
        raise ValueError('file_versions() got an empty pattern. Give one such as "drop/*.csv".')
    pattern = re.sub(r"^(file|local)://", "", pattern)
    if not _URL.match(pattern):
        return _local(os.path.expanduser(pattern), fingerprints or Fingerprints(project, {}, lambda _: None))
    if "<redacted>@" in redact(pattern):
        raise ValueError(
            f"file_versions() would put the password of {redact(pattern)} into every key. "
            "Give it in [remote.storage_options] or BARCA_STORAGE_OPTIONS."
        )
    try:
        access = connections.for_worker(load_settings(project, os.environ), untracked).access
        in_bucket = pattern.partition("://")[0] in PROTOCOLS
        return _in_bucket(pattern, access) if in_bucket else _elsewhere(pattern, access)
    except connections.StoreError as error:
        raise OSError(f"{error.message}. Check the URL, the endpoint and the credentials.") from None
    except BarcaError as error:
        raise OSError(f"{error.message}. {error.remediation}") from None


def _local(pattern: str, fingerprints: Fingerprints) -> dict[str, str]:
    if os.path.isdir(pattern):
        folder, parts = pattern, ["**"]
    else:
        folder = _fixed_folder(pattern)
        parts = pattern.removeprefix(folder).split("/")
    os.scandir(folder or ".").close()
    found, here, paths = {}, os.getcwd(), sorted(set(_matching_files(folder, parts)))
    examined = fingerprints.examine([(CODE, os.path.join(here, path)) for path in paths])  # always by content
    for path, (version, _) in zip(paths, examined, strict=True):
        if version == "unreadable":
            raise OSError(f"file_versions() cannot read {path}. Make it readable, or narrow the pattern.")
        if version not in ("absent", "folder", "special"):
            found[path] = version
    return found


def _matching_files(path: str, parts: list[str]) -> Iterator[str]:
    """Yield the files that `glob.iglob` finds below `path`, but raise where a folder cannot be listed."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if not parts:
            if stat.S_ISREG(os.stat(path).st_mode):
                yield path
            return
        part, *rest = parts
        names = [part]
        if _WILDCARD.search(part):
            matches = fnmatch.filter(os.listdir(path or "."), part)
            names = [name for name in matches if part[0] == "." or name[0] != "."]
        if part == "**":
            yield from _matching_files(path, rest or ["*"])
        for name in names:
            yield from _matching_files(os.path.join(path, name), parts if part == "**" else rest)


def _in_bucket(url: str, access: Access) -> dict[str, str]:
    fs, _ = connections.filesystem(url, access)
    found = _remote(
        url, fs, lambda each, method, **options: connections.call(each, access, method, **options)
    )
    if not found:
        connections.check(_fixed_folder(url) if url.count("/") > 2 else url, access)
    return found


def _elsewhere(url: str, access: Access) -> dict[str, str]:
    """List any other fsspec filesystem, or a chain such as `zip://*.csv::s3://bucket/all.zip`."""
    from fsspec.core import url_to_fs

    fresh = {"skip_instance_cache": True, "use_listings_cache": False}
    protocols = [link.partition("://")[0] for link in url.split("::")]
    options = {name: access.options.get(PROTOCOLS.get(name, name), {}) | fresh for name in protocols}
    fs, _ = url_to_fs(url, **(options if "::" in url else options[protocols[0]]))
    connections.raise_listing_errors(fs, missing_ok=False)
    first, chained, rest = url.partition("::")
    found = _remote(
        first, fs, lambda each, method, **options: getattr(fs, method)(fs._strip_protocol(each), **options)
    )
    return {path + chained + rest: version for path, version in found.items()}


def _remote(url: str, fs: Any, call: Callable[..., Any]) -> dict[str, str]:
    """List a pattern's versions. `call(url, method, **options)` runs a method of the filesystem."""
    listed: Listed
    if url.endswith("/") or _WILDCARD.search(url):
        listed = call(url + "**" if url.endswith("/") else url, "glob", detail=True)
    else:
        try:  # `glob` would ask `exists`, which takes any error for a no
            listed = {fs._strip_protocol(url): (details := call(url, "info"))}
        except FileNotFoundError as error:
            cause = error.__cause__  # the HTTP filesystem raises this for every failure
            if cause and not isinstance(cause, FileNotFoundError) and getattr(cause, "status", 0) != 404:
                raise OSError(f"file_versions() cannot read {redact(url)}: {redact(str(cause))}") from None
            return {}
        if not _is_file(details):
            return _remote(url + "/", fs, call)
    # The library's paths lack the scheme, and may lack the host.
    folder = _fixed_folder(url)
    start = len(fs._strip_protocol(folder + "x")) - 1
    files = (path for path in sorted(listed) if _is_file(listed[path]) and not path.endswith("/"))
    return {folder + path[start:]: _version(fs, path, listed[path]) for path in files}


def _is_file(details: dict[str, Any]) -> bool:
    return details.get("type") != "directory"


def _version(fs: Any, path: str, details: dict[str, Any]) -> str:
    if tag := next(filter(None, map(details.get, _TAGS)), None):
        return str(tag).strip('"')
    content = hashlib.sha256()
    with fs.open(path, "rb") as file:
        while block := file.read(1 << 20):
            content.update(block)
    return content.hexdigest()[:32]


def _fixed_folder(pattern: str) -> str:
    """Return a pattern up to and including the last slash before any wildcard."""
    fixed = _WILDCARD.split(pattern, maxsplit=1)[0]
    return fixed[: fixed.rfind("/") + 1]
