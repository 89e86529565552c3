"""Translating between a client's node ids and the server's, when only one of them has a rename.

The server keeps one history of a node, under the name in its own ledger, until its own code is renamed.
"""

from typing import Annotated

from msgspec import Meta, msgpack, structs

from barca.planner.renames import Identity
from barca.store.ledger.identities import Identities
from barca.store.ledger.ledger import Ledger
from barca.store.team.wire import Listing, Post, Receipt, Want

Declared = Annotated[
    dict[Annotated[str, Meta(min_length=1, max_length=4096)], Identity], Meta(max_length=100_000)
]
"""Every node of a client's project, in dependency order."""


class Translation:
    """Translates between a client's node ids and the server's, when only one of them has a rename.

    The server keeps a node's history under the name in its own ledger, until its own code is renamed.
    """

    def __init__(self, ledger: Ledger, declared: Declared) -> None:
        self._identities, self._declared = Identities(ledger), declared
        self._to_server = self._identities.renames(declared)
        self._to_client = {ours: theirs for theirs, ours in self._to_server.items()}

    def wants(self, wants: list[Want]) -> list[Want]:
        return [structs.replace(want, node=self._ours(want.node)) for want in wants]

    def listing(self, listing: Listing) -> Listing:
        for record in listing.bundle.records:
            record.node = self._theirs(record.node)
        listing.marks = {self._theirs(node): mark for node, mark in listing.marks.items()}
        listing.more = [structs.replace(want, node=self._theirs(want.node)) for want in listing.more]
        return listing

    def post(self, post: Post) -> Post:
        """Translate a post. The commit that records it also stores how the client declares its nodes."""
        for node, identity in self._declared.items():
            self._identities.keep(
                self._ours(node), msgpack.encode(identity.with_inputs_renamed(self._to_server))
            )
        for record in post.bundle.records:
            record.node = self._ours(record.node)
        post.pins = list(map(self._ours, post.pins))
        return post

    def pins(self, pins: set[str]) -> set[str]:
        """Translate the Manual nodes of the server's code, which may be renamed ahead of its ledger."""
        return set(map(self._ours, pins))

    def receipt(self, receipt: Receipt) -> Receipt:
        receipt.grown = {self._theirs(node): grown for node, grown in receipt.grown.items()}
        receipt.differing = list(map(self._theirs, receipt.differing))
        receipt.declined = list(map(self._theirs, receipt.declined))
        return receipt

    def _ours(self, node: str) -> str:
        return self._to_server.get(node, node)

    def _theirs(self, node: str) -> str:
        return self._to_client.get(node, node)
