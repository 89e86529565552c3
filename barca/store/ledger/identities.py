"""The ledger's `identities` database: each node as a run last saw it, to recognise it after a rename."""

from collections.abc import Container, Iterable, Mapping

from msgspec import msgpack

from barca.planner.renames import Identity, find_renames
from barca.store.ledger.ledger import Ledger, name_key

_decode = msgpack.Decoder(Identity).decode


class Identities:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.stored = {key.decode(errors="replace"): data for key, data in ledger.scan("identities")}

    def keep(self, node: str, packed: bytes) -> None:
        """Store an identity with the next commit. A node whose id is too long for a key is left out."""
        if self.stored.get(node) != packed and (key := name_key(node)).decode(errors="replace") == node:
            self._ledger.new_identities[key] = packed

    def files(self, nodes: Iterable[str]) -> set[str]:
        return {_decode(self.stored[node]).file for node in nodes}

    def _without_history(self, nodes: Iterable[str]) -> list[str]:
        recorded = {key for key, _ in self._ledger.scan("nodes")}
        return [node for node in nodes if name_key(node) not in recorded]

    def renames(self, live: Mapping[str, Identity], unreadable: Container[str] = ()) -> dict[str, str]:
        """Map each renamed node's new id to its old one. Nodes of `unreadable` files do not count as gone."""
        gone = {node: _decode(self.stored[node]) for node in self.stored.keys() - live.keys()}
        gone = {node: identity for node, identity in gone.items() if identity.file not in unreadable}
        return find_renames(gone, {node: live[node] for node in self._without_history(live)}) if gone else {}
