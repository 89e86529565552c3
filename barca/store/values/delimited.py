"""Store a table as CSV. The file has no types, so one parser infers them for every reader.

A column gets a type only if printing it gives the file's text back: `007` stays text and a
30-digit number keeps its digits.
"""

from collections.abc import Callable
from typing import Any

from barca.store.values import arrow, tables
from barca.store.values.fault import ValueFault
from barca.store.values.libraries import library_of

# The unit of a timestamp, by the number of digits after its seconds.
_UNITS = {3: "ms", 6: "us", 9: "ns"}


def encode(table: Any, header: bool = True) -> bytes:
    import polars as pl

    if library_of(table) != "polars":
        table = arrow.periods_as_text(tables.to_arrow(table))
    frame = tables.convert(table, "polars")
    if not frame.width:
        raise ValueFault('a table without columns has no CSV form. Remove serializer="csv".')
    for name, dtype in frame.schema.items():
        if dtype.is_nested() or dtype in (pl.Binary, pl.Duration, pl.Object):
            raise ValueFault(
                f'column `{name}` is {dtype}, which CSV cannot hold. Cast it, or remove serializer="csv".'
            )
    text: str = pl.DataFrame({column.name: _printed(column) for column in frame}).write_csv(
        include_header=header
    )
    return text.encode()


def decode(data: bytes) -> Any:
    """Parse a CSV file into a polars frame."""
    import polars as pl

    return pl.DataFrame({column.name: _typed(column) for column in pl.read_csv(data, infer_schema=False)})


def _printed(column: Any) -> Any:
    import polars as pl

    # A cast would drop the fraction of a second.
    return column.dt.to_string("%H:%M:%S%.f") if column.dtype == pl.Time else column.cast(pl.String)


def _typed(column: Any) -> Any:
    import polars as pl

    cells = column.drop_nulls()
    if cells.is_empty():
        return column.cast(pl.Null)
    if cells.is_in(["true", "false"]).all():
        return column == "true"
    scale = min(len(cells[0].partition(".")[2]), 38)
    parsers: list[Callable[[Any], Any]] = [
        lambda text: text.cast(pl.Int64),
        lambda text: text.cast(pl.Float64),
        lambda text: text.cast(pl.Decimal(38, scale)),
        lambda text: text.str.to_date("%Y-%m-%d"),
        lambda text: text.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit=_UNITS.get(scale, "us")),
        lambda text: text.str.to_datetime("%Y-%m-%d %H:%M:%S%.f%:z", time_unit=_UNITS.get(scale - 6, "us")),
    ]
    for parse in parsers:
        try:
            if all(parse(text).cast(pl.String).equals(text) for text in (cells.head(1), cells)):
                return parse(column)
        except pl.exceptions.PolarsError:
            continue
    return column
