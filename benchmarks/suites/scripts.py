"""A new Python process that loads a cached value, of each format, with `barca.get`."""

from harness.dialects import Step
from harness.projects import Project, from_steps
from harness.scratch import expect, folder
from harness.tables import Comparison

VALUES = {
    "JSON": ("list(range({}))", "list"),
    "pickle": ("set(range({}))", "set"),
    "parquet": ('pd.DataFrame({{"n": np.arange({})}})', "pd.DataFrame"),
}
SCRIPT = "import barca; print(len(barca.get('value')))"


def _measure(bench, table, form, size):
    (result, returns), row = VALUES[form], (form, f"{size:,}")
    workload = from_steps([Step("value", f"return {result.format(size)}", returns=returns)], None)
    with folder() as base:
        projects = {each: Project(base / each.name, workload, each.dialect) for each in bench.barcas}
        for each, project in projects.items():
            bench.after_pause(each, each.ask, project.root, "get", "value")
        bench.engine.settle()
        for _ in range(bench.options.repeats):
            for each, project in projects.items():
                with table.attempt(row, each):
                    seconds, length = each.run_script(project, "-c", SCRIPT)
                    expect(length, size)
                    table.add(row, each, seconds)
    table.print(row, bench.options.repeats)


def scripts(bench):
    caption = f"From the process's start to its exit, with the engine up. Medians of {bench.options.repeats}."
    with Comparison(bench, "A value in a script", caption, ("Format", "Items"), bench.barcas) as table:
        for size in bench.sizes(2, 2_000_000):
            for form in VALUES:
                _measure(bench, table, form, size)
