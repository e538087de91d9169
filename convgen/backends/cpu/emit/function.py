"""The kernels' C functions. Jobs with the same code share one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from textwrap import fill

from convgen.backends.common.line_breaking import LINE, broken, listed
from convgen.backends.common.names import Namer, comment
from convgen.backends.cpu.kernels.code import Code
from convgen.backends.cpu.kernels.index import UNBOUNDED, Index, Symbol, as_index
from convgen.backends.cpu.kernels.job import Job, c_type
from convgen.backends.cpu.machine import Setup
from convgen.errors import Error

# A function gets those of these parameters that its body uses.
CONTEXT = {
    "batch": "const Batch *batch",
    "first": "long first",
    "samples": "long samples",
    "band": "long band",
    "share": "Share share",
    "prefetcher": "Prefetcher *prefetcher",
}
# Where all calls give one of these, the body is built without the parameter.
_CONSTANT_ARGUMENTS = {"0": as_index(0), "1": as_index(1), "WHOLE": None}
_MOST_NAMED_USERS = 12
_COMPILE_COST = 8  # milliseconds with gcc, for a function and for each unrolled loop


def _build(job: Job, setup: Setup, constants: Mapping[str, Index | None]) -> Code:
    parameters = {name: Index(name, 0, UNBOUNDED, (Symbol(),)) for name in (*CONTEXT, *job.sizes)}
    parameters["band"] = parameters["band"].within(0, job.band)
    parameters |= {name: Index(name, dtype=tensor.dtype) for name, tensor in {**job.reads, **job.writes}.items()}
    given = {
        name: value for name, value in {**parameters, **constants}.items() if value and (job.band or name != "band")
    }
    code = Code(given, setup, job.nontemporal, job.prefetch_rate)
    job.body(code)
    return code


def _pointers(job: Job) -> list[str]:
    reads = [f"const {c_type(tensor)} *{name}" for name, tensor in job.reads.items()]
    return reads + [f"{c_type(tensor)} *{name}" for name, tensor in job.writes.items()]


@dataclass(frozen=True)
class Function:
    """Its name, parameters and body are settled at their first use, which must come after all its calls are known."""

    job: Job  # the first of all that have this code
    context: dict[str, set[str]]  # the arguments that calls give for each parameter of `CONTEXT`
    setup: Setup
    namer: Namer
    users: dict[str, str] = field(default_factory=dict)  # the names of the jobs that call it, and their layers

    @cached_property
    def name(self) -> str:
        return self.namer.fresh(self.job.name if len(self.users) == 1 else self.job.operation)

    @cached_property
    def parameters(self) -> list[str]:
        return [name for name, given in self.context.items() if len(given) > 1 or min(given) not in _CONSTANT_ARGUMENTS]

    def arguments(self, job: Job, context: Mapping[str, str]) -> list[str]:
        """A call's arguments after its pointers."""
        return [*map(str, job.sizes.values()), *(context[name] for name in self.parameters)]

    @property
    def compile_cost(self) -> int:
        return _COMPILE_COST * (1 + self._code.unrolled_loops)

    @property
    def comments(self) -> str:
        sentences, layers = list(self.job.comments), list(dict.fromkeys(self.users.values()))
        if len(layers) > _MOST_NAMED_USERS:
            layers[_MOST_NAMED_USERS - 1 :] = [f"and {len(layers) - _MOST_NAMED_USERS + 1} more"]
        if len(layers) > 1:
            sentences.append(f"Serves {', '.join(layers)}")
        text = " ".join(sentence.removesuffix(".") + "." for sentence in sentences)
        return fill(text, LINE, initial_indent="// ", subsequent_indent="// ", break_on_hyphens=False)

    @property
    def signature(self) -> str:
        sizes, context = [f"long {name}" for name in self.job.sizes], [CONTEXT[name] for name in self.parameters]
        return listed(f"KERNEL void {self.name}(", _pointers(self.job) + sizes + context) + ")"

    @cached_property
    def body(self) -> str:
        constants = self._code.used_constants
        if max([*map(abs, constants.values()), *(tensor.shape.size for tensor in self.job.tensors)]) >= 2**31:
            raise Error(f"{self.job.name} is too large: an offset within one sample, padding included, passes 2^31")
        return self._code.enum() + "".join(broken(line) + "\n" for line in self._code.lines())

    @cached_property
    def _code(self) -> Code:
        fixed = {name: min(given) for name, given in self.context.items() if name not in self.parameters}
        return _build(self.job, self.setup, {name: _CONSTANT_ARGUMENTS[argument] for name, argument in fixed.items()})


class FunctionTable:
    def __init__(self, setup: Setup, reserved: Iterable[str] = ()) -> None:
        self.setup, self.namer = setup, Namer(reserved)
        self.functions: dict[object, Function] = {}
        self.support: dict[str, list[str]] = {}

    def function(self, job: Job) -> Function:
        code = _build(job, self.setup, {})
        key = (job.operation, code.most_samples, job.band, *_pointers(job), *code.used_constants.items(), *code.lines())
        if key not in self.functions:
            self.support |= job.support
            used = (name for name in CONTEXT if name in code.parameters and code[name].symbols[0].is_used)
            context: dict[str, set[str]] = {name: set() for name in used}
            self.functions[key] = Function(job, context, self.setup, self.namer)
        self.functions[key].users[job.name] = comment(job.origins[0].name)
        return self.functions[key]
