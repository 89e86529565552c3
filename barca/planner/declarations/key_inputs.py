"""Validate the markers that read other keys, and turn them into what a node declares."""

from datetime import date

from barca import markers
from barca.errors import UsageError
from barca.planner.keys import checked_keys, text_of
from barca.planner.nodes import Pick, Previous, Window


def keys_read(place: str, marker: object) -> Window | Pick | None:
    """Return which keys of its upstream an input reads, if it is a `window` or a `pick`."""
    if isinstance(marker, markers.pick):
        if not marker.key:
            raise UsageError(f"{place}: pick() names no key", 'Write pick(upstream, dimension="key").')
        owner = f"{place}: pick()"
        return Pick({name: text_of(checked_keys([key], owner)[0]) for name, key in marker.key.items()})
    if not isinstance(marker, markers.window):
        return None
    if type(marker.start) is not int or type(marker.end) is not int or marker.start > marker.end:
        raise UsageError(
            f"{place}: window() runs from {marker.start!r} to {marker.end!r}",
            "Give two whole numbers, the lower first. The last seven periods are window(upstream, -6, 0).",
        )
    return Window(marker.start, marker.end, marker.over)


def previous_input(place: str, inputs: dict[str, object]) -> Previous | None:
    """Return the node's `previous` input, of which it may have one."""
    found = [
        Previous(parameter, marker.default, marker.over)
        for parameter, marker in inputs.items()
        if isinstance(marker, markers.previous)
    ]
    if len(found) > 1:
        raise UsageError(f"{place}: inputs= has previous() more than once", "Keep one.")
    if found and not _is_plain(found[0].default):
        raise UsageError(
            f"{place}: the default of previous() is {found[0].default!r}",
            "Use None, numbers, strings, dates, or lists and dicts of these. Build the rest in the function.",
        )
    return found[0] if found else None


def dropped_keys(place: str, marker: markers.partitions_from) -> tuple[str, ...]:
    """Return the keys and ranges that `drop=` names."""
    if marker.drop and not marker.keep:
        raise UsageError(
            f"{place}: drop= has no meaning without keep=True", "Add keep=True, or remove drop=."
        )
    return tuple(map(text_of, checked_keys(marker.drop, f"{place}: drop=")))


def _is_plain(value: object) -> bool:
    """Return whether a value's `repr` identifies it, in every process."""
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | bytes | int | float | date)
