"""What a server and its clients send each other, as JSON."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from barca.planner.records import Reads, Record

PAGE = 25_000
"""Records in one answer to a lookup, give or take those of one key."""
PART = 5_000
"""Records in one post."""
ANY = ""
"""In place of a definition hash: a pin is served whatever code made it."""

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Time = Annotated[float, Meta(ge=0, le=2**35)]
Name = Annotated[str, Meta(max_length=4096)]
Text = Annotated[str, Meta(max_length=1 << 20)]


class Mark(Struct, frozen=True, array_like=True):
    """How much of a node a client has seen: the server's count of its results, and their highest id."""

    results: Count = 0
    newest: Count = 0


class Rest(Struct, frozen=True, array_like=True):
    """Where the listing of a node continues on the next page."""

    key: Annotated[str, Meta(pattern=r"^([0-9a-f]{2}){0,400}\Z")]  # of the index, in hexadecimal
    after: Count  # records up to this id have been seen
    depth: Count
    mark: Mark  # the client's mark once the node is listed


class Want(Struct, frozen=True, array_like=True):
    """A client's request for the records of one node with one definition."""

    node: Annotated[str, Meta(min_length=1, max_length=4096)]
    definition: Name
    mark: Mark = Mark()
    rest: Rest | None = None


class Bundle(Struct):
    """Successful records, each key's oldest first, with the reads and definitions that they refer to."""

    records: list[Record] = []
    packs: list[str] = []  # for each record, the pack that its artifact is in, or ""
    reads: dict[str, Reads] = {}
    definitions: dict[str, dict[str, str]] = {}


class Listing(Struct):
    """One page of the server's answer to a lookup."""

    ledger: Name  # see `ledger_name`
    bundle: Bundle
    marks: dict[str, Mark] = {}  # the new marks of the nodes that are listed completely
    more: list[Want] = []


class PostedRun(Struct, kw_only=True):
    run_id: Annotated[str, Meta(pattern=r"^[0-9a-zA-Z_-]{1,64}\Z")]
    command: Literal["get", "run", "accept"]
    target: Text | None
    job: Text
    files: Annotated[list[Name], Meta(max_length=100_000)]
    started: Time
    finished: Time | None
    status: Literal["success", "skipped", "failed", "cancelled", "error", "interrupted"]  # or not ended
    steps_total: Count
    steps_executed: Count
    steps_cached: Count
    attempts: Count
    failed_node: Text | None
    error: Text | None
    params: Text = ""
    git_commit: Name | None = None
    git_branch: Name | None = None
    git_dirty: bool | None = None
    skipped: Annotated[dict[Text, Text], Meta(max_length=100)] = {}


class Post(Struct, kw_only=True):
    """A run, with some or all of its results. Sending it again changes nothing."""

    ledger: Name  # the client's
    sent: Time  # by the client's clock, like the other times
    run: PostedRun
    bundle: Bundle
    pins: list[Name] = []  # the nodes that are Manual in the client's code


class Receipt(Struct, kw_only=True):
    """The server's answer to a post."""

    ledger: Name
    run_id: Name
    grown: dict[str, tuple[int, Mark]] = {}  # by node: its count of results before, and its mark after
    differing: list[str] = []  # nodes whose result differs from the team's, for the same code and inputs
    declined: list[str] = []  # nodes that are Manual only in the server's code
