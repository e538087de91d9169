"""What a detector's outputs and targets mean."""

from dataclasses import dataclass
from typing import NamedTuple

from convgen.graph.builder import Builder
from convgen.graph.tensor import Shape, Tensor

BOX_CHANNELS = 4  # in front of the classes' channels
# The box's channels have about the range of the logits beside them, so that one int8 scale serves all.
OFFSET_STEP = 1 / 16  # of the box's side
SIZE_STEP = 1 / 4  # of the side's logarithm
LARGEST_GROWTH = 8  # of that logarithm, which keeps areas finite
LEAST_ROOM = 32
NO_BOX = -1  # the class of the rows that pad a sample's targets
DIFFICULT, CROWD = 1, 2  # flags of boxes that count neither as objects nor as background


@dataclass(frozen=True)
class Detector:
    size: tuple[int, ...]  # the input's rows and columns
    grid: tuple[int, ...]  # the output's
    classes: int
    conf: float
    iou: float
    room: int = LEAST_ROOM  # rows in a sample's targets

    @property
    def strides(self) -> tuple[float, float]:
        """Along x and y."""
        return self.size[1] / self.grid[1], self.size[0] / self.grid[0]

    @property
    def usual_size(self) -> tuple[float, float]:
        """The width and height of a box whose channels are zero."""
        return 4 * self.strides[0], 4 * self.strides[1]


class BoxColumns(NamedTuple):
    """The columns of a sample's targets, which have a row for each box. Edges are in the input's pixels."""

    label: Tensor
    left: Tensor
    top: Tensor
    right: Tensor
    bottom: Tensor
    flag: Tensor


def columns_of(build: Builder, targets: Tensor) -> BoxColumns:
    """Each has a channel for each box."""
    flat, room = build.reshape(targets, Shape((), targets.shape.size)), targets.shape.channels
    return BoxColumns(
        *(build.join([(flat, range(at * room, (at + 1) * room))], name) for at, name in enumerate(BoxColumns._fields))
    )
