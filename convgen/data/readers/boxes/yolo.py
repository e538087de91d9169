"""YOLO: a text file for each image, with a line for each box in fractions of the image; and its `data.yaml`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from convgen.data.listing import Folder, is_image
from convgen.data.names import Part, counted, part_of, tidy
from convgen.data.readers.boxes.annotations import Collector, Line
from convgen.data.readers.errors import import_extra
from convgen.data.readers.tabular.formats import opened
from convgen.data.roles import role_of
from convgen.errors import Error
from convgen.util.system import with_slashes

YAML_SUFFIXES = (".yaml", ".yml")
_NAME_LISTS = ("classes.txt", "_darknet.labels", "labels.txt", "_classes.txt")
_PARTS: dict[str, Part] = {"train": "train", "val": "validation", "validation": "validation", "test": "test"}
_REACH = 1  # past the image, in its own sides. Numbers beyond that are pixels, not fractions


@dataclass(frozen=True)
class Config:
    """What a `data.yaml`, a list of names or the model file states."""

    file: str | None = None
    names: dict[int, str] = field(default_factory=dict)
    places: dict[Part, list[str]] = field(default_factory=dict)  # folders of images, or lists of them
    root: str = ""
    keypoint_numbers: int = 0  # on each line, behind the box

    def images(self, part: Part) -> tuple[list[str], list[str]]:
        """The part's images, and the lists that name them."""
        images, lists = [], []
        for written in self.places[part]:
            if not (place := self.place(written)):
                raise Error(f"{self.file} gives {written} as its {part} part, which is not there")
            if place.is_dir():
                images += [path for folder in Folder(place).image_folders() for path in folder.images]
            elif is_image(place):
                images.append(with_slashes(place))
            else:
                images += self._listed(place)
                lists.append(with_slashes(place))
        return sorted({*images}), lists

    def place(self, written: str) -> Path | None:
        """Roboflow's `../train` lies beside the file, and `path` is often another machine's."""
        folder = Path(self.file or "").parent
        near = [folder / written.removeprefix("../")] * written.startswith("../")
        options = (*near, folder / self.root / written, *_endings(folder, written))
        return next((Path(os.path.abspath(each)) for each in options if os.path.exists(each)), None)  # noqa: PTH100, PTH110

    def _listed(self, file: Path) -> Iterator[str]:
        for line, text in _lines(str(file)):
            name = text.replace("\\", "/")
            options = (file.parent / name, *_endings(Path(self.file or "").parent, name))
            if not is_image(name) or not (path := next(filter(os.path.isfile, options), None)):
                raise line.error(f"names {name[:200]!r}, which is no image that is there")
            yield with_slashes(os.path.normpath(path))


def _endings(folder: Path, written: str) -> list[Path]:
    """A path's last parts under a folder, the most first."""
    parts = [each for each in PurePosixPath(written).parts if each not in ("/", "..")]
    return [folder.joinpath(*parts[start:]) for start in range(len(parts))]


def _lines(file: str) -> Iterator[tuple[Line, str]]:
    with opened(Path(file)) as content:
        yield from ((Line(file, at), text) for at, line in enumerate(content, 1) if (text := line.strip("\x1a \t\n")))


def read_yaml(file: str) -> Config | None:
    """None for a file that describes no data."""
    yaml = import_extra("yaml", "boxes", file)
    with opened(Path(file)) as text:
        try:
            content: Any = yaml.load(text, yaml.BaseLoader)  # which keeps the classes `no` and `01` as text
        except yaml.YAMLError as error:
            line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
            raise Line(file, line).error(f"is not valid YAML: {getattr(error, 'problem', error)}") from None
    if not isinstance(content, dict) or not {"names", "train"} & content.keys():
        return None
    try:
        given = content.get("names") or [*map(str, range(min(int(content.get("nc") or 0), 10**5)))]
        given = dict(enumerate(given)) if isinstance(given, list) else given
        names = {int(number): tidy(name) or str(number) for number, name in given.items()}
        points, numbers = map(int, content.get("kpt_shape") or (0, 0))
        places = {
            part: [each.replace("\\", "/") for each in ([value] if isinstance(value, str) else value)]
            for key, part in _PARTS.items()
            if (value := content.get(key)) and value not in ("null", "~", "None")
        }
    except (AttributeError, TypeError, ValueError):
        advice = "`names` lists the classes, as in `names: [cat, dog]`, and `train`, `val` and `test` are paths"
        raise Error(f"cannot read {file}: {advice}") from None
    return Config(file, dict(sorted(names.items())), places, str(content.get("path", "")), points * numbers)


