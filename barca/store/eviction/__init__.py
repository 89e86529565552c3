"""Keeping `.barca/` under its size limit.

`disk_scan` finds every file and what it is, `policy` chooses which to delete, and `sweep` deletes them.
"""
