"""The generated CUDA as a reader meets it."""

import re
from textwrap import dedent

import pytest

from benchmarks import MODELS
from convgen.backends.cuda.emit.pruning import without_dead_definitions, without_dead_locals
from convgen.runtime.cuda import nvrtc as cuda_compiler
from tests.backends.cuda.test_cuda_build import needs_nvrtc, source_of


@pytest.mark.parametrize("name, products", [("lenet", "tf32"), ("resnet20", "bfloat16"), ("unet", "exact")])
def test_the_source_is_tidy(name, products):
    source = source_of((MODELS / f"{name}.net").read_text(), "float32", products)
    assert not [line for line in source.splitlines() if len(line) > 120 or line.endswith(" ")]
    kernels = re.sub(r"//.*|/\*.*?\*/", "", source.partition("// ---- Kernels for")[2])
    assert not re.findall(r".*(?:[*/%] 1|[+-] 0)(?:\.0f)?[ ,;)\]].*", kernels)
    assert ("mma.sync" in source) == (name == "resnet20")


@needs_nvrtc
def test_the_compiler_finds_nothing_unused():
    text = "input 16x8x8; conv 16 3 pad=1; batchnorm; relu; maxpool 2; depthwise 3; flatten; dense 3"
    _, report = cuda_compiler.compile_cubin(source_of(text, "float32", "tf32"), 90)
    assert "warning" not in report


def test_dead_locals_go_by_their_scopes():
    body = """\
        constexpr int ONLY_FOR_DEAD = 2;
        constexpr int KEPT = 3;
        const int dead = ONLY_FOR_DEAD;
        const int column = 1;
        const int at = 4;
        each([&](int pixel) {
          const int at = pixel * KEPT;
          const int later = 5;
          use(at, work.column);  // but not dead
        });
        each([&](int later) { use(later); });"""
    lines = dedent(body).splitlines()
    assert without_dead_locals(dedent(body)).splitlines() == [lines[n] for n in (1, 5, 6, 8, 9, 10)]


def test_a_header_keeps_what_is_reached():
    leaf = "// Why.\nSCALAR_FUNCTION int leaf(int x) {\n  x++;\n\n#if A\n  return x;\n#endif\n}\n\n"
    general = "template <class T>\nstruct Box { int size = leaf(0); };\n"
    special = "\n// ---- More ----\n\nstruct Odd {};\n\ntemplate <>\nstruct Box<Odd> {};\n"
    header = leaf + general + special
    assert without_dead_definitions(header, "Box<int> box;  // not Odd") == leaf + general
    assert without_dead_definitions(header, "Box<Odd> box;") == header
