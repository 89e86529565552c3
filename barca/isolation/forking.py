"""Detecting a step that may fork after an earlier step started threads, which would hang the child."""

import re
import sys
from functools import cache

from barca.isolation.source import Sources
from barca.planner.analysis.reach import Code

_FORKS = re.compile(
    r"\b(?:Pool|ProcessPool\w*|Process|fork|get_context)\(|\bnum_(?:proc|workers)\b|[\"']multiprocessing[\"']"
)
_START_THREADS = (
    frozenset(["polars", "sklearn", "torch", "lightgbm", "xgboost", "numba"]) - sys.modules.keys()
)
"""A fork copies none of their threads, and a child that uses the library waits for those for ever.

One that is imported before Barca is would be in a fresh worker too.
"""


class Forking:
    def __init__(self, sources: Sources) -> None:
        forks_at = cache(lambda place: bool(_FORKS.search(sources.text(place))))
        self._forks = cache(lambda places: any(map(forks_at, places)))

    def may_hang(self, code: Code) -> bool:
        return not sys.modules.keys().isdisjoint(_START_THREADS) and any(map(self._forks, code.blocks))
