"""An edit that changes a step's result changes its hash, and one that cannot leaves it alone."""

import importlib
import random
import sys
from contextlib import suppress
from unittest import mock

import pytest
from msgspec import structs
from support.sources import compiles, hashed, hashed_in_blocks, read, result, sharing, step, write

import barca

RETRY = """
import functools, logging, time
LOG = logging.getLogger(__name__)
def retry(times):
    def decorate(f):
        @functools.wraps(f)
        def wrapper(*args):
            LOG.info("trying")
            time.sleep(0)
            return f(*args) * times
        return wrapper
    return decorate
"""
LIB = "--- lib.py\nRATE = 1\ndef rate(): return RATE\n"
PLUGIN = "--- registry.py\nALL = []\n--- plugin.py\nimport registry\nregistry.ALL.append(1)\n"

MATTERS = {
    "item": "C = {}\nC['a'] = <<1|2>>" + step("C"),
    "nested item": "C = {'a': {}}\nC['a']['b'] = <<1|2>>" + step("C"),
    "deleted item": "C = {1: 1, 2: 2}\ndel C[<<1|2>>]" + step("C"),
    "augmented": "N = 1\nN += <<1|2>>" + step("N"),
    "through an alias": "A = []\nB = A\nB.append(<<1|2>>)" + step("A"),
    "alias extended": "A = []\nB = A\nB += [<<1|2>>]" + step("A"),
    "in a loop": "A = []\nfor n in range(<<1|2>>): A.append(n)" + step("A"),
    "in a comprehension": "A = []\n[A.append(n) for n in range(<<1|2>>)]" + step("A"),
    "popped": "A = [1, 2]\nx = A.pop(<<0|1>>)" + step("A"),
    "named like another comprehension's variable": "n = <<1|2>>\ndef f():\n    a = [n for n in (1, 2)]\n"
    "    return [n * each for each in a]" + step("f()"),
    "a setting whose result is kept": "import decimal\nx = decimal.setcontext(decimal.Context(<<1|2>>))"
    + step("decimal.Decimal(1) / 3"),
    "walrus": "[y := n for n in range(<<1|2>>)]" + step("y"),
    "global": "def init(n):\n    global N\n    N = n\nx = init(<<1|2>>)" + step("N"),
    "globals()": "def init(n):\n    globals()['N'] = n\nx = init(<<1|2>>)" + step("N"),
    "locals()": "N = <<1|2>>\nQ = '{N}'.format(**locals())" + step("Q"),
    "stored, then changed": "A = []\nC = {}\nC['a'] = A\ndef put(n): C['a'].append(n)\nx = put(<<1|2>>)"
    + step("A"),
    "function attribute": "def f(): ...\ndef tag(g, n): g.n = n\nx = tag(f, <<1|2>>)" + step("f.n"),
    "function attribute by name": "def f(): ...\ndef tag(n): f.n = n\nx = tag(<<1|2>>)" + step("f.n"),
    "class attribute": "class C:\n    n = 0\n    def __init__(self, n): type(self).n = n\nx = C(<<1|2>>)"
    + step("C.n"),
    "class list": "class C:\n    all = []\n    def __init__(self, n): self.all.append(n)\nx = C(<<1|2>>)"
    + step("C.all"),
    "a `get` that writes": "class R(dict):\n    def get(self, k): self[k] = 1\nC = R()\nx = C.get(<<1|2>>)"
    + step("C"),
    "made by a helper": "def join(): return []\nA = join()\nx = list.__iadd__(A, [<<1|2>>])" + step("A"),
    "a shadowed built-in": "A = []\ndef format(n): A.append(n)\nx = format(<<1|2>>)" + step("A"),
    "operator": "class P(list):\n    __rshift__ = list.append\nA = P()\nA >> <<1|2>>" + step("A"),
    "registry": "R = []\ndef reg(f): R.append(f)\n@reg\ndef f(): return <<1|2>>" + step("R[0]()"),
    "registry order": "R = []\ndef reg(f): R.append(f.__name__)\n"
    "<<@reg\ndef a(): ...\n@reg\ndef b(): ...|@reg\ndef b(): ...\n@reg\ndef a(): ...>>" + step("R"),
    "registered and run": "R, A = [], []\nB = []\ndef reg(f): R.append(f)\n@reg\ndef f(): B.append(<<1|2>>)\n"
    "x = [g() for g in R]" + step("B"),
    "called in a comprehension": "A = []\ndef f(): A.append(1)\nR = [f]\n<<|x = [g() for g in R]>>"
    + step("A"),
    "decorator that calls": "A = []\ndef now(f): return f()\n@now\ndef f(): A.append(<<1|2>>)" + step("A"),
    "wrapper": RETRY + "@asset()\n@retry(<<1|2>>)\ndef v(): return 1",
    "wrapper called at import": "A = []\ndef d(f):\n    def w(*a): A.append(a)\n    return w\n"
    "@d\ndef f(): ...\nx = f(<<1|2>>)" + step("A"),
    "singledispatch": "import functools\n@functools.singledispatch\ndef f(x): ...\n"
    "@f.register\ndef _(x: int): return <<1|2>>" + step("f(1)"),
    "subclasses": "class B: ...\nclass <<X|Y>>(B): ..." + step("B.__subclasses__()[0].__name__"),
    "__init_subclass__": "class B:\n    def __init_subclass__(cls): B.last = cls.n\nclass X(B): n = <<1|2>>"
    + step("B.last"),
    "metaclass": "R = []\nclass M(type):\n    def __init__(c, name, *_): R.append(name)\n"
    "class B(metaclass=M): ...\nclass <<X|Y>>(B): ..." + step("R"),
    "forward reference": "import typing\nclass A:\n    b: 'list[B]'\nclass B: n = <<1|2>>"
    + step("typing.get_type_hints(A)['b'].__args__[0].n"),
    "default argument": "N = <<1|2>>\ndef f(n=N): return n" + step("f()"),
    "global beside a comprehension": "n = <<1|2>>" + step("[n for n in 'a'], n"),
    "global in a lambda": "n = <<1|2>>" + step("[n for n in 'a'], (lambda: n)()"),
    "None or spread": "A = {1: 2}" + step("{<<None: A|**A>>}"),
    "read before or after": "A = []\n<<N = len(A)\nA.append(1)|A.append(1)\nN = len(A)>>" + step("N"),
    "which binding wins": "<<N = 1\nN = 2|N = 2\nN = 1>>" + step("N"),
    "library setting": "import decimal\ndecimal.getcontext().prec = <<1|2>>" + step("decimal.Decimal(1) / 3"),
    "library setting in a helper": "import decimal\ndef f(n):\n    c = decimal.getcontext()\n    c.prec = n\n"
    "x = f(<<1|2>>)" + step("decimal.Decimal(1) / 3"),
    "library setting on a condition": "import sys\n<<0|1>> and sys.path.__imul__(0)" + step("len(sys.path)"),
    "random numbers drawn": "import random\nrandom.seed(1)\nx = random.sample(range(9), <<1|2>>)"
    + step("random.random()"),
    "environment": "import os\nos.environ['A'] = '<<1|2>>'" + step("os.environ['A']"),
    "patched module": "import lib\nlib.RATE = <<2|3>>" + step("lib.rate()") + LIB,
    "patched by a helper": "import lib\ndef put(m, n): m.RATE = n\nx = put(lib, <<2|3>>)"
    + step("lib.rate()")
    + LIB,
    "patched library": "import math\ndef put(m, n): m.pi = n\nx = put(math, <<2|3>>)" + step("math.pi"),
    "imported before or after a patch": "import lib\n"
    "<<from lib import RATE\nlib.RATE = 2|lib.RATE = 2\nfrom lib import RATE>>" + step("RATE") + LIB,
    "order of imports": "import lib\nimport <<a, b|b, a>>"
    + step("lib.rate()")
    + LIB
    + "--- a.py\nimport lib\nlib.RATE = 2\n--- b.py\nimport lib\nlib.RATE = 3\n",
    "plugin added": "import registry<<|, plugin>>" + step("registry.ALL") + PLUGIN,
    "plugin on a condition": "import registry\nON = <<0|1>>\nif ON: import plugin"
    + step("registry.ALL")
    + PLUGIN,
    "plugin made lazy": "import registry\n<<|def f(): >>import plugin" + step("registry.ALL") + PLUGIN,
    "plugin loaded by a call": "import registry\ndef f(): import plugin\n<<|x = f()>>"
    + step("registry.ALL")
    + PLUGIN,
    "star import": "from lib import *" + step("N") + "--- lib.py\nN = <<1|2>>",
    "star import wins": "<<N = 2\nfrom lib import *|from lib import *\nN = 2>>"
    + step("N")
    + "--- lib.py\nN = 1",
    "re-export": "from pkg import f"
    + step("f()")
    + "--- pkg/__init__.py\nfrom .f import f\n--- pkg/f.py\nfrom .n import N\ndef f(): return N\n"
    "--- pkg/n.py\nN = <<1|2>>",
    "beside a missing module": "import pkg"
    + step("pkg.gone")
    + "--- pkg/__init__.py\ntry:\n    from .gone import gone\nexcept ImportError:\n    gone = <<1|2>>",
    "namespace package": "import a.b.c" + step("a.b.c.N") + "--- a/b/c.py\nN = <<1|2>>",
    "namespace in two folders": "import a.b, a.c"
    + step("a.c.N")
    + "--- a/b.py\n--- libs/a/c.py\nN = <<1|2>>",
    "lazy import": "def f():\n    from lib import N\n    return N" + step("f()") + "--- lib.py\nN = <<1|2>>",
    "lazy submodule": "import pkg"
    + step("pkg.sub.C")
    + "--- pkg/__init__.py\nimport importlib as i\ndef __getattr__(n): return i.import_module('pkg.' + n)\n"
    "--- pkg/sub.py\nC = {}\nC[1] = <<1|2>>",
    "module __getattr__": "import lib" + step("lib.N") + "--- lib.py\ndef __getattr__(n): return <<1|2>>",
    "getattr": "import lib" + step("getattr(lib, 'N')") + "--- lib.py\nN = <<1|2>>",
    "imported name through globals()": "from lib import N"
    + step("globals()['N']")
    + "--- lib.py\nN = <<1|2>>",
    "fallback import": "try:\n    from lib import N\nexcept ImportError:\n    N = 0"
    + step("N")
    + "--- lib.py\nN = <<1|2>>",
    "PYTHONPATH": "import shop" + step("shop.N") + "--- libs/shop.py\nN = <<1|2>>",
}

