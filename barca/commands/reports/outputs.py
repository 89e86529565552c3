"""`final_output`: where a target's result is, or the result itself. Bounded, however many keys."""

from collections.abc import Iterator
from typing import Any

from barca.commands.reports.wording import Document
from barca.errors import InfraError
from barca.planner.node_state import NodeState
from barca.planner.plan import Plan
from barca.planner.progress import LISTED_KEYS
from barca.planner.records import Artifact
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.store import artifacts


def final_output(project: Project, plan: Plan, state: NodeState, as_values: bool, observer: Observer) -> Any:
    """A task's small results are always shown as values, since nobody fetches them from the cache."""
    if not state.opened:
        return None
    tally = plan.progress.tallies.get(state.node.id)
    summarised = state.selected is None and len(state.keys) > LISTED_KEYS
    if summarised:
        found = {record.key: record.artifact for record in (tally.records if tally else ())}
    else:
        rows = [row for row in state.rows if row not in state.steps]
        found = {state.keys.label(row): plan.cache.record(state.index.ids[row]).artifact for row in rows}
    is_task = state.node.kind == "task"
    wanted = [
        a
        for a in found.values()
        if as_values or (is_task and (a.format == "json" or (state.node.dimensions and a.format != "pickle")))
    ]
    loaded = _values(project, wanted, observer)
    outputs = {key: loaded[a.path] if a.path in loaded else pointer(a) for key, a in found.items()}
    if not state.node.dimensions:
        return outputs.get("")
    if not summarised:
        return outputs
    computed = tally.successes if tally else 0
    summary = {
        "keys": len(state.keys),
        "computed": computed,
        "cached": len(state.keys) - len(state.steps) - computed,
        "truncated": computed > len(outputs),
        "outputs": outputs,
        "hint": (
            f"with over {LISTED_KEYS} keys, only those that this run computed are listed; "
            "name others with --partition"
        ),
    }
    return {"_barca_partitions": summary}


def pointer(artifact: Artifact) -> dict[str, Any]:
    return {
        "_barca_artifact": {"path": artifact.path, "format": artifact.format, "size_bytes": artifact.size}
    }


def outputs_of(report: Document) -> dict[str, Any]:
    """Each target's `final_output`, by name when there are several."""
    return (
        {name: each["final_output"] for name, each in report["targets"].items()}
        if "targets" in report
        else {"": report["final_output"]}
    )


def pointers_in(output: Any) -> Iterator[tuple[str, Document]]:
    """Each artifact in a `final_output` of `get`, with its key."""
    output = output or {}
    output = output.get("_barca_partitions", {}).get("outputs", output)
    for key, each in [("", output)] if "_barca_artifact" in output else output.items():
        yield key, each["_barca_artifact"]


def _values(project: Project, wanted: list[Artifact], observer: Observer) -> dict[str, Any]:
    if not wanted:
        return {}
    from barca.store import values

    root, loaded = project.settings.root, {}
    for artifact in wanted:
        if not artifacts.intact(root, artifact, thorough=True):
            raise InfraError(
                f"{artifact.path} was changed or removed while the command ran", "Run the command again."
            )
        if artifact.format != "pickle":
            value = values.load(f"{root}/{artifact.path}", artifact.format, "arrow")
            loaded[artifact.path] = value if artifact.format == "json" else values.jsonable(value)
    if pickles := [artifact.path for artifact in wanted if artifact.format == "pickle"]:
        from barca.runtime.probe import Unanswered

        try:
            loaded.update(zip(pickles, project.ask("printable", pickles), strict=True))
        except Unanswered as error:
            observer.note(f"warning: cannot load {pickles[0]}, so its path is given instead: {error}")
    return loaded
