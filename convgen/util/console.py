"""What `convgen` and the generated trainer share: their options, their look and how they end. Cheap to import."""

import gc
import os
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path

from convgen.errors import Error
from convgen.util.system import OUTPUT_ENCODING, is_broken_pipe

SETTINGS = {
    "data": 'a data set\'s name or path, or "images=PATTERN targets=PATTERN"',
    "validation": "the data to validate on, in place of the test part of --data",
    "label": "a table's target columns, by name or number, with commas between",
    "drop": "a table's columns to leave out",
    "features": "a table's input columns, in channel, row, column order",
    "group": "a column, or a regular expression for paths, whose groups each stay on one side of a split",
    "window": 'cuts a log into samples, as in "stride=64 time=timestamp"',
    "class_names": "the classes in the order of the outputs, with commas between",
    "class_order": "natural (2 before 10) or text (10 before 2), for weights that know classes by number",
    "channel_axis": "first or last, for arrays whose shape fits both",
    "target_range": 'the values in target arrays for black and white, as in "0 255"',
    "resize": "auto, crop, pad or stretch, for images of another size",
    "table": 'as in "header=true decimal=comma"',
    "image": 'as in "white=255"',
    "mask": 'as in "threshold=127"',
    "box_orientation": "shown or stored, for boxes on photos with an EXIF turn",
    "batch": "samples in a step",
    "epochs": "passes over the data",
    "seed": "decides initial weights, shuffling and dropout",
    "clip": "a bound on the gradient's norm",
    "accumulate": "steps whose gradients make one update",
    "ema": 'the decay of a moving average of the weights, as in "0.999"',
    "tta": 'test-time augmentation: "flip", "flip both" or "none"',
    "validate_every": "epochs from one validation to the next",
    "monitor": "the metric that picks the best epoch, such as val_loss",
    "patience": "stops after so many epochs with no better result",
    "weights": "a weights file or run folder to start from",
    "freeze": 'as in "until=conv2"; true for all but the last layer, or false',
    "augment": 'as in "flip; shift 4"',
    "normalize": 'auto, none, imagenet or "mean=[...] std=[...]"',
    "init": "the default initialiser",
    "loss": 'as in "cross_entropy smoothing=0.1"',
    "optimizer": 'as in "sgd lr=0.01 momentum=0.9"',
    "schedule": 'as in "cosine warmup=1"',
    "precision": "auto, float32, float64 or bfloat16",
}
PLACES = ("data", "validation", "weights")  # the settings that may be paths
_SIGPIPE = 13  # which Windows lacks


def add_machine_options(parser: ArgumentParser) -> None:
    parser.add_argument("--target", choices=("auto", "cpu", "cuda"), help="default: auto, a usable GPU or else the CPU")
    parser.add_argument(
        "--threads", type=int, metavar="N", help="default: the physical cores that this process may use"
    )
    parser.add_argument(
        "--set", action="append", default=[], type=_assignment, metavar="NAME=VALUE", help="overrides a `let`"
    )


def add_model_options(parser: ArgumentParser) -> None:
    add_machine_options(parser)
    group = parser.add_argument_group("training settings", "Each overrides its line in the model's train section.")
    for name, meaning in SETTINGS.items():
        group.add_argument(flag(name), help=meaning)


def add_run_options(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=folder, metavar="RUN", help="the run folder; default: a new one under runs/")
    earlier = parser.add_mutually_exclusive_group()
    earlier.add_argument("--overwrite", action="store_true", help="replaces an earlier run in --out")
    earlier.add_argument(
        "--resume", action="store_true", help="continues the run in --out, or the model's latest, with its own options"
    )
    parser.add_argument("--stop-after", type=int, metavar="EPOCH", help="pauses the run there, for --resume")


def lets_of(options: Namespace) -> dict[str, str]:
    return dict(assignment.split("=", 1) for assignment in options.set)


def overrides_of(options: Namespace) -> dict[str, str]:
    return {name: getattr(options, name) for name in SETTINGS if getattr(options, name) is not None}


def model_arguments(options: Namespace) -> list[str]:
    """The command line that gives a trainer the same model options."""
    given = [(name, getattr(options, name)) for name in ("target", "threads", *SETTINGS)]
    given += [("set", assignment) for assignment in options.set]
    return [f"{flag(name)}={value}" for name, value in given if value is not None]


def run_arguments(options: Namespace) -> list[str]:
    given = {"out": options.out, "stop-after": options.stop_after}
    flags = [f"--{name}" for name in ("overwrite", "resume") if getattr(options, name)]
    return [f"--{name}={value}" for name, value in given.items() if value is not None] + flags


def start_quickly() -> None:
    """For a process of convgen's own, before it imports NumPy."""
    gc.set_threshold(500_000)  # imports and graphs make many objects, and little garbage
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # or NumPy's idle threads spin on our cores for 0.1 s


@contextmanager
def plain_failures() -> Iterator[None]:
    """A user's mistake, Ctrl-C or a closed pipe ends the process with no traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(encoding=OUTPUT_ENCODING, errors="backslashreplace")  # names may not fit the encoding
    try:
        yield
        sys.stdout.flush()
    except (Error, OSError, MemoryError) as error:
        if isinstance(error, OSError) and is_broken_pipe(error):  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain
            sys.exit(128 + _SIGPIPE)
        print(str(error) or "out of memory", file=sys.stderr)
        sys.exit(2)
    except (KeyboardInterrupt, SystemExit) as stop:
        status = stop.code if isinstance(stop, SystemExit) else 128 + signal.SIGINT
        if isinstance(status, int) and status > 128:
            # A signal may cut a constructor short, such as a progress bar's, and its finaliser then fails.
            sys.unraisablehook = lambda _: None
        sys.exit(status)


def folder(text: str) -> Path:
    """An unset shell variable must not come to mean the working directory."""
    if not text:
        raise ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (no shell expands --out=~/run, and Path fails on ~$run)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _assignment(text: str) -> str:
    name, _, value = map(str.strip, text.partition("="))
    if not name or not value:
        raise ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return f"{name}={value}"