HARMLESS = {
    "comments and layout": "A = <<[1,2]|[  # two\n    1, 2,\n]>>" + step("A, <<'a'|u\"a\">>"),
    "unused helper": "def f(): return <<1|2>>" + step("1"),
    "unused import": "<<|import json, lib>>" + step("1") + LIB,
    "unused submodule": "import os<<|, os.path>>" + step("os.sep"),
    "unused instance": "class C:\n    n: int = 1\n<<|X = C()>>" + step("C.n"),
    "unused subclass": "class C: ...\n<<|class D(C): ...>>" + step("C()"),
    "unused path": "from pathlib import Path\nROOT = Path(__file__).parent\nX = Path(ROOT, '<<a|b>>')"
    + step("ROOT"),
    "moved": "<<A = [1]\nclass C: ...\ndef f(): ...\nB = A|def f(): ...\nclass C: ...\nA = [1]\nB = A>>"
    + step("B, C, f"),
    "moved after a setting": "import random\nrandom.seed(1)\n<<A = [1]\nB = {}|B = {}\nA = [1]>>"
    + step("A, B"),
    "imports sorted": "import <<lib, os|os, lib>>" + step("lib.rate(), os.sep") + LIB,
    "main guard": step("1") + "if __name__ == '__main__':\n    v(<<1|2>>)",
    "printed": "A = [1]\nprint(<<1|A>>)" + step("A"),
    "another container": "A, B = [], []\nC = []\nC.append(<<1|2>>)" + step("A"),
    "options": "@asset(<<|retries=3, tags={'a': 'b'}, description='c', weight=2, freshness=Manual>>)\n"
    "def v(): ...",
    "key added": "@asset(partitions={'k': partitions([1<<|, 2>>])})\ndef v(k): ...",
    "key in a constant": "K = [1<<|, 2>>]\nP = {'k': partitions(K)}\n@asset(partitions=P)\ndef v(k): ...",
    "neighbour named in inputs": "C = {}\n@asset()\ndef a(): return C, <<1|2>>\nD = {'a': collect(a)}"
    + step("C"),
    "neighbour with the same decorator": RETRY
    + "@asset()\n@retry(2)\ndef a(): return <<1|2>>\n@asset()\n@retry(2)\ndef v(): return 1",
    "neighbour named like a field": "class C:\n    total: int\n@asset()\ndef total(): return <<1|2>>"
    + step("C"),
    "neighbour named like a loop's variable": "def n(): return <<1|2>>"
    + step("[[n * m for m in (1, 2)] for n in (1, 2)]"),
    "neighbour named like a column": "def x(): return <<1|2>>" + step("df.query('x > 1'), ols('y ~ log(x)')"),
    "neighbour beside vars()": "def f(): return <<1|2>>" + step("vars(int)"),
    "neighbour that logs": "import logging\nLOG = logging.getLogger(__name__)\n"
    "def f(n): LOG.info(n)\nX = f(<<1|2>>)" + step("LOG.info('a')"),
    "beside a re-export": "from pkg import f"
    + step("f()")
    + "--- pkg/__init__.py\nfrom .f import f\n--- pkg/f.py\ndef f(): ...\ndef g(): return <<1|2>>",
}


