"""Checks of the project: its settings, and whether its files plan. None imports them."""

import os
from collections.abc import Sequence
from typing import Any

from barca.commands.doctor.examining import Check
from barca.errors import UsageError
from barca.planner.graph import Graph
from barca.planner.nodes import Expression, Node
from barca.planner.planning import make_plan
from barca.planner.progress import Progress
from barca.planner.scope import Request, Scope
from barca.runtime.events import Observer
from barca.runtime.project import check_environment
from barca.settings.config import Settings
from barca.store.cache import Cache
from barca.store.ledger.ledger import Ledger
from barca.text.formats import count
from barca.text.redaction import redact


class _NeedsImport(Exception):
    """Only the project's own code could give these keys."""


def environment(settings: Settings) -> Check:
    data = {"name": settings.env}
    try:
        check_environment(settings, Observer())
    except UsageError as error:
        return Check.failed("environment", error, data)
    return Check("environment", True, f"{settings.env} ({settings.env_source})", data)


def capacity(settings: Settings) -> Check:
    detail = (
        f"steps of total weight {settings.capacity} run at once ({settings.capacity_source}), "
        f"in a pool of {settings.pool_size} ({settings.pool_source})"
    )
    if cluster := settings.cluster:
        limit = "as many at once as fit" if settings.follows_cluster else detail
        detail = f"steps run on the Ray cluster at {redact(cluster.address)} ({cluster.source}): {limit}"
    data = {"capacity": settings.capacity, "source": settings.capacity_source}
    return Check(
        "capacity",
        True,
        detail,
        data | {"pool_size": settings.pool_size, "pool_source": settings.pool_source},
    )


def sources(settings: Settings, files: Sequence[str]) -> list[Check]:
    """`discovery`, a `source:` for each file, and `plan`."""
    read: dict[str, int | UsageError] = {}
    try:
        plan = Check("plan", True, _plan(settings, Graph(settings, files, read)))
    except UsageError as error:
        plan = Check.failed("plan", error)
        if not read:
            return [Check.failed("discovery", error, {"files": []}), Check("plan", False, "nothing to plan")]
    names = [os.path.relpath(path, settings.root) for path in read]
    checks = [Check("discovery", True, count(len(names), "pipeline file"), {"files": names})]
    for name, found in zip(names, read.values(), strict=True):
        if isinstance(found, UsageError):
            checks.append(Check.failed(f"source:{name}", found, {"file": name}))
            plan = Check("plan", False, "not checked, because a file cannot be read")
        else:
            checks.append(Check(f"source:{name}", True, count(found, "node"), {"file": name, "nodes": found}))
    return [*checks, plan]


def _plan(settings: Settings, graph: Graph) -> str:
    def refuse(node: Node, _: Expression) -> list[Any]:
        raise _NeedsImport(node.name)

    detail = f"{count(len(graph.nodes), 'node')}, and every input is found"
    scope = Scope(graph, Request(command="status"), lambda _: False)
    try:
        make_plan(scope, Cache(Ledger(settings.root, None), settings.environ, refuse), Progress())
    except _NeedsImport as node:
        return f"{detail}; `barca plan` also checks keys, which for '{node}' means importing its file"
    return detail
