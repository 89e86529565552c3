"""Detect that a new node is an old one that was renamed or moved.

It is the same node if it is the same function in the same file, as after adding `name=`, or else if it has
the same code and inputs. If several nodes fit, the function's name decides. Failing that none is matched,
since a pinned result must never pass to another step.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping

from msgspec import Struct, structs


class Identity(Struct, frozen=True, array_like=True):
    """What identifies a node across renames. Stored by position: add fields at the end."""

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
    """Map each renamed node's new id to its old id. `appeared` must be in dependency order."""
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
    """Add the unambiguous matches by `key` to `renames`, and return whether there were any."""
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