@pytest.mark.parametrize("case", MATTERS)
def test_an_edit_that_changes_the_result_changes_the_hash(tmp_path, case):
    before = hashed(tmp_path, MATTERS[case], False, PYTHONPATH="libs"), result(tmp_path)
    after = hashed(tmp_path, MATTERS[case], True, PYTHONPATH="libs"), result(tmp_path)
    assert before[1] != after[1]
    assert before[0] != after[0]
    in_blocks = [hashed_in_blocks(tmp_path, MATTERS[case], each, PYTHONPATH="libs") for each in (False, True)]
    assert in_blocks[0] != in_blocks[1]


@pytest.mark.parametrize("case", HARMLESS)
def test_a_harmless_edit_keeps_the_hash(tmp_path, case):
    assert hashed(tmp_path, HARMLESS[case], False) == hashed(tmp_path, HARMLESS[case], True)


@pytest.mark.parametrize(
    "text",
    [
        "import duckdb\nrates = [<<1|2>>]" + step("duckdb.sql('select * from rates')"),
        "import duckdb\nx = duckdb_connection().execute('set a = <<1|2>>')" + step("duckdb.sql('select 1')"),
        "import duckdb\ndef f(): return <<1|2>>\nx = duckdb.create_function('f', f)" + step("duckdb.sql(Q)"),
        "import limits" + step("df.query('x > @limits.LOW')") + "--- limits.py\nLOW = <<1|2>>\n",
        "class Limits: LOW = <<1|2>>\nQ = 'x > @Limits.LOW'" + step("df.query(Q)"),
        "def scale(x): return <<1|2>>" + step("df.eval('@scale(x)')"),
        "def scale(x): return <<1|2>>" + step("ols('y ~ scale(x)', df)"),
        "RATE = <<1|2>>" + step("ols('y ~ I(x * RATE)', df)"),
        "class Item: n: int = <<1|2>>\nItems = list['Item']\nclass Order: items: Items" + step("Order"),
        "from lib import register_accessor\n@register_accessor\nclass A: n = <<1|2>>" + step("1"),
    ],
)
def test_what_a_library_looks_up_for_itself_counts(tmp_path, text):
    assert hashed(tmp_path, text, False) != hashed(tmp_path, text, True)


