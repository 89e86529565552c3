"""What every suite is given: the options, the contenders and Barca's engine."""

from harness.contenders import Barca
from harness.projects import Project
from harness.scratch import folder
from harness.workloads import WORKLOADS, hello


class Bench:
    def __init__(self, options, contenders, engine):
        self.options, self.contenders, self.engine, self.barca = options, contenders, engine, engine.barca
        self.barcas = [each for each in contenders if isinstance(each, Barca)]
        self.failed = False
        """Whether Barca has failed, passed the limit or given a wrong answer."""

    def sizes(self, *defaults):
        return self.options.sizes or [self.scaled(size) for size in defaults]

    def scaled(self, size):
        scaled = size * self.options.scale
        return scaled if isinstance(size, float) else max(2, round(scaled))

    def workloads(self, *defaults):
        """The label and the workload of each that was asked for."""
        for spec in self.options.workloads or defaults:
            name, _, given = spec.partition(":")
            usual = WORKLOADS[name].__defaults__[0]
            size = type(usual)(given) if given else self.scaled(usual)
            yield f"`{name}:{size}`", WORKLOADS[name](size)

    def warm_up(self):
        """Start the engine, and bring both Barcas' files into memory."""
        with folder() as base:
            for each in self.barcas:
                each.get(Project(base / each.name, hello(), each.dialect))
        self.engine.note_run()

    def after_pause(self, contender, action, *arguments, runs_steps=True):
        self.engine.settle()
        try:
            return action(*arguments)
        finally:
            if runs_steps and contender is self.barca:
                self.engine.note_run()
