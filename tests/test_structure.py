"""Imports run one way between convgen's parts."""

import ast
from pathlib import Path

import convgen

PACKAGE = Path(convgen.__file__).parent
# A part may import only from the rows above its own.
LEVELS = [
    ("errors", "graph"),
    ("util",),
    ("runtime", "layers", "streaming"),
    ("backends", "data", "distributed"),
    ("detection", "language", "pipeline"),
    ("check", "report", "state"),
    ("runs", "exporters", "profiling"),
    ("quantization",),
    ("training", "importers"),
    ("api", "torch_backend"),
    ("prediction",),
    ("evaluation", "sweep"),
    ("cli", "script", "__init__"),
    ("__main__",),
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts}


def imported_parts(path):
    """Also those that a function or a type annotation imports."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *rest in ((start + alias.name).split(".") for alias in node.names):
                if package == "convgen":
                    yield rest[0] if rest and rest[0] in LEVEL else "__init__"


def imports():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        found.setdefault(part, set()).update(set(imported_parts(path)) - {part})
    return found


def test_imports_run_one_way():
    found = imports()
    assert set(found) == set(LEVEL)
    assert [(part, other) for part in found for other in found[part] if LEVEL[other] >= LEVEL[part]] == []


def test_the_runtime_imports_no_stage_of_the_compiler():
    assert imports()["runtime"] <= {"errors", "util"}


def test_the_targets_know_nothing_of_layers():
    assert not imports()["backends"] & {"language", "layers"}
