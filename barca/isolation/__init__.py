"""Keeping steps that share a worker from affecting each other.

A step starts as if its own file had just been imported into a new process, except that memoised loads are
shared. `baseline.py` has the policy. Nothing here needs Ray.
"""

from barca.isolation.baseline import NeedsFreshWorker, WorkerState, install_hooks

__all__ = ["NeedsFreshWorker", "WorkerState", "install_hooks"]
