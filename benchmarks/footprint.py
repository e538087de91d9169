"""The memory that exported C takes on a Cortex-M4: python -m benchmarks.footprint

It needs arm-none-eabi-gcc and its binutils on the PATH.
"""

import re
import subprocess
from argparse import ArgumentParser
from tempfile import TemporaryDirectory

import convgen
from benchmarks import MODELS
from convgen.util.console import plain_failures

TOOLS = "arm-none-eabi-"
ARCH = "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard"
EXPORTS = {
    "signal1d": {},
    "lenet": {},
    "lenet with `--train --batch 4`": {"train": True, "batch": 4},
    "resnet20": {},
}


def row(title, options, folder):
    name = title.split()[0]
    exported = convgen.compile(MODELS / f"{name}.net", target="cpu").export(folder, cpu="generic", **options)

    def output(*command):
        return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout

    output("make", f"CC={TOOLS}gcc", f"ARCH={ARCH}", "CFLAGS=-fstack-usage", f"{name}.o")
    code = int(output(f"{TOOLS}size", f"{name}.o").splitlines()[1].split()[0])
    frame = max(map(int, re.findall(r"\t(\d+)\t", (exported.folder / f"{name}.su").read_text())))
    needed = [symbol for symbol in output(f"{TOOLS}nm", "-uj", f"{name}.o").split() if not symbol.startswith(name)]
    sizes = " | ".join(f"{size / 1e3:,.0f}" for size in (code, exported.weight_bytes, exported.arena_bytes))
    return f"| {title} | {sizes} | {frame / 1e3:.1f} | {' '.join(needed)} |"


def main():
    ArgumentParser(description=__doc__).parse_args()
    print("| Model | Code, kB | Weights | Arena | Largest stack frame | Calls |\n|---|--:|--:|--:|--:|---|")
    for title, options in EXPORTS.items():
        with TemporaryDirectory() as folder:
            print(row(title, options, folder), flush=True)


if __name__ == "__main__":
    with plain_failures():
        main()
