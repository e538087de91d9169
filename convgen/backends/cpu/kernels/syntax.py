"""The statements of a kernel's C function, as a tree, and how they are laid out in lines."""

from __future__ import annotations

from dataclasses import dataclass, field

from convgen.backends.common.line_breaking import LINE
from convgen.backends.cpu.kernels.index import Symbol


@dataclass(slots=True)
class Declaration:
    type: str
    declarator: str
    symbol: Symbol


@dataclass(slots=True)
class Block:
    header: str
    names: set[str]  # in scope
    statements: list[str | Declaration | Block] = field(default_factory=list)

    @property
    def used(self) -> list[str | Declaration | Block]:
        return [each for each in self.statements if not isinstance(each, Declaration) or each.symbol.is_used]


def printed(block: Block, indent: str) -> list[str]:
    """Neighbouring declarations of one type share a line where they fit, and a block of one statement has no braces."""
    lines: list[str] = []
    statements = block.used
    for before, each, after in zip([None, *statements], statements, [*statements[1:], None], strict=False):
        if isinstance(each, Block):
            inner, header = printed(each, indent + "  "), indent + each.header
            if each.header == "else":
                lines[-1:] = [f"{indent}}} else {{", *inner, f"{indent}}}"]
            elif len(each.used) != 1 or (isinstance(after, Block) and after.header == "else"):
                lines += [f"{header} {{", *inner, f"{indent}}}"]
            elif isinstance(each.used[0], str) and len(one_line := f"{header} {each.used[0]}") <= LINE:
                lines.append(one_line)
            else:
                lines += [header, *inner]
        elif isinstance(each, str):
            lines.append(indent + each)
        elif (
            isinstance(before, Declaration) and before.type == each.type and len(lines[-1] + each.declarator) < LINE - 1
        ):
            lines[-1] = f"{lines[-1][:-1]}, {each.declarator};"
        else:
            lines.append(f"{indent}{each.type} {each.declarator};")
    return lines
