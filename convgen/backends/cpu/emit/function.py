"""The C function of a kernel. What its template leaves general, but this kernel does not need, is taken out."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from convgen.backends.common.line_breaking import LINE, broken, listed
from convgen.backends.common.names import Namer, comment
from convgen.backends.common.templates import render
from convgen.backends.cpu.kernels.job import Job, c_type
from convgen.backends.cpu.machine import Setup
from convgen.errors import Error

# A function gets those of these parameters that its template names.
CONTEXT = {
    "batch": "const Batch *batch",
    "first": "long first",
    "samples": "long samples",
    "thread": "Thread thread",
    "prefetcher": "Prefetcher *prefetcher",
}
_CONSTANT_ARGUMENTS = {"0", "1", "ONE_THREAD", "NO_PREFETCH"}
_IDLE_STATEMENTS = {
    "ONE_THREAD": (r"thread_range\((.*), thread\);", r"{0, \1};"),
    "NO_PREFETCH": (r"prefetch_step\(prefetcher\);", ""),
}
_MOST_NAMED_USERS = 12


@dataclass(frozen=True)
class Function:
    """It is printed only once all its calls are known, as an argument that is always one constant moves inside."""

    name: str
    job: Job  # the first of all that have this code
    code: str
    context: dict[str, set[str]]  # the arguments that calls give for each such parameter
    users: dict[str, None] = field(default_factory=dict)  # the layers that call it

    @cached_property
    def parameters(self) -> list[str]:
        return [name for name, given in self.context.items() if len(given) > 1 or not given <= _CONSTANT_ARGUMENTS]

    def arguments(self, job: Job, context: Mapping[str, str]) -> list[str]:
        """A call's arguments after its pointers."""
        return [context[name] for name in self.parameters]

    @property
    def compile_cost(self) -> int:
        """In milliseconds with gcc."""
        return 8 + 8 * len(re.findall(r"\bUNROLL\b|FOR_TILE", self.code))

    @property
    def comments(self) -> str:
        lines = [f"// {line}" for line in self.job.comments]
        others = list(self.users)[1:]
        if len(others) > _MOST_NAMED_USERS:
            others[_MOST_NAMED_USERS - 1 :] = [f"and {len(others) - _MOST_NAMED_USERS + 1} more"]
        return "\n".join([*lines, listed("// Also serves ", others, hanging="// ") + "."] if others else lines)

    @property
    def signature(self) -> str:
        reads, writes = self.job.reads, self.job.writes
        pointers = [f"const {c_type(tensor)} *{name}" for name, tensor in reads.items()]
        pointers += [f"{c_type(tensor)} *{name}" for name, tensor in writes.items()]
        return listed(f"KERNEL void {self.name}(", pointers + [CONTEXT[name] for name in self.parameters]) + ")"

    @property
    def body(self) -> str:
        fixed = {name: min(given) for name, given in self.context.items() if name not in self.parameters}
        code = self.code
        for argument in _IDLE_STATEMENTS.keys() & fixed.values():
            code = re.sub(*_IDLE_STATEMENTS[argument], code)
        if "lanes" not in names_in(shorter := re.sub(r"const int lanes = .*", "", code)):  # as where all stores stream
            code = shorter
        numbers = {name: int(argument) for name, argument in fixed.items() if argument.isdigit()}
        code = _without_neutral_terms(code, {**self.job.constants, **numbers})
        words = names_in(code)
        declarations = [
            f"{'' if '*' in CONTEXT[name] else 'const '}{CONTEXT[name]} = {argument};\n"
            for name, argument in fixed.items()
            if name in words
        ]
        return _indented(self._constants(words) + "".join(declarations) + code)

    def _constants(self, words: set[str]) -> str:
        """Those that the code names, itself or through FOR_TILE."""
        used = {name: value for name, value in self.job.constants.items() if name in words or name.startswith("TILE_")}
        if any(abs(value) >= 2**31 for value in used.values()):
            raise Error(f"{self.job.name} is too large: an offset within one sample, padding included, passes 2^31")
        items = [f"{name} = {value}" for name, value in used.items()]
        if len(one_line := f"  enum {{ {', '.join(items)} }};\n") <= LINE:
            return one_line if items else ""
        return "enum {\n" + listed("", items, "    ") + "\n};\n"


class FunctionTable:
    """The kernels' functions. Jobs with the same code share one."""

    def __init__(self, setup: Setup, reserved: Iterable[str] = ()) -> None:
        self.namer = Namer(reserved)
        self.functions: dict[object, Function] = {}
        self.support: dict[str, list[str]] = {}

    def function(self, job: Job) -> Function:
        values = dict(job.values)
        if job.nontemporal:
            values["epilogue"] = values["epilogue"].streaming(list(job.nontemporal))  # type: ignore[attr-defined]
        text = render(f"backends/cpu/kernels/{job.template}.c.jinja", **values)
        key = (text, *job.constants.items(), *job.reads, None, *job.writes)
        if key not in self.functions:
            self.support |= job.support
            words = names_in(text)
            context: dict[str, set[str]] = {name: set() for name in CONTEXT if name in words}
            self.functions[key] = Function(self.namer.fresh(job.name), job, text, context)
        self.functions[key].users[comment(job.origins[0].name)] = None
        return self.functions[key]


def names_in(code: str) -> set[str]:
    """But for those of members, and in comments."""
    return set(re.findall(r"(?<![.>\w])\w+", re.sub(r"//.*", "", code)))


def _without_neutral_terms(code: str, constants: Mapping[str, int]) -> str:
    """Factors and divisors that are 1, and summands that are 0. Templates put spaces around binary operators."""
    ones, zeros = ("|".join(name for name, value in constants.items() if value == wanted) for wanted in (1, 0))
    if ones:
        code = re.sub(rf" [*/] (?:{ones})\b", "", code)
        code = re.sub(rf"(?:(?<=[(\[])|(?<=[-+=,<] ))(?:{ones}) \* ", "", code)
        code = re.sub(r"(?<=[*/%] )\(([A-Z_]+)\)", r"\1", code)
    return re.sub(rf" [-+] (?:{zeros})\b(?! [*/%])", "", code) if zeros else code


def _indented(body: str) -> str:
    """Indents by braces, so that templates can nest pieces freely."""
    depth, lines = 1, []
    for line in filter(None, map(str.strip, body.splitlines())):
        lines.append(broken("  " * (depth - line.startswith("}")) + line) + "\n")
        depth += line.count("{") - line.count("}")
    return "".join(lines)
