"""Refusing a run that would write another environment's sinks, before any step of it starts.

A dataset's marker names its owner, and so does a sink's file in `.barca/sinks/`. Where neither does,
as after `barca state restore` on a new machine, the owner is whichever ledger has entries for it.
"""

from collections.abc import Iterable
from contextlib import ExitStack

from barca.errors import UsageError, join_truncated
from barca.settings.config import Settings, env_of
from barca.store.eviction.sweep import every_ledger
from barca.store.ledger.ledger import Ledger
from barca.store.sinks.manifest import load_entries
from barca.store.sinks.rendering import describe
from barca.store.sinks.writer import SinkWriter
from barca.text.redaction import redact


def check_owners(
    settings: Settings, own: Ledger, writers: Iterable[SinkWriter], take_over: bool
) -> dict[SinkWriter, list[str]]:
    """Raise if a sink belongs to another environment. With `take_over`, return those with their owners."""
    foreign = {}
    with ExitStack() as stack:
        ledgers: dict[str, Ledger] = {}
        for writer in writers:
            try:
                owner = writer.owner()
            except Exception as error:  # each filesystem has its own family of errors
                writer.error = describe(error)
                continue
            theirs, owners = [], [owner] if owner else []
            if owner != settings.env and (take_over or not owner):
                ledgers = ledgers or _open_ledgers(settings, own, stack, take_over)
                written = {env: load_entries(ledger, writer.id) for env, ledger in ledgers.items()}
                owners = owners or _owners_among([env for env in written if written[env]], writer)
                if not writer.sink.is_dataset:  # whose marker lists its files
                    others = (env for env in owners if env != settings.env)
                    theirs = [entry for env in others for entry in written.get(env, {}).values()]
            if set(owners) - {settings.env}:
                foreign[writer] = owners
            if take_over and (writer in foreign or writer.manifest.other_asset):
                writer.take_over(theirs)
    if foreign and not take_over:
        raise _refusal(settings.env, foreign)
    return foreign


def _open_ledgers(settings: Settings, own: Ledger, stack: ExitStack, take_over: bool) -> dict[str, Ledger]:
    """Open every environment's ledger, by name. An unreadable one is an error: it may be the owner's."""
    ledgers, errors = stack.enter_context(every_ledger(settings, own))
    if errors and not take_over:
        raise errors[0]
    return {env_of(folder): ledger for folder, ledger in ledgers.items()}


def _owners_among(envs: list[str], writer: SinkWriter) -> list[str]:
    """Narrow the environments that have written a sink to those that its `envs=` names, if any."""
    named = [env for env in envs if env in writer.sink.envs]
    return named or envs


def _refusal(env: str, foreign: dict[SinkWriter, list[str]]) -> UsageError:
    (first, owners), *others = foreign.items()
    paths = [redact(writer.sink.path) for writer, _ in others]
    more = f". Nor may it write {join_truncated(paths)}" if others else ""
    whose = (
        f"belongs to env {owners[0]}"
        if len(owners) == 1
        else f"was written by envs {join_truncated(sorted(owners))}"
    )
    return UsageError(
        f"{first.sink.place}: the sink {redact(first.sink.path)} of {first.node.name} {whose}, "
        f"so env {env} may not write it{more}",
        "Put {env} in the path, so that each environment has its own. Or let only one write it: "
        f'@sink(..., envs=["{env if env in owners else owners[0]}"]). '
        f"Or hand it over to {env}: run this once with --take-over.",
    )
