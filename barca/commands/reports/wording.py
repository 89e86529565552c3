"""The type of an event, or of any other JSON object with no struct."""

from typing import Any

Document = dict[str, Any]
