"""Peak memory for lazy tables and large arrays, beside the plain library doing the same work.

Memory is the sum of the processes' proportional set sizes (PSS), in which a shared page counts once.
The cluster is the tests' own, and its node runs this Python, so its Barca is the one measured.
"""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from harness.contenders import Barca
from harness.projects import pipeline
from harness.scratch import expect, folder, own_engine
from harness.tables import figure, print_head, print_row
from support.ray_cluster import running_cluster

from barca.system.process_tree import descendants, memory_of

ROW_BYTES = 48
SOURCE = """copy (
    select i as id, i % 8 as shop, hash(i) % 1000 as cents, 'sku-' || (i % 20011) as sku
    from range({rows}) t(i)
) to 'source.parquet' (compression lz4)"""
QUERIES = {
    "LazyFrame": ("import polars", "polars.scan_parquet({path!r}).with_columns(one=1)", "sink_parquet"),
    "Relation": ("import duckdb", "duckdb.read_parquet({path!r}).project('*, 1 as one')", "write_parquet"),
}
TABLE = """{imports}, polars
{sink}
@asset({on[0]})
def rows(): return {query}

@asset(inputs={{"rows": rows}}, {on[1]})
def total(rows: polars.LazyFrame): return rows.select(polars.col("one").sum()).collect().item()
"""
ARRAY = """import numpy
@asset()
def array(): return numpy.arange({numbers})

@asset(partitions={{"k": partitions(list(range({readers})))}}, inputs={{"array": array}})
def reader(k, array):
    total = int(array.sum())
    open(f"{folder}/{{k}}", "w").close()
    while len(os.listdir("{folder}")) < {readers}:  # so that all hold it at once
        time.sleep(0.05)
    time.sleep(0.5)
    return total

@asset(inputs={{"totals": collect(reader)}})
def total(totals): return sum(totals)
"""
READERS = 4
NODES = ("writes", "reads")


def _memory(roots):
    return sum(memory_of(pid) for root in roots for pid in (root, *descendants(root))) / 1e6


def _peak(roots, action):
    """The most MB that these processes and their descendants hold during the action, and its result."""
    with ThreadPoolExecutor(1) as pool:
        running, peak = pool.submit(action), 0
        while not running.done():
            peak = max(peak, _memory(roots))
            time.sleep(0.1)
    return peak, running.result()


def _plain(barca, base, code):
    process = barca.start(base, "python", "-c", code, stdout=subprocess.DEVNULL)
    with barca.limited(process):
        peak, status = _peak([process.pid], process.wait)
    expect(status, 0)
    return figure(peak)


def _in_barca(engine, root, target, others=(), **env):
    """The MB above those of the idle engine and in all, the seconds, and the target's value."""
    engine.settle()
    roots = [engine.describe()["pid"], *others]
    idle = _memory(roots)
    peak, (seconds, report) = _peak(
        roots, lambda: engine.barca.ask(root, "get", target, "-o", "value", env=env)
    )
    engine.note_run()
    return (figure(peak - idle), figure(peak), figure(seconds)), report["final_output"]


def _tables(bench, base, size):
    rows, path = size * 10**6 // ROW_BYTES, f"{base}/source.parquet"
    bench.barca.call(base, "python", "-c", f"import duckdb; duckdb.sql({SOURCE.format(rows=rows)!r})")

    def measure(label, kind, engine, into, plain="–", sink="", others=(), **env):
        imports, query, _ = QUERIES[kind]
        on = [f"resources={{{name!r}: 1}}" if others else "" for name in NODES]
        root = pipeline(
            into, TABLE.format(imports=imports, sink=sink, on=on, query=query.format(path=path))
        ).root
        cells, total = _in_barca(engine, root, "total", others, **env)
        expect(total, rows)
        print_row(label, f"{size:,}", *cells, plain)

    for kind, (imports, query, write) in QUERIES.items():
        code = f"{imports}; {query.format(path=path)}.{write}('plain.parquet', compression='lz4')"
        measure(kind, kind, bench.engine, base / kind, _plain(bench.barca, base, code))
    sink = '@sink("out/", partition_by=["shop"])'
    measure("LazyFrame, into a dataset", "LazyFrame", bench.engine, base / "sink", sink=sink)
    with (
        running_cluster(loopback=True) as nodes,
        own_engine(Barca(sys.prefix, bench.options.limit), 0) as engine,
    ):
        for name in NODES:
            nodes.add_node(1, resources={name: 1})
        engine.barca.ask(
            pipeline(nodes.hidden / "first", "@asset()\ndef start(): return 1").root, "get", env=nodes.env
        )
        others = [node.pid for node in nodes.nodes]
        measure(
            "LazyFrame, on a cluster", "LazyFrame", engine, nodes.hidden / "p", others=others, **nodes.env
        )


def _arrays(bench, base, size):
    numbers = size * 10**6 // 8
    (arrived := base / "arrived").mkdir()
    root = pipeline(base / "array", ARRAY.format(numbers=numbers, readers=READERS, folder=arrived)).root
    plain = _plain(bench.barca, base, f"import numpy; numpy.save('plain', numpy.arange({numbers}))")
    cells, _ = _in_barca(bench.engine, root, "array")
    print_row("An array's producer", f"{size:,}", *cells, plain)
    cells, total = _in_barca(
        bench.engine, root, "total", BARCA_POOL_SIZE=str(READERS), BARCA_CAPACITY=str(READERS)
    )
    expect(total, READERS * numbers * (numbers - 1) // 2)
    print_row(f"Its {READERS} readers", f"{size:,}", *cells, "–")


def memory(bench):
    table_size, array_size = (bench.sizes(3000, 800) * 2)[:2]
    caption = "Peak MB (PSS) of one run. A table is stored, and then summed by another step."
    columns = "Case", "MB of data", "Barca, above idle", "Barca, in all", "Seconds", "The library alone"
    print_head("Memory", caption, *columns)
    bench.warm_up()
    with folder() as base:
        _tables(bench, base, table_size)
        _arrays(bench, base, array_size)
