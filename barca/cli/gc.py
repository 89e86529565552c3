"""The command line of `barca gc`."""

from typing import TYPE_CHECKING

import click

from barca.cli.context import Context, format_options
from barca.settings.sizes import format_size
from barca.text.formats import count
from barca.text.tables import table

if TYPE_CHECKING:
    from barca.commands.gc import GcReport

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
    help="Use this limit instead: 20GB, 20GiB, bytes or 10%. With off, current results are kept.",
)
@click.option("--dry-run", is_flag=True, help="Say what would be evicted, and delete nothing.")
@format_options
@click.option("--env", metavar="NAME", help="Evict only this environment's results.")
@click.pass_obj
def gc(
    context: Context, max_size: str | None, dry_run: bool, as_json: bool, pretty: bool, env: str | None
) -> None:
    """Evict cached results to free disk space.

    It evicts until .barca/ is at 80% of its size limit: leftover files first, then superseded results, then
    local copies of what the remote store holds, then the least recently read results.
    """
    from barca.commands.gc import Gc

    context.choose_output(as_json, pretty)
    report = context.execute(Gc(max_size=max_size, one_env=env is not None, dry_run=dry_run), env, here=True)
    context.show(report, "evicted", _as_text)


def _as_text(report: "GcReport") -> str:
    from barca.commands.gc import NOUNS

    limit, after = report.limit_bytes, report.after_bytes
    left = (
        f"{format_size(after)} of {format_size(limit)}" if limit else f"{format_size(after)}, with no limit"
    )
    lines = [f"Nothing to evict: {left}."]
    if report.tiers:
        what = f"{count(report.evicted_files, 'file')} ({format_size(report.evicted_bytes)})"
        rows = [(NOUNS[t.tier][1], f"{t.files:,}", format_size(t.bytes)) for t in report.tiers]
        lines = [
            f"{'Would evict' if report.dry_run else 'Evicted'} {what}, leaving {left}.",
            "",
            table(("WHAT", "FILES", "SIZE"), rows),
            "",
        ]
    over_target = report.target_bytes is not None and after > report.target_bytes
    if over_target:
        lines.append(
            "held by: " + ", ".join(f"{format_size(h.bytes)} {_HOLDERS[h.what]}" for h in report.held)
        )
    if report.restricted and (over_target or not limit):
        lines.append(f"note: {report.restricted}")
    return "\n".join(lines).rstrip()
