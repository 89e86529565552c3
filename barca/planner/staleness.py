"""The rules that decide whether a stored result can be reused, and that explain why a step is stale.

A step's run hash finds its candidate records. The newest candidate is a cache hit if it was computed from
the very results that the step would get now, and the files and environment variables that it used are
unchanged. `Plan._decide` applies the rules.

A new rule goes into `is_match`, with its explanation in `differences`. If it depends only on the
source, make it a part of the definition in `wiring` instead, and it changes the run hash.

The rest of this module has the exceptions: failed checks, pinned results, tasks, reruns that return the
same value, and files that a sensor covers.
"""

import os
from collections.abc import Container, Iterable, Iterator

from barca.errors import UsageError
from barca.planner import observed, paths
from barca.planner.cache_reader import CacheReader, OtherEnvironment
from barca.planner.changes import MAX_CHANGES, NO_COVERAGE, SensorCoverage
from barca.planner.hashing import bytes_digest, changed_parts, same_result
from barca.planner.keys import text_of
from barca.planner.node_state import NodeState, Step
from barca.planner.nodes import Mode, Node
from barca.planner.outputs import rows_of_call
from barca.planner.progress import Progress
from barca.planner.records import RUN_SHIFT, Record
from barca.planner.scope import Scope
from barca.settings.config import normal_package_name

_SHOWN_AS = {
    **dict.fromkeys((observed.PATH, observed.SIZE, observed.TIME, observed.DOTENV, observed.CODE), "file"),
    **dict.fromkeys((observed.GLOB, observed.NAMES), "files"),
    observed.OUTPUT: "written file",
    observed.TREE: "a file in the project",
}
_NONE = bytes_digest(b"null")
"""The digest of a None result. Such a step runs for its side effects, so equal results prove nothing."""


def changed_reads(cache: CacheReader, state: NodeState, ids: Iterable[str]) -> frozenset[observed.Item]:
    """Return the observed dependencies in the reads `ids` that have changed since they were recorded."""
    changed = cache.changes.changed(ids, cover_of(state, cache.changes.fingerprints))
    if not cache.ignored_packages or len(changed) >= MAX_CHANGES:  # the list may be incomplete
        return changed
    return frozenset(
        (kind, name)
        for kind, name in changed
        if kind != observed.PACKAGE or normal_package_name(name.split()[0]) not in cache.ignored_packages
    )


def newest_match(
    cache: CacheReader, state: NodeState, ids: list[int], tokens: list[str], ignored: Container[str]
) -> Record | None:
    """Return the first of the records `ids` whose inputs and observed dependencies are unchanged.

    New results of the `ignored` nodes do not count as changes, which implements `--no-cascade`.
    """
    for record in map(cache.record, ids):
        if is_match(cache, state, record, tokens, ignored):
            return record
    return None


def is_match(
    cache: CacheReader, state: NodeState, record: Record, tokens: list[str], ignored: Container[str] = ()
) -> bool:
    """Return whether a record's inputs and observed dependencies are unchanged."""
    if list(record.inputs) != tokens and not all(
        same_result(then, now) or link.edge.upstream in ignored
        for link, then, now in zip(state.links, record.inputs, tokens, strict=False)
    ):
        return False
    reads = record.outcome.reads
    return not (reads and (changed_reads(cache, state, reads) or _overwritten(cache, record)))


def still_hits(scope: Scope, cache: CacheReader, progress: Progress) -> dict[str, NodeState]:
    """Return the hits found ahead of the command that its plan would also find, upstream nodes first."""
    known, graph = {} if progress.lost or progress.failed else cache.known_hits(), scope.graph
    special = {*scope.forced, *scope.pinned, *graph.checks}
    hits: dict[str, NodeState] = {}
    for node_id in scope.order if known else ():
        state, wiring = known.get(node_id), graph.wirings[node_id]
        if (
            state
            and state.node is wiring.node
            and state.edges is wiring.edges
            and state.definition == wiring.definition
            and node_id not in special
            and all(map(hits.__contains__, wiring.identity.inputs))
            and not ((reads := state.index.reads[0]) and changed_reads(cache, state, reads.split(" ")))
        ):
            hits[node_id] = state
    return hits


def match_in(other: OtherEnvironment, cache: CacheReader, step: Step) -> Record | None:
    """Return the reused environment's newest match for a step, if its artifact can be had.

    A check that has failed here has none. The outputs of one call are taken together or not at all.
    """
    state, found = step.node_state, None
    if step.row in state.failures:
        return None
    for row in rows_of_call(state.keys, step.row) if state.node.outputs else [step.row]:
        part = Step(state, row)
        part.set_run_hash(tokens := part.tokens())
        candidates = other.candidates(state.node.id, part.key, part.run_hash)
        theirs = next((each for each in candidates if is_match(cache, state, each, tokens)), None)
        if not (theirs and other.obtain(theirs)):
            return None
        found = theirs if row == step.row else found
    return found


