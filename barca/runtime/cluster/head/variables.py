"""Which of the head's variables go to the nodes: those declared, those the code names, and the store's."""

import re
from collections.abc import Collection

from barca.planner import variables
from barca.planner.nodes import Node
from barca.planner.snapshot import Snapshot
from barca.settings.config import ENV_VARIABLES, Settings
from barca.settings.remote import PROTOCOLS

_ALWAYS = ("TZ", "PYTHONPATH", *ENV_VARIABLES)
_OF_STORES = {"s3": "AWS_", "gcs": "GOOGLE_|GCSFS_|STORAGE_EMULATOR_", "abfs": "AZURE_"}
_OF_THE_HEAD = re.compile(r"_FILE$|_PROFILE$|_BUNDLE$|APPLICATION_CREDENTIALS|^AWS_(CONTAINER|ROLE)_")
"""Settings of a store that name a file or an identity of this machine. A node has its own."""
_TAKES_A_COPY = re.compile(rb"environ\b(?!\[|\.get\b)|Settings\b|[Dd]ynaconf")
"""Code that picks from a copy of the environment: a settings class reads APP_REGION for its `region`."""


def travelling(settings: Settings, snapshot: Snapshot, nodes: Collection[Node]) -> dict[str, str]:
    declared = {name for node in nodes for name in node.env}
    quoted = {word for file in snapshot.files.values() for word in variables.quoted_words(file.data)}
    words = frozenset(word for node in nodes for word in node.code.words)
    if any(_TAKES_A_COPY.search(file.data) for file in snapshot.files.values()):
        declared.update(variables.named_by(variables.vocabulary(words), settings.environ))
    of_store = _store_pattern(settings, snapshot)
    return {"TZ": variables.time_zone(settings.environ)} | {
        name: value
        for name, value in settings.environ.items()
        if name in declared
        or name in _ALWAYS
        or (not variables.is_machine_specific(name) and name in quoted)
        or (variables.is_tracked(name) and name in words)
        or (of_store and re.match(of_store, name) and not _OF_THE_HEAD.search(name))
    }


def _store_pattern(settings: Settings, snapshot: Snapshot) -> str:
    """For the remote store, and for any kind of bucket that the code has a URL of."""
    texts = [file.data for file in snapshot.files.values()]
    texts += [settings.remote.artifacts.encode()] if settings.remote else []
    used = {kind for scheme, kind in PROTOCOLS.items() if any(f"{scheme}://".encode() in t for t in texts)}
    return "|".join([*map(_OF_STORES.__getitem__, used), "FSSPEC_|BARCA_STORAGE_OPTIONS"]) if used else ""
