"""Counts the instructions of a stream's step on Cortex-M, beside its multiply-adds: python -m benchmarks.streaming

A step takes one hop of readings, pushed one at a time. It needs what benchmarks.cortex_m needs.
"""

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.cortex_m import BOARDS, HERE, measured, opened
from convgen.graph.primitives import Conv
from convgen.graph.tensor import ancestry
from convgen.report.tables import Columns
from convgen.streaming.steps import streamed

MODELS = [HERE.parent / "models/tcn.net", *sorted(HERE.glob("streams/*.net"))]


def multiply_adds(model):
    step, _ = streamed(model.definition.output.tensor)
    return sum(each.shape.pixels * each.op.weights.shape.size for each in ancestry([step]) if isinstance(each.op, Conv))


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", type=Path, default=MODELS, metavar="MODEL", help="a float run or .net file"
    )
    parser.add_argument("--cpu", choices=BOARDS, default="cortex-m4")
    parser.add_argument("--float", action="store_true", help="in place of int8")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leaves the exports there")
    options = parser.parse_args()
    headings = "Model", "Hop", "Multiply-adds", "Instructions", "For each", "RAM, bytes", "Flash, bytes"
    columns = Columns(headings, [(path.stem, *["0" * 7] * 6) for path in options.models], 1)
    print(*columns.header, sep="\n")
    with TemporaryDirectory() as scratch:
        for path in options.models:
            folder = (options.keep or Path(scratch)).absolute() / path.stem
            model = opened(path, folder)
            work, hop = multiply_adds(model), streamed(model.definition.output.tensor)[1].hop
            if not options.float:
                model = model.quantize(np.random.default_rng(0).normal(size=(8, *model.definition.input_shape)))
            instructions, ram, flash = measured(model, options.cpu, folder, stream=True)
            figures = f"{hop}", f"{work:,}", f"{instructions:,}", f"{instructions / work:.2f}", f"{ram:,}", f"{flash:,}"
            print(columns.line((path.stem, *figures)), flush=True)


if __name__ == "__main__":
    main()
