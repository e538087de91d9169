"""Training on a log, at n and 10n readings: python -m benchmarks.logs [MODEL ...]

An epoch, without its validation, is compared with the bare step: the engine on a few windows that lie in one array.
They take turns. The heap is the peak anonymous memory of a process, on Linux, that trains with an empty cache.
"""

import os
import re
import statistics
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

import convgen
from benchmarks.processes import in_fresh_process
from convgen.graph.training import TRAINING_STEP
from convgen.util.progress import bar, without_notes

HERE = Path(__file__).parent
MODELS = [HERE.parent / "models/signal1d.net", HERE.parent / "models/tcn.net", HERE / "streams/strided.net"]
RUN = 5000  # readings of one class


def write_log(path, count, channels):
    random = np.random.default_rng(0)
    with path.open("w") as file:
        print("time", *(f"s{number}" for number in range(channels)), "label", sep=",", file=file)
        for first in range(0, count, RUN):
            label = first // RUN % 4
            columns = np.arange(first, first + RUN), random.integers(-999, 999, (RUN, channels)), np.full(RUN, label)
            np.savetxt(file, np.column_stack(columns), "%d", ",")


def epoch_seconds(trainer):
    began = perf_counter()
    with bar("", None, disable=True) as shown:
        trainer.run_epoch(shown)
    return perf_counter() - began


def speeds(model, log, rounds):
    """The bare step's and an epoch's windows a second."""
    bare, whole = [], []
    with model.trainer(log, epochs=rounds + 1, progress=False) as trainer:
        state, train = model.state, trainer.splits.train
        engine, batch = state.engine(), state.options.batch
        samples, order = state.variables.hold(engine, *train.take(slice(batch))), np.arange(len(train)) % batch
        step_inputs = state.step_inputs(engine.interface, np.zeros(-(-len(train) // batch)))
        for _ in trainer.epochs():
            began = perf_counter()
            engine.run(TRAINING_STEP, samples, step_inputs, order)
            bare.append(len(train) / (perf_counter() - began))
            whole.append(len(train) / epoch_seconds(trainer))
            trainer.finish_epoch()
    return statistics.median(bare[1:]), statistics.median(whole[1:])


def heap(path, log, stride, cache):
    """In megabytes, for a process of its own."""
    os.environ["CONVGEN_CACHE"], peak = cache, 0
    with without_notes(), ThreadPoolExecutor(1) as pool:
        model = convgen.compile(path, target="cpu", window=f"stride={stride}")
        training = pool.submit(model.fit, log, epochs=1, progress=False)
        while not wait([training], 0.005).done:
            peak = max(peak, int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]))
        training.result()
    return peak * 1024 / 1e6


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, default=MODELS, metavar="MODEL")
    parser.add_argument("-n", type=int, default=400_000)
    parser.add_argument("--stride", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=("speed", "heap"))
    options = parser.parse_args()
    with TemporaryDirectory() as scratch, without_notes():
        for path in options.models:
            model = convgen.compile(path, target="cpu", window=f"stride={options.stride}")
            log, channels = Path(scratch, "log.csv"), model.definition.input_shape[0]
            if options.only != "heap":
                write_log(log, options.n, channels)
                bare, whole = speeds(model, log, options.rounds)
                print(f"{path.stem}: {whole:,.0f} windows a second, {whole / bare:.0%} of the bare step's", flush=True)
            for count in (options.n, 10 * options.n) if options.only != "speed" else ():
                write_log(log, count, channels)
                size = in_fresh_process(heap, path, log, options.stride, f"{scratch}/cache{count}")
                print(f"{path.stem}: {size:.0f} MB for {count:,} readings", flush=True)


if __name__ == "__main__":
    main()
