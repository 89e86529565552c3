"""Detecting a step that may fork after an earlier step started threads, which would hang the child."""

import re
import sys

from barca.isolation.source import Sources
from barca.planner.analysis.reach import Code, Place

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
        self._sources = sources
        self._forks: dict[Place, bool] = {}
        self._harmless: Code | None = None

    def may_hang(self, code: Code) -> bool:
        if code is self._harmless or sys.modules.keys().isdisjoint(_START_THREADS):
            return False
        for place in set(code.places).difference(self._forks):
            self._forks[place] = bool(_FORKS.search(self._sources.text(place)))
        if any(map(self._forks.get, code.places)):
            return True
        self._harmless = code
        return False
