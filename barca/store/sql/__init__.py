"""Query results and history as DuckDB relations, for `barca sql`, without rounding any number.

Importing this package imports nothing. Its modules, `history` aside, import DuckDB.
"""
