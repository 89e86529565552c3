"""Text for a terminal is measured in columns, not characters."""

from barca.cli.render import table
from barca.text.terminal import clipped


def test_wide_characters_keep_tables_aligned_and_the_bar_on_one_line():
    assert table(("N", "K"), [("合計", "a"), ("x", "b")]).splitlines() == ["N     K", "合計  a", "x     b"]
    assert clipped("a日本語", 4) == "a日"
