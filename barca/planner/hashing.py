"""Every digest that decides a cache hit. Changing one empties users' caches, so tests pin them.

A step's *definition* is a dict of named parts: its code, each helper and package, and its wiring. The
names let `changed_parts` tell the user what changed.

A *token* is what a step depends on of one input. Its first 32 characters go into the downstream step's
run hash, and its last 32 are compared with those in that step's records. An ordinary result's token is its
run hash followed by its result id. For a sensor or a cutoff asset it is the digest of the value alone. A
record keeps its token whether or not its node has `cutoff=True` now, so toggling that changes no token.
"""

import os
import re
from collections.abc import Iterable, Mapping
from hashlib import sha256

WIDTH = 32
ALIAS = "alias of "
"""The prefix of a definition's part that gives a file a name for hashing, independent of its path."""
_IN_A_FILE = re.compile(r"(helper |module-level code in )(.+\.py)(:\w+|)")
TRACKING = "Barca's version"
ORDER, IMPORTS, DOCSTRINGS = "statement order", "imports", "docstrings"
MODULE_NAMES, STEP_NAME = "the name of a file", "the step's name"
BLOCKS = "code that other steps share"
"""The part that lists the hashes of a step's blocks of code, if it reaches a large amount."""
PARAMETERS = "parameters"
PARAM = "param "
"""The prefix of a definition's part for the value of a `param(...)` input."""
_SIDE_EFFECTS = (PARAMETERS, ORDER, IMPORTS, DOCSTRINGS, MODULE_NAMES, STEP_NAME)
"""Parts that also change when an edit makes the step reach other code."""


def digest(*parts: str) -> str:
    return sha256("\0".join(parts).encode("utf-8", "surrogatepass")).hexdigest()[:WIDTH]


def bytes_digest(data: bytes) -> str:
    return sha256(data).hexdigest()


def file_digest(path: str) -> str:
    """Return `bytes_digest` of a file's content. This saves the 30 µs set-up of `hashlib.file_digest`."""
    content, descriptor = sha256(), os.open(path, os.O_RDONLY)
    try:
        while block := os.read(descriptor, 1 << 16):
            content.update(block)
    finally:
        os.close(descriptor)
    return content.hexdigest()


def definition_hash(parts: Mapping[str, str]) -> str:
    if aliases := file_aliases(parts):
        parts = with_files_renamed(parts, aliases)
    return digest("definition/1", *[f"{label}={parts[label]}" for label in sorted(parts)])


def file_aliases(parts: Mapping[str, str]) -> dict[str, str]:
    return {label.removeprefix(ALIAS): alias for label, alias in parts.items() if label.startswith(ALIAS)}


def with_files_renamed(parts: Mapping[str, str], names: Mapping[str, str]) -> dict[str, str]:
    """Return the parts without the aliases, and with each file in `names` given its name from there."""
    renamed = {}
    for label, value in parts.items():
        if ".py" in label and (found := _IN_A_FILE.fullmatch(label)):
            renamed[found[1] + names.get(found[2], found[2]) + found[3]] = value
        elif not label.startswith(ALIAS):
            renamed[label] = value
    return renamed


def run_hash(definition: str, key: str, tokens: Iterable[str]) -> str:
    return digest("run/1", definition, key, *[token[:WIDTH] for token in tokens])


def result_id(run: str, tokens: Iterable[str], reads: Iterable[str], content: str) -> str:
    return digest("result/1", run, content, *tokens, *reads)


def collected_token(keys: str, tokens: list[str]) -> str:
    """Return the token of a `collect()` or `window()` input, which covers several keys of a node."""
    hashes, results = [token[:WIDTH] for token in tokens], [token[-WIDTH:] for token in tokens]
    return digest("collect/1", keys, *hashes) + digest("collect/1", keys, *results)


def version_token(version: str) -> str:
    return digest("version/1", version)


def same_result(token: str, other: str) -> bool:
    return token[-WIDTH:] == other[-WIDTH:]


def changed_parts(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Describe for the user which parts of a definition have changed.

    A helper or a package that the step merely starts or stops using is named only if nothing else changed.
    """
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
    """Map the old path of each file that moved between two definitions to its new path."""
    old, new = file_aliases(then), file_aliases(now)
    appeared = {alias: file for file, alias in new.items() if file not in old}
    return {file: appeared[alias] for file, alias in old.items() if file not in new and alias in appeared}


def _is_code(part: str) -> bool:
    return part in ("code", BLOCKS) or part.startswith(("helper ", "module-level"))


def _is_version(part: str) -> bool:
    return part.startswith(("package ", "python"))
