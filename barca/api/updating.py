"""`get` and `run`, in the caller."""

from __future__ import annotations

import sys

from barca import branches
from barca.api.arguments import check_keywords
from barca.api.rpc_client import WHERE, ask
from barca.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    Document = dict[str, Any]

_REFRESHING = ("refresh", "refresh_all", "cascade")
_KEYWORDS = (
    *_REFRESHING,
    *("partition", "batch", "dry_run", "prune", "take_over", "output", "expires", "agent", "reader"),
    *WHERE,
)


def update(command: str, targets: object, files: tuple[object, ...], keywords: Document) -> Any:
    check_keywords(command, keywords, _KEYWORDS)
    if branches.in_barcas_process and not keywords.get("dry_run"):
        raise _nested(command)
    where = {name: keywords.pop(name) for name in WHERE if name in keywords}
    options = keywords | {"targets": targets, "files": files}
    if keywords.get("dry_run") or keywords.get("output", "value") != "value":
        return ask(command, options, where)["returned"]
    if not where.get("server"):
        return _values(command, options, where)
    from tempfile import TemporaryDirectory

    with TemporaryDirectory(prefix="barca-") as folder:
        return _values(command, options | {"downloads": folder}, where)


def _values(command: str, options: Document, where: Document, again: bool = True) -> Any:
    report = ask(command, options, where)
    results = report["results"]
    if any(result["pickles"] for result in results.values()):
        from barca.api.unpickling import load_pickles

        load_pickles(report)
    if any(result["files"] for result in results.values()):
        from barca.api.loading import Gone, load_files

        try:
            load_files(report, options.get("reader"))
        except Gone:  # another process evicted it just now. A task is never repeated unasked
            if command == "run" or not again:
                raise
            rest = {name: value for name, value in options.items() if name not in _REFRESHING}
            return _values(command, rest, where, again=False)
    values = {
        name: each["values"] if each["partitioned"] else each["values"][""] for name, each in results.items()
    }
    return next(iter(values.values()), None) if report["single"] else values


def _nested(command: str) -> UsageError:
    frame: FrameType | None = sys._getframe(2)
    while frame and (frame.f_code.co_name != "<module>" or frame.f_globals.get("__name__") == "__main__"):
        frame = frame.f_back
    if frame:
        return UsageError(
            f"{frame.f_code.co_filename}:{frame.f_lineno}: barca.{command}() is called when this file is "
            "imported, and Barca imports it to run its steps",
            'Put the call under `if __name__ == "__main__":`.',
        )
    return UsageError(
        f"barca.{command}() is called inside a step, where Barca cannot see what depends on what",
        "Name the other node in `inputs=`, or call its function as plain Python.",
    )
