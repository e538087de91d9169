"""The message that lists the nodes which cannot be imported."""

from itertools import groupby
from textwrap import TextWrapper

from convgen.importers.onnx.graph import Graph
from convgen.importers.onnx.nodes import describe_node
from convgen.importers.onnx.translator import Translator
from convgen.language.source import printable
from convgen.util.system import shell_quote

_NODES_SHOWN = 20  # for each cause, in an error
_NAMES_WRAPPER = TextWrapper(116, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)


def format_problems(problems: dict[str, str]) -> str:
    def cause(node: str) -> tuple[str, str]:
        return node.partition(' "')[0], problems[node]

    lines = [f"convgen cannot take {len(problems)} of its nodes"]
    for (operator, reason), nodes in groupby(sorted(problems, key=cause), cause):
        names = [node.removeprefix(operator).strip() for node in nodes]
        more = f" and {len(names) - _NODES_SHOWN} more" * (len(names) > _NODES_SHOWN)
        lines.append(f"  {operator}: {reason}")
        lines += _NAMES_WRAPPER.wrap(", ".join(names[:_NODES_SHOWN]) + more)
    return "\n".join(lines)


def output_hint(translator: Translator, graph: Graph) -> str:
    """Suggests `--output` where only the last node is unsupported, such as LogSoftmax or ArgMax."""
    if not graph.nodes or list(translator.problems) != [describe_node(last := graph.nodes[-1])] or len(last.input) != 1:
        return ""
    name = str(last.input[0])
    if not any(name in node.output for node in graph.nodes) or printable(name) != name:
        return ""
    return f"\nThat is its last node. To end the model in front of it, add {shell_quote(f'--output={name}')}"
