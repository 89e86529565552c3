"""Large programs are read without recursion, and impossible ones are refused before they are built."""

import pytest
from support.sources import graph_of

from barca.errors import UsageError


def test_a_deep_chain_and_a_wide_node(tmp_path):
    chain = "".join(
        f"@asset(inputs={{'x': asset_ref('n{n + 1}')}})\ndef n{n}(x): return x\n" for n in range(1999)
    )
    inputs = ", ".join(f"'i{n}': n{n}" for n in range(1000))
    graph = graph_of(
        tmp_path, f"{chain}@asset()\ndef n1999(): ...\n@asset(inputs={{{inputs}}})\ndef v(**x): ..."
    )
    assert list(graph.nodes)[::2000] == ["pipeline.py:n1999", "pipeline.py:v"]
    assert len(graph.inputs("pipeline.py:v")) == 1000


@pytest.mark.parametrize(
    "body",
    [
        "return " + " + ".join(["N"] * 900),
        "return N" + ".step()" * 450,
        "if N == 0: pass" + "".join(f"\n    elif N == {n}: pass" for n in range(450)),
        "return N, 0x" + "f" * 5000,
    ],
    ids=["sum", "methods", "elif", "integer"],
)
def test_a_long_expression(tmp_path, body):
    graph = graph_of(tmp_path, f"N = 1\n@asset()\ndef v():\n    {body}")
    assert "helper pipeline.py:N" in graph.find("v").code.parts


@pytest.mark.parametrize("unit", ["a", "a.", " ", "@a", "a "])
def test_a_long_string_that_looks_like_a_formula(tmp_path, unit):
    """A pattern that starts over at each letter would take hours."""
    text = f"y{unit * 300_000}y ~ f(x) + {unit * 300_000}"
    graph = graph_of(tmp_path, f"def f(): ...\n@asset()\ndef v(): return {text!r}")
    assert "helper pipeline.py:f" in graph.find("v").code.parts


def test_an_expression_too_long_for_python_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match="pipeline.py"):
        graph_of(tmp_path, "N = " + " + ".join(["1"] * 200_000))


def test_a_long_list_of_keys(tmp_path):
    graph = graph_of(
        tmp_path, f"K = {list(range(20_000))}\n@asset(partitions={{'k': partitions(K)}})\ndef v(k): ..."
    )
    assert graph.find("v").dimensions == {"k": list(range(20_000))}


@pytest.mark.parametrize(
    "keys",
    [
        "range(10**12)",
        "[f'{a}-{b}' for a in range(10**6) for b in range(10**6)]",
        "map(str, itertools.product(range(1000), repeat=4))",
    ],
)
def test_too_many_keys_are_refused_before_they_are_built(tmp_path, keys):
    with pytest.raises(UsageError, match="pipeline.py:3: this makes more than 5,000,000 keys"):
        graph_of(tmp_path, f"import itertools\n@asset(partitions={{'k': partitions({keys})}})\ndef v(k): ...")
