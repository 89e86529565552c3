"""The scheduler, which queues a run at each tick of a schedule."""
