"""Where a command's time goes, for `BARCA_TRACE_TIMING`."""

from time import perf_counter

from barca.system import log

_marks: list[tuple[str, float]] = []


def start() -> None:
    _marks[:] = [("", perf_counter())]


def mark(phase: str) -> None:
    """Record that the named phase of the command has just ended."""
    _marks.append((phase, perf_counter()))
    if len(_marks) > 1:
        log.debug("%s took %.1f ms", phase, (_marks[-1][1] - _marks[-2][1]) * 1000)


def breakdown() -> str:
    spans = zip(_marks, _marks[1:], strict=False)
    return ", ".join(f"{phase} {(end - begin) * 1000:.1f} ms" for (_, begin), (phase, end) in spans)
