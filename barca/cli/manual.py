"""`barca docs` prints the manual: the pages of docs/, which a wheel carries as barca/docs/.

A topic is the name of a page, or else words from the heading of a page or of one of its sections.
A page's title beats a section's heading, and after that the first match in the order of index.md wins.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import click

import barca
from barca.cli.context import Context, output_options
from barca.errors import InfraError, UsageError, suggest
from barca.text.tables import align

_SUMMARISED_SECTIONS = 3
_CODE_OR_HEADING = re.compile(r"^```.*?^```$|^(#+) ([^\n]+)", re.MULTILINE | re.DOTALL)
_ALIASES = {
    "examples/deploy-task": "tasks",
    "examples/duckdb": "types",
    "server-mode": "team",
    "skill": "agents",
    "sql": "querying",
}
"""The original Barca's topics for which no heading of this manual is the first match."""


class _Section(NamedTuple):
    level: int
    heading: str
    text: str
    """The heading's line, and everything up to the next heading of the same or a higher level."""


@click.command()
@click.argument("topic", required=False)
@click.option("--all", "everything", is_flag=True, help="Print every page.")
@output_options
@click.pass_obj
def docs(
    context: Context, /, topic: str | None, everything: bool, as_json: bool, pretty: bool, fields: str | None
) -> None:
    """Read the manual.

    TOPIC is the name of a page, or a word from a heading, such as backups. With no topic, the pages are
    listed. The output is Markdown, also when piped.
    """
    context.choose_output(as_json, pretty or not (as_json or fields), fields, ("name", "summary", "content"))
    if topic and everything:
        raise UsageError("a topic cannot go with --all", "Leave one of them out.")
    if not topic:
        with_content = everything or "content" in context.fields
        pages = [_entry(name, text, with_content) for name, text in _pages().items()]
        context.show({"topics": pages}, "topics", lambda _: _whole(pages) if everything else _index(pages))
        return
    page = _entry(*find(topic), with_content=True)
    if context.console.json:
        context.console.result_json({key: page[key] for key in context.fields or page})
    else:
        context.console.result(page["content"].rstrip())


def topics() -> list[str]:
    return list(_pages())


def find(topic: str) -> tuple[str, str]:
    """Return a topic's name and text. A link in a page, such as `../sinks.md#datasets`, is a topic too."""
    name = _ALIASES.get(topic.lower(), topic.lower()).partition("#")[0].removesuffix(".md").rpartition("/")[2]
    pages = _pages()
    if name in pages:
        return name, pages[name]
    matches = [
        (page, section)
        for page, text in pages.items()
        for section in _sections(text)
        if _words(name) and _words(name) <= _words(section.heading)
    ]
    if not matches:
        raise UsageError(
            f"the manual has no topic '{topic}'",
            f"Use one of: {', '.join(pages)}.{suggest(name, list(pages))}",
        )
    page, section = min(matches, key=lambda match: match[1].level > 1)
    return page if section.level == 1 else name, section.text


def _pages() -> dict[str, str]:
    """Read every page of the manual, by name and in the order in which its index links to them."""
    from pathlib import Path  # imported here, since every command imports this module

    package = Path(barca.__file__).parent
    for folder in (package / "docs", package.parent / "docs"):  # a wheel, then a checkout
        index = folder / "index.md"
        if index.is_file():
            links = re.findall(r"\]\((.+?\.md)\)", index.read_text(encoding="utf-8"))
            paths = [index, *(folder / link for link in links)]
            return {path.stem: path.read_text(encoding="utf-8") for path in paths}
    raise InfraError("this copy of Barca was built without docs/", "Install it from a whole checkout.")


def _sections(text: str) -> Iterator[_Section]:
    headings = [match for match in _CODE_OR_HEADING.finditer(text) if match[1]]
    for index, heading in enumerate(headings):
        level = len(heading[1])
        end = next((later.start() for later in headings[index + 1 :] if len(later[1]) <= level), len(text))
        yield _Section(level, heading[2], text[heading.start() : end])


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _entry(name: str, text: str, with_content: bool) -> dict[str, str]:
    first, *rest = _sections(text)
    subheadings = [section.heading for section in rest if section.level == first.level + 1]
    entry = {"name": name, "summary": "; ".join([first.heading, *subheadings[:_SUMMARISED_SECTIONS]])}
    return entry | {"content": text} if with_content else entry


def _index(pages: list[dict[str, str]]) -> str:
    usage = "`barca docs TOPIC` prints one of these pages, or the section with that word in its heading."
    return "\n".join([usage, "", align(("", page["name"], page["summary"]) for page in pages)])


def _whole(pages: list[dict[str, str]]) -> str:
    return "\n\n".join(f"<!-- barca docs: {page['name']} -->\n{page['content'].rstrip()}" for page in pages)
