"""The commands that take a model file."""

import runpy
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from convgen.errors import Error
from convgen.util import console
from convgen.util.progress import without_notes
from convgen.util.system import shell_quote

if TYPE_CHECKING:
    from convgen.api import Model
    from convgen.state.model_state import ModelState


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.net")
    console.add_model_options(parser)


def add_build_folder(parser: ArgumentParser) -> None:
    parser.add_argument("-o", dest="folder", type=console.folder, metavar="DIR", help="default: build/MODEL")


def _state_of(options: Namespace) -> "ModelState":
    from convgen.data.sources import is_on_disk
    from convgen.language import read_model
    from convgen.state.model_state import ModelState

    definition = read_model(options.model, lets=console.lets_of(options), overrides=console.overrides_of(options))
    state = ModelState(definition, options.target or "auto", options.threads)
    if not definition.auto_lets or not (is_on_disk(state.settings.data) or isinstance(state.settings.weights, Path)):
        return state
    return _model_with_classes(state, options).state


def _model_with_classes(state: "ModelState", options: Namespace) -> "Model":
    """Follows the data or weights that are at hand. It downloads nothing, and leaves their faults to training."""
    from convgen.api import Model
    from convgen.data.sources import is_on_disk
    from convgen.runs.weights import Provenance

    model = Model(state, Provenance.of(state.definition, console.lets_of(options), console.overrides_of(options)))
    with suppress(Error), without_notes():
        if isinstance(state.settings.weights, Path):
            model.take_starting_weights()
        if is_on_disk(state.settings.data):
            model.follow_data()
    return model


def compile_(options: Namespace) -> None:
    """write the trainer and the C and CUDA source, and build them"""
    from convgen import pipeline
    from convgen.data.sources import absolute_source
    from convgen.runs.build_folder import TRAINER, write_build_folder

    for name in console.PLACES:
        if (place := getattr(options, name)) is not None:
            setattr(options, name, absolute_source(place))
    state = _state_of(options)
    with pipeline.building_what_is_printed(state.likely_target):
        folder, names = write_build_folder(options.folder, state, console.model_arguments(options))
        print(f"Wrote {folder}: {', '.join(names)}", flush=True)
        state.engine().build_ahead()
    print(f"Built for {state.engine().description}, in {state.precision}")
    print(f"To train: python {shell_quote(str(folder / TRAINER))}")


def train(options: Namespace) -> None:
    """compile, then run the trainer"""
    from convgen import pipeline
    from convgen.runs.build_folder import write_build_folder

    state = _state_of(options)
    with pipeline.building_what_is_printed(state.likely_target):
        folder, _ = write_build_folder(options.folder, state, [])
        _run_trainer(folder, state, options)


def _run_trainer(folder: Path, state: "ModelState", options: Namespace) -> None:
    from convgen.runs.build_folder import TRAINER
    from convgen.runs.manifest import LAUNCH, Launch, source_of
    from convgen.runs.model_copy import model_text_for

    launch = Launch(folder, source_of(options.model), options.model, model_text_for(folder, state.definition))
    # In this process, as another would import everything again; but set up as Python sets up a script.
    sys.argv = [str(folder / TRAINER), *console.model_arguments(options), *console.run_arguments(options)]
    sys.path.append(str(folder.absolute()))
    token = LAUNCH.set(launch)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        LAUNCH.reset(token)


def add_summary(parser: ArgumentParser) -> None:
    parser.add_argument("--cpu", help="also gives the flash and RAM of an export for this processor, such as cortex-m4")


def summary(options: Namespace) -> None:
    """show each layer's shape, parameters and cost, and likely mistakes"""
    from convgen import pipeline
    from convgen.report.summary import summary_lines

    state = _state_of(options)
    request = state.build_request()
    for line in summary_lines(state.definition, lambda: pipeline.memory(request, state.likely_target)):
        print(line)
    if options.cpu:
        from convgen.api.footprint import footprint_lines

        print("", *footprint_lines(state, options.cpu), sep="\n")


def data(options: Namespace) -> None:
    """show how a model's data would be read, and train nothing"""
    from convgen.api import read
    from convgen.evaluation.data_summary import data_summary

    model = read(options.model, console.lets_of(options), console.overrides_of(options), "cpu", 1)
    model.take_starting_weights()
    print(data_summary(model))


def check(options: Namespace) -> None:
    """check the generated gradients and kernels against finite differences and the CPU's float64"""
    from convgen.check import check

    state = _state_of(options)
    report = check(state.definition, target=state.target, threads=state.options.threads)
    print(report)
    if not report.passed:
        sys.exit(1)


def profile(options: Namespace) -> None:
    """time each kernel of a training step on the CPU, against the machine's peaks"""
    from convgen.profiling import profile

    if options.target == "cuda":
        raise Error("profile times the CPU target; for a GPU, use a CUDA profiler on the trainer")
    options.target = "cpu"
    state = _state_of(options)
    print(profile(state.definition, state.options))
