"""The networks, and the options that the benchmarks share."""

import argparse
from pathlib import Path

from loky import cpu_count

from benchmarks import MODELS

NETWORKS = ("lenet", "mnist_cnn", "signal1d", "vgg8", "resnet20", "mobilenet", "unet", "resnet18")
_SET_NAMES = ("awkward", "families", "lenets", "volumes")
SETS = {name: sorted(Path(__file__).with_name(name).glob("*.net")) for name in _SET_NAMES}
_IN_SETS = {path.stem: path for paths in SETS.values() for path in paths}


def model_path(name):
    return Path(name) if name.endswith(".net") else _IN_SETS.get(name, MODELS / f"{name}.net")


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
        help=f"a name in models/, a set in benchmarks/ ({', '.join(SETS)}) or a name in one, or a .net path",
    )
    parser.add_argument("--batch", type=int, help="default: the model's")
    if rounds:
        parser.add_argument("--rounds", type=int, default=rounds, help="turns for each contender")
    return parser


def add_precision(parser):
    parser.add_argument(
        "--precision",
        choices=("auto", "bfloat16"),
        default="auto",
        help="convgen's; with bfloat16, races allow it to the peers",
    )
    return parser


def chosen_paths(options):
    return [path for given in options.models for path in SETS.get(given, [model_path(given)])]
