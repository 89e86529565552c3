"""The reports of `barca.graph` and `barca.status` as HTML, with no script and nothing to fetch."""

from collections import Counter
from html import escape
from typing import Any

from barca.text.formats import PLAIN_COLOUR, STATE_COLOURS

_WIDTH, _HEIGHT, _COLUMN, _ROW = 190, 44, 240, 58
_MAX_LABEL = 24


class _Status(dict[str, Any]):
    def _repr_html_(self) -> str:
        return _table(self)


class _Graph(dict[str, Any]):
    def _repr_html_(self) -> str:
        return _picture(self)


DRAWN: dict[str, type[dict[str, Any]]] = {"status": _Status, "graph": _Graph}


def _table(report: dict[str, Any]) -> str:
    rows = ["<tr><th>Node</th><th>Kind</th><th>State</th><th>Why</th></tr>"]
    for node in report["nodes"]:
        state = node["state"]
        rows.append(
            f'<tr><td title="{escape(node["id"])}">{escape(node["name"])}</td><td>{escape(node["kind"])}</td>'
            f'<td style="background:{_colour(state)};color:#111">{_state(state, node)}</td>'
            f'<td style="text-align:left">{escape(node["detail"])}</td></tr>'
        )
    return f"<table>{''.join(rows)}</table>"


def _picture(report: dict[str, Any]) -> str:
    """Draw each node one column to the right of its inputs, which come before it in the report."""
    places: dict[str, tuple[int, int]] = {}
    filled, lines, boxes = Counter[int](), [], []
    for node in report["nodes"]:
        inputs = [places[each] for each in node["inputs"] if each in places]
        x = max((left + _COLUMN for left, _ in inputs), default=1)
        y = 1 + filled[x] * _ROW
        places[node["id"]], filled[x] = (x, y), filled[x] + 1
        for left, top in inputs:
            start, end, middle = top + _HEIGHT // 2, y + _HEIGHT // 2, (left + _WIDTH + x) // 2
            lines.append(f'<path d="M{left + _WIDTH} {start}C{middle} {start} {middle} {end} {x} {end}"/>')
        state = node["state"]
        name = node["name"] if len(node["name"]) <= _MAX_LABEL else node["name"][: _MAX_LABEL - 1] + "…"
        boxes.append(
            f'<g transform="translate({x} {y})"><title>{escape(node["id"])}: {escape(node["detail"])}</title>'
            f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="6" fill="{_colour(state)}" stroke="#888"/>'
            f'<text x="8" y="18" font-weight="bold">{escape(name)}</text>'
            f'<text x="8" y="35" font-size="11">{escape(node["kind"])}, {_state(state, node)}</text></g>'
        )
    width, height = max(filled, default=0) + _WIDTH + 1, max(filled.values(), default=0) * _ROW
    return (
        f'<div style="overflow:auto;max-height:600px"><svg width="{width}" height="{height}" '
        'style="max-width:none" font-family="sans-serif" font-size="13" fill="#111">'
        f'<g fill="none" stroke="#888">{"".join(lines)}</g>{"".join(boxes)}</svg></div>'
    )


def _colour(state: str) -> str:
    return STATE_COLOURS.get(state, PLAIN_COLOUR)


def _state(state: str, node: dict[str, Any]) -> str:
    keys = node.get("partitions")
    return escape(state.replace("_", " ")) + (f", {keys['cached']:,}/{keys['total']:,} keys" if keys else "")
