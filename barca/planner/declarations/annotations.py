"""Re-exports from `nodes`."""

from barca.planner.nodes import LAZY_READERS as LAZY_READERS
