"""Code that changes a step's result although no name in the step leads to it."""

import pytest
from support.sources import hashed, hashed_in_blocks, result, step

FUTURE = "<<|from __future__ import annotations>>\n"
IDS = "import itertools\nids = itertools.count()\n"
TAKE = "B = next(ids)" + step("B")
FOUR = "ids = iter(range(4))\n"
REST = "\nB = list(ids)" + step("B")
HINTS = "import typing\nclass Item: n = <<1|2>>\n"

MATTERS = {
    "__all__ hides a name": "N = 1\nfrom lib import *"
    + step("N")
    + "--- lib.py\nN = 2\n__all__ = [<<|'N'>>]",
    "__all__ appears": "from lib import *" + step("abs(-1)") + "--- lib.py\nabs = str\n<<|__all__ = []>>",
    "__all__ shows a private name": "_N = 1\nfrom lib import *"
    + step("_N")
    + "--- lib.py\n_N = 2\n<<|__all__ = ['_N']>>",
    "__all__ is added to": "N = 1\nfrom lib import *"
    + step("N")
    + "--- lib.py\nN = M = 2\n__all__ = []\n__all__.append('<<M|N>>')",
    "__all__ is imported": "N = 1\nfrom lib import *"
    + step("N")
    + "--- lib.py\nfrom core import N, __all__\n--- core.py\nN = 2\n__all__ = [<<|'N'>>]",
    "__all__ loads a plugin": "import registry\nfrom pkg import *"
    + step("registry.ALL")
    + "--- registry.py\nALL = []\n--- pkg/__init__.py\n__all__ = [<<|'a'>>]\n"
    "--- pkg/a.py\nimport plugin\n--- plugin.py\nimport registry\nregistry.ALL.append(1)",
    "postponed field": "import lib"
    + step("lib.A.__annotations__")
    + f"--- lib.py\n{FUTURE}class A:\n    n: int",
    "postponed parameter": "import inspect, lib"
    + step("inspect.signature(lib.f)")
    + f"--- lib.py\n{FUTURE}def f(n: int): ...",
    "postponed, in a module passed on": "import lib"
    + step("getattr(lib, 'f').__annotations__")
    + f"--- lib.py\n{FUTURE}def f(n: int): ...",
    "mangled": "_A__x = <<1|2>>\nclass A:\n    def f(self): return __x" + step("A().f()"),
    "mangled in a nested class": "_B__x = <<1|2>>\ndef f():\n    class _B: n = __x\n    return _B.n"
    + step("f()"),
    "mangled attribute": "import lib\nclass A:\n    def f(self): return lib.__x"
    + step("A().f()")
    + "--- lib.py\n_A__x = <<1|2>>",
    "mangled and assigned": "class A:\n    def f():\n        global __x\n        __x = <<1|2>>\na = A.f()"
    + step("_A__x"),
    "mangled and changed": "_A__x = []\nclass A:\n    __x.append(<<1|2>>)" + step("_A__x"),
    "next": IDS + "<<|A = next(ids)>>\n" + TAKE,
    "next, reordered": IDS + "<<A = next(ids)\nB = next(ids)|B = next(ids)\nA = next(ids)>>" + step("B"),
    "zipped": IDS + "A = dict(zip('<<a|ab>>', ids))\n" + TAKE,
    "searched": IDS + "A = <<1|2>> in ids\n" + TAKE,
    "looped over": IDS + "for n in ids:\n    if n > <<1|2>>: break\n" + TAKE,
    "through a generator": IDS + "evens = (2 * n for n in ids)\nA = <<2|4>> in evens\n" + TAKE,
    "summed, reordered": FOUR + "<<A = sum(ids)\nB = list(ids)|B = list(ids)\nA = sum(ids)>>" + step("B"),
    "unpacked": FOUR + "<<|a, b, c, d = ids>>" + REST,
    "spread": FOUR + "<<|A = [*ids]>>" + REST,
    "in a comprehension": FOUR + "<<|A = [n for n in ids]>>" + REST,
    "under an alias": FOUR + "same = ids\n<<|A = max(same)>>" + REST,
    "joined": "def load(): yield 'a'\nids = load()\n<<|A = ''.join(ids)>>" + REST,
    "in a dict": "D = {1: iter('ab')}\n<<|A = list(D[1])>>" + step("list(D[1])"),
    "in a class": "class C: ids = iter('ab')\n<<|A = list(C.ids)>>" + step("list(C.ids)"),
    "quoted, under a decorator": HINTS + "def fill(f): return lambda: typing.get_type_hints(f)['x'].n\n"
    "@fill\ndef f(*, x: 'Item'): ..." + step("f()"),
    "quoted, in a function passed on": HINTS
    + "def f() -> list['Item']: ..."
    + step("typing.get_type_hints(f)['return'].__args__[0].n"),
    "quoted, in a method": HINTS
    + "class A:\n    def f(self, x: 'Item'): ..."
    + step("typing.get_type_hints(A().f)['x'].n"),
    "quoted alias": HINTS
    + "Same: typing.TypeAlias = 'Item'\ndef f(x: Same): ..."
    + step("typing.get_type_hints(f)['x'].n"),
    "a setting that returns the old one": "import csv\nold = csv.field_size_limit(<<1|2>>)"
    + step("csv.field_size_limit()"),
    "a setting that is tested": "import calendar as c\nassert not c.setfirstweekday(<<1|2>>)"
    + step("c.firstweekday()"),
    "a setting that a helper returns": "import os\ndef f(n): return os.umask(n)\nold = f(<<1|2>>)"
    + step("os.umask(0)"),
    "a context left open": "import decimal\nc = decimal.localcontext(prec=<<1|2>>).__enter__()"
    + step("decimal.Decimal(1) / 3"),
    "a plugin loaded by its name": "import importlib, registry\n"
    "LOADED = [importlib.import_module(name) for name in [<<|'a'>>]]"
    + step("registry.ALL")
    + "--- registry.py\nALL = []\n--- a.py\nimport registry\nregistry.ALL.append(1)",
}

