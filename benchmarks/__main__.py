"""Time Barca beside its peers, check every answer, and print Markdown. See docs/performance.md."""

import argparse
import importlib
import os
import platform
import sys
import time
from pathlib import Path

from harness.contenders import CONTENDERS
from harness.interfaces import INTERFACES
from harness.scratch import Failure, own_engine
from harness.session import Bench
from harness.workloads import WORKLOADS
from suites.commands import STATES

# Each suite is the function of its name in that module.
USUAL = {"pipelines": "pipelines", "burst": "pipelines", "commands": "commands", "floors": "floors"}
LONG = {
    "keys": "keys",
    "memory": "memory",
    "shared_code": "shared_code",
    "warehouse": "warehouse",
    "experiments": "experiments",
    "sql": "sql_view",
    "remote": "remote_store",
    "history": "history",
    "kills": "kills",
    "scripts": "scripts",
    "team": "team",
    "watching": "watching",
    "restarts": "serve",
    "ticks": "serve",
    "state": "serve",
    "cluster": "cluster",
}
PEERS = ("original", "dagster", "hamilton")


def _some_of(choices):
    def parse(text):
        for word in text.split(","):
            if word.partition(":")[0] not in choices:
                raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(choices)}")
        return text.split(",")

    return parse


def _environment(text):
    if not Path(text, "bin/python").exists():
        raise argparse.ArgumentTypeError(f"{text} has no bin/python: give a virtual environment's folder")
    return text


def _options():
    parser = argparse.ArgumentParser(prog="python benchmarks", description=__doc__)
    add = parser.add_argument
    add("--barca", type=_environment, default=sys.prefix, metavar="VENV", help="default: this one")
    for peer in PEERS:
        add(f"--{peer}", type=_environment, metavar="VENV", help="left out unless given")
    lists = {
        "suites": USUAL | LONG,
        "workloads": WORKLOADS,
        "contenders": CONTENDERS,
        "interfaces": INTERFACES,
        "states": STATES,
    }
    for name, choices in lists.items():
        add(f"--{name}", type=_some_of(choices), metavar="A,B", help=", ".join(choices))
    parser.set_defaults(interfaces=list(INTERFACES), states=list(STATES))
    add("--sizes", type=lambda text: list(map(int, text.split(","))), help="for suites with no workloads")
    add("--scale", type=float, default=1, help="multiplies every size that is not given")
    add("--repeats", type=int, default=3)
    add("--budget", type=float, default=12, help="seconds that a peer may spend on repeating a workload")
    add("--limit", type=float, help="seconds that one call may take: 30, or 600 with a long suite")
    add("--pause", type=float, default=2, help="seconds of quiet after each of Barca's runs")
    add("--seed", type=int, default=0, help="of the kills and restarts")
    add("--long", action="store_true", help=f"add keyed:200000 and the suites {', '.join(LONG)}")
    options = parser.parse_args()
    options.suites = options.suites or [*USUAL, *(LONG if options.long else ())]
    options.limit = options.limit or (600 if options.long or LONG.keys() & options.suites else 30)
    for peer in PEERS:
        if peer in (options.contenders or ()) and not getattr(options, peer):
            parser.error(f"say where {peer} is installed, with --{peer} VENV")
    return options


def _contenders(options):
    """Barca is always first, since the ratios are to it. Ray and DuckDB are those installed with it."""
    wanted = ["barca", *(options.contenders or CONTENDERS)]
    places = {name: getattr(options, name, options.barca) for name in wanted}
    return [CONTENDERS[name](place, options.limit) for name, place in places.items() if place]


def main():
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))  # for their S3 store and cluster
    options = _options()
    contenders = _contenders(options)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    machine = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores, {memory:.0f} GiB"
    print(f"{machine}, load {os.getloadavg()[0]:.1f} at the start.")
    print(", ".join(f"{each.name} {each.version()}" for each in contenders) + ".")
    with own_engine(contenders[0], options.pause) as engine:
        bench = Bench(options, contenders, engine)
        for name in options.suites:
            start = time.monotonic()
            try:
                getattr(importlib.import_module(f"suites.{(USUAL | LONG)[name]}"), name)(bench)
            except Failure as failure:
                print(f"\n`{name}` stopped: {failure.label}. {failure}")
                bench.failed = True
            print(f"[{name} took {time.monotonic() - start:.0f} s]", file=sys.stderr)
    return bench.failed


if __name__ == "__main__":
    sys.exit(main())
