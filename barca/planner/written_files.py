"""Files that steps write: how they were left, and whether a step's write is still in its file.

A step's record has an `Output` for each file that it wrote. If the file is unchanged, the write is intact.
Otherwise the file's `History` decides, which all environments share. Several steps may write one file, as
with a database. Their writes form a *span* for as long as each finds the file as the previous one left it,
and all the writes of the latest span are intact while the file is as that span left it. A change by
anything else starts a new span, so every earlier writer runs again.
"""

from typing import NamedTuple, Protocol

from msgspec import Struct

NAMED, NEEDED, INCIDENTAL = "named", "needed", "incidental"
"""The role of an output file.

NAMED: the step's result names it. NEEDED: the step read it, or returned None. INCIDENTAL: neither, so it
matters only if another step reads it.
"""
TEMPORARY = "temporary"
"""A log or a temporary file. Until another step reads it, it does not matter who wrote it last."""
_KEPT_SPANS = 16
"""Steps that run at once may report in any order, so the latest span alone is not enough."""


class Output(NamedTuple):
    role: str
    writer: str  # identifies the step, and is the same in every environment
    left: str  # the file's fingerprint

    @classmethod
    def parse(cls, text: str) -> "Output":
        role, _, rest = text.partition(" ")
        return cls(role, *rest.partition(" ")[::2])

    def __str__(self) -> str:
        return " ".join(self)


class Span(Struct, array_like=True):
    started: float
    ended: float
    before: str  # the file's signature
    after: str
    left: str  # its fingerprint


class Write(Struct, array_like=True):
    """What one step did to one file."""

    name: str
    writer: str
    span: Span
    replaces: bool  # nothing of the earlier content went into it


class History(Struct, array_like=True):
    spans: list[Span] = []
    replaced: float = 0  # when a step last replaced the file
    superseded: float = 0  # when the last run began that replaced it with something new
    is_read: bool = False  # by a step that did not write it

    def add(self, write: Write, earlier: Span | None, run_started: float) -> None:
        """Merge a write into the spans. `earlier` is the same step's previous write."""
        merged: list[Span] = []
        for span in sorted([*self.spans, write.span], key=lambda each: each.started):
            if not merged or (span.started > merged[-1].ended and span.before != merged[-1].after):
                merged.append(span)
            elif span.ended > (last := merged[-1]).ended:
                merged[-1] = Span(last.started, span.ended, last.before, span.after, span.left)
        self.spans = merged[-_KEPT_SPANS:]
        if write.replaces:
            self.replaced = max(self.replaced, write.span.ended)
            # Two steps that only put their own content back would otherwise keep invalidating each other.
            if not earlier or earlier.left != write.span.left:
                self.superseded = max(self.superseded, run_started)

    def has(self, write: Span, role: str, signature: str, fingerprint: str) -> bool:
        """Return whether the write is still in the file, which now has this signature and fingerprint."""
        latest = self.spans[-1]
        overwritten = self.replaced if role == NAMED else self.superseded if self.is_read else 0
        is_as_left = signature == latest.after or fingerprint == latest.left
        return is_as_left and write.started >= latest.started and overwritten <= write.ended


class WrittenFiles(Protocol):
    def history(self, name: str) -> History | None: ...

    def last_write(self, name: str, writer: str) -> Span | None: ...


def is_write_intact(
    files: WrittenFiles, name: str, output: Output, signature: str, fingerprint: str, is_covered: bool
) -> bool:
    """Return whether a step's write is intact although the file is no longer as the step left it."""
    write, history = files.last_write(name, output.writer), files.history(name)
    if output.role == TEMPORARY and not (history and history.is_read):
        return True
    if not (write and history and write.left == output.left):
        return False  # the step has written it since, with other code or inputs or in another environment
    if output.role == INCIDENTAL and not history.is_read:
        return True
    return bool(is_covered and signature) or history.has(write, output.role, signature, fingerprint)
