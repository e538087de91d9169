"""The generated CUDA as a reader meets it."""

import re
from functools import cache

import pytest

from benchmarks import MODELS
from convgen.runtime.cuda import nvrtc as cuda_compiler
from tests.backends.cuda.test_cuda_build import module_of, needs_nvrtc, source_of

EXAMPLES = pytest.mark.parametrize(
    "name, products",
    [("lenet", "tf32"), ("resnet20", "bfloat16"), ("unet", "exact"), ("mobilenet", "tf32")],
)


@cache
def example(name, products):
    return module_of((MODELS / f"{name}.net").read_text(), "float32", products)


def functions_in(source):
    """Each one's name, and its text from the parameters on, without comments."""
    code = re.sub(r"//.*|/\*.*?\*/", "", source)
    return re.findall(r"void (?:__launch_bounds__\(.*?\) )?(\w+)(\(.*?\n})", code, re.DOTALL)


def unused_names(source):
    return [
        (function, name)
        for function, text in functions_in(source)
        for name in re.findall(r"(\w+) = ", text) + re.findall(r"(\w+)[,)]", text.partition("{")[0])
        if len(re.findall(rf"(?<![.\w]){name}\b", text)) == 1
    ]


@EXAMPLES
def test_the_source_is_tidy(name, products):
    module = example(name, products)
    assert not [line for line in (module.header + module.source).splitlines() if len(line) > 120 or line.endswith(" ")]
    assert not unused_names(module.source)
    for function, text in functions_in(module.source):
        assert not re.findall(r".*(?:[*/%] 1|[+-] 0)(?:\.0f)?[ ,;)\]].*", text), function
        assert text.count("\n") < 200, function
    assert "Phases<1," not in module.source


def test_lenet_trains_in_under_a_thousand_lines():
    training, found, _ = example("lenet", "tf32").source.partition("// ---- Kernels for predict")
    assert found and training.count("\n") < 1000


def test_a_shared_function_names_no_layer():
    source = example("resnet20", "bfloat16").source
    shared = re.findall(r"^// Serves .*?\n}", source, re.DOTALL | re.MULTILINE)
    assert any("conv_forward" in text for text in shared) and any("_and_others(" in text for text in shared)
    for text in shared:
        ((name, code),) = functions_in(text)
        assert not re.findall(r"\b(?:basic|down)\d\w*", name + code.partition("{")[0]), name


@needs_nvrtc
def test_the_compiler_finds_nothing_unused():
    text = "input 16x8x8; conv 16 3 pad=1; batchnorm; relu; maxpool 2; depthwise 3; flatten; dense 3"
    _, report = cuda_compiler.compile_cubin(source_of(text, "float32", "tf32"), 90)
    assert "warning" not in report
