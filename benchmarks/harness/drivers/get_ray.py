"""Run the project in this folder as plain Ray tasks, one a core, on workers that have imported it.

Prints the seconds from the first task to the value, and the value. Nothing is stored.
"""

import importlib
import json
import os
import sys
import time

from barca.runtime import ray_compat

folder, cores = sys.argv[1], len(os.sched_getaffinity(0))
sys.path.insert(0, os.getcwd())
os.environ |= {"PYTHONPATH": os.getcwd(), "OMP_NUM_THREADS": str(cores)}
ray_compat.import_ray(folder)
ray_compat.start(folder)
ray, main = importlib.import_module("ray"), importlib.import_module("main")


@ray.remote(num_cpus=ray_compat.LOGICAL_CPUS // cores)
def task(function, *arguments):
    return function(*arguments)


def warm():
    importlib.import_module("main")
    time.sleep(0.1)
    return os.getpid()


while len(set(ray.get([task.remote(warm) for _ in range(cores)]))) < cores:
    pass
start = time.perf_counter()
value = ray.get(main.submit(task.remote))
print(json.dumps([time.perf_counter() - start, value]))
