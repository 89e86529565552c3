"""The path of each partition key in a sink. No two keys share one, even if case or Unicode forms are
folded.

A key's text is kept, with `%XX` for what a path cannot hold, so Hive readers decode it back. Keys that
differ only by case have their capitals escaped too: `a` and `A` are `a` and `%41`.
"""

import os
import re
from collections import Counter
from itertools import product

from barca.planner.declarations.sinks import folded
from barca.planner.hashing import digest
from barca.planner.keys import Keys, text_of

_NULL = "__HIVE_DEFAULT_PARTITION__"
_READ_AS_NULL = (_NULL.lower(), "null")
_UNSAFE_IN_FILE = re.compile(r"[^\w.+-]")
_UNSAFE_IN_LEVEL = re.compile(r"[^A-Za-z0-9_.~-]")
_FOLDABLE = re.compile(r"[^a-z0-9_.-]")
_MAX_NAME_BYTES = 255


def file_names(name: str, keys: Keys) -> list[str]:
    """Return each key's file name, such as `out_region_emea.json`, with dimensions in alphabetical order."""
    start, extension = os.path.splitext(name)
    spelled = {}
    for dimension, following in zip(keys.dimensions, (*keys.dimensions[1:], None), strict=False):
        texts = _spelled(_texts(keys.axes[dimension]), _UNSAFE_IN_FILE)
        if following:
            mark = f"_{following}_".lower()
            texts = [
                t if (t.lower() + mark).find(mark) == len(t.lower()) else t.replace("_", "%5F") for t in texts
            ]
        spelled[dimension] = [f"_{dimension}_{text}" for text in texts]
    if len(spelled) > 1:
        order = [list(keys.axes).index(dimension) for dimension in spelled]
        middles = ["".join([key[i] for i in order]) for key in product(*map(spelled.__getitem__, keys.axes))]
    else:
        middles = next(iter(spelled.values()), [""])
    room = _MAX_NAME_BYTES - len(name.encode())
    if keys.dimensions and max(map(len, middles), default=0) * 4 > room:
        middles = [_shortened(middle, room) for middle in middles]
    return [start + middle + extension for middle in middles]


def folder_names(keys: Keys) -> list[str]:
    """Return each key's folder, such as `region=emea/`, with the dimensions in their declared order."""
    axes = [levels(dimension, values) for dimension, values in keys.axes.items()]
    return axes[0] if len(axes) == 1 else list(map("".join, product(*axes)))


def levels(column: str, values: list[object]) -> list[str]:
    """Return a Hive folder name for each of a column's distinct values."""
    start = _UNSAFE_IN_LEVEL.sub(_escape, column)
    texts = _spelled(_texts(values), _UNSAFE_IN_LEVEL)
    texts = [f"%{ord(text[0]):02X}{text[1:]}" if text.lower() in _READ_AS_NULL else text for text in texts]
    return [f"{start}={_NULL if value is None else text}/" for value, text in zip(values, texts, strict=True)]


def _texts(values: list[object]) -> list[str]:
    return ["" if v is None else v if type(v) is str and v.isascii() else text_of(v) for v in values]


def _spelled(texts: list[str], unsafe: re.Pattern[str]) -> list[str]:
    joined = "".join(texts)
    if not _FOLDABLE.search(joined):
        return texts
    twins = Counter(map(folded, texts))
    return [(_FOLDABLE if twins[folded(text)] > 1 else unsafe).sub(_escape, text) for text in texts]


def _escape(match: re.Match[str]) -> str:
    return "".join([f"%{byte:02X}" for byte in match[0].encode()])


def _shortened(middle: str, room: int) -> str:
    data = middle.encode()
    if len(data) <= room:
        return middle
    return f"{data[: max(room - 17, 0)].decode(errors='ignore')}~{digest(middle)[:16]}"
