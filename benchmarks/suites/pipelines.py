"""Whole pipelines, for every contender: from an empty cache, after an edit, unchanged, and in a burst."""

import statistics
import time
from collections import Counter

from harness.contenders import PHASES
from harness.projects import Project
from harness.scratch import folder
from harness.tables import Comparison
from harness.workloads import WORKLOADS

BURST = 20


def pipelines(bench):
    repeats = bench.options.repeats
    caption = (
        f"Medians of {repeats}, with the engine up. `first` has an empty cache, `edit` follows a change "
        "and `noop` none.\nA dash is what a contender cannot do, or did not reach."
    )
    defaults = [*WORKLOADS, "frames:700000", *["keyed:200000"] * bench.options.long]
    with Comparison(bench, "Pipelines", caption, ("Workload", "Phase"), bench.contenders) as table:
        for label, workload in bench.workloads(*defaults):
            bench.warm_up()
            able = [each for each in bench.contenders if workload.files.get(each.dialect)]
            spent = Counter()
            # Nothing is deleted between rounds, since freeing inodes slows the creation of new ones.
            with folder() as base:
                for done in range(1, repeats + 1):
                    projects = {
                        each: Project(base / f"{each.name}{done}", workload, each.dialect) for each in able
                    }
                    able = [
                        each
                        for each in _round(bench, table, label, projects, spent)
                        if each is bench.barca or spent[each] * (done + 1) / done <= bench.options.budget
                    ]
            for phase in PHASES:
                table.print((label, phase), repeats)


def _round(bench, table, label, projects, spent):
    """The contenders take turns at each phase. Returns those that did not fail."""
    for phase in PHASES:
        row = label, phase
        for each, project in projects.items():
            if phase not in each.phases:
                continue
            if phase == "edit":
                project.edit()
            bench.engine.settle()
            start, action = time.monotonic(), each.status if phase == "status" else each.get
            runs_steps = phase in ("first", "edit") or (phase == "noop" and project.workload.key)
            with table.attempt(row, each):
                table.add(row, each, bench.after_pause(each, action, project, runs_steps=runs_steps))
            spent[each] += time.monotonic() - start
        projects = {each: project for each, project in projects.items() if not table.has_failed(row, each)}
    return list(projects)


def mean_of_burst(contender, project):
    samples = []
    for _ in range(BURST):
        project.edit()
        samples.append(contender.get(project))
    return statistics.mean(samples)


def burst(bench):
    repeats = bench.options.repeats
    caption = f"The mean of {BURST} runs back to back, each after an edit. Medians of {repeats} such bursts."
    with Comparison(bench, "Bursts", caption, ("Workload",), bench.barcas) as table:
        for label, workload in bench.workloads("hello", "pandas_edit"):
            with folder() as base:
                for number in range(repeats):
                    for each in bench.barcas:
                        project = Project(base / f"{each.name}{number}", workload, each.dialect)
                        with table.attempt((label,), each):
                            bench.after_pause(each, each.get, project)
                            table.add((label,), each, bench.after_pause(each, mean_of_burst, each, project))
            table.print((label,), repeats)
