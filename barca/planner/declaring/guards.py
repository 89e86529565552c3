"""Checks as the text of a file shows them, for where the file is not parsed or cannot be."""

import re
from collections.abc import Iterator

_MAY_CHECK = re.compile(rb"@(?:\w+\.)*check\b|\bcheck[ \t]+as\b")
_CHECK = re.compile(r"^@(?:\w+\.)*check\b(.*?)^(?:async +)?def +(\w+)", re.MULTILINE | re.DOTALL)


def may_have_checks(data: bytes) -> bool:
    return b"check" in data and bool(_MAY_CHECK.search(data))


def blocking_checks(data: bytes) -> Iterator[tuple[str, set[str]]]:
    """The function of each, and the names that its node may have."""
    text = data.decode(errors="replace")
    for arguments, function in _CHECK.findall(text):
        if not re.search(r"\bblocking *= *False\b", arguments):
            names = re.findall(r"\w+", arguments.partition(",")[0])[-1:]
            yield (
                function,
                {*names, *(n for name in names for n in re.findall(rf"(\w+) +as +{name}\b", text))},
            )
