"""Re-exports from `changes` and `staleness`."""

from barca.planner.changes import Cover as Cover
from barca.planner.staleness import cover_of as cover_of
