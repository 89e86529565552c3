"""What the steps of each node cost, as measured in this run, and how long a task of them may last.

A node's cost is the mean over about its last time slice of work. So one cheap step that the system held
up changes little, and a slow stretch of keys is noticed within a step or two.
"""

_SLICE_IN_DISPATCHES = 50
_LONGEST_SLICE = 10
"""As a multiple of the usual time slice."""
_TASKS_LEFT_PER_WORKER = 1.5
_FIRST_GUESS = 0.0001
_BETWEEN_STEPS = 0.00002
"""What a worker spends on a step outside the time that it reports."""


class _Mean:
    def __init__(self) -> None:
        self.seconds = self.steps = 0.0

    def add(self, seconds: float, memory: float) -> None:
        if self.seconds > memory:
            self.seconds, self.steps = self.seconds / 2, self.steps / 2
        self.seconds += seconds
        self.steps += 1


class Costs:
    """The mean cost of a step of each node. Nodes go by their rank in the plan."""

    def __init__(self, dispatch_seconds: float) -> None:
        self.usual_slice = _SLICE_IN_DISPATCHES * dispatch_seconds
        self._means: dict[int, _Mean] = {}
        self._guess = _FIRST_GUESS

    def is_measured(self, node: int) -> bool:
        return node in self._means

    def of(self, node: int) -> float:
        """Return a step's cost. A node that has not run yet is taken to be like the latest steps."""
        mean = self._means.get(node)
        return (mean.seconds / mean.steps if mean else self._guess) + _BETWEEN_STEPS

    def measured(self, node: int, seconds: float) -> None:
        (self._means.get(node) or self._means.setdefault(node, _Mean())).add(seconds, self.usual_slice)
        self._guess = (self._guess + seconds) / 2

    def time_slice(self, node: int, waiting: int, workers: int) -> float:
        """Return how long a task of this node may last, given how many steps are waiting.

        It is longer while there is ample work for everyone, since each task leaves its worker idle a
        moment.
        """
        ample = waiting * self.of(node) / (_TASKS_LEFT_PER_WORKER * workers)
        return max(self.usual_slice, min(ample, _LONGEST_SLICE * self.usual_slice))
