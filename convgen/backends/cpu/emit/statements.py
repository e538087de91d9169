"""C statements that know which variables they use, and the short functions that they are grouped into."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from textwrap import indent

from convgen.backends.common.line_breaking import LINE, listed
from convgen.backends.common.names import Namer, comment
from convgen.backends.cpu.kernels.job import Job, is_batched

_MAX_LINES = 100  # a longer body is split into functions
_PARAMETERS = {
    "context": "const Context *context",
    "batch": "const Batch *batch",
    "share": "Share share",
    "first": "long first",
    "count": "long count",
    "prefetcher": "Prefetcher *prefetcher",
}


@dataclass(frozen=True)
class Statement:
    text: str
    variables: frozenset[str] = frozenset()  # those that it uses
    jobs: tuple[Job, ...] = ()  # those that it runs
    has_title: bool = False


def statement(text: str, *variables: str) -> Statement:
    return Statement(text, frozenset(variables))


def joined(parts: Sequence[Statement], separator: str = "\n") -> Statement:
    variables = frozenset(variable for part in parts for variable in part.variables)
    jobs = tuple(job for part in parts for job in part.jobs)
    return Statement(separator.join(part.text for part in parts), variables, jobs)


def block(head: Statement, body: Sequence[Statement], declares: Iterable[str] = ()) -> Statement:
    inside = joined(body)
    text = f"{head.text} {{\n{indent(inside.text, '  ')}\n}}"
    return Statement(text, head.variables | inside.variables.difference(declares), inside.jobs)


def titled(body: Statement) -> Statement:
    """Under a comment that lists its layers, without those whose weights it only packs."""
    jobs = [job for job in body.jobs if is_batched(job) or not job.runs_late] or body.jobs
    layers = list({comment(origin.name): None for job in jobs for origin in job.origins})
    title = f"// {', '.join(layers)}"
    title = title if len(title) < LINE - 2 else f"// {layers[0]} to {layers[-1]}"
    return replace(body, text=f"{title}\n{body.text}", has_title=True)


def _directions(jobs: Iterable[Job]) -> set[str]:
    return {"backward" if origin.backward else "forward" for job in jobs for origin in job.origins}


def _main_jobs(jobs: Iterable[Job]) -> list[Job]:
    """The batched jobs, except `runs_late` ones (padding, recomputation), which may be tagged with the other pass."""
    return [job for job in jobs if is_batched(job) and not job.runs_late]


@dataclass
class Functions:
    """One program's functions, callees first."""

    namer: Namer
    locals: Mapping[str, Statement]  # a declaration for each variable that is no parameter
    definitions: list[str] = field(default_factory=list)

    def define(self, name: str, body: Sequence[Statement], required: Iterable[str] = ()) -> Statement:
        """Defines a C function and returns a call to it. It takes the `required` parameters and those it uses."""
        body = self.shortened(body)
        inside = joined(body, "\n\n" if any(part.has_title for part in body) else "\n")
        declarations = [declaration for variable, declaration in self.locals.items() if variable in inside.variables]
        used = joined([*declarations, inside]).variables
        parameters = [variable for variable in _PARAMETERS if variable in used or variable in required]
        unused = [Statement(f"(void){variable};") for variable in parameters if variable not in used]
        head = listed(f"static void {name}(", map(_PARAMETERS.__getitem__, parameters)) + ")"
        self.definitions.append(block(Statement(head), [*unused, *declarations, *[inside] * bool(body)]).text + "\n")
        return Statement(f"{name}({', '.join(parameters)});", frozenset(parameters), inside.jobs)

    def by_pass(self, parts: list[Statement]) -> list[Statement]:
        """Calls of `forward` and `backward`. Between them, one loop may take each chunk through the loss and back."""
        ways = [_directions(_main_jobs(part.jobs)) for part in parts]
        if set().union(*ways) != {"forward", "backward"}:
            return parts
        last = max(number for number, way in enumerate(ways) if "forward" in way)
        end = last + ("backward" not in ways[last])
        passes = {"forward": parts[:end], "forward_and_backward": parts[end : last + 1], "backward": parts[last + 1 :]}
        return [self.define(self.namer.fresh(name), body) for name, body in passes.items() if body]

    def shortened(self, body: Sequence[Statement]) -> Sequence[Statement]:
        """A long body becomes calls of functions, each named for its direction and its first and last layer."""
        if len(body) < 2 or sum(map(_lines, body)) <= _MAX_LINES:
            return body
        groups: list[list[Statement]] = []
        for part in body:
            if not groups or sum(map(_lines, [*groups[-1], part])) > _MAX_LINES:
                groups.append([])
            groups[-1].append(part)
        return self.shortened([self.define(self.name_for(joined(group).jobs), group) for group in groups])

    def name_for(self, jobs: Sequence[Job]) -> str:
        jobs = _main_jobs(jobs) or jobs
        action = "_and_".join(sorted(_directions(jobs), reverse=True)) or "zero_sums"
        layers = dict.fromkeys(job.origins[0].name for job in (*jobs[:1], *jobs[-1:]))
        return self.namer.fresh(f"{action}_{'_to_'.join(layers)}")


def _lines(part: Statement) -> int:
    return part.text.count("\n") + 1
