"""An exported int8 model gives Python's bits on every processor."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from convgen.api.int8 import Int8Model
from convgen.exporters.c import processors
from convgen.training.starting_weights import LoadedWeights
from tests.int8_models import EVERY_KERNEL, float_model, pixels
from tests.portability.builds import ARM_LIBRARIES, ON_LINUX, ZIG, needs, run
from tests.portability.devices import ARM_GCC, CORES, WARNINGS, WITH_NEWLIB, Job

pytestmark = ON_LINUX


@cache
def logits_model(like_litert):
    """A softmax would hide small differences."""
    model = float_model(EVERY_KERNEL.removesuffix("softmax\n"))
    int8 = model.quantize(pixels(model, 16))
    given = LoadedWeights(int8.tensors(), rounding=replace(int8.state.rounding, like_litert=like_litert))
    return Int8Model.of(int8.definition, int8.provenance, given, 1), pixels(model, 3, seed=2)


BUILDS = [("m0plus", "gcc", "-O2", True), ("m4", "gcc", "-O2", True), ("m55", "gcc", "-O2", True)]
BUILDS += [("m4", "clang", "-Os", False), ("m55", "gcc", "-O0", False)]
OTHERS = [(c, cc, o, like) for c in CORES for cc in ("gcc", "clang") for o in ("-O0", "-O2", "-Os") for like in (0, 1)]
BUILDS += [pytest.param(*build, marks=pytest.mark.slow) for build in OTHERS if build not in BUILDS]


@needs(ARM_GCC, "qemu-system-arm", "clang")
@WITH_NEWLIB
@pytest.mark.parametrize(("core", "compiler", "level", "like_litert"), BUILDS)
@pytest.mark.slow
def test_cortex_m(core, compiler, level, like_litert, tmp_path):
    model, x = logits_model(bool(like_litert))
    job = Job.of(model, tmp_path, x, cpu=f"cortex-{core.removesuffix('plus')}")
    assert (job.on_cortex_m(CORES[core], compiler, level) == model.predict(x).ravel()).all()


@needs(ARM_GCC, "make")
@WITH_NEWLIB
def test_a_core_with_no_fpu_needs_no_floating_point(tmp_path):
    logits_model(False)[0].export(tmp_path, cpu="cortex-m0", name="net")
    run("make", f"CC={ARM_GCC}", "net.o", "net_weights.o", cwd=tmp_path)
    needed = run("arm-none-eabi-nm", "-u", "net.o", cwd=tmp_path).decode()
    assert "net_weights" in needed and not re.search(r"__aeabi_([fd]|u?[il]2)", needed)


@needs(ARM_GCC, "make")
@WITH_NEWLIB
def test_the_estimate_of_the_codes_size_is_within_a_factor_of_two(tmp_path):
    model = float_model("input 3x12x12; conv 8 3; relu; maxpool 2; separable 16 3; relu; flatten; dense 10; softmax")
    exported = model.quantize(pixels(model, 4)).export(tmp_path, cpu="cortex-m4", name="net")
    run("make", f"CC={ARM_GCC}", "net.o", cwd=tmp_path)
    code = int(run("arm-none-eabi-size", "net.o", cwd=tmp_path).splitlines()[1].split()[0])
    assert code / 2 < exported.kernels * processors.processor("cortex-m4").kernel_bytes < 2 * code


@needs("qemu-aarch64")
@pytest.mark.skipif(not ARM_LIBRARIES.is_dir(), reason="needs libc6-arm64-cross")
@pytest.mark.parametrize("processor, like_litert", [("cortex_a53", False), ("neoverse_n1", True)])
@pytest.mark.slow
def test_neon_with_and_without_dot_products(processor, like_litert, tmp_path):
    model, x = logits_model(like_litert)
    job = Job.of(model, tmp_path, x, cpu="neon")
    job.call(
        *ZIG, "-target", "aarch64-linux-gnu", f"-mcpu={processor}", "-O2", *job.main, *job.sources, "-o", "program"
    )
    assert (job.results_of("qemu-aarch64", "-L", ARM_LIBRARIES, "program") == model.predict(x).ravel()).all()


@needs("gcc")
@pytest.mark.parametrize("cpu", ["native", "cortex-m55"])
def test_kernels_stay_inside_the_arena_and_no_sum_overflows(cpu, tmp_path):
    model, x = logits_model(False)
    x = np.concatenate([x, 0 * x[:1], 0 * x[:1] + 255])
    flags = "-O1", "-march=native", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    assert (Job.of(model, tmp_path, x, cpu=cpu).on_host("gcc", *flags) == model.predict(x).ravel()).all()


@needs("gcc")
def test_vector_kernels_build_without_their_instructions_and_with_no_warning(tmp_path):
    model = float_model("input 3x5x4; conv 4 3; softmax")
    x = pixels(model, 4)
    int8 = model.quantize(x)
    assert (Job.of(int8, tmp_path, x, cpu="vnni").on_host("gcc", "-O2") == int8.predict(x).ravel()).all()


IN_THE_ARENA = """\
#include <math.h>
#include <stdio.h>
#include "net.h"
#ifndef NET_INPUT_SCALE
enum { NET_INPUT_ZERO_POINT, NET_OUTPUT_ZERO_POINT = 0, NET_INPUT_SCALE, NET_OUTPUT_SCALE = 1 };
#endif
static net_arena arena;
int main(void) {
  for (int i = 0; i < NET_INPUT_SIZE; i++) {
    net_input(&arena)[i] = lrintf(getchar() / NET_INPUT_SCALE) + NET_INPUT_ZERO_POINT;
  }
  const __auto_type output = net_run(&arena);
  for (int i = 0; i < NET_OUTPUT_SIZE; i++) printf("%.9g ", NET_OUTPUT_SCALE * (output[i] - NET_OUTPUT_ZERO_POINT));
  return output < arena.workspace || output + NET_OUTPUT_SIZE > arena.workspace + NET_ARENA_BYTES / sizeof *output;
}
"""


@needs("cc", "make")
@pytest.mark.parametrize("is_int8", [True, False])
def test_a_sample_lies_in_the_arena_with_its_channels_last(is_int8, tmp_path):
    model = float_model("input 3x5x4; conv 2 3")
    x = pixels(model, 4)
    model = model.quantize(x) if is_int8 else model
    model.export(tmp_path, cpu="generic", name="net")
    (tmp_path / "main.c").write_text(IN_THE_ARENA)
    run("make", cwd=tmp_path)
    run("cc", *WARNINGS, "main.c", "net.o", "net_weights.o", "-lm", "-o", "main", cwd=tmp_path)
    printed = run(tmp_path / "main", input=np.moveaxis(x[0], 0, -1).tobytes())
    expected = np.moveaxis(model.predict(x)[0], 0, -1).ravel()
    np.testing.assert_allclose(np.float32(printed.split()), expected, rtol=0, atol=0 if is_int8 else 1e-5)
    assert len(run(tmp_path / "example").split()) == 2 * 3 * 2
