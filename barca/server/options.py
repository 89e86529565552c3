"""The options of `barca serve`."""

from msgspec import Struct

from barca.planner.declarations.cron import Zone


class Options(Struct, frozen=True, kw_only=True):
    """The flags of `barca serve`, with defaults from `barca.toml` already applied."""

    host: str
    port: int
    files: list[str]  # relative to the project root
    read_only: bool
    drain_timeout: float
    max_runs: int
    run_timeout: tuple[float, str]  # and the setting that it came from
    capacity: tuple[int | None, str]
    schedule: bool
    watch: bool
    zone: Zone