@pytest.mark.parametrize(
    ("helper", "remembers"),
    [
        ("def f(): return 1", False),
        ("import functools\n@functools.cache\ndef f(): return 1", True),
        ("A = {}\nB = A\ndef f(): B[1] = 1", True),
        ("def f(): f.seen = 1", True),
    ],
)
def test_a_helper_that_may_keep_what_it_read_is_marked(tmp_path, helper, remembers):
    write(tmp_path, helper + step("f()"))
    assert bool(read(tmp_path).find("v").code.memoizing) is remembers


@pytest.mark.parametrize("line", [0, 2])
def test_a_comment_that_is_not_utf8_is_no_part_of_the_hash(tmp_path, line):
    plain = hashed(tmp_path, step("1"), False)
    lines = (tmp_path / "pipeline.py").read_text().splitlines()
    lines[line] += "  # café"
    (tmp_path / "pipeline.py").write_bytes(data := "\r\n".join(lines).encode("cp1252"))
    if compiles(data):
        assert read(tmp_path).find("v").code.parts == plain
    else:
        with pytest.raises(barca.BarcaError, match=f"pipeline.py:{line + 1}: SyntaxError: Non-UTF-8"):
            read(tmp_path)


def test_the_hash_holds_no_absolute_path(tmp_path):
    text = "import shop" + step("shop.N") + "--- ../libs/shop.py\nN = 1"
    here, there = (
        hashed(tmp_path / name / "project", text, False, PYTHONPATH="../libs") for name in ("here", "there")
    )
    assert here == there
    assert "helper shop.py:N" in here


