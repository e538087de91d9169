"""Finds files in folders, skipping hidden and system files. Paths are text, for speed, with slashes on any system."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from convgen.data.names import Part, name_key, natural_sorted, part_of, tidy, words
from convgen.data.roles import role_of, spaced
from convgen.data.suffixes import IMAGE_SUFFIXES, SOUND_SUFFIXES, UNREADABLE_SOUND, UNREADABLE_SUFFIXES
from convgen.errors import Error
from convgen.util.system import with_slashes

_SKIPPED = (".", "~$", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found", "Thumbs.db", "desktop.ini")
_OUTPUT_FOLDERS = {"runs", "build", "checkpoints", "wandb", "mlruns", "lightning logs", "node modules", "venv"}
_OUTPUT_FOLDERS |= {"thumbnails", "previews", "overlays", "preds", "predictions", "visualizations", "visualisations"}
_OWN_FILES = ("/metrics.jsonl", "/build.json")  # of run and build folders
_FILLERS = {"set", "data", "dataset", "split"}


def is_image(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(IMAGE_SUFFIXES)


def is_sample_file(path: str | os.PathLike[str]) -> bool:
    """Whether it is an image or a recording."""
    return os.fspath(path).lower().endswith(IMAGE_SUFFIXES + SOUND_SUFFIXES)


def stem_of(path: str) -> str:
    """A file's name without its folders and extension. It must have an extension."""
    return path[path.rfind("/") + 1 : path.rfind(".")]


def image_finder(paths: Iterable[str]) -> Callable[[str], list[str]]:
    """Gives the images that a name in a table or a list may mean. It may lack its folders and its extension."""
    index = defaultdict(list)
    for path in paths:
        for key in (stem := stem_of(path), f"{path.rsplit('/', 2)[-2]}/{stem}"):
            index[tidy(key)].append(path)

    def find(name: str) -> list[str]:
        pieces = tidy(name.rpartition(".")[0] if is_sample_file(name) else name).replace("\\", "/").split("/")
        return index.get("/".join(pieces[-2:])) or index.get(pieces[-1], [])

    return find


def common_folder(paths: Iterable[str]) -> Path:
    """The deepest folder that all these files lie under."""
    return Path(os.path.commonpath({path.rpartition("/")[0] or "/" for path in paths}))


class Folder:
    """A folder that is listed once, when it is first looked into. Links are followed, but not in circles.

    Its `images` are the files with the `suffixes`, which for a model of sound are recordings.
    """

    def __init__(
        self,
        path: str | Path,
        parent: "Folder | None" = None,
        real: str | None = None,
        suffixes: tuple[str, ...] = IMAGE_SUFFIXES,
    ) -> None:
        self.path, self.parent, self.suffixes = with_slashes(path), parent, suffixes
        self.name = self.path.rpartition("/")[2]
        self.real = real or with_slashes(os.path.realpath(path))
        self.trail: tuple[str, ...] = (*parent.trail, self.name) if parent else ()  # the names below the top folder
        self.ancestors: tuple[Folder, ...] = (self, *parent.ancestors) if parent else (self,)  # itself comes first

    def __str__(self) -> str:
        return self.path

    @cached_property
    def _content(self) -> tuple[list["Folder"], list[str], list[str]]:
        folders, images, others = {}, list[str](), list[str]()
        if os.path.isdir(self.path):  # noqa: PTH112
            with os.scandir(self.path.removesuffix("/") + "/") as entries:  # or Windows would add a backslash
                for entry in entries:
                    if (name := entry.name).startswith(_SKIPPED):
                        continue
                    if entry.is_dir():
                        real = with_slashes(os.path.realpath(entry)) if entry.is_symlink() else f"{self.real}/{name}"
                        if all(real != each.real for each in self.ancestors):
                            folders[name] = Folder(entry.path, self, real, self.suffixes)
                    else:
                        (images if name.lower().endswith(self.suffixes) else others).append(entry.path)
        return [folders[name] for name in natural_sorted(folders)], images, others

    @property
    def folders(self) -> list["Folder"]:
        """Its subfolders, in natural order."""
        return self._content[0]

    @property
    def images(self) -> list[str]:
        """The image files directly in it, in no order."""
        return self._content[1]

    @property
    def others(self) -> list[str]:
        """Its files that are no images, in no order."""
        return self._content[2]

    def files(self, *suffixes: str) -> list[Path]:
        """Its files that are no images and have one of the suffixes, in natural order."""
        return [*map(Path, natural_sorted(path for path in self.others if path.lower().endswith(suffixes)))]

    def walk(self) -> Iterator["Folder"]:
        yield self
        for folder in self.folders:
            yield from folder.walk()

    @cached_property
    def has_images(self) -> bool:
        return any(folder.images for folder in self.walk())

    @property
    def part(self) -> Part | None:
        """The first part that a folder on its trail is named for."""
        return next(filter(None, map(part_of, self.trail)), None)

    @cached_property
    def inner_parts(self) -> set[Part | None]:
        """The parts that its subfolders are named for."""
        return {part_of(folder.name) for folder in self.folders}

    @property
    def part_name(self) -> str:
        """The first name on its path that is a part's. `test_tube` is one only beside another part."""
        for each in reversed(self.ancestors):
            if each.parent and (part := part_of(name := spaced(each.name))):
                unusual = [word for word in words(name) if not (part_of(word) or role_of(word) or word.isdecimal())]
                if _FILLERS.issuperset(unusual) or each.parent.inner_parts - {part, None}:
                    return name
        return ""

    @property
    def is_output(self) -> bool:
        """Whether a program wrote it beside the samples, as it does results and thumbnails."""
        if self.name == "_background_noise_":  # in Speech Commands: a few long recordings, beside the words
            return True
        return name_key(self.name) in _OUTPUT_FOLDERS or any(path.endswith(_OWN_FILES) for path in self.others)

    @property
    def may_be_class(self) -> bool:
        """Whether only its name marks it as output, and a class may have that name, as `runs` beside `walks`."""
        has_results = any(path.endswith(_OWN_FILES) for each in self.walk() for path in each.others)
        return name_key(self.name) in ("runs", "build", "checkpoints") and bool(self.images) and not has_results

    def image_folders(self) -> list["Folder"]:
        """The folders from here down that directly hold images which may be samples."""
        inner = (each for each in self.folders if not each.is_output and each.name.lower() != "thumbs")
        return [self] * bool(self.images) + [folder for each in inner for folder in each.image_folders()]

    def all_images(self) -> list[str]:
        return sorted(path for folder in self.walk() for path in folder.images)

    def unreadable_error(self) -> Error | None:
        """Names a file under it that is a sample in a format which convgen does not decode, if there is one."""
        suffixes, kind, formats = UNREADABLE_SUFFIXES, "images", "PNG or TIFF"
        if self.suffixes == SOUND_SUFFIXES:
            suffixes, kind, formats = UNREADABLE_SOUND, "recordings", "WAV or FLAC"
        paths = [path for each in self.walk() for path in each.others if path.lower().endswith(suffixes)]
        advice = f"Convert them to {formats}, or move their folder away"
        return Error(f"convgen cannot read {kind} like {min(paths)}. {advice}") if paths else None


def files_under(folder: str | Path) -> Iterator[str]:
    """The files at any depth, in no order."""
    return (path for each in Folder(folder).walk() for path in each.images + each.others)
