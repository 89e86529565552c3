"""Which parts of a step's definition have changed, in the words shown to the user."""

from collections.abc import Mapping

from barca.planner.hashing import definition_hash, file_aliases, with_files_renamed

TRACKING = "Barca's version"
ORDER, IMPORTS, DOCSTRINGS = "statement order", "imports", "docstrings"
MODULE_NAMES, STEP_NAME = "the name of a file", "the step's name"
PARAMETERS = "parameters"
_SIDE_EFFECTS = (PARAMETERS, ORDER, IMPORTS, DOCSTRINGS, MODULE_NAMES, STEP_NAME)
"""Parts that also change when an edit makes the step reach other code."""


def changed_parts(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A helper or a package that the step merely starts or stops using is named only if nothing else is."""
    rerouted = file_aliases(then) != file_aliases(now) and definition_hash(then) != definition_hash(now)
    then, now = with_files_renamed(then, moved_files(then, now)), with_files_renamed(now, {})
    parts = sorted(
        (part for part in then.keys() | now.keys() if then.get(part) != now.get(part)),
        key=lambda part: (part != "code", part.startswith("package "), part),
    )
    both = then.keys() & now.keys()
    if TRACKING in parts:  # the digests of code cannot be compared between versions
        parts = [TRACKING, *(part for part in parts if part in both and _is_version(part))]
    elif not any(part in both or part.startswith("module-level") for part in parts if _is_code(part)):
        parts = (
            [part for part in parts if part not in (PARAMETERS, ORDER, IMPORTS)]
            or parts
            or [IMPORTS] * rerouted
        )
    else:
        parts = [
            part
            for part in parts
            if part not in _SIDE_EFFECTS and (part in both or not part.startswith(("helper ", "package ")))
        ]
    return [
        f"{part} {then[part]} -> {now[part]}" if part in both and _is_version(part) else part
        for part in parts
    ]


def moved_files(then: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """Between two definitions, the new path of each file by its old one."""
    old, new = file_aliases(then), file_aliases(now)
    appeared = {alias: file for file, alias in new.items() if file not in old}
    return {file: appeared[alias] for file, alias in old.items() if file not in new and alias in appeared}


def _is_code(part: str) -> bool:
    return part == "code" or part.startswith(("helper ", "module-level"))


def _is_version(part: str) -> bool:
    return part.startswith(("package ", "python"))
