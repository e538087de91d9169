"""Writes a model's build folder: the trainer, a copy of the model, and the generated sources."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from convgen import pipeline
from convgen.backends.common.templates import render
from convgen.errors import Error, reported_as
from convgen.language import Definition
from convgen.runs.manifest import FILE_NAME, Manifest, source_of
from convgen.runs.model_copy import model_text_for
from convgen.runs.ownership import owner_of, paths_to
from convgen.state.model_state import ModelState
from convgen.state.time_slicer import SLICE_SECONDS
from convgen.util.checksums import checksum, has_checksum, replace_generated
from convgen.util.files import locked, numbered, write_atomically
from convgen.util.progress import note

TRAINER = "train.py"
BUILDS = Path("build")


def write_build_folder(given: Path | None, state: ModelState, trainer_options: list[str]) -> tuple[Path, list[str]]:
    """Gives the folder and its files' names. By default, model files of the same name get a folder each."""
    source = source_of(state.definition.path)
    folders = _default_folders(state.definition, source)
    while True:
        folder = given or next(folders)
        with reported_as(f"cannot write in {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            with locked(folder, wait=True):
                if given or _is_free(folder, state.definition, source):
                    return folder, _write(folder, state, trainer_options, source)


def _default_folders(definition: Definition, source: Path | None) -> Iterator[Path]:
    """Candidates in order: the model's existing folder, then numbered ones."""
    for folder in sorted(BUILDS.glob("*")):
        with suppress(Error, OSError):  # another tool's folder
            is_default = re.fullmatch(rf"{re.escape(definition.name)}(-\d+)?", folder.name)
            if is_default and source and owner_of(folder, Manifest.read(folder).model_paths) == source.resolve():
                yield folder
    yield from numbered(BUILDS, definition.name)


def _is_free(folder: Path, definition: Definition, source: Path | None) -> bool:
    manifest = Manifest.read(folder)
    if owner := owner_of(folder, manifest.model_paths):
        return owner == (source and source.resolve())
    return manifest.model in ("", f"{definition.name}.net")


def _write(folder: Path, state: ModelState, trainer_options: list[str], source: Path | None) -> list[str]:
    """Gives the files' names. Nothing that the user changed is lost: train.py stays, and others are set aside."""
    definition, request, old = state.definition, state.build_request(), Manifest.read(folder)
    model_file, model_text = f"{definition.name}.net", model_text_for(folder, definition)
    printers: dict[str, Callable[[], str]] = {
        TRAINER: lambda: _trainer_text(model_file),
        model_file: lambda: model_text,
        **pipeline.source_files(request, definition.name),
    }
    _refuse_trainer_of_another_model(folder, model_file, old)
    if (folder / model_file).resolve() == definition.path.resolve():
        del printers[model_file]
    sources = checksum(ascii((request.key, model_text)).encode())
    paths = list(paths_to(source, folder) if source else ())
    new = Manifest(model=model_file, options=trainer_options, sources=sources, model_paths=paths)
    if model_file not in printers and model_file in old.written:  # the user compiled the folder's own copy
        new.written[model_file] = old.written[model_file]
    for name, printer in printers.items():
        path, recorded = folder / name, old.written.get(name)
        found = checksum(path.read_bytes()) if path.exists() else None
        if found and found == recorded and new.sources == old.sources:
            new.written[name] = found
            continue
        content = printer().encode()
        if name == TRAINER and found not in (None, recorded, checksum(content)):
            note(f"{path} has been edited, so it is kept. Delete it for a fresh one")
            continue
        if backup := replace_generated(path, content, partial(has_checksum, recorded)):
            note(f"{path} is made from {definition.path}. Your edited one is now {backup.name}")
        new.written[name] = checksum(content)
    if new != old:
        write_atomically(folder / FILE_NAME, new.encode())
    return list(printers)


def _refuse_trainer_of_another_model(folder: Path, model_file: str, old: Manifest) -> None:
    """An edited trainer is kept, and would go on training the model that it names."""
    path = folder / TRAINER
    if old.model in ("", model_file) or not path.exists() or checksum(path.read_bytes()) == old.written.get(TRAINER):
        return
    if _literal(old.model).encode() in path.read_bytes():
        raise Error(
            f"{path} has been edited, and trains {old.model}. "
            f"Change that name in it to {model_file}, delete it, or choose another folder with -o"
        )


def _literal(text: str) -> str:
    """JSON's escapes for quotes, backslashes and control characters are Python's too."""
    return json.dumps(text, ensure_ascii=False)


def _trainer_text(model_file: str) -> str:
    return render("runs/train.py.jinja", model_file=_literal(model_file), slice_seconds=SLICE_SECONDS)
