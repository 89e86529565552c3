"""No two keys or nodes share a folder, even where the filesystem folds case or Unicode forms."""

import unicodedata
from datetime import date
from types import SimpleNamespace

from hypothesis import example, given, settings
from hypothesis import strategies as st

from barca.store.artifacts import key_suffix, node_folder

texts = st.text("aA_.-/~ \0\xe9e\u0301", max_size=3) | st.text(st.characters(), max_size=120)


def folded(name):
    return unicodedata.normalize("NFKD", name).casefold().rstrip(". ")


def folders(**dimensions):
    nodes = {
        f"pipeline.py:{name}": SimpleNamespace(id=f"pipeline.py:{name}", dimensions=each)
        for name, each in dimensions.items()
    }
    return [
        node_folder("", node.id, nodes).removeprefix("/artifacts/")
        + key_suffix(tuple(node.dimensions), ("a",) * len(node.dimensions))
        for node in nodes.values()
    ]


def test_plain_names_get_the_documented_folder():
    assert key_suffix(("day", "region"), (date(2026, 1, 31), "emea")) == "_day_2026-01-31_region_emea"
    assert folders(sales=["region"], sales_total=[], sales_tax=["region"]) == [
        "pipeline.py--sales_region_a",
        "pipeline.py--sales_total",
        "pipeline.py--sales_tax_region_a",
    ]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(texts, texts), unique=True, max_size=30))
@example([("x" * 70 + "\0", "b"), ("x" * 70, "\0b"), ("\udc80", ""), ("\udc81", "")])
@example([("a_y_b", "c"), ("a", "b_y_c"), ("a", "b."), ("a", "b"), ("a", "B")])
def test_different_keys_get_different_safe_folders(keys):
    names = [key_suffix(("x", "y"), key) for key in keys]
    assert len(set(map(folded, names))) == len(keys)
    assert all(
        name.isascii() and name.isprintable() and "/" not in name and len(name) <= 100 for name in names
    )


def test_a_node_named_like_a_key_of_another_gets_a_folder_of_its_own():
    names = folders(
        sales=["k"], sales_k_a=[], Sales=["k"], cost=["K_x"], cost_k=["x"], a=["b", "c"], a_b_a=["c"]
    )
    assert names[0] == "pipeline.py--sales_k_a"
    assert len(set(map(folded, names))) == len(names)
