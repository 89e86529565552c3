"""One list of steps, written out as each contender's users would write it.

The bodies are the same everywhere. A step's parameters are named after the steps that it reads. A
step with keys also gets its key as `k`, and whoever reads it gets the list of all its results.
"""

import textwrap
from dataclasses import dataclass

EDIT = "__N__"
"""Stands for the number of the edit in a workload's files."""
_IMPORTS = {
    "duckdb.": "import duckdb",
    "np.": "import numpy as np",
    "pd.": "import pandas as pd",
    "pl.": "import polars as pl",
    "pyarrow.": "import pyarrow.parquet",
    "time.": "import time",
}


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    name: str
    body: str
    reads: tuple["Step", ...] = ()
    returns: str = "int"
    module: str = "pipeline"
    keys: tuple[str, ...] = ()


def _function(step, *first, collected="list", opening=""):
    parameters = [*first, *(f"{up.name}: {collected if up.keys else up.returns}" for up in step.reads)]
    body = textwrap.indent(opening + textwrap.dedent(step.body).strip(), "    ")
    return f"def {step.name}({', '.join(parameters)}) -> {step.returns}:\n{body}\n"


def _modules(steps, write, head=lambda own: ""):
    by_module, files = {}, {}
    for step in steps:
        by_module.setdefault(step.module, []).append(step)
    for module, own in by_module.items():
        code = "\n\n".join(map(write, own))
        imports = "".join(f"{line}\n" for use, line in _IMPORTS.items() if use in code)
        files[f"{module}.py"] = f"{imports}{head(own)}\n\n{code}"
    return files


def _imports(steps):
    return "".join(f"import {module}\n" for module in dict.fromkeys(step.module for step in steps))


def for_barca(steps):
    def head(own):
        others = [up for step in own for up in step.reads if up.module != step.module]
        return f"from barca import asset, collect, partitions\n{_imports(others)}"

    def reference(step, up):
        name = up.name if up.module == step.module else f"{up.module}.{up.name}"
        return f'"{up.name}": ' + (f"collect({name})" if up.keys else name)

    def write(step):
        if step.keys:
            return f'@asset(partitions={{"k": partitions({list(step.keys)})}})\n{_function(step, "k: str")}'
        inputs = ", ".join(reference(step, up) for up in step.reads)
        return f"@asset({inputs and f'inputs={{{inputs}}}'})\n{_function(step)}"

    return _modules(steps, write, head) | {"barca.toml": ""}


def for_dagster(steps):
    def write(step):
        options = f'code_version="{EDIT if EDIT in step.body else 0}"'
        if step.keys:
            options += f", partitions_def=dg.StaticPartitionsDefinition({list(step.keys)})"
            return f"@dg.asset({options})\n" + _function(
                step, "context", opening="k = context.partition_key\n"
            )
        lists = "".join(f"{up.name} = list({up.name}.values())\n" for up in step.reads if up.keys)
        return f"@dg.asset({options})\n" + _function(step, collected="dict", opening=lists)

    files = _modules(steps, write, lambda own: "import dagster as dg\n")
    return files | {"dagster.yaml": "telemetry:\n  enabled: false\n"}


def for_hamilton(steps):
    def write(step):
        if step.keys:
            keys = f"def k() -> Parallelizable[str]:\n    yield from {list(step.keys)}\n"
            return f"{keys}\n\n{_function(step, 'k: str')}"
        return _function(step, collected="Collect[int]")

    def head(own):
        return "from hamilton.htypes import Collect, Parallelizable\n" * any(step.keys for step in own)

    return _modules(steps, write, head)


def for_ray(steps):
    def submit(step):
        function = f"{step.module}.{step.name}"
        if step.keys:
            return f"task(gather, *[task({function}, k) for k in {list(step.keys)}])"
        return f"task({', '.join([function, *(f'{up.name}_' for up in step.reads)])})"

    lines = "".join(f"    {step.name}_ = {submit(step)}\n" for step in steps)
    main = f"""{_imports(steps)}
def gather(*parts):
    return list(parts)

def submit(task):
{lines}    return {steps[-1].name}_
"""
    files = _modules(steps, lambda step: _function(step, *["k: str"] * bool(step.keys)))
    return files | {"main.py": main}


def in_every_dialect(steps):
    writers = {"barca": for_barca, "dagster": for_dagster, "hamilton": for_hamilton, "ray": for_ray}
    return {dialect: write(steps) for dialect, write in writers.items()}
