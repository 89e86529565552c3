"""The base types of the commands' reports, whose fields are the keys of the JSON that users get."""

from collections.abc import Sequence
from typing import Any, TypeVar

from msgspec import Struct

from barca.errors import UsageError, suggest

Document = dict[str, Any]
"""A JSON object that has no struct: an event, or a report as another process sent it."""


class JsonObject(Struct, omit_defaults=True):
    """A report, or a part of one.

    A field with no default is always in the JSON, as null if it is None. A field with a default is left
    out while it has that value.
    """


class Page(JsonObject, kw_only=True):
    """A report whose main list `--limit` can shorten. These fields come after those of a subclass."""

    total: int | None = None
    truncated: bool | None = None
    hint: str | None = None


P = TypeVar("P", bound=Page)


def paginate(report: P, key: str, limit: int | None, total: int | None = None) -> P:
    """Shorten the list `key` to `limit` entries, in place. Pass `total` if it is already shortened."""
    entries = getattr(report, key)
    setattr(report, key, entries[:limit])
    report.total = len(entries) if total is None else total
    report.truncated = limit is not None and report.total > limit
    if report.truncated:
        report.hint = f"showing {limit} of {report.total} {key}; pass --limit N, or --all"
    return report


def check_choices(given: list[str], option: str, valid: Sequence[str]) -> list[str]:
    """Return the values of `option` with `-` as `_`, or raise if one of them is not valid."""
    found = [name.replace("-", "_") for name in given]
    for name in found:
        if name not in valid:
            raise UsageError(
                f"invalid value '{name}' for {option}",
                f"Use any of: {', '.join(valid)}.{suggest(name, list(valid))}",
            )
    return found