def has_new_inputs(cache: CacheReader, step: Step, ids: list[int], tokens: list[str]) -> bool:
    """Return whether a step in a chain is sure to get inputs that none of the records `ids` had.

    Its result id will then be new too, so the next key is known to be due before this one has run.
    """
    if step.unsettled:
        before = step.neighbour(-1)
        return bool(before and before.has_new_inputs and not before.by_value)
    return not any(all(map(same_result, cache.record(each).inputs, tokens)) for each in ids)


def _overwritten(cache: CacheReader, record: Record) -> bool:
    """Return whether a later run of the step has overwritten this record's files, as after a revert."""
    is_latest = record.id and cache.candidates(record.node, record.key)[0][1] == record.id
    return not is_latest and cache.changes.rewritten(record.outcome.reads)


def differences(cache: CacheReader, state: NodeState, record: Record, index: int) -> tuple[str, ...]:
    """Describe for the user what has changed for one row since `record` was made."""
    changed: list[str] = []
    if record.definition != state.definition:
        changed += changed_parts(*cache.blocks.differing(cache.definition(record.definition), state.parts))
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


def passes_since_failure(cache: CacheReader, step: Step, tokens: list[str], ids: list[int]) -> list[int]:
    """Filter a check's passing records, keeping those newer than its last failure on the same input.

    The failure is also noted in the node's state until the row settles. A check that failed before its
    input was written knew only the input's run hash, which is a prefix of its token.
    """
    state = step.node_state
    for run_hash, record_id in cache.failures(state.node.id, step.key):
        if run_hash == step.run_hash and _failure_applies(
            cache, state, failure := cache.record(record_id), tokens
        ):
            state.failures[step.row] = failure
            return [each for each in ids if cache.record(each).created > failure.created]
    return ids


def _failure_applies(cache: CacheReader, state: NodeState, failure: Record, tokens: list[str]) -> bool:
    same_inputs = all(map(str.startswith, tokens, failure.inputs))
    return same_inputs and not changed_reads(cache, state, failure.outcome.reads)


def record_served_as_is(step: Step, scope: Scope, cache: CacheReader, progress: Progress) -> Record | None:
    """Return the record to serve regardless of the step's current code and inputs, if there is one.

    That is a pinned or kept result, a sensor's last value in a dry run, or the result of a task or a sensor
    that has already run in this run.
    """
    node = step.node_state.node
    kept = step.row in step.node_state.kept
    pinned = kept or node.id in scope.pinned
    assumed = node.kind == "sensor" and not scope.request.executes
    if node.id in scope.conditional_tasks and progress.lost:
        _reject_lost_task_result(step, cache, progress)
    if not (pinned or assumed or (not node.is_cached and progress.has_run(node.id))):
        return None
    candidates = cache.candidates(node.id, step.key)
    if not candidates:
        return None
    if not (pinned or assumed):
        # A task or a sensor runs once however many plans it takes, and whatever other runs record.
        mine = next((i for _, i in candidates if i >> RUN_SHIFT == progress.run), 0)
        return cache.record(mine) if mine and mine not in progress.lost else None
    if candidates[0][1] not in progress.lost:
        return cache.record(candidates[0][1])
    if kept and scope.request.command != "status":
        raise UsageError(
            f"the kept result of '{step.id}' is missing or damaged, and its source no longer lists that key",
            "Restore its file, have the source list the key again, or add it to drop= of partitions_from.",
        )
    if pinned and scope.request.command != "status":
        how = f"get {node.name} --refresh {node.name}" if node.kind == "asset" else f"run {node.name}"
        for name, part in zip(
            step.node_state.keys.dimensions, step.node_state.keys.parts(step.row), strict=True
        ):
            how += f" --partition {name}={text_of(part)}"
        raise UsageError(
            f"the pinned result of the {'scheduled' if node.schedule else 'Manual'} node '{step.id}' "
            "is missing or damaged",
            f"Restore its file or use the remote store that has it, or compute a new one with `barca {how}`.",
        )
    return None


def _reject_lost_task_result(step: Step, cache: CacheReader, progress: Progress) -> None:
    node = step.node_state.node
    if any(record_id in progress.lost for _, record_id in cache.candidates(node.id, step.key)[:1]):
        raise UsageError(
            f"the last result of the task '{step.id}' is missing or damaged, and another task reads it",
            f"A task is never repeated just for its result. Run it with `barca run {node.name}`.",
        )


