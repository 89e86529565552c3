"""Checks as the text of a file shows them, for where the file is not parsed or cannot be."""

import re
from collections.abc import Iterator

_MAY_CHECK = re.compile(rb"@(?:\w+\.)*check\b|\bcheck[ \t]+as\b")
_STRING = r"""'[^'\n]*'|"[^"\n]*\""""


def may_have_checks(data: bytes) -> bool:
    return b"check" in data and bool(_MAY_CHECK.search(data))


def blocking_checks(data: bytes) -> Iterator[tuple[str, set[str]]]:
    """The function of each, if it has one, and the names that its node may have. In doubt, too many."""
    text = re.sub(rf"({_STRING})|#.*", r"\1", data.decode(errors="replace"))
    decorators = "|".join(["check", *re.findall(r"\bcheck\s+as\s+(\w+)", text)])
    for below in re.split(rf"(?m)^[ \t]*@ *(?:\w+\.)*(?:{decorators})\b", text)[1:]:
        arguments, function, *_ = *re.split(r"(?m)^[ \t]*(?:async +)?def +(\w+)", below, maxsplit=1), ""
        if not re.search(r"\bblocking *= *False\b", re.sub(_STRING, "", arguments)):
            first = re.split(r"[,)]", arguments, maxsplit=1)[0]
            names = {*re.findall(r"\w+\b(?![./])", first)}
            renamed = {original for name in names for original in _bound_to(name, text)}
            yield function, names | renamed | {each[1:-1] for each in re.findall(_STRING, first)}


def _bound_to(name: str, text: str) -> list[str]:
    assigned = " ".join(re.findall(rf"(?m)^{name} *=(.*)", text))
    return re.findall(rf"(\w+) +as +{name}\b", text) + re.findall(r"\w+", assigned)
