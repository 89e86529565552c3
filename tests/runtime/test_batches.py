"""`batch=` and `--batch`: many keys to a call, and still a result per key."""

CALLS = """
def region(k): return k[0]
def groups(): return [["a1", "b1"], ("a2", "a3")]
KEYS = ["a1", "b1", "a2", "b2", "a3"]
"""
NODE = """
@asset(partitions={{"k": partitions(KEYS)}}, batch={batch})
def {name}(k):
    trace("{name}", "+".join(k))
    return {{key: key for key in k}}
"""


def nodes(**batches):
    return CALLS + "".join(NODE.format(name=name, batch=batch) for name, batch in batches.items())


def calls(project, name):
    found = sorted(project.lines(name))
    (project.outside / name).unlink()
    return found


def test_every_way_of_grouping(project):
    project.pipeline(
        nodes(
            pairs=2,
            whole='"all"',
            named='batches([["b2", "a1"]])',
            computed="batches(groups())",
            labelled="batches_by(region, max_size=2)",
            inline="batches_by(lambda k: int(k[1]))",
        )
    )
    assert project.executed() == 30
    assert calls(project, "pairs") == ["a1+b1", "a2+b2", "a3"]
    assert calls(project, "whole") == ["a1+b1+a2+b2+a3"]
    assert calls(project, "named") == ["a1+b2", "a2", "a3", "b1"]
    assert calls(project, "computed") == ["a1+b1", "a2+a3", "b2"]
    assert calls(project, "labelled") == ["a1+a2", "a3", "b1+b2"]
    assert calls(project, "inline") == ["a1+b1", "a2+b2", "a3"]
    assert project.executed("--batch", "none") == 0
    project.json("get", "--refresh-all", "--batch", "none", "--batch", "pairs=all", "--partition", "k=a1..a9")
    assert calls(project, "pairs") == ["a1+a2+a3"]
    assert calls(project, "labelled") == ["a1", "a2", "a3"]


def test_a_grouping_that_cannot_work_is_refused_before_its_keys_run(project):
    faults = {
        "strict": ('batches([["a1"]], strict=True)', "k=b1 is in no group"),
        "twice": ('batches([["a1"], ["a1"]])', "two groups"),
        "flat": ('batches(["a1", "a2"])', "no list of keys"),
        "raises": ("batches_by(int)", "ValueError"),
    }
    project.pipeline(nodes(**{name: batch for name, (batch, _) in faults.items()}))
    for name, (_, words) in faults.items():
        error = project.error("get", name)
        assert (error["code"], project.lines(name)) == (2, [])
        assert words in error["error"]


def test_only_the_failed_keys_are_tried_again_and_the_rest_go_on(project):
    project.pipeline("""
        @asset(partitions={"k": partitions([1, 2, 3, 4])}, batch="all", retries=2)
        def part(k):
            trace("calls", k)
            failed = {2: Failed("no rows")} if len(k) == 4 else {}
            return {key: key for key in k if key != 3 or (OUT / "fixed").exists()} | failed
        @task(partitions={"k": partitions_from(part)}, batch="all")
        def send(k, part):
            trace("sent", part)
            return dict.fromkeys(k)
    """)
    assert "part[k=3]" in project.error("run", "send")["error"]
    assert project.lines("sent") == ["{1: 1, 2: 2, 4: 4}"]
    (project.outside / "fixed").touch()
    assert project.executed("part") == 1
    assert project.lines("calls") == ["[1, 2, 3, 4]", "[2, 3]", "[3]"]


def test_several_dimensions_and_a_keyed_source(project):
    project.pipeline("""
        @asset()
        def versions(): return {"a": 1, "b": 2}
        @asset(partitions={"year": partitions([25, 26])})
        def rate(year): return year
        @asset(
            partitions={"year": partitions_from(rate), "shop": partitions_from(versions)},
            batch=batches_by(lambda key: key["shop"]),
        )
        def sales(shop, year, rate, versions):
            return {key: [len(shop), rate[key] * versions[key]] for key in zip(shop, year)}
    """)
    assert project.value("sales") == {
        "shop=a,year=25": [2, 25],
        "shop=b,year=25": [2, 50],
        "shop=a,year=26": [2, 26],
        "shop=b,year=26": [2, 52],
    }


def test_a_table_is_split_by_key_and_read_back_as_one(project):
    project.pipeline("""
        import duckdb, polars as pl
        @asset(partitions={"k": partitions([1, 2, 3])}, batch="all")
        def orders(k):
            return duckdb.sql(f"from (values (1, 5), (1, 6), (3, 7), (4, 8)) t(k, n) where k in {k}")
        @asset(partitions={"k": partitions_from(orders)}, batch=2)
        def sums(k, orders: pl.LazyFrame): return orders.group_by("k").agg(pl.col("n").sum())
        @asset(partitions={"k": partitions_from(sums)}, batch="all")
        def doubled(k, sums: duckdb.DuckDBPyRelation): return sums.select("k, n * 2 as n")
    """)
    expected = {"k=1": [{"k": 1, "n": 22}], "k=2": [], "k=3": [{"k": 3, "n": 14}]}
    assert project.value("doubled") == expected
    project.edit("[1, 2, 3]", "[1, 2, 3, 4]")
    result = project.json("get", "doubled", "-o", "value")
    assert (result["steps_executed"], result["final_output"]) == (3, expected | {"k=4": [{"k": 4, "n": 16}]})


def test_a_dry_run_counts_the_calls_of_named_groups(project):
    project.pipeline("""
        @asset(partitions={"k": partitions(["a", "b", "c"])}, batch=batches([["a", "b"]]))
        def size(k): return dict.fromkeys(k, len(k))
    """)
    for flags, calls in (((), 2), (("--batch", "1"), 3), (("--batch", "all"), 1)):
        assert project.json("get", "size", "--dry-run", *flags)["steps"][0]["batch"]["calls"] == calls
