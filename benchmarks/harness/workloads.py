"""The pipelines that are timed. Each takes its size, and has one small edit, marked `__N__`."""

import json

from harness.dialects import Step
from harness.projects import Workload, from_steps
from harness.tpch import tpch


def _sum_of(steps, term="{}"):
    return f"sum([{', '.join(term.format(step.name) for step in steps)}])"


def hello(size=3):
    """Two tiny assets. The edit is to the second."""
    rows = Step("rows", f"return list(range({size}))", returns="list")
    return from_steps(
        [rows, Step("total", "return sum(rows) + __N__", (rows,))], lambda n: sum(range(size)) + n
    )


def chain(size=100):
    """A line of trivial assets. The edit is to the first, so all of them run."""
    steps = [Step("s0", "return __N__")]
    for i in range(1, size):
        steps.append(Step(f"s{i}", f"return s{i - 1} + 1", (steps[-1],)))
    return from_steps(steps, lambda n: n + size - 1)


def layers(size=300, depth=6):
    """A file per layer, each asset reading two of the layer before. The edit is to their sum."""
    width = max(2, size // depth)
    steps = [Step(f"a0_{i}", "return 1", module="layer0") for i in range(width)]
    for layer in range(1, depth):
        above = steps[-width:]
        for i in range(width):
            x, y = above[i], above[(i + 1) % width]
            steps.append(Step(f"a{layer}_{i}", f"return {x.name} + {y.name}", (x, y), module=f"layer{layer}"))
    last = tuple(steps[-width:])
    total = Step("total", f"return {_sum_of(last)} + __N__", last, module="report")
    return from_steps([*steps, total], lambda n: 2 ** (depth - 1) * width + n)


_KEYED = {
    "barca": """import json
from pathlib import Path
from barca import asset, partitions_from, sensor

@sensor()
def versions() -> dict:
    return json.loads(Path("versions.json").read_text())

@asset(partitions={"shop": partitions_from(versions)})
def cleaned(shop: str, versions: int) -> dict:
    return {"shop": shop, "rows": versions}

@asset(partitions={"shop": partitions_from(cleaned)})
def scored(shop: str, cleaned: dict) -> dict:
    return {"shop": shop, "score": cleaned["rows"] * 2}
""",
    "hamilton": """import json
from pathlib import Path
from hamilton.function_modifiers import cache
from hamilton.htypes import Collect, Parallelizable

@cache(behavior="recompute")
def versions() -> dict:
    return json.loads(Path("versions.json").read_text())

def shop(versions: dict) -> Parallelizable[tuple]:
    yield from versions.items()

def cleaned(shop: tuple) -> dict:
    return {"shop": shop[0], "rows": shop[1]}

def score(cleaned: dict) -> dict:
    return {"shop": cleaned["shop"], "score": cleaned["rows"] * 2}

def scored(score: Collect[dict]) -> dict:
    return next(each for each in score if each["shop"] == "s000000")
""",
    "ray": """import json, ray
from pathlib import Path

def cleaned(shop, version):
    return {"shop": shop, "rows": version}

def scored(cleaned):
    return {"shop": cleaned["shop"], "score": cleaned["rows"] * 2}

def submit(task):
    versions = json.loads(Path("versions.json").read_text())
    results = [task(scored, task(cleaned, *each)) for each in versions.items()]
    ray.get(results)
    return results[0]
""",
}


def keyed(size=10_000):
    """A sensor of versions over two partitioned assets. The edit changes one version."""
    versions = json.dumps({f"s{i:06d}": 0 for i in range(size)}).replace(": 0", ": __N__", 1)
    files = {
        dialect: {"main.py" if dialect == "ray" else "pipeline.py": text, "versions.json": versions}
        for dialect, text in _KEYED.items()
    }
    files["barca"]["barca.toml"] = ""
    return Workload("scored", files, lambda n: {"shop": "s000000", "score": 2 * n}, "shop=s000000")


def pandas_edit(size=100_000):
    """The daily loop: three pandas steps. The edit is to the last."""
    body = f"""
        ids = np.arange({size})
        return pd.DataFrame({{"id": ids, "shop": ids % 50, "cents": ids % 100}})"""
    orders = Step("orders", body, returns="pd.DataFrame")
    grouped = 'return orders.groupby("shop", as_index=False)["cents"].sum()'
    by_shop = Step("by_shop", grouped, (orders,), "pd.DataFrame")
    total = Step("total", 'return int(by_shop["cents"].sum()) + __N__', (by_shop,))
    cents = sum(i % 100 for i in range(size))
    return from_steps([orders, by_shop, total], lambda n: cents + n)


def _sum_of_last_digits(count):
    return count // 10 * 45 + sum(range(count % 10))


def frames(size=5_000_000):
    """One polars frame of that many rows, read by six steps. The edit is to its source."""
    body = f"""
        i = pl.int_range({size}, dtype=pl.Int64)
        return pl.select(
            id=i, shop=i * 7919 % 5000, qty=i % 10 + __N__,
            price=(i * 104729 % 100003) / 100, sku=pl.format("sku-{{}}", i * 31 % 20011),
        )"""
    frame = "pl.DataFrame"
    events = Step("events", body, returns=frame)
    priced = Step("priced", 'return events.with_columns(gross=pl.col("qty") * 3)', (events,), frame)
    grouped = 'return priced.group_by(pl.col("shop") % {}).agg(pl.col("gross").sum())'
    marts = tuple(Step(f"mart{i}", grouped.format(i + 2), (priced,), frame) for i in range(6))
    total = Step("total", "return " + _sum_of(marts, 'int({}["gross"].sum())'), marts)
    return from_steps([events, priced, *marts, total], lambda n: 18 * (_sum_of_last_digits(size) + n * size))


def cpu(size=16):
    """Keys of pure-Python work, and their sum. The edit makes every key run."""
    body = "return sum(i & 1 for i in range(4_000_000)) + __N__"
    spin = Step("spin", body, keys=tuple(map(str, range(size))))
    return from_steps([spin, Step("total", "return sum(spin)", (spin,))], lambda n: size * (2_000_000 + n))


def nodes(size=5000):
    """`layers`, with twenty of them."""
    return layers(size, depth=20)


def deep(size=2000):
    """A long `chain`."""
    return chain(size)


def diamond(size=1000):
    """One asset, many that read it, and their sum. The edit is to the first, so all of them run."""
    top = Step("top", "return __N__")
    sides = tuple(Step(f"side{i}", f"return top + {i}", (top,)) for i in range(size))
    total = Step("total", f"return {_sum_of(sides)}", sides)
    return from_steps([top, *sides, total], lambda n: n * size + sum(range(size)))


def waits(size=500):
    """Independent assets that each sleep for 50 ms. The edit is to their sum."""
    steps = tuple(Step(f"wait{i}", f"time.sleep(0.05)\nreturn {i}") for i in range(size))
    total = Step("total", f"return {_sum_of(steps)} + __N__", steps)
    return from_steps([*steps, total], lambda n: sum(range(size)) + n)


def skewed(size=1000):
    """Keys that cost nothing, but for ten neighbours that sleep for 0.4 s. The edit makes every key run."""
    body = f"if 0 <= int(k) - {size * 3 // 4} < 10:\n    time.sleep(0.4)\nreturn int(k) + __N__"
    part = Step("part", body, keys=tuple(f"{i:06d}" for i in range(size)))
    total = Step("total", "return sum(part)", (part,))
    return from_steps([part, total], lambda n: n * size + sum(range(size)))


def table(size=2000):
    """A polars frame of that many MB, half of it noise, read by two steps. The edit is to one reader."""
    rows = size * 10**6 // 32
    body = f"""
        i = pl.int_range({rows}, dtype=pl.Int64)
        return pl.select(id=i, qty=i % 10, left=i.hash(1), right=i.hash(2))"""
    events = Step("events", body, returns="pl.DataFrame")
    quantity = Step("quantity", 'return int(events["qty"].sum()) + __N__', (events,))
    last = Step("last", 'return int(events["id"].max())', (events,))
    total = Step("total", "return quantity + last", (quantity, last))
    return from_steps([events, quantity, last, total], lambda n: _sum_of_last_digits(rows) + rows - 1 + n)


def pickles(size=400):
    """A numpy array of that many MB, and a dict of 2,500 tuples for each MB. The edit is to their reader."""
    numbers, entries = size * 10**6 // 8, size * 2500
    array = Step("array", f"return np.arange({numbers})", returns="np.ndarray")
    index = Step("index", f"return {{i: (i, str(i)) for i in range({entries})}}", returns="dict")
    total = Step("total", "return int(array.sum()) + len(index) + __N__", (array, index))
    return from_steps([array, index, total], lambda n: numbers * (numbers - 1) // 2 + entries + n)


def files(size=1000):
    """A binary tree of assets, each in a file of its own. The edit is to one leaf."""
    steps = {}
    for i in reversed(range(size)):
        below = tuple(steps[j] for j in (2 * i + 1, 2 * i + 2) if j < size)
        body = f"return {_sum_of(below)} + 1" + " + __N__" * (i == size - 1)
        steps[i] = Step(f"n{i}", body, below, module=f"file{i}")
    return from_steps(list(steps.values()), lambda n: size + n)


def chatty(size=200_000):
    """Ten assets that print that many lines between them. The edit is to one."""
    body = (
        f'for i in range({size // 10}):\n    print("loaded row", i, "of the feed, and all is well")\nreturn 1'
    )
    steps = tuple(Step(f"talk{i}", body + " + __N__" * (i == 0)) for i in range(10))
    return from_steps([*steps, Step("total", f"return {_sum_of(steps)}", steps)], lambda n: 10 + n)


def summed_keys(size):
    """A small dict for each key, and their sum. It has no edit, and is for the suites of the store."""
    part = Step("part", 'return {"n": int(k)}', returns="dict", keys=tuple(map(str, range(size))))
    total = Step("total", 'return sum(each["n"] for each in part)', (part,))
    return from_steps([part, total], lambda n: sum(range(size)))


REFERENCE = (hello, chain, layers, keyed, pandas_edit, frames, cpu)
SHAPES = (nodes, deep, diamond, waits, skewed, table, pickles, files, chatty, tpch)
WORKLOADS = {each.__name__: each for each in REFERENCE + SHAPES}