def last_success_if_current(step: Step, tokens: list[str], cache: CacheReader) -> Record | None:
    """Return a task's last success if it had this code and these inputs.

    Older successes never count, since the task has had other side effects since then.
    """
    for run_hash, record_id in cache.candidates(step.node_state.node.id, step.key)[:1]:
        if run_hash == step.run_hash and all(
            map(same_result, (last := cache.record(record_id)).inputs, tokens)
        ):
            return last
    return None


def token_of_equal_previous(state: NodeState, record: Record, cache: CacheReader) -> str:
    """Return the token of the key's previous result if it had the same value, or else "".

    A result from before `cutoff=True` was added has no digest of its value, so its bytes are compared,
    unless they are a pickle that may refer to the project's code.
    """
    for _, record_id in cache.candidates(record.node, record.key)[:1]:
        previous = cache.record(record_id)
        then, now = previous.outcome, record.outcome
        if then.value and now.value:
            same = then.value == now.value
        else:
            same = (previous.artifact.digest, then.reader) == (record.artifact.digest, now.reader) and not (
                record.artifact.is_pickled and state.may_hold_code
            )
        if same and (token := previous.token(False)) != now.value:
            return token
    return ""


def result_of_equal_rerun(state: NodeState, record: Record, cache: CacheReader) -> str:
    """Return the id of the key's previous result if downstream steps need not see this one as new, or "".

    The bytes must be the same, and the step must have rerun for one of two reasons. Either it restored its
    output files, or it reread a database that another step wrote to. In that case the downstream steps
    would otherwise write again, which would make this step stale again, without end.
    """
    for run_hash, record_id in cache.candidates(record.node, record.key)[:1]:
        if run_hash != record.run_hash:
            break
        previous, changes = cache.record(record_id), cache.changes
        if (previous.inputs, previous.artifact.digest) != (record.inputs, record.artifact.digest):
            break
        then, is_equal = previous.outcome.reads, False
        if changes.has_outputs(record.outcome.reads):
            is_equal = changes.has_outputs(then) and not changes.rewritten(then)
            is_equal = is_equal and not changed_reads(cache, state, then)
        elif record.artifact.digest != _NONE and changes.reads_what_steps_wrote(then):
            changed = changed_reads(cache, state, then)
            is_equal = 0 < len(changed) < MAX_CHANGES and all(map(changes.is_written_by_steps, changed))
        return previous.result if is_equal else ""
    return ""


def compare_with_previous(node: Node, record: Record, cache: CacheReader) -> None:
    """Give an unchanged sensor its previous value, and flag an asset that was not deterministic."""
    outcome = record.outcome
    same = (i for run_hash, i in cache.candidates(node.id, record.key) if run_hash == record.run_hash)
    previous = next(map(cache.record, same), None)
    if previous is None:
        return
    if outcome.unchanged and cache.intact(previous.artifact):
        outcome.artifact, outcome.value = previous.artifact, previous.outcome.value
    elif node.kind == "asset" and node.deterministic and node.freshness != "manual":
        same_cause = (previous.inputs, previous.outcome.reads) == (record.inputs, outcome.reads)
        record.bytes_changed = same_cause and previous.artifact.digest != record.artifact.digest


def cover_of(state: NodeState, fingerprints: observed.Fingerprints) -> SensorCoverage:
    """Return the files that a node's upstream sensors cover, going by the sensors that have run."""
    if not state.sensors:
        return NO_COVERAGE
    if state.cover is None:
        root, home = fingerprints.root, fingerprints.home
        patterns = (each for sensor in state.sensors for each in sensor.node.covers or ())
        cover = SensorCoverage(
            frozenset().union(*[each.sensed for each in _sensors_of_keys(state) if each.node.covers is None]),
            tuple(sorted({_as_recorded_path(pattern, root, home) for pattern in patterns})),
        )
        if not state.links:  # it has not been opened yet
            return cover
        state.cover = cover
    return state.cover


def _sensors_of_keys(state: NodeState) -> Iterator[NodeState]:
    """Yield the sensors whose version of a key is an input of this node's step for that key."""
    for link in state.links:
        if link.listing and link.source.node.kind == "sensor":
            yield link.source
        elif link.edge.mode is Mode.SAME_KEY and not link.source.node.by_value:
            yield from _sensors_of_keys(link.source)


def _as_recorded_path(pattern: str, root: str, home: str) -> str:
    """Spell a `covers=` pattern as recorded paths are: relative inside the project, else absolute."""
    full = os.path.normpath(os.path.join(root, home + pattern[1:] if pattern[:2] == "~/" else pattern))
    return "." if full == root else full.removeprefix(os.path.join(root, ""))
