"""Refusing a run that would write another environment's sinks, before any step of it starts.

A dataset's marker names its owner, and so does a sink's file in `.barca/sinks/`. Where neither does,
as after `barca state restore` on a new machine, the owner is whichever ledger has entries for it.
"""

from collections.abc import Iterable
from contextlib import ExitStack

from barca.errors import UsageError, join_truncated
from barca.runtime.project import Project
from barca.settings.config import Settings, env_of
from barca.store.eviction.sweep import every_ledger
from barca.store.ledger.ledger import Ledger
from barca.store.sinks.entries import load_entries
from barca.store.sinks.mirror import Mirror
from barca.store.sinks.rendering import describe
from barca.text.redaction import redact


def check_owners(project: Project, mirrors: Iterable[Mirror], take_over: bool) -> dict[Mirror, list[str]]:
    """Raise if a sink is another environment's. With `take_over`, return those with their owners."""
    settings, foreign = project.settings, {}
    with ExitStack() as stack:
        ledgers: dict[str, Ledger] = {}
        for mirror in mirrors:
            try:
                owner = mirror.owner()
            except Exception as error:  # each filesystem has its own family of errors
                mirror.fault = describe(error)
                continue
            theirs, owners = [], [owner] if owner else []
            if owner != settings.env and (take_over or not owner):
                ledgers = ledgers or _open_ledgers(settings, project.cache.ledger, stack, take_over)
                written = {env: load_entries(ledger, mirror.id) for env, ledger in ledgers.items()}
                owners = owners or _owners_among([env for env in written if written[env]], mirror)
                if not mirror.sink.is_dataset:  # whose marker lists its files
                    others = (env for env in owners if env != settings.env)
                    theirs = [entry for env in others for entry in written.get(env, {}).values()]
            if set(owners) - {settings.env}:
                foreign[mirror] = owners
            if take_over and (mirror in foreign or mirror.manifest.other_asset):
                mirror.take_over(theirs)
    if foreign and not take_over:
        raise _refusal(settings.env, foreign)
    return foreign


def _open_ledgers(settings: Settings, own: Ledger, stack: ExitStack, take_over: bool) -> dict[str, Ledger]:
    """Every environment's ledger, by its name. One that cannot be read might be the owner's."""
    ledgers, errors = stack.enter_context(every_ledger(settings, own))
    if errors and not take_over:
        raise errors[0]
    return {env_of(folder): ledger for folder, ledger in ledgers.items()}


def _owners_among(writers: list[str], mirror: Mirror) -> list[str]:
    """If several environments have written a sink, `envs=` may say whose it is."""
    named = [env for env in writers if env in mirror.sink.envs]
    return named or writers


def _refusal(env: str, foreign: dict[Mirror, list[str]]) -> UsageError:
    (first, owners), *others = foreign.items()
    paths = [redact(mirror.sink.path) for mirror, _ in others]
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
