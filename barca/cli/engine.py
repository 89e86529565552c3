"""The commands `engine status` and `engine stop`."""

import click

from barca.cli.context import Context, format_options
from barca.commands.report import Document
from barca.text.tables import table


@click.group()
def engine() -> None:
    """Inspect or stop the background process that keeps Ray up."""


@engine.command()
@format_options
@click.pass_obj
def status(context: Context, as_json: bool, pretty: bool) -> None:
    """Show whether an engine is up, and its memory use."""
    from barca.daemon.control import describe

    def as_text(report: Document) -> str:
        rows = [
            (
                each["pid"],
                f"{each['uptime_seconds']}s",
                len(each["processes"]),
                f"{each['memory_bytes'] / 1e6:.0f} MB",
                each["folder"],
            )
            for each in report["engines"]
        ]
        header = ("PID", "UP FOR", "PROCESSES", "MEMORY", "FOLDER")
        return (
            table(header, rows)
            if rows
            else "No engine is up. The next run that has a step to execute starts one."
        )

    context.choose_output(as_json, pretty)
    engines = describe()
    context.show({"running": bool(engines), "engines": engines}, "engines", as_text)


@engine.command()
@format_options
@click.pass_obj
def stop(context: Context, as_json: bool, pretty: bool) -> None:
    """Stop the engine, cancelling any run that is using it."""
    from barca.daemon import control

    context.choose_output(as_json, pretty)
    stopped = control.stop()
    context.show(
        {"stopped": stopped}, "stopped", lambda _: "Stopped the engine." if stopped else "No engine was up."
    )
