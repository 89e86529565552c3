"""The manual agrees with the product. No address that a page names is ever contacted."""

import re
import runpy
import shlex
import sys
from contextlib import suppress
from itertools import chain, takewhile
from types import SimpleNamespace

import click
import pytest
from msgspec import Struct, structs
from support.manual import HOME, PAGES, UPSTREAM, blocks, prose
from support.sources import read, write

from barca.cli.context import with_bare_server
from barca.cli.main import barca
from barca.cli.manual import find
from barca.settings.config import load_settings
from barca.settings.toml_file import HistoryTable, TomlFile

COMMANDS = (HOME / "docs/reference/commands.md").read_text()
CONFIGURATION = (HOME / "docs/reference/configuration.md").read_text()
VARIABLE = re.compile(r"\bBARCA_[A-Z_]*[A-Z]\b")
PIPELINES = [block for block in blocks("python") if not block.is_script and not block.file]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(HOME)))


@pytest.mark.parametrize("block", PIPELINES, ids=lambda block: block.place)
def test_a_python_block_is_a_pipeline(block, tmp_path, monkeypatch):
    imports = "import duckdb, pandas as pd, polars as pl\nfrom upstream import *"
    write(tmp_path, f"--- upstream.py\n{UPSTREAM}\n--- page.py\n{imports}\n{block.text}")
    graph = read(tmp_path)
    declared = re.findall(r"^@(?:asset|sensor|task|check)\b", block.text, re.MULTILINE)
    assert sum(node.startswith("page.py:") for node in graph.nodes) == len(declared)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        runpy.run_path(str(tmp_path / "page.py"))
    finally:
        sys.modules.pop("upstream", None)


@pytest.mark.parametrize("block", blocks("toml"), ids=lambda block: block.place)
def test_a_toml_block_is_a_configuration(block, tmp_path):
    (tmp_path / "barca.toml").write_text(block.text)
    assert load_settings(str(tmp_path), {}).root == str(tmp_path)


def parse(line):
    """Only parses: no command is invoked."""
    words = shlex.shlex(line, posix=True, punctuation_chars=True)
    words.whitespace_split = True
    argv = with_bare_server(list(takewhile(lambda word: word[:1] not in tuple("|&;<>)"), words)))
    command = barca
    while argv and isinstance(command, click.Group) and not argv[0].startswith("-"):
        _, command, argv = command.resolve_command(click.Context(command), argv)
    with suppress(click.exceptions.Exit, click.exceptions.NoArgsIsHelpError):
        command.make_context("barca", argv, obj=SimpleNamespace(environ={}))


@each_page
def test_every_command_line_parses(page):
    for block in blocks("sh", "bash", "console", pages=[page]):
        start = r"^\$ " if block.language == "console" else r"(?:^|&& )"
        for line in re.findall(rf"{start}(?:\w+=\S+ )*barca (.*)", block.text, re.MULTILINE):
            parse(line)
    for line in re.findall(r"`barca ([a-z-][^`]*)`", prose(page)):
        with suppress(click.BadParameter):  # in a sentence, arguments are left out or are placeholders
            parse(re.sub(r"\[[^\]]*\]", "", line).replace("\\|", "|"))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_index_links_to_every_page():
    index = HOME / "docs/index.md"
    linked = {index.parent / path for path in re.findall(r"\]\(([^)#]+)", index.read_text())}
    assert linked == set(HOME.glob("docs/**/*.md")) - {index}


def test_every_page_and_topic_that_the_source_mentions_exists():
    patterns = ("barca/**/*.py", "barca/**/*.js", "benchmarks/**/*.py", "deploy/**/*.yaml", "*.toml", "*.txt")
    files = [*PAGES, HOME / "Makefile", HOME / "Dockerfile", *chain.from_iterable(map(HOME.glob, patterns))]
    text = "\n".join(path.read_text() for path in files)
    paths = set(re.findall(r"(?<![\w/])docs/[\w/-]+\.md", text))
    topics = set(re.findall(r"`barca docs ([a-z][\w/-]*)", text))
    assert paths and topics
    assert [path for path in paths if not (HOME / path).exists()] == []
    assert all(find(topic) for topic in topics)


def commands(group=barca, prefix=""):
    for name in group.list_commands(click.Context(group)):
        command = group.get_command(click.Context(group), name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, command


def test_the_reference_has_every_command_and_each_ones_flags():
    """The first table gives each command's own flags, and the second gives the commands of shared flags."""
    known, listed, documented = dict(commands()), set(), set()
    for row in re.findall(r"^\| (`.*)\|$", COMMANDS.partition("\n## ")[0], re.MULTILINE):
        cells = row.split(" | ")
        is_shared = row.startswith("`-")
        takers = cells[-1] if is_shared else cells[0]
        named = set(re.findall(r"`([a-z]+(?: [a-z]+)?)[^`]*`", takers))
        if not is_shared:
            listed |= named
        names = known.keys() - named if takers.startswith("all but") else named
        documented |= {(name, flag) for name in names for flag in re.findall(r"`(--[\w-]+)", row)}
    assert listed == known.keys()
    assert documented == {
        (name, flag)
        for name, command in known.items()
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
        if flag.startswith("--")
    }


def test_the_reference_has_every_key_and_variable():
    keys = set()
    for name, value in structs.asdict(TomlFile()).items():
        keys |= {f"[{name}] {key}" for key in structs.asdict(value)} if isinstance(value, Struct) else {name}
    settings = CONFIGURATION.partition("\n## Settings")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(.+?)` \|", settings, re.MULTILINE)) - {"barca.toml"} == keys

    variables = {f"BARCA_HISTORY_{key.upper()}" for key in structs.asdict(HistoryTable())}
    for path in HOME.glob("barca/**/*.py"):
        variables.update(VARIABLE.findall(path.read_text()))
    assert set(VARIABLE.findall(CONFIGURATION)) == variables
    for page in set(PAGES) - {HOME / "docs/from-original.md"}:
        assert set(VARIABLE.findall(page.read_text())) <= variables, page
