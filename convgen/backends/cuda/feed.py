"""How kernels reach the caller's arrays: through a `Feed` on the device, which each step advances."""

from convgen.backends.cuda.kernels.plan import FEED, WARP, Call, Job, Parameter, Signature
from convgen.graph.network import RATE
from convgen.graph.primitives import Input, Stored
from convgen.graph.programs import Program
from convgen.graph.tensor import Shape, Tensor
from convgen.runtime.cuda.module import Argument, Grid


def input_head(op: Input, shape: Shape, signature: Signature) -> tuple[str, dict[str, object]]:
    """The template in heads/ that reads an input, and its values."""
    if op.field == "position":
        return "position", {}
    signature.feed()
    return "input", {"place": _stored_place(shape)}


def _stored_place(shape: Shape) -> str:
    """Of an element in the data set, which has channels first."""
    plane = "(number * CHANNELS + channel)" if shape.channels > 1 else "number"
    return f"{plane} * PIXELS + pixel % PIXELS" if shape.pixels > 1 else plane.strip("()")


def step_input(operand: Tensor, signature: Signature) -> str | None:
    if operand.origin == RATE.origin and isinstance(operand.op, Stored) and operand is not RATE:
        signature.feed()  # the state has this step's controls only by the time of the update
        return f"feed->controls[{operand.role.upper()}]"
    return None


def state_argument(tensor: Tensor, program: Program) -> Argument:
    return Argument("state", program.state_offsets[tensor])


def feed_jobs(program: Program, jobs: list[Job]) -> list[Job]:
    """`gradients` leaves the step's controls in the state for `update`. The others end by moving the feed on.

    So the optimiser does not read the feed, and the end of a training step can share its launch.
    """
    layout = program.layout
    if not layout:
        return []
    if program.name == "gradients":
        name, summary = "keep_controls", "Puts this step's rate and other controls where the optimiser reads them."
        controls = Parameter("real*", "controls", Argument("state", layout.controls.start * layout.itemsize))
        parameters = controls, Parameter("const Feed*", "feed", FEED)
    else:
        name, summary = "end_step", "Files this step's loss and other metrics, and moves on to the next batch."
        metrics = Parameter("const real*", "metrics", Argument("state", layout.metrics.start * layout.itemsize))
        parameters = Parameter("Feed*", "feed", FEED), metrics
    call = Call(name, {"trains": program.name == "update"}, parameters, Grid(0, 1), WARP, light=True, any_threads=True)
    return [Job(name, [summary], call, needs=set(jobs) if program.name in ("predict", "evaluate") else set())]
