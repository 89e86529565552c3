"""What a key's earlier result means apart from the cache: a pin, a sensor's last word, a sign of drift."""

from barca.errors import UsageError
from barca.planner.cache_reader import CacheReader
from barca.planner.changes import MAX_CHANGES
from barca.planner.hashing import bytes_digest, same_result
from barca.planner.keys import text_of
from barca.planner.lookup import changed_reads
from barca.planner.node_state import NodeState, Step
from barca.planner.nodes import Node
from barca.planner.progress import Progress
from barca.planner.records import RUN_SHIFT, Record
from barca.planner.scope import Scope

_NONE = bytes_digest(b"null")
"""A step that returns None runs for an effect, of which its result says nothing."""


def standing_record(step: Step, scope: Scope, cache: CacheReader, progress: Progress) -> Record | None:
    """A result that is served whatever its code and inputs are now."""
    node = step.node_state.node
    pinned = node.id in scope.pinned
    assumed = node.kind == "sensor" and not scope.request.executes
    if node.id in scope.following and progress.lost:
        _refuse_to_repeat(step, cache, progress)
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


def _refuse_to_repeat(step: Step, cache: CacheReader, progress: Progress) -> None:
    node = step.node_state.node
    if any(record_id in progress.lost for _, record_id in cache.candidates(node.id, step.key)[:1]):
        raise UsageError(
            f"the last result of the task '{step.id}' is missing or damaged, and another task reads it",
            f"A tick never repeats a task for its result: run it with `barca run {node.name}`.",
        )


def last_success_if_current(step: Step, tokens: list[str], cache: CacheReader) -> Record | None:
    """A task's last success, if it had this code and these inputs. An earlier one has been acted over."""
    for run_hash, record_id in cache.candidates(step.node_state.node.id, step.key)[:1]:
        if run_hash == step.run_hash and all(
            map(same_result, (last := cache.record(record_id)).inputs, tokens)
        ):
            return last
    return None


def token_of_equal_previous(state: NodeState, record: Record, cache: CacheReader) -> str:
    """The token of the key's last result, if it had this record's value.

    A result from before `cutoff=True` was added has no digest of its value, so its bytes decide,
    unless they are a pickle that may name the project's code.
    """
    for _, record_id in cache.candidates(record.node, record.key)[:1]:
        previous = cache.record(record_id)
        then, now = previous.outcome, record.outcome
        if then.value and now.value:
            same = then.value == now.value
        else:
            same = (previous.artifact.digest, then.reader) == (record.artifact.digest, now.reader) and not (
                record.artifact.format == "pickle" and state.may_hold_code
            )
        if same and (token := previous.token(False)) != now.value:
            return token
    return ""


def result_of_equal_rerun(state: NodeState, record: Record, cache: CacheReader) -> str:
    """The id of the key's last result, if this one has the same bytes and is no news to the steps below.

    That is so when the step has only put its files back as they were. It is also so when it has read a
    database again because another step wrote to it: the steps below would write again, and so on for ever.
    """
    for run_hash, record_id in cache.candidates(record.node, record.key)[:1]:
        if run_hash != record.run_hash:
            break
        previous, evidence = cache.record(record_id), cache.changes
        if (previous.inputs, previous.artifact.digest) != (record.inputs, record.artifact.digest):
            break
        then, is_equal = previous.outcome.reads, False
        if evidence.has_outputs(record.outcome.reads):
            is_equal = evidence.has_outputs(then) and not evidence.rewritten(then)
            is_equal = is_equal and not changed_reads(cache, state, then)
        elif record.artifact.digest != _NONE and evidence.reads_what_steps_wrote(then):
            changed = changed_reads(cache, state, then)
            is_equal = 0 < len(changed) < MAX_CHANGES and all(map(evidence.is_written_by_steps, changed))
        return previous.result if is_equal else ""
    return ""


def compare_with_previous(node: Node, record: Record, cache: CacheReader) -> None:
    """Give an unchanged sensor its previous value, and mark an asset that gave other bytes."""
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
