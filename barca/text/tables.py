"""Tables as plain text."""

from collections.abc import Container, Iterable, Sequence

from barca.text.terminal import escape_controls, width

_MAX_CELL = 90


def align(rows: Iterable[Sequence[str]], right: Container[int] = ()) -> str:
    """Lay out rows of text in columns. Those whose positions are in `right` are aligned on the right."""
    columns = []
    for position, cells in enumerate(zip(*rows, strict=True)):
        widths = list(map(width, cells))
        widest, pad = max(widths), str.rjust if position in right else str.ljust
        columns.append([pad(cell, len(cell) + widest - w) for cell, w in zip(cells, widths, strict=True)])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Format a report as a table. Cells are shortened to one line, and empty columns are left out."""
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    columns = [column for column in zip(*cells, strict=True) if not rows or set(column[1:]) != {"-"}]
    return align(zip(*columns, strict=True))


def _cell(item: object) -> str:
    text = ", ".join(item) if isinstance(item, list) else "" if item is None else str(item)
    text = escape_controls(text.partition("\n")[0])
    return (text if len(text) <= _MAX_CELL else text[: _MAX_CELL - 3] + "...") or "-"
