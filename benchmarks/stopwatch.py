"""Handing pytest-benchmark times that were measured elsewhere.

It times one thing after another, but a fair ratio needs the sides interleaved.
"""

import pytest


class _Clock:
    now = 0.0

    def read(self):
        return self.now

    def advance(self, rounds):
        self.now += next(rounds)


_CLOCK = _Clock()
replayed = pytest.mark.benchmark(timer=_CLOCK.read, warmup=False)


def report(benchmark, seconds, group, **figures):
    """For a benchmark marked `replayed`."""
    benchmark.group = group
    benchmark.extra_info |= figures
    benchmark.pedantic(_CLOCK.advance, args=(iter(seconds),), rounds=len(seconds))
