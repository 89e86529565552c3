"""`gc`."""

import click

from barca.cli.context import Context, format_options
from barca.cli.progress import Progress
from barca.commands.reports.wording import Document
from barca.runtime.events import Observer
from barca.runtime.project import open_ledger
from barca.settings.sizes import human, parse_limit
from barca.text.formats import count
from barca.text.tables import table

_HOLDERS = {
    "results": "results",
    "unreferenced": "files that may be waiting for their record",
    "metadata": "ledgers and history (never evicted)",
    "db_copies": "ledgers moved aside (never evicted: delete them yourself)",
    "backups": "backups (never evicted)",
    "other": "other",
}


@click.command()
@click.option(
    "--max-size",
    metavar="SIZE",
    help="The limit, this once: 20GB, 20GiB, bytes or 10%. With off, only what is not current goes.",
)
@click.option("--dry-run", is_flag=True, help="Say what would be evicted, and delete nothing.")
@format_options
@click.option("--env", metavar="NAME", help="Evict no results but this environment's.")
@click.pass_obj
def gc(
    context: Context, max_size: str | None, dry_run: bool, as_json: bool, pretty: bool, env: str | None
) -> None:
    """Evict cached results until .barca/ is at 80% of its size limit.

    Leftovers go first, then superseded results, then copies of what the remote store holds, then the
    results that were least recently read.
    """
    from barca.commands.gc import collect

    context.choose_output(as_json, pretty)
    settings = context.settings(env)
    limit = settings.max_size if max_size is None else parse_limit(max_size, "--max-size")
    # It covers every environment, so the note that names one would mislead.
    with open_ledger(settings, Observer()) as ledger:
        report = collect(settings, ledger, limit, env is not None, dry_run, Progress(context.console))
    context.show(report, "evicted", _as_text)


def _as_text(report: Document) -> str:
    from barca.commands.gc import NOUNS

    limit, after = report["limit_bytes"], report["after_bytes"]
    left = f"{human(after)} of {human(limit)}" if limit else f"{human(after)}, with no limit"
    lines = [f"Nothing to evict: {left}."]
    if report["tiers"]:
        what = f"{count(report['evicted_files'], 'file')} ({human(report['evicted_bytes'])})"
        rows = [(NOUNS[t["tier"]][1], f"{t['files']:,}", human(t["bytes"])) for t in report["tiers"]]
        lines = [
            f"{'Would evict' if report['dry_run'] else 'Evicted'} {what}, leaving {left}.",
            "",
            table(("WHAT", "FILES", "SIZE"), rows),
            "",
        ]
    short = limit and after > report["target_bytes"]
    if short:
        lines.append(
            "held by: " + ", ".join(f"{human(h['bytes'])} {_HOLDERS[h['what']]}" for h in report["held"])
        )
    if report["restricted"] and (short or not limit):
        lines.append(f"note: {report['restricted']}")
    return "\n".join(lines).rstrip()