def test_a_module_that_appears_later_is_seen_by_the_same_process(tmp_path):
    text = "try:\n    from local import N\nexcept ImportError:\n    N = 0" + step("N")
    before = hashed(tmp_path, text, False)
    assert hashed(tmp_path, text + "--- local.py\nN = 1", False) != before


PRELUDE = """
L0 = []
L1 = []
L2 = []
D = {0: L0}
N0 = N1 = N2 = 0
def f0(): return 0
def f1(): return 1
def f2(): return 2
class K0: n = 0
class K1: n = 1
class K2(K0): pass
R = []
def reg(f):
    R.append(f)
    return f
def push(items, n):
    items.append(n)
def tag(thing, n):
    thing.n = n
def wrap(f):
    def wrapper(*args):
        L2.append(1)
        return f(*args)
    return wrapper
"""
STATEMENTS = [
    *(
        "x = [push(each, {n}) for each in (L{a}, L{b})]",
        "L{a}, L{b} = L{b}, L{a}",
        "N{a} = len(R)",
        "x = R and R[0]()",
    ),
    *("class K{a}:\n    n = 0\n    def __init__(self): L{b}.append({n})", "x = K{a}()", "x = tag(f{a}, {n})"),
    *(
        "N{a} = getattr(f{b}, 'n', 0)",
        "x = sorted([0], key=lambda _: f{a}())",
        "x = max([0], key=D[0].append)",
    ),
    *("N{a} = {n}", "N{a} = N{b} + {n}", "N{a} += {n}", "N{a} = len(L{b})", "N{a} = f{b}()", "N{a} = K{b}.n"),
    *(
        "L{a} = [{n}]",
        "L{a} = L{b}",
        "L{a} = list(L{b})",
        "L{a}.append({n})",
        "L{a} += [N{b}]",
        "L{a} = D[0]",
    ),
    *("D[0] = L{a}", "D = {{0: L{a}}}", "D[0].append({n})", "x = push(L{a}, {n})", "x = push(D[0], {n})"),
    *("K{a}.n = {n}", "x = tag(K{a}, {n})", "class K{a}: n = N{b}", "class K{a}(K{b}): pass", "K{a} = K{b}"),
    *(
        "def f{a}(): return N{b} + {n}",
        "def f{a}(n=N{b}): return n",
        "f{a} = lambda: len(L{b})",
        "f{a} = f{b}",
    ),
    *("def f{a}():\n    L{b}.append({n})\n    return 0", "@reg\ndef f{a}(): return {n}", "x = f{a}()"),
    *("def f{a}():\n    global N{b}\n    N{b} += {n}\n    return 0", "@wrap\ndef f{a}(): return {n}"),
    *("@reg\ndef g{a}():\n    L{b}.append({n})\n    return 0", "x = [f() for f in R]", "R.append(f{a})"),
    *("if N{a}: L{b}.append({n})", "for x in L{a}[:]: N{b} += x", "y = L{a}.pop() if L{a} else 0"),
]
READS = ["N0", "N1", "L0", "L1", "L2", "D", "f0()", "f1()", "K0.n", "K2.n", "[f() for f in R]"]


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 9, 14, 16, 18])
def test_random_programs_with_equal_hashes_give_equal_results(tmp_path, seed):
    draw = random.Random(seed)

    def statement():
        return draw.choice(STATEMENTS).format(a=draw.randrange(3), b=draw.randrange(3), n=draw.randrange(9))

    def run(text, index):
        exec(text, module := {"asset": barca.asset})
        return repr(module[f"v{index}"]())

    seen = {}
    steps = "".join(f"\n@asset()\ndef v{index}(): return {each}" for index, each in enumerate(READS))
    for _ in range(5):
        program = [statement() for _ in range(5)]
        for _ in range(8):
            moved = program.pop(draw.randrange(len(program)))
            program.insert(draw.randrange(5), draw.choice([moved, statement()]))
            text = PRELUDE + "\n".join(program) + steps
            write(tmp_path, text)
            for index, node in enumerate(read(tmp_path).nodes.values()):
                value = run(text, index)
                first = seen.setdefault(repr(sorted(node.code.parts.items())), (value, program[:]))
                assert first[0] == value, (READS[index], first[1], program)


