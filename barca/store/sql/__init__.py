"""Query results and history in DuckDB, for `barca sql` and `sql_assets`, without rounding any number.

Importing this package imports nothing. Its modules, apart from `history`, `models` and `compare`, import
DuckDB.
"""
