"""What one run has done so far, across however many plans it takes."""

from barca.planner.node_state import StaleReason
from barca.planner.records import RUN_SHIFT, Failure, Record

LISTED_KEYS = 1000
"""The most partition keys of a node that output lists, unless `--partition` selected them."""


class Tally:
    """Counts for the steps of one node that ran."""

    __slots__ = ("attempts", "bytes_changed", "elapsed", "failures", "records", "successes")

    def __init__(self) -> None:
        self.successes = 0
        self.failures = 0
        self.records: list[Record] = []  # the first successes
        self.elapsed = 0.0
        self.attempts = 0
        self.bytes_changed = False


class Progress:
    def __init__(self, as_if_refreshed: bool = False) -> None:
        self.as_if_refreshed = as_if_refreshed  # in a dry run, take the last results for the new ones
        self.run = -1  # its number in the ledger, once it has one
        self.retried = 0  # the number of the run that this one retries
        self.tallies: dict[str, Tally] = {}
        self.executed = 0
        self.attempts = 0
        self.failed: dict[tuple[str, str], Record] = {}
        self.tolerated: dict[tuple[str, str], Record] = {}  # the failures of checks that do not block
        self.not_ready: dict[tuple[str, str], Record] = {}  # the polls of sensors that have no value yet
        self.raised: dict[Failure | None, bytes] = {}  # packed exceptions, up to the first failure
        self.reasons: dict[str, dict[int, StaleReason]] = {}  # by node and row, from its first plan
        self.lost: set[int] = set()  # records whose artifact is missing or damaged
        self.partly_evicted: set[str] = set()  # nodes with a key that has gone back to an evicted result

    def has_run(self, node: str) -> bool:
        return node in self.tallies

    def counts_as_own(self, record_id: int) -> bool:
        """Return whether a record is this run's, or for a retry one from the retried run or since."""
        run = record_id >> RUN_SHIFT
        return run == self.run or 0 < self.retried <= run

    def failure(self, node: str, key: str) -> Record | None:
        return self.failed.get((node, key)) or self.tolerated.get((node, key))

    def note_fault(self, record: Record) -> None:
        """Note a failure outside the step's function, such as a sink's. The record is never stored."""
        self.tallies.setdefault(record.node, Tally()).failures += 1
        self.failed[record.node, record.key] = record

    def note(self, record: Record, blocking: bool = True) -> None:
        """Count a step that has ended."""
        tally = self.tallies.get(record.node) or self.tallies.setdefault(record.node, Tally())
        self.executed += 1
        self.attempts += record.attempts
        tally.elapsed += record.outcome.elapsed
        tally.attempts = max(tally.attempts, record.attempts)
        tally.bytes_changed |= record.bytes_changed
        if record.outcome.failure:
            tally.failures += 1
            (self.failed if blocking else self.tolerated)[record.node, record.key] = record
        elif record.outcome.not_ready:
            self.not_ready[record.node, record.key] = record
        else:
            tally.successes += 1
            if tally.successes <= LISTED_KEYS:
                tally.records.append(record)
