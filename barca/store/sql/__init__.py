"""Results and history as DuckDB relations, for `barca sql`. No digit is lost on the way in or out.

Importing this package imports nothing. Its modules, `history` aside, import DuckDB.
"""
