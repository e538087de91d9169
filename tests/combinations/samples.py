"""Tiny data of any shape, as arrays and in the files that users would have it in."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import soundfile
import tifffile

from tests.box_files import voc_text, write
from tests.command_line import save_image
from tests.log_files import write_log

CLASSES = ("dim", "loud")
COUNT, RATE, HOP = 60, 8000, 16
SUFFIXES = {"images": ".png", "volumes": ".tif", "sound": ".wav"}


@dataclass(frozen=True)
class Samples:
    """Noise with a burst in it, whose strength or pitch tells the class. Its place is the mask, the box and `place`."""

    shape: tuple
    medium: str  # one of SUFFIXES, or "log" or "arrays"
    target: str  # "classes", "mask" or "boxes"
    is_sound: bool
    has_extra: bool  # a second input, which is flat
    has_place: bool  # a second output, which is a number

    @cached_property
    def labels(self):
        return np.arange(COUNT) // 5 % 2

    @cached_property
    def starts(self):
        """In eighths of the last axis. A burst takes three."""
        return np.arange(COUNT) * 7 % 6

    @cached_property
    def masks(self):
        eighths = np.arange(self.shape[-1]) * 8 // self.shape[-1] - self.starts[:, None]
        inside = ((eighths >= 0) & (eighths < 3)).reshape(COUNT, *[1] * (len(self.shape) - 2), -1)
        return np.broadcast_to(inside, (COUNT, *self.shape[1:])).astype(np.uint8)

    @cached_property
    def signals(self):
        random, size = np.random.default_rng(0), (COUNT, *self.shape)
        labels, masks = self.labels.reshape(-1, *[1] * len(self.shape)), self.masks[:, None]
        if not self.is_sound:
            return (random.integers(0, 60, size) + masks * (70 + 120 * labels)).astype(np.uint8)
        tones = np.sin(np.arange(size[-1]) * (0.4 + 1.6 * labels))
        return np.float32(np.rint(random.normal(0, 300, size) + 9000 * (masks * tones)) / 32768)

    @cached_property
    def extra(self):
        return np.float32(np.random.default_rng(1).integers(-8, 8, (COUNT, 2)) / 4 + 5 * self.labels[:, None])

    def boxes(self, row):
        left, eighth = int(self.starts[row]), self.shape[-1] // 8
        return [(int(self.labels[row]), left * eighth, 0, (left + 3) * eighth, self.shape[-2])]

    def x(self, rows):
        return {"signal": self.signals[rows], "extra": self.extra[rows]} if self.has_extra else self.signals[rows]

    def y(self, rows):
        if self.target == "boxes":
            return [np.float32(self.boxes(row)) for row in rows]
        masks = self.masks[..., HOP - 1 :: HOP] if self.is_sound else self.masks
        found = (masks if self.target == "mask" else self.labels)[rows].astype(np.int64)
        return {"found": found, "place": np.float32(self.starts[rows, None] / 3 - 1)} if self.has_place else found

    def write(self, folder, rows):
        """Gives the path for `--data`, and that for `predict`."""
        folder.mkdir(exist_ok=True)
        if self.medium == "log":
            return [self._log(folder, rows)] * 2
        if self.medium == "arrays":
            x, y = self.x(rows), self.y(rows)
            np.savez(folder / "all.npz", **(x if self.has_extra else {"x": x}), **(y if self.has_place else {"y": y}))
            return [folder / "all.npz"] * 2
        if self.has_extra or self.has_place:
            return [self._table(folder, rows)] * 2
        for row in rows:
            self._file(folder, CLASSES[self.labels[row]] if self.target == "classes" else "images", row)
            if self.target == "mask":
                self._file(folder, "masks", row)
            if self.target == "boxes":
                write(folder / f"images/{row:02}.xml", voc_text(self.boxes(row), *self.shape[:0:-1], CLASSES))
        return folder, folder if self.target == "classes" else folder / "images"

    def _file(self, folder, inner, row):
        (path := folder / inner / f"{row:02}{SUFFIXES[self.medium]}").parent.mkdir(exist_ok=True)
        values = self.masks[row] if inner == "masks" else self.signals[row].squeeze()
        if self.medium == "sound":
            soundfile.write(path, np.int16(values * 32768), RATE)
        elif self.medium == "volumes":
            tifffile.imwrite(path, values, photometric="minisblack")
        else:
            save_image(path, values)
        return f"{inner}/{path.name}"

    def _side_columns(self, row):
        extra = dict(zip(("extra_0", "extra_1"), self.extra[row], strict=True))
        return (extra if self.has_extra else {}) | ({"place": self.starts[row] / 3 - 1} if self.has_place else {})

    def _table(self, folder, rows):
        def cells(row):
            found = self._file(folder, "masks", row) if self.target == "mask" else CLASSES[self.labels[row]]
            return {"signal": self._file(folder, "files", row), "found": found} | self._side_columns(row)

        return write_log(folder / "all.csv", [[*cells(row).values()] for row in rows], [*cells(rows[0])])

    def _log(self, folder, rows):
        """The samples lie end to end."""
        lines, length = [], self.shape[-1]
        for row in rows:
            labels = self.masks[row].reshape(-1, length)[0] if self.target == "mask" else [self.labels[row]] * length
            for reading, label in zip(self.signals[row].reshape(-1, length).T.tolist(), labels, strict=True):
                cells = {f"signal_{at}": value for at, value in enumerate(reading)} | self._side_columns(row)
                lines.append({"time": len(lines) / 50, **cells, "found": CLASSES[label]})
        return write_log(folder / "log.csv", [[*line.values()] for line in lines], [*lines[0]])
