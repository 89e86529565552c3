"""`docs`: the pages of docs/, which a wheel carries as barca/docs/."""

import os
import re

import click

import barca
from barca.cli.context import Context, output_options
from barca.errors import InfraError, UsageError, suggest

_SUMMARISED_SECTIONS = 3
_ALIASES = {
    **dict.fromkeys(("assets", "tasks", "discovery", "examples/deploy-task"), "pipelines"),
    **dict.fromkeys(("types", "big-inputs", "examples/duckdb"), "values"),
    **dict.fromkeys(("status", "agents", "skill", "contract"), "commands"),
    "cache": "caching",
    "examples": "getting-started",
    "examples/partitions": "partitions",
    "groups": "graph",
    "logs": "history",
    "overview": "concepts",
    "scheduling": "schedules",
    "server-mode": "team",
    "telemetry": "monitoring",
}
"""The original Barca's topics, where no page has that name."""


@click.command()
@click.argument("topic", required=False)
@click.option("--all", "everything", is_flag=True, help="Print every page.")
@output_options
@click.pass_obj
def docs(
    context: Context, /, topic: str | None, everything: bool, as_json: bool, pretty: bool, fields: str | None
) -> None:
    """Read the manual. It is Markdown, also when piped. With no topic, list the topics."""
    context.choose_output(as_json, pretty or not (as_json or fields), fields, ("name", "summary", "content"))
    if topic and everything:
        raise UsageError("a topic cannot go with --all", "Leave one of them out.")
    if not topic:
        pages = [_page(name, everything or "content" in context.fields) for name in topics()]
        context.show({"topics": pages}, "topics", lambda _: _whole(pages) if everything else _index(pages))
        return
    page = _page(_named(topic), True)
    if context.console.json:
        context.console.result_json({key: page[key] for key in context.fields or page})
    else:
        context.console.result(page["content"].rstrip())


def topics() -> list[str]:
    return sorted(name.removesuffix(".md") for name in os.listdir(_folder()) if name.endswith(".md"))


def _folder() -> str:
    package = os.path.dirname(barca.__file__)
    for folder in (f"{package}/docs", f"{os.path.dirname(package)}/docs"):  # a wheel, then a checkout
        if os.path.isfile(f"{folder}/commands.md"):
            return folder
    raise InfraError("this copy of Barca was built without docs/", "Install it from a whole checkout.")


def _named(topic: str) -> str:
    """A link in a page, such as `sinks.md#datasets`, names a topic too."""
    name, known = topic.lower().partition("#")[0].removesuffix(".md"), topics()
    if name in known:
        return name
    if _ALIASES.get(name) in known:
        return _ALIASES[name]
    raise UsageError(
        f"the manual has no topic '{topic}'", f"Use one of: {', '.join(known)}.{suggest(name, known)}"
    )


def _page(name: str, with_content: bool) -> dict[str, str]:
    with open(f"{_folder()}/{name}.md", encoding="utf-8") as file:
        content = file.read()
    title, sections = content.partition("\n")[0].lstrip("# "), re.findall(r"^## (.+)", content, re.MULTILINE)
    page = {"name": name, "summary": "; ".join([title, *sections[:_SUMMARISED_SECTIONS]])}
    return page | {"content": content} if with_content else page


def _index(pages: list[dict[str, str]]) -> str:
    width = max(len(page["name"]) for page in pages)
    lines = [f"  {page['name']:{width}}  {page['summary']}" for page in pages]
    return "\n".join(
        ["`barca docs TOPIC` prints one of these, and `barca docs --all` every one.", "", *lines]
    )


def _whole(pages: list[dict[str, str]]) -> str:
    return "\n\n".join(f"<!-- barca docs: {page['name']} -->\n{page['content'].rstrip()}" for page in pages)
