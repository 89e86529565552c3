"""A teammate's cached `get` against a server's ledger. The server and the store (moto) are on loopback."""

import shutil
from contextlib import closing

from harness.contenders import Barca, stored_value
from harness.projects import Project
from harness.scratch import expect, folder, own_engine
from harness.servers import Served
from harness.tables import Comparison
from harness.workloads import summed_keys
from support.object_store import moto_server, new_bucket

CASES = {
    "empty": "has an empty disk, so it looks every key up and fetches the sum",
    "again": "comes straight afterwards",
    "changed": "follows the author's refresh of one key",
}


def _samples(bench, barca, keys, bucket, server_env):
    """The case and the seconds of each of the teammate's calls, which must run no step."""
    with folder() as base:
        served, author, teammate = (
            Project(base / name, summed_keys(keys), "barca") for name in ("server", "author", "teammate")
        )
        with closing(Served(barca, served.root, bucket | server_env)) as server:
            env = bucket | server.token | {"BARCA_SERVER": server.url}

            def get(project, *arguments):
                return barca.ask(project.root, "get", *arguments, env=env)

            bench.after_pause(barca, get, author, "total")
            for case in [*CASES] * bench.options.repeats:
                if case == "empty":
                    shutil.rmtree(teammate.root / ".barca", ignore_errors=True)
                elif case == "changed":
                    bench.after_pause(barca, get, author, "part", "--refresh", "part", "--partition", "k=0")
                seconds, report = bench.after_pause(
                    barca, get, teammate, "total", "-o", "value", runs_steps=False
                )
                expect((report["steps_executed"], stored_value(teammate, report)), (0, teammate.expected))
                yield case, seconds


def team(bench):
    options = bench.options
    cases = " ".join(f"`{case}` {meaning}." for case, meaning in CASES.items())
    caption = f"Medians of {options.repeats}. The server has an engine of its own.\n{cases}"
    with (
        moto_server() as port,
        own_engine(Barca(options.barca, options.limit), 0) as engine,
        Comparison(bench, "A team's ledger", caption, ("Keys", "Case"), bench.barcas) as table,
    ):
        server_env = {"BARCA_ENGINE_DIR": str(engine.path)}
        for keys in bench.sizes(2, 300, 10_000):
            label = f"{keys:,}"
            for each in bench.barcas:
                with table.attempt((label, "`empty`"), each):
                    for case, seconds in _samples(bench, each, keys, new_bucket(port), server_env):
                        table.add((label, f"`{case}`"), each, seconds)
            for case in CASES:
                table.print((label, f"`{case}`"), options.repeats)
