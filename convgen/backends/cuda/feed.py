"""How kernels reach the caller's arrays: through a `Feed` on the device, which each step advances."""

from convgen.backends.cuda.kernels.call import FEED, Call, Job, Parameter, Signature
from convgen.backends.cuda.kernels.gpu import BLOCK, WARP
from convgen.graph.primitives import Input, Position, StepInput
from convgen.graph.programs import Program
from convgen.graph.tensor import Shape, Tensor
from convgen.runtime.cuda.module import ENDS_STEP, Argument, Grid


def input_head(op: Input, shape: Shape, signature: Signature) -> tuple[str, dict[str, object]]:
    """The template in gathers/ that reads an input, and its values. The caller's arrays have their channels first."""
    if isinstance(op, Position):
        return "position", {}
    signature.feed()
    plane = "(number * CHANNELS + channel)" if shape.channels > 1 else "number"
    index = f"{plane} * PIXELS + pixel % PIXELS" if shape.pixels > 1 else plane.strip("()")
    return "input", {"array": f"{op.name.upper()}_ARRAY", "index": index}


def state_argument(tensor: Tensor, program: Program) -> Argument:
    """Step inputs lie in the feed, so that one copy from the host starts a call."""
    return Argument("step_inputs" if isinstance(tensor.op, StepInput) else "state", program.state_offsets[tensor])


def feed_jobs(program: Program, jobs: list[Job]) -> list[Job]:
    """The job that ends a step, if the program has samples or outputs. It acts only in a step's last such program.

    It can share a launch with any job that it does not wait for. A program after it, such as the optimiser, reads
    a copy of the step's inputs, and so needs no launch of its own to end the step.
    """
    has_samples = any(tensor.shape.batched for kernel in program.kernels for tensor in (*kernel.reads, *kernel.writes))
    if not (has_samples or program.step_outputs):
        return []
    step_inputs = (tensor for tensor in program.state_offsets if isinstance(tensor.op, StepInput))
    awaited = {FEED, *step_inputs, *program.step_outputs}
    # In inference it comes last, so that like programs have the same launches before it, and share their code.
    needs = {job for job in jobs if program.is_pure or any(each.buffer in awaited for each in job.call.parameters)}
    parameters = Parameter("Feed*", "feed", FEED), Parameter("int", "ends_step", ENDS_STEP)
    threads = BLOCK if sum(tensor.shape.size for tensor in program.step_outputs) > BLOCK else WARP
    call = Call("end_step", {}, parameters, Grid(0, 1), threads, light=True, any_threads=True)
    return [
        Job("end_step", ["Stores this step's outputs, and advances the feed to the next batch."], call, needs=needs)
    ]