NAMES = "L0, L1, L2, D, N0, N1, N2, f0, f1, f2, K0, K1, K2, R, reg, push, tag, wrap"
HEADS = {
    "shop/base": [PRELUDE],
    "shop/left": [f"from shop.base import {NAMES}"],
    "shop/right": [f"from shop.base import {NAMES}", f"from shop.left import {NAMES}"],
    "shop/__init__": [""],
    "common": [
        f"import shop.left\nfrom shop.right import {NAMES}",
        f"import shop.right\nfrom shop.left import {NAMES}",
    ],
    **dict.fromkeys(
        ["one", "two", "shop/three", "four"],
        [
            f"from common import {NAMES}",
            f"from shop.right import {NAMES}\nimport common",
            "from common import *",
        ],
    ),
}
BETWEEN_FILES = [
    *("import random\nx = random.random()", "import random\ndef f{a}(): return random.seed({n})"),
    *(
        "import shop\ndef f{a}(): return len([shop])",
        "import logging\nlogging.getLogger('shop').setLevel({n})",
    ),
    *("FLAT = [{n}]\nx = [push(L{a}, each) for each in FLAT]", "def f{a}(n: 'K{b}' = 0): return {n}"),
    *("x = len(K{a}.__subclasses__())", "import shop.base\nshop.base.N{a} = {n}"),
]


@pytest.mark.parametrize("seed", [0, 5])
def test_sharing_the_analysis_between_random_files_misses_nothing(tmp_path, monkeypatch, seed):
    """Shared modules change nothing in a step's code. Blocks change only its hashes, which stay sound."""
    draw, seen = random.Random(seed), {}
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    steps = "".join(f"\n@asset()\ndef v{index}(): return {each}" for index, each in enumerate(READS))

    def some_text(file):
        choices = draw.choices([STATEMENTS, BETWEEN_FILES], [4, 1], k=draw.choice([0, 0, 1, 2]))
        numbers = {"a": draw.randrange(3), "b": draw.randrange(3), "n": draw.randrange(9)}
        lines = [draw.choice(HEADS[file]), *(draw.choice(each).format(**numbers) for each in choices)]
        if file in ("one", "two", "shop/three", "four"):
            return "\n".join(["from barca import asset", *lines, steps])
        return "\n".join(lines) if lines[0] else ""

    def analysed(modules, statements):
        with sharing(modules, statements):
            nodes = read(tmp_path).nodes.values()
        sets = ("places", "memoizing", "words")
        return {
            (n.module, n.function): structs.replace(n.code, **{s: {*getattr(n.code, s)} for s in sets})
            for n in nodes
        }

    def run(module, function):
        for name in ["shop", *(file.replace("/", ".") for file in HEADS)]:
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        with suppress(RecursionError, AttributeError):  # as when a module names itself while it loads
            return repr(getattr(importlib.import_module(module), function)())

    texts = {file: some_text(file) for file in HEADS}
    with mock.patch.dict(sys.modules):
        for file in draw.choices(list(HEADS), k=12):
            texts[file] = some_text(file)
            write(tmp_path, "".join(f"--- {file}.py\n{text}\n" for file, text in texts.items()))
            plain, in_blocks = analysed(1000, 1000), analysed(1000, 3 + seed % 4 * 3)
            assert analysed(1, 1000) == plain
            assert analysed(1, 3 + seed % 4 * 3) == in_blocks
            for name, code in in_blocks.items():
                hashes = {"parts": {}, "identity": "", "docstrings": ""}
                assert structs.replace(code, **hashes) == structs.replace(plain[name], **hashes)
                value = run(*name)
                assert seen.setdefault(repr(sorted(code.parts.items())), value) == value, (name, texts)


def test_a_call_at_import_that_runs_much_of_the_project_counts_for_every_step(tmp_path):
    calls = "".join(f"def f{n}(): return f{n - 1}()\n" for n in range(1, 500))
    text = f"FOUND = []\ndef f0(): return FOUND.append(<<1|2>>)\n{calls}DONE = f499()" + step("FOUND")
    assert hashed(tmp_path, text, False) != hashed(tmp_path, text, True)