def config_in(folder: Folder) -> Config | None:
    """The folder's `data.yaml`, or its only other YAML file of that kind."""
    files = [with_slashes(each) for each in folder.files(*YAML_SUFFIXES)]
    usual = [each for each in files if Path(each).stem.lower() == "data"]
    configs = [*filter(None, map(read_yaml, usual or files))]
    if configs[1:]:
        raise Error(f"both {configs[0].file} and {configs[1].file} describe the data. Give the path of one of them")
    return next(iter(configs), None)


def is_name_list(path: str) -> bool:
    return (name := path.rpartition("/")[2].lower()) in _NAME_LISTS or name.endswith(".names")


def names_near(labels: Folder, top: Folder) -> Config:
    """The names in the nearest folder from the labels upwards. They may lie just above a part that is given alone."""
    outer = [Folder(each) for each in Path(top.path).parents[:2]] if part_of(top.name) or role_of(top.name) else []
    for folder in (*labels.ancestors, *outer):
        if (config := config_in(folder)) and config.names:
            return config
        if file := min(filter(is_name_list, folder.others), default=None):
            return Config(file, {line.number - 1: tidy(text) for line, text in _lines(file)})
    return Config()


def label_file(image: str) -> str | None:
    """As in Ultralytics: under `labels` in place of the last `images`, or else beside the image."""
    before, found, after = image.rpartition("/images/")
    paths = [f"{before}/labels/{after}"] * bool(found) + [image]
    files = (path.rpartition(".")[0] + suffix for path in paths for suffix in (".txt", ".TXT"))
    return next(filter(os.path.isfile, files), None)


def parse(config: Config, file: str, found: Collector) -> None:
    image = found.add_image()
    if not found.classes:
        for name in config.names.values():
            found.label(name)
    for line, text in _lines(file):
        first, *rest = text.split()
        if (number := line.numeral(first, "a class")) < 0 or number % 1:
            raise line.error(f"has the class {first}, which must be a whole number from 0 up")
        if config.names and number not in config.names:
            raise line.error(f"has the class {first}, which {config.file or 'the model'} does not name")
        label = found.label(config.names.get(int(number), str(int(number))))
        found.add_box(image, label, _edges([line.numeral(each, "a coordinate") for each in rest], config, line), line)


def _edges(numbers: Sequence[float], config: Config, line: Line) -> tuple[float, ...]:
    """Of a box, or of a polygon's outline."""
    is_pose = len(numbers) % 3 == 1 and 2 in (marks := {*numbers[6::3]}) and marks <= {0, 1, 2}  # 2 is a visible point
    if len(numbers) in (4, 4 + config.keypoint_numbers) or is_pose:
        x, y, width, height = numbers[:4]
        edges = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    elif len(numbers) >= 6 and not len(numbers) % 2 and not config.keypoint_numbers:
        edges = min(numbers[::2]), min(numbers[1::2]), max(numbers[::2]), max(numbers[1::2])
    else:
        expected = "a class, the centre's x and y, the width and the height; or a class and a polygon's corners"
        raise line.error(f"has {counted(len(numbers) + 1, 'number')}, but must have {expected}")
    if min(edges) < -_REACH or max(edges) > 1 + _REACH:
        raise line.error("has numbers far outside 0 to 1. YOLO's are fractions of the image's width and height")
    return edges
