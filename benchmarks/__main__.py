"""Times everything that users call on the CPU, one table after another: python -m benchmarks [NAME ...]

Each name is also a command of its own, with options: python -m benchmarks.NAME --help
"""

import subprocess
import sys
from argparse import ArgumentParser

TABLES = (
    *("race", "race awkward", "race families", "race lenets --no-compile", "race volumes unet3d"),
    *("inference", "layers", "between", "memory"),
    *("race --precision bfloat16", "race awkward families --precision bfloat16", "inference --precision bfloat16"),
    *("int8", "int8 awkward families"),
    *(
        "cold_compile",
        "scaling",
        "sharing",
        "ranks",
        "standalone",
        "loading",
        "logs",
        "growth",
        "commands",
        "torch_compile",
    ),
)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(TABLES)}")
    failed = []
    for table in parser.parse_args().names or TABLES:
        print(f"\n== {table}", flush=True)
        name, *arguments = table.split()
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=False).returncode:
            failed.append(table)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
