"""Where a command's time goes, for `BARCA_TRACE_TIMING`."""

from time import perf_counter

_marks: list[tuple[str, float]] = []


def start() -> None:
    _marks[:] = [("", perf_counter())]


def mark(phase: str) -> None:
    """The named phase has just ended."""
    _marks.append((phase, perf_counter()))


def breakdown() -> str:
    spans = zip(_marks, _marks[1:], strict=False)
    return ", ".join(f"{phase} {(end - begin) * 1000:.1f} ms" for (_, begin), (phase, end) in spans)
