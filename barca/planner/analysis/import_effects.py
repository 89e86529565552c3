"""What importing a pipeline file does outside the importing modules, which other files must not notice.

A worker gives files with equal effects one import of the project to share. None of this enters a hash.
"""

import re
from collections.abc import Callable, Iterator

from msgspec import Struct

from barca.planner.analysis.effects import Effects
from barca.planner.analysis.libraries import is_setter, is_setting, is_unknown
from barca.planner.analysis.links import Links
from barca.planner.analysis.source import Statement

EVERY_LIBRARY = "*"
_UNDONE = re.compile(
    r"(os\.environ|sys\.(path|std)|pandas\.options|matplotlib|seaborn|logging|sklearn\.set_config)"
    r"|torch\.(.*seed|set_default_dtype)|faker\."
)
"""What a worker can put back, or need not."""
_CONFIGURES = ("update", "init", "apply")


class ImportEffects(Struct, frozen=True):
    files: tuple[str, ...] = ()  # in the order that they run: those that have effects or run before one
    lasting: frozenset[tuple[str, str]] = frozenset()
    """Each library that is changed in a way that cannot be undone, with the file that does it.

    The file is left out if it also reads what it replaces, so that running it twice would differ.
    """


def import_effects(
    links: Links, effects: Effects, statements: list[Statement], ranks: Callable[[], dict[Statement, int]]
) -> ImportEffects:
    """`statements` have the effects, and `ranks` gives the order in which statements run."""
    if not statements:
        return ImportEffects()
    order = ranks()
    last = max(order.get(each, -1) for each in statements)
    earlier = [s for s, rank in order.items() if rank < last and _computes(links, s)]
    running = sorted({*earlier, *statements}, key=lambda s: (order.get(s, len(order)), s.source.label))
    return ImportEffects(
        tuple(dict.fromkeys(each.source.label for each in running)),
        frozenset(change for each in statements for change in _lasting(links, effects, each)),
    )


def _computes(links: Links, statement: Statement) -> bool:
    facts = links.names.facts(statement)
    return facts.shape in ("value", "container", "other") and bool(facts.uses)


def _lasting(links: Links, effects: Effects, statement: Statement) -> Iterator[tuple[str, str]]:
    names = links.names
    facts = names.facts(statement)
    for each in (statement, *links.closure(effects.bound_to(statement, facts.calls & facts.runs))):
        its, file = names.facts(each), statement.source.label
        for ref in its.assigns:
            for name in names.meaning_in(each, ref).external:
                if name[0] != "builtins" and not _UNDONE.match(".".join(name)):
                    wraps = each.source.data.count(".".join(ref).encode()) > 1
                    yield name[0], "" if wraps else file
        for ref in its.calls & its.runs if each is statement else its.calls:
            for name in names.meaning_in(each, ref).external:
                if (is_unknown(name) or name[0] == "yaml") and not _UNDONE.match(".".join(name)):
                    if is_setting(name):
                        yield EVERY_LIBRARY if is_unknown(name) else name[0], file
                    elif is_setter(name[-1]) or name[-1] in _CONFIGURES:
                        yield name[0], file
