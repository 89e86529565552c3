"""A warehouse of New York's flights, loaded from one file a day."""

from pathlib import Path

import polars as pl
import yaml

from barca import (
    asset,
    asset_ref,
    check,
    file_versions,
    monthly,
    param,
    partitions_from,
    pick,
    previous,
    sensor,
    sink,
    sql_assets,
    window,
)

COUNTS = ["flown", "late", "cancelled"]


def reference_table(table: str, columns: list[str]) -> None:
    @asset(name=f"raw_{table}")
    def load() -> pl.DataFrame:
        return pl.read_csv(f"reference/{table}.csv", columns=columns)


for table, columns in yaml.safe_load(Path("tables.yaml").read_text()).items():
    reference_table(table, columns)


@sensor
def drop() -> dict[str, str]:
    return {Path(path).stem: version for path, version in file_versions("drop/*.csv").items()}


@asset(partitions={"day": partitions_from(drop, keep=True)})
def raw_flights(day: str) -> pl.DataFrame:
    return pl.read_csv(f"drop/{day}.csv", schema_overrides={"dep_time": pl.Int64, "arr_delay": pl.Int64})


@check(raw_flights, inputs={"airlines": asset_ref("raw_airlines")})
def known_carriers(rows: pl.DataFrame, airlines: pl.DataFrame) -> None:
    unknown = set(rows["carrier"]) - set(airlines["carrier"])
    assert not unknown, f"unknown carriers {sorted(unknown)}"


@asset(partitions={"day": partitions_from(raw_flights)}, outputs=["flown", "cancelled"])
def flights(day: str, raw_flights: pl.DataFrame) -> dict[str, pl.DataFrame]:
    departed = pl.col("dep_time").is_not_null()
    return {"flown": raw_flights.filter(departed), "cancelled": raw_flights.filter(~departed)}


@asset(
    partitions={"day": partitions_from(raw_flights)},
    inputs={
        "flown": pick(flights, "flown"),
        "cancelled": pick(flights, "cancelled"),
        "minutes": param("late_after_minutes"),
    },
)
def by_day(day: str, flown: pl.DataFrame, cancelled: pl.DataFrame, minutes: int) -> pl.DataFrame:
    return flown.select(flown=pl.len(), late=(pl.col("arr_delay") > minutes).sum(), cancelled=len(cancelled))


@asset(partitions={"day": partitions_from(by_day)}, inputs={"days": window(by_day, -6, 0)})
def last_week(day: str, days: pl.DataFrame) -> pl.DataFrame:
    return days.select(COUNTS).sum()


@asset(
    partitions={"month": monthly("2013-01", "2013-02")},
    inputs={"days": window(by_day)},
    tags={"team": "reporting"},
)
@sink("out/by_month.csv")
def by_month(month: str, days: pl.DataFrame) -> pl.DataFrame:
    return days.select(COUNTS).sum()


@asset(partitions={"day": partitions_from(by_day)}, inputs={"before": previous(default=0)})
def cancelled_so_far(day: str, by_day: pl.DataFrame, before: int) -> int:
    return before + by_day["cancelled"].item()


@asset(inputs={"counts": pick(by_day, day="2013-02-08")}, tags={"team": "reporting"})
def blizzard(counts: pl.DataFrame) -> dict[str, int]:
    """The day on which a blizzard closed New York's airports."""
    return counts.row(0, named=True)


sql_assets("models/*.sql")
