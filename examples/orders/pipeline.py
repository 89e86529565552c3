"""Each customer drops a CSV of orders, and gets a monthly statement."""

from pathlib import Path

import duckdb
import pandas as pd

from barca import Schedule, asset, check, collect, file_versions, partitions_from, sensor, sink, task


def query(name: str) -> duckdb.DuckDBPyRelation:
    return duckdb.sql(Path(f"queries/{name}.sql").read_text())


@sensor(freshness=Schedule("* * * * *"))
def drop() -> dict[str, str]:
    return {Path(path).stem: version for path, version in file_versions("drop/*.csv").items()}


@asset(partitions={"customer": partitions_from(drop)})
def orders(customer: str) -> pd.DataFrame:
    return pd.read_csv(f"drop/{customer}.csv", parse_dates=["day"])


@check(orders)
def unique_ids(orders: pd.DataFrame) -> None:
    assert orders.order_id.is_unique, "an order id is repeated"


@asset(partitions={"customer": partitions_from(orders)})
@sink("out/statement.csv")
def statement(customer: str, orders: duckdb.DuckDBPyRelation) -> duckdb.DuckDBPyRelation:
    return query("monthly")


@asset(inputs={"statements": collect(statement)})
@sink("out/ranking.csv")
def ranking(statements: duckdb.DuckDBPyRelation) -> duckdb.DuckDBPyRelation:
    return query("ranking")


@task(inputs={"ranking": ranking})
def announce(ranking: pd.DataFrame) -> None:
    print(f"{len(ranking)} customers, {ranking.cents.sum() / 100:.2f} in all")
