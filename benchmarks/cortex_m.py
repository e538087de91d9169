"""Counts the instructions, RAM and flash of exported models on Cortex-M: python -m benchmarks.cortex_m MODEL ...

It needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm. Instructions are not cycles.
RAM is the arena, with the input and output, and the statics and the stack. Flash is a linked program's code and data.
An int8 model is counted as floats too. A step of training reads its samples from outside the arena.
"""

import subprocess
from argparse import ArgumentParser
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import convgen
from convgen import cli
from convgen.api.int8 import Int8Model
from convgen.exporters.c.processors import processor
from convgen.report.tables import Columns
from convgen.state.model_state import ModelState

HERE = Path(__file__).parent
START_UP = HERE.parent / "tests/portability/cortex_m.c"
GCC = "arm-none-eabi-gcc"
OBJECTS = ("net.o", "net_weights.o")
TYPES = ("int8", "float")
BOARDS = {  # with the address of the largest RAM
    "cortex-m0": ("mps2-an385", 0x21000000),
    "cortex-m4": ("mps2-an386", 0x21000000),
    "cortex-m55": ("mps3-an547", 0x60000000),
}


def output(folder, *command):
    return subprocess.run(list(map(str, command)), cwd=folder, check=True, capture_output=True, text=True).stdout


def emulated(source, cpu, folder):
    """What a program prints that is linked with the objects in `folder`."""
    flags, (board, memory) = processor(cpu).flags.split(), BOARDS[cpu]
    layout, inputs = f"-Wl,-Ttext-segment={memory:#x},--section-start=.vectors=0", (source, START_UP, *OBJECTS, "-lm")
    output(folder, GCC, *flags, "-O2", "-I.", "--specs=rdimon.specs", layout, *inputs, "-o", "program")
    quiet = "-display", "none", "-monitor", "none", "-serial", "none", "-nic", "none"
    counting = "-icount", "shift=0", "-semihosting", "-kernel", "program"
    return output(folder, "qemu-system-arm", "-M", board, *quiet, *counting)


def measured(model, cpu, folder, stream=False, batch=None):
    """Instructions, and bytes of RAM and of flash. With a `batch`, they are those of a training step."""
    arena = model.export(folder, cpu=cpu, name="net", stream=stream, train=bool(batch), batch=batch).arena_bytes
    flags = processor(cpu).flags.split()
    output(folder, "make", f"CC={GCC}", "CFLAGS=-ffunction-sections", *OBJECTS)
    entry, *others = ["train", "init", "predict"] if batch else ["push"] if stream else ["run", "input"]
    roots = ",".join(["-Wl,--gc-sections", f"--entry=net_{entry}", *(f"--undefined=net_{each}" for each in others)])
    output(folder, GCC, *flags, "-nostartfiles", "--specs=nano.specs", roots, *OBJECTS, "-lm", "-o", "alone")
    code, data, zeros = map(int, output(folder, "arm-none-eabi-size", "alone").splitlines()[1].split()[:3])
    instructions, stack = map(int, emulated(HERE / "cortex_m_counter.c", cpu, folder).split())
    return instructions, arena + data + zeros + stack, code + data


def opened(path, folder):
    if path.suffix == ".net":
        return convgen.compile(path, target="cpu")
    if path.suffix in (".tflite", ".onnx"):
        with redirect_stdout(StringIO()):
            cli.main(["import", str(path), "-o", str(path := folder / "imported"), "--overwrite"])
    return convgen.load(path, target="cpu")


def by_type(model, train):
    """Only floats train."""
    if not (train or isinstance(model, Int8Model)):
        return {"float": model}
    freezing = {"freeze": "true" if train == "head" else "false"}
    provenance = replace(model.provenance, settings={**model.provenance.settings, **freezing})
    floats = convgen.Model(ModelState(provenance.definition(model.definition.path), "cpu", 1), provenance)
    floats.load(model.tensors())
    return {"float": floats} if train else {"int8": model, "float": floats}


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL", help="a run, or a .tflite, .onnx or .net file")
    parser.add_argument("--cpu", nargs="+", choices=BOARDS, default=list(BOARDS))
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--train", choices=("head", "all"), help="counts a training step")
    parser.add_argument("--batch", type=int, default=4, help="of that step")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leaves the exports there")
    options = parser.parse_args()
    headings = "Model", "Type", "Processor", "Instructions", "RAM, bytes", "Flash, bytes"
    columns = Columns(headings, [(path.stem, "float", "cortex-m55", *["0" * 13] * 3) for path in options.models], 3)
    print(*columns.header, sep="\n")
    with TemporaryDirectory() as scratch:
        for path in options.models:
            folder = (options.keep or Path(scratch)).absolute() / path.stem
            models = by_type(opened(path, folder), options.train)
            for kind, cpu in product(filter(options.types.__contains__, models), options.cpu):
                figures = measured(models[kind], cpu, folder / kind / cpu, batch=options.train and options.batch)
                print(columns.line((path.stem, kind, cpu, *(f"{figure:,}" for figure in figures))), flush=True)


if __name__ == "__main__":
    main()
