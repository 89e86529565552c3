"""The switch between Linux's own mechanisms and the portable ones.

Barca uses four things that only Linux has. Each tests `ENABLED` where it is chosen:

- Workers are forked by the engine, which adopts orphans to learn how they ended (`daemon/main.py`).
  Elsewhere Ray starts its own workers, which takes longer.
- The kernel watch sees the files that native code and child processes open (`tracking/kernel/`).
  Elsewhere such a step depends on all of the project's files.
- `/proc` lists a process's children and peak memory (`system/process_tree.py`, `worker/meter.py`).
  Elsewhere psutil and `getrusage` do.
- An idle runner copies the pages that it shares with the engine (`system/memory.py`). Elsewhere it does not.

`BARCA_PORTABLE=1` chooses the portable forms on Linux too, which is how they are tested.
"""

import os
import sys

ENABLED = sys.platform == "linux" and os.environ.get("BARCA_PORTABLE") != "1"
