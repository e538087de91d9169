"""Moves targets that are coordinates, boxes and keypoints, as augmentation moves their image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from convgen.graph.builder import Builder
from convgen.graph.expr import Expr, Operand, as_expr, select
from convgen.graph.tensor import Shape, Tensor
from convgen.layers.boxes import columns_of
from convgen.layers.formulas import absolute
from convgen.layers.losses import Form, Loss, unless_ignored

Point: TypeAlias = tuple[Expr, Expr]  # (y, x) in input pixels, relative to the centre
Units: TypeAlias = Literal["pixels", "fractions"]


@dataclass(frozen=True)
class Keypoints:
    units: Units
    order: Literal["xy", "yx"]
    mirrored: tuple[int, ...] | None  # for each keypoint, the one that it becomes in a mirror

    def applies_to(self, loss: Loss, output_shape: tuple[int, ...]) -> bool:
        """Of several outputs, classes and odd numbers of values are no keypoints."""
        return loss.form is Form.VALUES and len(output_shape) == 1 and output_shape[0] % 2 == 0


class Motion:
    """Where each sample's points go. It inverts `source_of`, an affine map from the new image to the old one."""

    def __init__(self, build: Builder, source_of: Callable[[Expr, Expr], Point], size: tuple[int, int]) -> None:
        self._build, (self._height, self._width) = build, size
        (y0, x0), (yy, xy), (yx, xx) = (source_of(as_expr(y), as_expr(x)) for y, x in ((0, 0), (1, 0), (0, 1)))
        yy, xy, yx, xx = yy - y0, xy - x0, yx - y0, xx - x0
        self._determinant = self._for_sample(yy * xx - yx * xy, "determinant")
        self._inverse = [self._for_sample(each / self._determinant, "inverse") for each in (xx, -yx, -xy, yy)]
        self._origin = [self._for_sample(each, "origin") for each in (y0, x0)]

    def _for_sample(self, value: Operand, role: str) -> Tensor:
        return self._build.map(value, role, Shape((), 1))

    def _moved(self, y: Expr, x: Expr) -> Point:
        (yy, yx, xy, xx), y, x = self._inverse, y - self._origin[0], x - self._origin[1]
        return y * yy + x * yx, y * xy + x * xx

    def boxes(self, targets: Tensor) -> Tensor:
        """Each box becomes the upright one around its four corners."""
        build, old = self._build, columns_of(self._build, targets)
        y, x = self._moved((old.top + old.bottom - self._height) * 0.5, (old.left + old.right - self._width) * 0.5)
        y, x = y + self._height / 2, x + self._width / 2
        yy, yx, xy, xx = map(absolute, self._inverse)
        height, width = old.bottom - old.top, old.right - old.left
        down, across = (height * yy + width * yx) * 0.5, (height * xy + width * xx) * 0.5
        edges = (build.map(each, "moved_edge") for each in (x - across, y - down, x + across, y + down))
        return build.reshape(build.concat([old.label, *edges, old.flag]), targets.shape)

    def keypoints(self, targets: Tensor, how: Keypoints, ignore: float | None) -> Tensor:
        """A keypoint with an ignored coordinate is ignored as a whole."""
        build, count, step = self._build, targets.shape.size // 2, -1 if how.order == "xy" else 1
        planes = build.permute(targets, (count, 2), (1, 0), targets.shape, "planes")
        given = [self._picked(planes, at * count, count, how.mirrored) for at in (0, 1)][::step]
        sides = (self._height, self._width)
        scales = sides if how.units == "fractions" else (1, 1)
        centres = [0.5 if how.units == "fractions" else (side - 1) / 2 for side in sides]
        moved = self._moved(*((each - at) * scale for each, at, scale in zip(given, centres, scales, strict=True)))
        new = [each / scale + at for each, at, scale in zip(moved, centres, scales, strict=True)]
        if ignore is not None:
            is_known = unless_ignored(unless_ignored(1, given[0], ignore), given[1], ignore)
            new = [select(is_known > 0, each, ignore) for each in new]
        planes = build.concat([build.map(each, "moved_keypoint") for each in new[::step]])
        return build.permute(planes, (2, count), (1, 0), targets.shape, "keypoints")

    def _picked(self, planes: Tensor, start: int, count: int, mirrored: tuple[int, ...] | None) -> Tensor:
        own = self._build.join([(planes, range(start, start + count))], "coordinate")
        if not mirrored:
            return own
        others = self._build.join([(planes, range(start + at, start + at + 1)) for at in mirrored], "mirrored")
        return self._build.map(select(self._determinant < 0, others, own), "coordinate")
