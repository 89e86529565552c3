"""The values that go inside a decorator: freshness, partition keys, batches and input wiring.

They only hold their arguments. The planner builds them from source and gives them their meaning.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Sequence
    from datetime import date
    from typing import Any


class Always:
    """Freshness: computed whenever it is needed and stale. The default for assets and tasks."""


class Manual:
    """Freshness: the last result is served as it is, until `--refresh` names the asset."""


class Schedule:
    """Freshness: a cron expression of five fields, or six with the seconds first."""

    def __init__(
        self,
        cron: str,
        /,
        *,
        max_failures: int = 5,
        timeout_seconds: float | None = None,
        batch: int | str | None = None,
    ) -> None:
        self.cron = cron
        self.max_failures = max_failures
        self.timeout_seconds = timeout_seconds
        self.batch = batch


class asset_ref:
    """An upstream named without importing it: `asset_ref("ingest.py:orders")`."""

    def __init__(self, name: str, /) -> None:
        self.name = name


class table_ref(asset_ref):
    """An upstream that a query of `sql_assets` names, at this file and line."""

    def __init__(self, name: str, place: str, /) -> None:
        self.name = name
        self.place = place


class collect:
    """An input that receives every key of a partitioned upstream, or all those that a `pick` leaves open."""

    def __init__(self, upstream: Callable[..., object] | asset_ref | pick, /) -> None:
        self.upstream = upstream


NO_DEFAULT: Any = ...


class param:
    """An input from `[params]` in `barca.toml`, or from a YAML, TOML or JSON `file`. `--set` overrides it.

    `name` has dots between sections, and may name a whole section.
    """

    def __init__(self, name: str, /, default: Any = NO_DEFAULT, *, file: str | None = None) -> None:
        self.name = name
        self.default = default
        self.file = file


class window:
    """An input that receives the upstream keys in this key's period, widened by `start` and `end` periods.

    `window(visits, -6, 0)` is a rolling week, and `window(visits)` in a monthly asset is that month's days.
    `over` names the dimension to follow, if there are several and not exactly one of them is time.
    """

    def __init__(
        self,
        upstream: Callable[..., object] | asset_ref,
        /,
        start: int = 0,
        end: int = 0,
        *,
        over: str | None = None,
    ) -> None:
        self.upstream = upstream
        self.start = start
        self.end = end
        self.over = over


class previous:
    """An input that receives this node's own result for the key before, or `default` for the first key."""

    def __init__(self, default: object = None, *, over: str | None = None) -> None:
        self.default = default
        self.over = over


OUTPUT = "output"
"""The partition dimension whose keys are the `outputs` of an asset."""


class pick:
    """An input that receives one key of a partitioned upstream, or one of its `outputs`.

    Write `pick(tables, table="orders")`, or `pick(split, "good")`.
    """

    def __init__(
        self, upstream: Callable[..., object] | asset_ref, name: str | None = None, /, **key: object
    ) -> None:
        self.upstream = upstream
        self.key = key if name is None else {OUTPUT: name, **key}


class partitions:
    """A dimension with these keys, in this order."""

    def __init__(self, keys: Iterable[object], /) -> None:
        self.keys = keys


class partitions_from:
    """A dimension with the keys of a partitioned upstream, or of the list or dict that it returns.

    With `keep`, a key and its result stay after the upstream stops listing it, unless `drop` names the key.
    """

    def __init__(
        self,
        upstream: Callable[..., object] | asset_ref,
        /,
        *,
        keep: bool = False,
        drop: Sequence[object] = (),
    ) -> None:
        self.upstream = upstream
        self.keep = keep
        self.drop = drop


class Periods:
    """One key per period from `start` to `end`, both included; with no `end`, to the last complete one."""

    def __init__(self, start: str | date, end: str | date | None = None, tz: str = "UTC") -> None:
        self.start = start
        self.end = end
        self.tz = tz

    def __iter__(self) -> Iterator[str]:
        from barca.periods import period_keys

        return iter(period_keys(type(self).__name__, self.start, self.end, self.tz))


class hourly(Periods):
    """Keys such as `2026-01-31T09:00`, with the UTC offset added outside UTC."""


class daily(Periods):
    """Keys such as `2026-01-31`."""


class weekly(Periods):
    """Keys such as `2026-01-26`: the Monday of each week."""


class monthly(Periods):
    """Keys such as `2026-01`."""


class batches:
    """Keys that share a call. A key in no group runs alone, or is an error when `strict`."""

    def __init__(self, groups: Iterable[Iterable[object]], /, *, strict: bool = False) -> None:
        self.groups = groups
        self.strict = strict


class batches_by:
    """Keys for which `label(key)` is equal share a call, up to `max_size` of them."""

    def __init__(self, label: Callable[[Any], str | int], /, *, max_size: int | None = None) -> None:
        self.label = label
        self.max_size = max_size


class group:
    """Nodes and groups that are shown as one. `output` is the member that stands for it."""

    def __init__(
        self,
        name: str,
        /,
        *,
        members: Sequence[Callable[..., object] | group],
        output: Callable[..., object] | group,
        description: str = "",
    ) -> None:
        self.name = name
        self.members = members
        self.output = output
        self.description = description

    def __repr__(self) -> str:
        return f"group({self.name!r})"


class Failed:
    """Returned as one key's value from a batch, to fail that key alone."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
