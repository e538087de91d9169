"""The networks, and the options that the benchmarks share."""

import argparse
from pathlib import Path

from loky import cpu_count

from benchmarks import MODELS

NETWORKS = ("lenet", "mnist_cnn", "signal1d", "vgg8", "resnet20", "mobilenet", "unet", "resnet18")
AWKWARD = {path.stem: path for path in sorted(Path(__file__).with_name("awkward").glob("*.net"))}


def model_path(name):
    return Path(name) if name.endswith(".net") else AWKWARD.get(name, MODELS / f"{name}.net")


def new_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=cpu_count(only_physical_cores=True))
    return parser


def models_parser(description, rounds=None):
    """`chosen_paths` reads the models from its result."""
    parser = new_parser(description)
    parser.add_argument(
        "models",
        nargs="*",
        default=NETWORKS,
        metavar="MODEL",
        help="a name in models/ or benchmarks/awkward/, `awkward` for all of those, or a .net path",
    )
    parser.add_argument("--batch", type=int, help="default: the model's")
    if rounds:
        parser.add_argument("--rounds", type=int, default=rounds, help="turns for each contender")
    return parser


def chosen_paths(options):
    return [model_path(name) for given in options.models for name in (AWKWARD if given == "awkward" else [given])]
