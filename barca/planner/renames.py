"""Telling that a node which has appeared is one that has gone, renamed or moved.

It is the same node if it is the same function of the same file, as after adding `name=`, or else if it
has the same code and inputs. Where several fit, the function's name decides, and failing that none
is matched: a pin must never pass to another step.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping

from msgspec import Struct, structs


class Identity(Struct, frozen=True, array_like=True):
    """What a node is recognised by under another name. Stored by position: add fields at the end."""

    kind: str
    file: str
    function: str
    code: str  # a digest of the project's code that it reaches, less the names of the step and the files
    inputs: tuple[str, ...]

    def with_inputs_renamed(self, names: Mapping[str, str]) -> "Identity":
        return structs.replace(self, inputs=tuple(names.get(each, each) for each in self.inputs))


_SAME_IF: tuple[Callable[[Identity], Hashable], ...] = (
    lambda node: (node.kind, node.file, node.function),
    lambda node: (node.kind, node.code, node.inputs, node.function),
    lambda node: (node.kind, node.code, node.inputs),
)


def find_renames(gone: Mapping[str, Identity], appeared: Mapping[str, Identity]) -> dict[str, str]:
    """The old id by the new. `appeared` is in dependency order."""
    renames: dict[str, str] = {}
    while any(_match(gone, appeared, key, renames) for key in _SAME_IF):
        pass
    return renames


def _match(
    gone: Mapping[str, Identity],
    appeared: Mapping[str, Identity],
    key: Callable[[Identity], Hashable],
    renames: dict[str, str],
) -> bool:
    """Add to `renames` the pairs that alone have their key, and return whether there were any."""
    taken, before = set(renames.values()), len(renames)
    candidates: dict[Hashable, list[str]] = {}
    for old in gone.keys() - taken:
        candidates.setdefault(key(gone[old]), []).append(old)
    left = {new: identity for new, identity in appeared.items() if new not in renames}
    alike = Counter(map(key, left.values()))
    for new, identity in left.items():
        found = candidates.get(key(identity.with_inputs_renamed(renames)), [])
        if len(found) == 1 and alike[key(identity)] == 1:
            renames[new] = found.pop()
    return len(renames) > before
