"""Times contenders in turns, and prints the results."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

PAUSE = 0.25  # seconds: longer than any thread pool spins before it sleeps


@dataclass
class Contender:
    """`step` works on the next batch, and in training gives its loss. `wait` returns once all steps have ended."""

    name: str
    step: Callable[[], object]
    predict: Callable[[object], object]
    wait: Callable[[], object] = lambda: None


def time_in_turns(contenders, rounds=5, seconds=0.5, pause=PAUSE):
    """Each contender's seconds a step: the median of its turns."""
    counts = [max(1, round(seconds / trial(contender, seconds / 5))) for contender in contenders]
    turns = {contender.name: [] for contender in contenders}
    for _ in range(rounds):
        for contender, count in zip(contenders, counts, strict=True):
            time.sleep(pause)
            turns[contender.name].append(_seconds_a_step(contender, count))
    return {name: statistics.median(times) for name, times in turns.items()}


def trial(contender, seconds=0.1):
    """A quick estimate of the seconds a step."""
    return _seconds_a_step(contender, max(1, round(seconds / _seconds_a_step(contender, 1))))


def _seconds_a_step(contender, count):
    contender.step()  # wakes its threads and refills the caches
    contender.wait()
    start = time.perf_counter()
    for _ in range(count):
        contender.step()
    contender.wait()
    return (time.perf_counter() - start) / count


def lead(costs):
    """How many times convgen's cost the best peer's is."""
    return min(cost for name, cost in costs.items() if name != "convgen") / costs["convgen"]


class Table:
    """Prints each row as it comes. `scale` turns costs into the heading's unit."""

    def __init__(self, heading, scale=1, width=26):
        self.scale, self.width, self.ratios = scale, width, []
        print(heading, flush=True)

    def add(self, label, ratio, costs, remark=""):
        self.ratios.append(ratio)
        each = ", ".join(f"{name} {cost * self.scale:.4g}" for name, cost in costs.items())
        print(f"{label:<{self.width}} {ratio:5.2f}x  {each}{remark}", flush=True)

    def finish(self):
        if len(ratios := self.ratios) > 1:
            mean = statistics.geometric_mean(ratios)
            print(f"{'geometric mean':<{self.width}} {mean:5.2f}x  from {min(ratios):.2f} to {max(ratios):.2f}")
