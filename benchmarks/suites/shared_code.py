"""Barca's time as a project's files grow, where every asset uses a module that imports all the helpers."""

import resource

from harness.dialects import EDIT
from harness.projects import Project, Workload
from harness.scratch import expect, folder
from harness.tables import figure, print_head, print_row


def _workload(size):
    """Half of the files are helpers, and half have an asset each. The edit is to one asset."""
    numbers = range(size // 2)
    files = {"barca.toml": "", "common.py": "".join(f"from helper{n} import f{n}\n" for n in numbers)}
    files["common.py"] += f"def every(): return sum([{', '.join(f'f{n}()' for n in numbers)}])\n"
    for n in numbers:
        files[f"helper{n}.py"] = f"def f{n}(): return {n}\n"
        body = f"return common.every() + {EDIT if n == 0 else n}"
        files[f"asset{n}.py"] = f"from barca import asset\nimport common\n@asset()\ndef a{n}(): {body}\n"
    return Workload("a0", {"barca": files}, lambda n: sum(numbers) + n)


def _cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def shared_code(bench):
    caption = (
        "Seconds, of one run each. The first `status` has no engine and no earlier analysis.\n"
        "The runs have an engine, and the first of them computes every asset."
    )
    print_head("Growth with the files", caption, "Files", "CPU of the first `status`", "first", "edit")
    barca = bench.barca
    with folder() as base:
        for size in bench.sizes(300, 3000):
            bench.engine.stop()
            before = _cpu_of_children()
            unread = Project(base / f"unread{size}", _workload(size), "barca")
            expect(barca.ask(unread.root, "status")[1]["total"], size // 2)
            cpu = _cpu_of_children() - before
            bench.warm_up()
            project = Project(base / str(size), _workload(size), "barca")
            first, report = bench.after_pause(barca, barca.ask, project.root, "get")
            expect(report["steps_executed"], size // 2)
            project.edit()
            print_row(f"{size:,}", *map(figure, (cpu, first, bench.after_pause(barca, barca.get, project))))
