"""Re-exports from `options`."""

from barca.planner.declarations.options import needs_text as needs_text
