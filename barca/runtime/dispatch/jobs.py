"""Describing steps to a worker: which function, which keys, and where each input is."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from barca.markers import OUTPUT
from barca.planner.keys import Keys
from barca.planner.node_state import Link, NodeState, State, Step
from barca.planner.nodes import Mode, Pick
from barca.planner.plan import Plan
from barca.planner.records import Artifact
from barca.planner.staleness import cover_of
from barca.runtime.dispatch.running_task import Branch, Work, node_state_of
from barca.runtime.messages import (
    BranchJob,
    Chunk,
    Earlier,
    Gathered,
    Input,
    Job,
    Literal,
    NodeSpec,
    Shared,
    WriteJob,
)
from barca.store import packs
from barca.store.artifacts import key_suffix, node_folder

_SURE_TO_RUN = (State.DUE, State.RUNNING)
"""A reader that follows its input in the same task counts as running."""
_GATHERED = (Mode.COLLECT, Mode.WINDOW)
_MAY_RUN = (State.PENDING, *_SURE_TO_RUN)


class Jobs:
    def __init__(self, plan: Plan, state_folder: str, may_share: bool, tasks_may_share: bool = True) -> None:
        """`may_share` lets a large result go to its readers through the object store before it is written."""
        self._plan, self._state_folder = plan, state_folder
        self._may_share, self._tasks_may_share = may_share, tasks_may_share
        self._specs: dict[NodeState, NodeSpec] = {}
        # Large results in the object store, by node and row: the reference, and the step that computed it.
        self._in_store: dict[tuple[NodeState, int], tuple[Any, Step]] = {}

    def chunk(self, work: list[Work], time_slice: float) -> tuple[Chunk, list[Any]]:
        """Return the jobs of one Ray task, and the references to their inputs in the object store."""
        chunk, earlier = Chunk({}, [], time_slice), dict[Step, int]()
        shared: list[Any] = []
        for position, each in enumerate(work):
            state = node_state_of(each)
            if state.rank not in chunk.nodes:
                chunk.nodes[state.rank] = self.spec(state)
            if isinstance(each, list):
                chunk.jobs.append(self.job(each, earlier, shared))
                earlier[each[0]] = position
            elif isinstance(each, Branch):
                chunk.jobs.append(BranchJob(state.rank, each.pickled))
            else:
                suffix = key_suffix(state.keys.dimensions, state.keys.parts(each.step.row))
                chunk.jobs.append(WriteJob(chunk.nodes[state.rank].folder + suffix, each.step.run_hash))
                shared.append(self._in_store[state, each.step.row][0])
        return chunk, shared

    @cached_property
    def _read_whole(self) -> set[str]:
        graph = self._plan.scope.graph
        # Not those of checks: adding one must not change the token that other readers get.
        edges = [edge for n, node in graph.nodes.items() if node.kind != "check" for edge in graph.edges[n]]
        chained = {node.id for node in graph.nodes.values() if node.previous}
        return chained | {edge.upstream for edge in edges if edge.mode is not Mode.SOURCE}

    def spec(self, state: NodeState) -> NodeSpec:
        if state not in self._specs:
            node = state.node
            self._specs[state] = NodeSpec(
                module=node.module,
                function=node.function,
                kind=node.kind,
                folder=node_folder(self._state_folder, node.id, self._plan.scope.graph.nodes),
                dimensions=state.keys.dimensions,
                edges=[link.edge for link in state.links],
                serializer=node.serializer,
                batched=node.batch is not None and not node.outputs,
                # A source of keys is compared key by key, so the whole need not be digested.
                compares_value=node.by_value and node.id in self._read_whole,
                code=node.code,
                cover=cover_of(state, self._plan.cache.changes.fingerprints),
                untaken=tuple(
                    name
                    for name in node.dimensions
                    if (name not in node.parameters and not node.takes_any_keyword)
                    or (node.outputs and name == OUTPUT)
                ),
                isolated=node.isolated,
                params=node.params,
                outputs=node.outputs,
                uses_packs=len(state.keys) > packs.FROM_KEYS,
            )
        return self._specs[state]

    def job(self, steps: list[Step], earlier: dict[Step, int], shared: list[Any]) -> Job:
        """Return the job for one call, and append the references that it needs to `shared`.

        `earlier` has the positions of the steps that come before it in the same task.
        """
        first = steps[0]
        state, values = first.node_state, first.node_state.keys.values
        if state.node.batch is None:
            inputs = [self._input(link, first.row, earlier, shared) for link in state.links]
            share = self._may_share and bool(first.dependents)
            share = share and any(each.state in _SURE_TO_RUN for each in first.dependents)
            share = share and (self._tasks_may_share or state.node.kind != "task")
            share = share and not state.node.isolated  # its worker ends without returning from the Ray task
            return Job(state.rank, [values[first.row]], [first.run_hash], inputs, share)
        keys = [values[step.row] for step in steps]
        rows = [step.row for step in steps]
        inputs = [
            self._batch_input(link, state, rows)
            if link.per_key and link.edge.loaded and not state.node.outputs
            else self._input(link, first.row, earlier, shared)
            for link in state.links
        ]
        return Job(state.rank, keys, [step.run_hash for step in steps], inputs, False)

    def add_shared(self, step: Step, reference: Any) -> None:
        """Keep the reference to a step's large result, for its readers and its writer."""
        self._in_store[step.node_state, step.row] = reference, step

    def release_unneeded(self) -> None:
        """Drop the references to large results that are written and have no reader left."""
        for place, (_, step) in list(self._in_store.items()):
            if step.state is not State.COMPUTED and not any(d.state in _MAY_RUN for d in step.dependents):
                del self._in_store[place]

    def _input(self, link: Link, index: int, earlier: dict[Step, int], shared: list[Any]) -> Input:
        edge = link.edge
        upstream = link.step(index)
        if upstream in earlier:  # even when it is not loaded, so that the job is skipped if that one fails
            return Earlier(earlier[upstream])
        if not edge.loaded:
            return None
        if edge.mode in _GATHERED:
            return self._gathered(link, link.rows(index))
        source, row = link.source, link.row(index)
        if self._in_store and not link.listing and (source, row) in self._in_store:
            reference = self._in_store[source, row][0]
            if reference not in shared:
                shared.append(reference)
            return Shared(shared.index(reference))
        return self._stored(link, row)

    def _batch_input(self, link: Link, state: NodeState, rows: list[int]) -> Gathered:
        """Return a part per key of the call or, for a window, each upstream key that any of them reads."""
        if link.edge.mode is Mode.WINDOW:
            return self._gathered(link, list(dict.fromkeys(each for row in rows for each in link.rows(row))))
        if link.edge.mode is Mode.PREVIOUS and link.edge.wanted.form == "table":  # a default has no rows
            rows = list(filter(link.rows, rows))
        keys = [state.keys.values[row] for row in rows]
        return Gathered(state.keys.dimensions, keys, [self._stored(link, link.row(row)) for row in rows])

    def _gathered(self, link: Link, rows: Sequence[int]) -> Gathered:
        keys = link.source.keys
        parts = [self._stored(link, row) for row in rows]
        if isinstance(pick := link.edge.keys, Pick):  # the reader does not see the picked dimensions
            keys, rows = (
                Keys({d: axis for d, axis in keys.axes.items() if d not in pick.key}),
                range(len(rows)),
            )
        return Gathered(keys.dimensions, [keys.values[row] for row in rows], parts)

    def _stored(self, link: Link, row: int) -> Artifact | Literal:
        source = link.source
        if row < 0 and source.node.previous:
            return Literal(source.node.previous.default)
        if link.listing and link.listing.values:
            return Literal(link.listing.values[row])
        if (step := source.steps.get(row)) and step.outcome and step.outcome.artifact:
            return step.outcome.artifact
        return (source.record or self._plan.cache.record(source.index.ids[row])).artifact