IN_LIBRARIES = {
    "polars, for a step that never names it": "import polars as pl\ncfg = pl.Config(tbl_rows=<<1|2>>)"
    + step("1"),
    "an unknown library": "import shop\nA = shop.Session(<<1|2>>)\nB = shop.Cart()" + step("shop.price()"),
    "tested": "from shop import login, price\nif not login(<<1|2>>): raise OSError" + step("price()"),
    "in a helper": "import shop\ndef f(n): return shop.login(n)\nA = f(<<1|2>>)" + step("shop.price()"),
    "validate_call": "import pydantic\nclass Item: n = <<1|2>>\n"
    "@asset()\n@pydantic.validate_call\ndef v(x: 'Item' = None): ...",
}

HARMLESS = {
    "another name in __all__": "from lib import *"
    + step("N")
    + "--- lib.py\nN = M = 1\n__all__ = ['N'<<|, 'M'>>]",
    "__all__ with no star": "from lib import N" + step("N") + "--- lib.py\nN = 1\n__all__ = [<<|'N'>>]",
    "postponed, and only called": "import lib" + step("lib.f(1)") + f"--- lib.py\n{FUTURE}def f(n: int): ...",
    "quoted, and only called": "class Item: n = <<1|2>>\ndef f(x: 'Item'): ..." + step("f(1)"),
    "a private attribute": "_A__x = <<1|2>>\nclass A:\n    def f(self): return self.__x" + step("A"),
    "a list read through": "A = list(map(str, [1]))\nB = sorted(A)[<<0|-1>>]" + step("A"),
    "settings read through": "import json\nA = json.load(open('a'))\nB = [<<1|2>> for _ in A]" + step("A"),
    "dates read through": "import pandas as pd\nA = pd.date_range('2020', '2021')\nB = [<<1|2>> for _ in A]"
    + step("A"),
    "an object compared": "import pandas as pd\nA = pd.to_datetime('2020')\nB = max(A, <<1|2>>)" + step("A"),
    "an object measured": "def f(): ...\nA = f()\nB = len(A) + <<1|2>>" + step("A"),
    "a value of a known library": "import polars as pl\nA = pl.col('<<a|b>>')" + step("pl.col('c')"),
    "a library that the step does not use": "import shop\nA = shop.Session(<<1|2>>)" + step("1"),
    "a constant beside a library": "import shop\nA = shop.Session()\nB = <<1|2>>" + step("shop.price()"),
    "a neighbour's decorator": "import shop\n@shop.retry(shop.times(<<1|2>>))\ndef f(): ..."
    + step("shop.price()"),
    "a function that is only stored": "import shop\ndef f(): return shop.price(<<1|2>>)\nR = []\nR.append(f)"
    + step("shop.price()"),
}


@pytest.mark.parametrize("case", MATTERS)
def test_an_edit_that_changes_the_result_changes_the_hash(tmp_path, case):
    before = hashed(tmp_path, MATTERS[case], False), result(tmp_path)
    after = hashed(tmp_path, MATTERS[case], True), result(tmp_path)
    assert before[1] != after[1]
    assert before[0] != after[0]
    assert hashed_in_blocks(tmp_path, MATTERS[case], False) != hashed_in_blocks(tmp_path, MATTERS[case], True)


@pytest.mark.parametrize("case", IN_LIBRARIES)
@pytest.mark.parametrize("hashed", [hashed, hashed_in_blocks])
def test_what_a_library_may_keep_or_look_up_counts(tmp_path, case, hashed):
    assert hashed(tmp_path, IN_LIBRARIES[case], False) != hashed(tmp_path, IN_LIBRARIES[case], True)


@pytest.mark.parametrize("case", HARMLESS)
def test_a_harmless_edit_keeps_the_hash(tmp_path, case):
    assert hashed(tmp_path, HARMLESS[case], False) == hashed(tmp_path, HARMLESS[case], True)
