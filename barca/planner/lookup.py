"""The cache's one question: which record, if any, is the result of this step? And if none, why not?

The run hash finds candidates. Among them the newest wins whose inputs are the very results that
this step would get, and whose files and variables are as it found them.
"""

from collections.abc import Container, Iterable
from typing import NamedTuple

from barca.planner import observed, paths
from barca.planner.cache_reader import CacheReader
from barca.planner.causes import changed_parts
from barca.planner.changes import MAX_CHANGES
from barca.planner.hashing import same_result
from barca.planner.node_state import NodeState
from barca.planner.records import Record
from barca.planner.sensor_coverage import cover_of
from barca.settings.config import normal_package_name

_SHOWN_AS = {
    **dict.fromkeys((observed.PATH, observed.SIZE, observed.TIME, observed.DOTENV, observed.CODE), "file"),
    **dict.fromkeys((observed.GLOB, observed.NAMES), "files"),
    observed.OUTPUT: "written file",
    observed.TREE: "a file in the project",
}


class StaleReason(NamedTuple):
    reason: str
    changed: tuple[str, ...] = ()


def changed_reads(cache: CacheReader, state: NodeState, ids: Iterable[str]) -> frozenset[observed.Item]:
    changed = cache.changes.changed(ids, cover_of(state, cache.changes.fingerprints))
    if not cache.ignored_packages or len(changed) >= MAX_CHANGES:  # the rest was not looked at
        return changed
    return frozenset(
        (kind, name)
        for kind, name in changed
        if kind != observed.PACKAGE or normal_package_name(name.split()[0]) not in cache.ignored_packages
    )


def newest_match(
    cache: CacheReader, state: NodeState, ids: list[int], tokens: list[str], excused: Container[str]
) -> Record | None:
    """`excused` are the nodes whose new results may be overlooked, for `--no-cascade`."""
    for record in map(cache.record, ids):
        if list(record.inputs) != tokens and not all(
            same_result(then, now) or link.edge.upstream in excused
            for link, then, now in zip(state.links, record.inputs, tokens, strict=False)
        ):
            continue
        reads = record.outcome.reads
        if not (reads and (changed_reads(cache, state, reads) or _overwritten(cache, record))):
            return record
    return None


def _overwritten(cache: CacheReader, record: Record) -> bool:
    """After a revert, the files that the step left may be those of its later run."""
    is_latest = cache.candidates(record.node, record.key)[0][1] == record.id
    return not is_latest and cache.changes.rewritten(record.outcome.reads)


def differences(cache: CacheReader, state: NodeState, record: Record, index: int) -> tuple[str, ...]:
    """What has changed for row `index` since `record` was made, in the words shown to the user."""
    changed: list[str] = []
    if record.definition != state.definition:
        changed += changed_parts(cache.definition(record.definition), state.parts)
    changed += sorted(
        f"{_SHOWN_AS.get(kind, kind)} {name.replace(paths.NOT_HIDDEN, '*')}".strip()
        for kind, name in changed_reads(cache, state, record.outcome.reads)
    )
    if len(record.inputs) == len(state.links):
        for link, token in zip(state.links, record.inputs, strict=True):
            if link.token(index) != token:
                kind = "value" if link.listing else "sensor" if link.source.node.kind == "sensor" else "input"
                changed.append(f"{kind} {link.edge.upstream}")
    return tuple(dict.fromkeys(changed))
