"""Markdown tables, printed a row at a time."""

import statistics
from collections import defaultdict
from contextlib import contextmanager

from harness.scratch import Failure


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(title, caption, *columns):
    print(f"\n## {title}\n\n{caption}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def figure(number):
    """Three significant digits, with no exponent."""
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}".rstrip(".")


class Comparison:
    """A column per contender: its seconds and, for each but Barca, those over Barca's."""

    def __init__(self, bench, title, caption, labels, contenders):
        self.bench, self.names = bench, [each.name for each in contenders]
        self.samples, self.failures, self.notes = defaultdict(list), {}, []
        legend = "Seconds, and in bold their ratio to Barca's: above 1, Barca is faster."
        print_head(title, f"{caption}\n{legend} `n` marks fewer samples.", *labels, *self.names)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.notes:
            print("", *dict.fromkeys(self.notes), sep="\n", flush=True)

    def add(self, row, contender, seconds):
        self.samples[row, contender.name].append(seconds)

    @contextmanager
    def attempt(self, row, contender):
        """A failure in the block takes the place of the cell's figure."""
        try:
            yield
        except Failure as failure:
            self.failures[row, contender.name] = failure.label
            self.bench.failed |= contender is self.bench.barca
            if str(failure):
                self.notes.append(f"- {contender.name}, {' '.join(row)}: `{failure}`")

    def has_failed(self, row, contender):
        return (row, contender.name) in self.failures

    def print(self, row, full, average=statistics.median):
        """`full` is the number of samples that a cell has unless it says otherwise."""
        ours = self.samples[row, self.bench.barca.name]
        cells = []
        for name in self.names:
            samples = self.samples[row, name]
            if (row, name) in self.failures or not samples:
                cells.append(self.failures.get((row, name), "–"))
                continue
            cell = figure(average(samples))
            if ours and samples is not ours:
                cell += f" **{figure(average(samples) / average(ours))}**"
            cells.append(cell + (f" (n={len(samples)})" if len(samples) < full else ""))
        if set(cells) != {"–"}:
            print_row(*row, *cells)
