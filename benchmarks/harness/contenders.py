"""How each contender brings a project's target up to date. docs/performance.md gives the reasons."""

import json
from contextlib import suppress

from harness.scratch import DRIVERS, Installation, expect, folder

PHASES = ("first", "edit", "noop", "status")


class Contender(Installation):
    """`get(project)` checks the target's value, and returns the seconds that it took to make."""

    name: str
    dialect: str
    package: str
    phases = ("first", "edit", "noop")

    def version(self):
        code = f"from importlib.metadata import version; print(version({self.package!r}))"
        return self.call(self.bin, "python", "-c", code)[1].strip()

    def run_script(self, project, *arguments, env=None):
        """Its seconds, and its last line of JSON. Dagster may pass on what a step printed after that."""
        seconds, out = self.call(project.root, "python", *arguments, env=env)
        for line in reversed(out.splitlines()):
            with suppress(json.JSONDecodeError):
                return seconds, json.loads(line)
        return seconds, None


class Barca(Contender):
    name, dialect, package, phases = "Barca", "barca", "barca", PHASES

    def get(self, project, env=None):
        target, key = project.workload.target, project.workload.key
        seconds, report = self.ask(project.root, "get", target, env=env)
        if key:  # read from the timed call's report, since a call with --partition slows the original's next
            outputs = report["final_output"]
            outputs = outputs.get("_barca_partitions", {}).get("outputs", outputs)
            if key not in outputs and report["steps_executed"] == 1:  # the sensor alone
                return seconds
            if key in outputs:
                report = {"final_output": outputs[key]}
            else:  # among more keys than a report lists
                report = self.ask(project.root, "get", target, "--partition", key, env=env)[1]
                report = {"final_output": report["final_output"][key]}
                self.ask(project.root, "get", target, env=env)
        expect(stored_value(project, report), project.expected)
        return seconds

    def status(self, project):
        seconds, report = self.ask(project.root, "status")
        summary = report["summary"]
        expect(summary["cached"] + summary["always_runs"], report["total"])
        return seconds


def stored_value(project, report):
    output = report["final_output"]
    if isinstance(output, dict) and "_barca_artifact" in output:
        return json.loads((project.root / output["_barca_artifact"]["path"]).read_text())
    return output


class Original(Barca):
    name = "Original"


class Dagster(Contender):
    name, dialect, package = "Dagster", "dagster", "dagster"

    def get(self, project):
        home = {"DAGSTER_HOME": str(project.root)}
        seconds, value = self.run_script(
            project, DRIVERS / "get_dagster.py", project.workload.target, env=home
        )
        expect(value, project.expected)
        return seconds


class Hamilton(Contender):
    name, dialect, package = "Hamilton", "hamilton", "apache-hamilton"

    def get(self, project):
        seconds, value = self.run_script(project, DRIVERS / "get_hamilton.py", project.workload.target)
        expect(value, project.expected)
        return seconds


class Ray(Contender):
    name, dialect, package, phases = "Ray", "ray", "ray", ("first",)

    def get(self, project):
        with folder(short=True) as cluster:
            seconds, value = self.run_script(project, DRIVERS / "get_ray.py", cluster)[1]
        expect(value, project.expected)
        return seconds


class DuckDB(Contender):
    name, dialect, package, phases = "DuckDB", "duckdb", "duckdb", ("first",)

    def get(self, project):
        seconds, value = self.run_script(project, "main.py")
        expect(value, project.expected)
        return seconds


CONTENDERS = {each.name.lower(): each for each in (Barca, Original, Dagster, Hamilton, Ray, DuckDB)}
