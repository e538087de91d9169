"""Finds the hot loops in a compiler's assembly, and the spills in them."""

import re

_HIDING = '__asm__("" : "+r"(pointer))'  # FORGET, which opens each step of a register tile
_MARK = "nop"
_FUNCTION = re.compile(r"^(\w+)[\w.]*:.*?^\s*\.size", re.MULTILINE | re.DOTALL)
# A block that branches back to its own label.
_LOOP = re.compile(r"^(\.L\w+):.*\n(?:(?!\.L\w+:).*\n)*?\s+(?:j|b\.|cbn?z)\w*\s.*\1\b", re.MULTILINE)
_VECTOR = re.compile(r"%[xyz]mm\d|\b[vqds]\d+\b")
_STACK = r"\(%rsp|\[sp|Spill|Reload"  # clang also says it in comments
_FRAME_POINTER = re.compile(r"movq\s+%rsp, %rbp")


def marked(source):
    """The same C, but with an instruction that tells its hot loops from the others."""
    assert _HIDING in source
    return source.replace(_HIDING, _HIDING.replace('""', f'"{_MARK}"'))


def tiled_kernels(source):
    functions = re.findall(r"^KERNEL void (\w+)\((.*?)^}", source, re.MULTILINE | re.DOTALL)
    return {name for name, body in functions if "MULTIPLY_ADD(" in body or "FORGOTTEN(" in body}


def spills(assembly):
    """For each function with hot loops, the instructions in them that move vectors to or from the stack."""
    found = {}
    assembly = re.sub(r"^\.Ltmp\d+:.*\n", "", assembly, flags=re.MULTILINE)  # labels for debuggers
    for function in _FUNCTION.finditer(assembly):
        stack = re.compile(_STACK + (r"|\(%rbp" if _FRAME_POINTER.search(function[0]) else ""))
        for loop in _LOOP.finditer(function[0]):
            lines = [line.strip() for line in loop[0].splitlines()]
            if _MARK in lines:
                moves = [line for line in lines if stack.search(line) and _VECTOR.search(line)]
                found.setdefault(function[1], []).extend(moves)
    return found
