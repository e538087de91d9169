"""How much faster a training step is on all threads than on one: python -m benchmarks.scaling [MODEL ...]"""

from benchmarks.options import chosen_paths, models_parser
from benchmarks.problem import Problem
from benchmarks.timing import Table, time_in_turns
from convgen.util.console import plain_failures


def main():
    options = models_parser(__doc__, rounds=5).parse_args()
    table = Table("milliseconds a step", 1e3)
    for path in chosen_paths(options):
        one, many = (Problem.chosen(path, options, threads=threads) for threads in (1, options.threads))
        contenders = [one.contender("one thread"), many.contender(f"{options.threads} threads")]
        times = time_in_turns(contenders, options.rounds)
        slow, fast = times.values()
        table.add(one.label(), slow / fast, times)
    table.finish()


if __name__ == "__main__":
    with plain_failures():
        main()
