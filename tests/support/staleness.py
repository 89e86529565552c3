"""Pipelines of many one-line steps, and asking which of them are stale."""

import sqlite3
from contextlib import closing


def steps(expressions, prelude=""):
    """An asset per expression, and `every`, which gathers their values by name."""
    text = "".join(f"@asset()\ndef {name}(): return {body}\n" for name, body in expressions.items())
    inputs = ", ".join(f"{name!r}: {name}" for name in expressions)
    gather = f"def every({', '.join(expressions)}): return dict({', '.join(f'{n}={n}' for n in expressions)})"
    return f"{prelude}\n{text}@asset(inputs={{{inputs}}})\n{gather}\n"


def stale(project, **env):
    """The causes that `status` gives for each stale asset but `every`."""
    nodes = project.status(**env)
    return {
        name: node["cache"].get("changed")
        for name, node in nodes.items()
        if name != "every" and node["cache"]["state"] not in ("cached", "always_runs")
    }


def sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript(statement)
