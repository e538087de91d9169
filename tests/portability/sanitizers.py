"""Runs random models under the sanitisers: python -m tests.portability.sanitizers COUNT [--first SEED]

They are gcc's, for addresses and undefined behaviour. A model's tensors share one allocation, so an access that
strays from one into another goes unseen.
"""

import argparse
import ctypes
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import convgen
from convgen.runtime import cpu_engine
from tests.portability.builds import HERE, run
from tests.random_models import random_model

_FLAGS = "-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
_ALIGNMENT = 128


def run_sanitized(*arguments):
    """Gives the exit status. The address sanitiser must be in a process from its start, so this starts another."""
    settings = {
        "CC": "gcc",
        "CFLAGS": f"{_FLAGS} {os.environ.get('CFLAGS', '')}",
        "LD_PRELOAD": run("gcc", "-print-file-name=libasan.so").decode().strip(),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python leaks at exit
    }
    command = [sys.executable, "-m", __spec__.name, "--inside", *map(str, arguments)]
    return subprocess.run(command, cwd=HERE.parent.parent, env=os.environ | settings).returncode


def _exact_zeros(size, dtype):
    """The engine's own have a page to spare, which would hide an overrun."""
    address, length = ctypes.c_void_p(), size * np.dtype(dtype).itemsize
    assert ctypes.CDLL(None).posix_memalign(ctypes.byref(address), _ALIGNMENT, ctypes.c_size_t(length)) == 0
    array = np.frombuffer((ctypes.c_char * length).from_address(address.value), dtype)
    array[:] = 0
    return array


def _exercise(path, class_labels, **options):
    """Every program, on a full batch and on short ones."""
    model = convgen.compile(path, target="cpu", **options)
    definition, random = model.definition, np.random.default_rng(0)
    loss = definition.loss_for(class_labels)
    for count in (definition.settings.batch, definition.settings.batch - 1, 1):
        x = random.standard_normal((count, *definition.input_shape), np.float32)
        shape = (count, *loss.target_shape)
        y = random.integers(definition.output_shape[0], size=shape) if loss.takes_classes else random.random(shape)
        model.step(x, y)
        model.evaluate((x, y))
        model.predict(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--model", type=Path, help="a classifier to run as well")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        with TemporaryDirectory() as cache:
            os.environ["CONVGEN_CACHE"] = cache
            sys.exit(run_sanitized(*sys.argv[1:]))

    assert cpu_engine.page_aligned_zeros
    cpu_engine.page_aligned_zeros = _exact_zeros
    if options.model:
        _exercise(options.model, class_labels=True, threads=2)
    with TemporaryDirectory() as folder:
        path = Path(folder, "random.net")
        for seed in range(options.first, options.first + options.count):
            print(f"seed {seed}", flush=True)
            text, class_labels = random_model(seed)
            path.write_text(text, encoding="utf-8")
            _exercise(path, class_labels, batch=2 + seed % 7, threads=1 + seed % 3)
    print("The sanitisers found nothing.")


if __name__ == "__main__":
    main()
