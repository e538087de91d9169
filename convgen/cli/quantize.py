"""`convgen quantize`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from convgen.errors import Error
from convgen.util import console

if TYPE_CHECKING:
    from convgen.prediction.saved_model import SavedModel
    from convgen.runtime.engine import Array

_LAYERS_SHOWN = 5


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=console.folder, metavar="RUN", help="a run folder, or a weights file")
    parser.add_argument("-o", dest="folder", type=console.folder, metavar="DIR", required=True, help="the int8 model")
    parser.add_argument("--data", help="a data set, or a .npy file of inputs, to calibrate on; default: the run's own")
    parser.add_argument("--epochs", type=int, metavar="N", help="fine-tunes with simulated rounding")
    parser.add_argument("--best", action="store_true", help="uses the weights of the best epoch, not of the latest")
    parser.add_argument("--overwrite", action="store_true", help="replaces an earlier int8 model in DIR")
    console.add_machine_options(parser)


def quantize(options: Namespace) -> None:
    """turn a trained model into one that computes in 8-bit integers"""
    from convgen.api import int8
    from convgen.data.names import counted
    from convgen.graph.named import first
    from convgen.prediction.saved_model import open_model
    from convgen.quantization.errors import layer_errors
    from convgen.report.tables import table
    from convgen.runs.model_copy import model_text_for
    from convgen.runs.run_folder import MODEL, WEIGHTS
    from convgen.training.splits import checked_split
    from convgen.util.files import write_atomically

    folder, target, lets = options.folder, options.target or "auto", console.lets_of(options)
    _check_free(folder, options.overwrite)
    saved = open_model(options.run, best=options.best, target=target, threads=options.threads, lets=lets)
    model, text = saved.model, model_text_for(folder, saved.model.definition)
    result = int8.quantize(model, _samples(saved, options.data), options.epochs)
    result.model.save(folder / WEIGHTS)
    write_atomically(folder / MODEL, text.encode())
    size = (folder / WEIGHTS).stat().st_size
    samples = counted(len(first(result.inputs)), "sample")
    print(f"Wrote {folder}: an int8 model of {size:,} bytes, calibrated on {samples}")
    if result.scored:
        _, split = result.scored
        print(f"On {counted(len(split), 'sample')} of {split.where}:")
        for title, each in (("float", model), ("int8", result.model)):
            print(f"  {title:<6}{each.state.evaluate(*checked_split(each.state, split))}")
    if errors := layer_errors(result.model.state, result.floats, result.inputs)[:_LAYERS_SHOWN]:
        rows = [(name, f"{added:.2%}", f"{total:.2%}") for name, added, total in errors]
        print("", *table(("Layers that lose most", "Error added", "Error of output"), rows, 1), sep="\n")


def _check_free(folder: Path, overwrite: bool) -> None:
    """Float weights are never replaced, as int8 ones cannot give them back."""
    from convgen.runs.run_folder import MODEL, WEIGHTS
    from convgen.training.starting_weights import LoadedWeights

    if folder.exists() and not folder.is_dir():
        raise Error(f"{folder} is a file, and an int8 model needs a folder")
    if any((folder / name).exists() for name in (MODEL, WEIGHTS)):
        if not ((folder / WEIGHTS).is_file() and LoadedWeights.read(folder).rounding):
            raise Error(f"{folder} has a float model. Choose another folder with -o")
        if not overwrite:
            raise Error(f"{folder} already has an int8 model. Choose another folder with -o, or add --overwrite")


def _samples(saved: "SavedModel", data: str | None) -> "str | Array | None":
    """A .npy file has inputs alone."""
    import numpy as np

    from convgen.data.inputs import read_inputs

    if data is None or Path(data).suffix.lower() != ".npy":
        return data
    return np.concatenate([inputs for _, inputs in read_inputs([Path(data)], saved.spec)])
