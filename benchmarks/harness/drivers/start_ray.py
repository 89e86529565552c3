"""Start Ray, and print the clock at the end of a first task and the seconds of a task in a new worker."""

import importlib
import json
import sys
import time

from barca.runtime import ray_compat

ray_compat.import_ray(sys.argv[1])
ray_compat.start(sys.argv[1])
ray = importlib.import_module("ray")
in_a_new_worker = ray.remote(max_calls=1)(lambda: None)
ray.get(in_a_new_worker.remote())
first = time.monotonic()
time.sleep(2)
start = time.monotonic()
ray.get(in_a_new_worker.remote())
print(json.dumps([first, time.monotonic() - start]))
