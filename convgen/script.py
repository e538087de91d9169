"""The command line of the generated train.py. Cheap to import, so that --help answers at once."""

import sys
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from convgen.training import console
from convgen.training.manifest import Manifest

if TYPE_CHECKING:
    from convgen.training.trainer import Trainer


def main(model_file: Path, loop: Callable[["Trainer"], object]) -> None:
    """Compiles the model, reads the data, and hands `loop` a trainer."""
    console.start_quickly()
    parser = ArgumentParser(description=f"Trains {model_file.name.replace('%', '%%')}.", allow_abbrev=False)
    console.add_run_options(parser)
    console.add_model_options(parser)
    with console.plain_failures():
        compiled_with = Manifest.read(model_file.parent).options
        options = parser.parse_args([*compiled_with, *sys.argv[1:]])
        if compiled_with:
            print("Compiled with", *compiled_with)
        from convgen.model import compile
        from convgen.training.run_folder import free_run_path

        model = compile(
            model_file,
            target=options.target or "auto",
            threads=options.threads,
            set=console.lets_of(options),
            **console.overrides_of(options),
        )
        out = options.out or free_run_path(model.definition.name)
        try:
            with model.trainer(out=out, overwrite=options.overwrite) as trainer:
                print(trainer.description, flush=True)
                loop(trainer)
            print(f"The run is in {out}")
        finally:
            if not options.out:
                with suppress(OSError):
                    out.rmdir()  # only if nothing was saved
