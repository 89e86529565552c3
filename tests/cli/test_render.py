"""Text for a terminal is measured in columns, not characters."""

import click
import pytest

from barca.cli.main import barca
from barca.cli.render import table
from barca.settings.durations import parse_duration
from barca.text.tables import align
from barca.text.terminal import clipped


def test_wide_characters_keep_tables_aligned_and_the_bar_on_one_line():
    assert table(("N", "K"), [("合計", "a"), ("x", "b")]).splitlines() == ["N     K", "合計  a", "x     b"]
    assert clipped("a日本語", 4) == "a日"


@pytest.mark.parametrize(
    "group", [barca, *(c for c in barca.commands.values() if isinstance(c, click.Group))]
)
def test_help_shows_each_summary_whole_in_80_columns(group):
    text = group.get_help(click.Context(group, terminal_width=78))  # click leaves two columns free
    for command in group.commands.values():
        summary = " ".join(command.help.partition("\n\n")[0].split())
        assert f"  {summary}\n" in text + "\n"


def test_columns_line_up_by_their_width_on_screen():
    assert align([("key", "n"), ("東京", "100")], right=[1]) == "key     n\n東京  100"


def test_a_duration_needs_a_unit_unless_there_is_a_default():
    assert list(map(parse_duration, ("90s", "30m", "2w", "90", "1.5h"))) == [90, 1800, 1209600, None, None]
    assert parse_duration("90", default_unit="s") == 90
