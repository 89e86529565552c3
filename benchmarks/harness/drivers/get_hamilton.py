"""Compute one node of the Hamilton project in this folder, with Hamilton's cache on."""

import importlib
import json
import os
import sys
from pathlib import Path

from hamilton import driver

target = sys.argv[1]
sys.path.insert(0, "")
modules = [importlib.import_module(path.stem) for path in Path().glob("*.py")]
builder = driver.Builder().with_modules(*modules).with_cache()
if any(hasattr(module, "Parallelizable") for module in modules):
    from hamilton.execution.executors import MultiProcessingExecutor

    builder = builder.enable_dynamic_execution(allow_experimental_mode=True)
    builder = builder.with_remote_executor(MultiProcessingExecutor(max_tasks=len(os.sched_getaffinity(0))))
print(json.dumps(builder.build().execute([target])[target]))
