"""The CPU target with other compilers, other processors, sanitisers, threads and a cache that cannot be trusted."""

import ctypes
import multiprocessing
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from threading import Barrier

import numpy as np
import pytest
import torch

import convgen
from convgen.backends.cpu.emit.units import Source, compilation_units
from convgen.backends.cpu.machine import AVX2, AVX512, NEON
from convgen.backends.cpu.toolchain import Toolchain, find_toolchain
from convgen.runtime import cache as build_cache
from convgen.util.resources import TEMPLATES
from tests.portability import assembly
from tests.portability.builds import (
    ALGORITHMS,
    ARM_LIBRARIES,
    EVERY_KERNEL,
    HERE,
    ON_LINUX,
    ON_X86,
    ZIG,
    compile_for,
    generated,
    library_source,
    needs,
    record_algorithms,
)
from tests.portability.builds import run as run_program
from tests.portability.sanitizers import run_sanitized
from tests.toys import LINEAR, ON_POSIX, assert_same_bits, compiled, pictures, points

BRANCHING = """\
input 2x4x5
trunk: conv 9 3 pad=same bias=false; batchnorm; relu
conv 9 3 pad=same; gelu; add trunk; concat trunk
maxpool 2; flatten; dropout 0.1; dense 3
train { batch 16; optimizer adam lr=0.01; clip 1 }
"""
TOLERANCE = 1e-4  # in float32, of a tensor's norm
WARNINGS = ("-Wall", "-Wextra", "-Wshadow", "-Werror")
ANSWER = Source("int answer(void) { return ANSWER; }\n")
BUILDS = [
    *(
        pytest.param((name,), chosen, id=f"{name}-{chosen.name}", marks=[ON_LINUX, ON_X86, needs(name)])
        for name in ("gcc", "clang")
        for chosen in (AVX2, AVX512)
    ),
    pytest.param(ZIG, NEON, id="zig-NEON"),
]


def assert_near(actual, expected, what):
    assert np.linalg.norm(actual - expected) <= TOLERANCE * np.linalg.norm(expected), what


def every_kernel():
    return convgen.compile(EVERY_KERNEL, target="cpu", threads=2)


def only_on_path(monkeypatch, folder, *programs):
    for program in programs:
        (folder / program).symlink_to(shutil.which(program))
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("CC", raising=False)


@ON_LINUX
@pytest.mark.parametrize(
    ("name", "programs"),
    [
        pytest.param("gcc", ("gcc", "as", "ld"), marks=needs("gcc"), id="gcc"),
        pytest.param("clang", ("clang", "ld"), marks=needs("clang"), id="clang"),
        pytest.param("zig cc", (), id="zig"),
    ],
)
@pytest.mark.sweep(every=3)
def test_each_compiler_alone_gives_the_same_gradients(name, programs, tmp_path, monkeypatch):
    reference = compiled(tmp_path, BRANCHING, threads=1, precision="float64")
    expected_loss, expected = reference.gradients(*pictures(15))
    only_on_path(monkeypatch, tmp_path, *programs)
    model = compiled(tmp_path, BRANCHING, threads=3)
    loss, gradients = model.gradients(*pictures(15))
    assert model.state.engine().description.endswith(f"{name})")
    assert_near(loss, expected_loss, "the loss")
    for key, gradient in expected.items():
        assert_near(gradients[key], gradient, key)


def test_no_compiler_at_all_names_the_extra(tmp_path, monkeypatch):
    only_on_path(monkeypatch, tmp_path)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(convgen.Error, match=r"no C compiler.*`cc` extra"):
        compiled(tmp_path, LINEAR).step(*points(4))


@pytest.mark.parametrize("chosen", [AVX2, AVX512, NEON], ids=lambda chosen: chosen.name)
def test_one_network_uses_every_algorithm(chosen, monkeypatch):
    used = record_algorithms(monkeypatch)
    generated(every_kernel(), chosen)
    assert used == ALGORITHMS - ({"planar"} if chosen is NEON else set())  # four lanes gain nothing by planes


@pytest.fixture(scope="module")
def assemble(tmp_path_factory):
    """Gives the assembly, and fails on any warning."""

    @cache
    def assemble(text, compiler, chosen):
        path = tmp_path_factory.mktemp("assembly") / "model.c"
        path.write_text(assembly.marked(text), encoding="utf-8")
        quiet = ["-Wno-unused-command-line-argument"] if compiler == ZIG else []  # about zig's own -c
        compile_for(chosen, compiler, *WARNINGS, *quiet, "-g0", "-S", path, "-o", path.with_suffix(".s"))
        return path.with_suffix(".s").read_text(encoding="utf-8")

    return assemble


@pytest.mark.parametrize(("compiler", "chosen"), BUILDS)
@pytest.mark.sweep(every=5)
def test_no_warnings(compiler, chosen, assemble):
    assert "convgen_run:" in assemble(generated(every_kernel(), chosen), compiler, chosen)


@pytest.mark.parametrize(
    ("compiler", "chosen", "flag", "instructions"),
    [
        pytest.param(("gcc",), AVX2, "-mavx2", "vpmaddwd", marks=[ON_LINUX, ON_X86, needs("gcc")]),
        pytest.param(("gcc",), AVX2, "-mavxvnni", "vpdpwssd", marks=[ON_LINUX, ON_X86, needs("gcc")]),
        pytest.param(("clang",), AVX512, "-march=cooperlake", "vpdpwssd vdpbf16ps", marks=[ON_X86, needs("clang")]),
        (ZIG, NEON, "-mcpu=neoverse_v1", "bfdot"),
    ],
)
def test_16_bit_products_take_their_instructions(compiler, chosen, flag, instructions, tmp_path):
    model = compiled(tmp_path, "input 64x8x8; conv 64 3 pad=1; conv 64 1", loss="mse", precision="bfloat16")
    source = generated(model, replace(chosen, bfloat16_dots=2, int16_dots=2))
    (tmp_path / "model.c").write_text(source, encoding="utf-8")
    quiet = ["-Wno-unused-command-line-argument"] if compiler == ZIG else []
    compile_for(
        chosen, compiler, flag, *WARNINGS, *quiet, "-g0", "-S", tmp_path / "model.c", "-o", tmp_path / "model.s"
    )
    assert set(instructions.split()) <= set((tmp_path / "model.s").read_text(encoding="utf-8").split())


@pytest.mark.parametrize(("compiler", "chosen"), BUILDS)
@pytest.mark.slow
def test_hot_loops_do_not_spill(compiler, chosen, assemble):
    text = generated(every_kernel(), chosen)
    spills, kernels = assembly.spills(assemble(text, compiler, chosen)), assembly.tiled_kernels(text)
    assert {name: moves for name, moves in spills.items() if moves} == {}
    # Compilers unroll the shortest loops away.
    assert len(kernels & set(spills)) > 0.6 * len(kernels), f"found no loop in {kernels - set(spills)}"


@pytest.mark.parametrize(("compiler", "chosen"), [BUILDS[0], BUILDS[-1]])
def test_a_tile_beyond_the_registers_is_seen_to_spill(compiler, chosen, assemble):
    text = f"""
        #define FORGET(pointer) __asm__("" : "+r"(pointer))
        typedef float vec __attribute__((vector_size({chosen.vector_bytes})));
        enum {{ SUMS = {chosen.registers + 4} }};
        #define FOR_TILE _Pragma("GCC unroll 64") for (int i = 0; i < SUMS; i++)
        void tile(vec *out, const float *in, const vec *w, long depth) {{
          vec sums[SUMS];
          FOR_TILE sums[i] = out[i];
          for (long k = 0; k < depth; k++, in += SUMS) {{
            FORGET(in);
            FOR_TILE sums[i] += in[i] * w[k];
          }}
          FOR_TILE out[i] = sums[i];
        }}
    """
    assert assembly.spills(assemble(text, compiler, chosen))["tile"]


@ON_LINUX
@needs("gcc")
@pytest.mark.slow
def test_the_sanitisers_find_nothing():
    assert run_sanitized(0, "--model", EVERY_KERNEL) == 0


@needs("qemu-aarch64")
@pytest.mark.skipif(not ARM_LIBRARIES.is_dir(), reason="needs libc6-arm64-cross")
@pytest.mark.slow
def test_neon_under_qemu_agrees_with_this_machine(tmp_path):
    model, random = every_kernel(), np.random.default_rng(0)
    state, count = model.state, model.definition.settings.batch - 1
    x = random.standard_normal((count, *state.input_shape), np.float32)
    y = random.integers(state.output_shape[0], size=count)
    engine, module, views = state.engine(), state.module, state.engine().interface.state
    before = np.zeros(engine.interface.state_bytes, np.uint8)
    for tensor, view in views.items():
        before[view.start : view.stop] = view.encode(engine.read(tensor))
    step_inputs = state.step_inputs(engine.interface, np.full(1, state.settings.optimizer.rate))

    (tmp_path / "model.c").write_text(generated(model, NEON), encoding="utf-8")
    sizes = [f"-DSAMPLES={count}", f"-DINPUT_SIZE={x[0].size}", f"-DOUTPUT_SIZE={state.output_shape[0]}"]
    sizes.append(f"-DSTATE_BYTES={before.size}")
    compile_for(NEON, ZIG, *sizes, "-s", "-I", tmp_path, HERE / "driver.c", "-o", tmp_path / "driver", "-lm")
    given = b"".join(map(bytes, (before, step_inputs, x, y)))
    output = run_program("qemu-aarch64", "-L", ARM_LIBRARIES, tmp_path / "driver", input=given)
    predictions, after = np.split(np.frombuffer(output, np.uint8), [-before.size])

    assert_near(predictions.view(np.float32), model.predict(x).ravel(), "the predictions")
    model.step(x, y)
    tensors = {variable.name: variable.tensor for variable in module.variables}
    tensors |= {f"the gradient of {variable.name}": part for variable, part in module.gradients.parts.items()}
    for name, tensor in tensors.items():
        assert_near(views[tensor].decode(after[views[tensor].start : views[tensor].stop]), engine.read(tensor), name)


@pytest.fixture
def toolchain(tmp_path, monkeypatch):
    """One that builds `ANSWER` into an empty cache."""
    monkeypatch.setenv("CONVGEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CFLAGS", "-DANSWER=1")
    return find_toolchain()


def answer(library):
    return ctypes.CDLL(str(library)).answer()


def test_another_flag_rebuilds(toolchain, monkeypatch):
    first = toolchain.build(ANSWER)
    built_at = first.stat().st_mtime_ns
    assert find_toolchain().build(ANSWER).stat().st_mtime_ns == built_at
    monkeypatch.setenv("CFLAGS", "-DANSWER=2")
    assert (answer(first), answer(find_toolchain().build(ANSWER))) == (1, 2)


@ON_LINUX
@needs("gcc", "clang")
def test_another_compiler_rebuilds(toolchain, monkeypatch):
    source = Source("#ifdef __clang__\n#undef ANSWER\n#define ANSWER 2\n#endif\n" + ANSWER.support)
    for name, expected in (("gcc", 1), ("clang", 2)):
        monkeypatch.setenv("CC", name)
        assert answer(find_toolchain().build(source)) == expected


def test_another_processor_rebuilds(toolchain):
    """The command is the same there, and only the compiler's macros tell."""
    elsewhere = replace(toolchain, macros=(*toolchain.macros, "#define __OTHER_INSTRUCTIONS__ 1"))
    assert elsewhere.build(ANSWER) != toolchain.build(ANSWER)


def test_another_header_generates_again(tmp_path, monkeypatch):
    templates = shutil.copytree(TEMPLATES, tmp_path / "templates")
    monkeypatch.setattr(build_cache, "TEMPLATES", templates)
    before = build_cache.compiler_fingerprint.__wrapped__()
    (templates / "backends/cpu/vector.h").write_text("// changed\n")
    assert build_cache.compiler_fingerprint.__wrapped__() != before


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_off_library_is_rebuilt(kept, toolchain):
    library = toolchain.build(ANSWER)
    whole = library.read_bytes()
    library.write_bytes(whole[: int(kept * len(whole))])
    rebuilt = toolchain.build(ANSWER)
    assert rebuilt.stat().st_size == len(whole)
    assert answer(rebuilt) == 1


def test_two_builds_at_once(toolchain):
    both_at_work = Barrier(2, timeout=60)

    def build(path):
        both_at_work.wait()
        shutil.copy(toolchain.build(ANSWER), path)

    with ThreadPoolExecutor(2) as pool:
        libraries = list(pool.map(lambda _: build_cache.cached(("twice",), ".so", build), range(2)))
    assert [answer(library) for library in libraries] == [1, 1]
    assert not [path for path in build_cache.cache_folder().glob("*/*") if path.is_dir()]


def test_only_what_a_call_needs_is_built(tmp_path, monkeypatch):
    built, build = [], Toolchain.build
    monkeypatch.setattr(Toolchain, "build", lambda self, text: built.append(str(text)) or build(self, text))
    model, (x, y) = compiled(tmp_path, BRANCHING, threads=3), pictures(16)
    before = model.predict(x)
    assert ["weight_grad" in text for text in built] == [False]
    model.gradients(x, y)  # takes a larger workspace, so the weights must be packed again
    np.testing.assert_array_equal(model.predict(x), before)
    model.step(x, y)
    model.evaluate((x, y))
    assert ["weight_grad" in text for text in built] == [False, True]


@pytest.mark.parametrize("cores", [1, 2, 64])
def test_units_hold_each_kernel_once(cores):
    source = library_source(every_kernel(), AVX2)
    hot = [unit.text for unit in compilation_units(source, cores) if unit.is_hot]
    assert {"".join(hot).count(kernel.definition) for kernel in source.kernels} == {1}
    assert len(hot) >= min(cores, 8)


def trained(model, steps):
    for seed in range(steps):
        model.step(*pictures(16 - seed % 3, seed))
    return model.tensors()


def test_the_same_seed_and_threads_give_the_same_bits(tmp_path):
    """Two models train at once, so that their threads meet in ever other orders."""
    models = [compiled(tmp_path, BRANCHING, threads=3, seed=5) for _ in range(3)]
    alone = trained(models.pop(), 50)
    with ThreadPoolExecutor(2) as pool:
        for tensors in pool.map(trained, models, [50, 50]):
            assert_same_bits(tensors, alone)


@ON_POSIX
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_still_train(tmp_path):
    model = compiled(tmp_path, BRANCHING, threads=3)
    trained(model, 1)  # starts the threads, which the child will lack
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(trained(model, 2)))
    child.start()
    try:
        assert receiver.poll(60), "the child hangs, or has failed"
        assert_same_bits(receiver.recv(), trained(model, 2))
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize("flushing", [False, True])
def test_the_callers_denormal_mode_is_restored(flushing, tmp_path):
    model, denormal = compiled(tmp_path, BRANCHING, threads=3), np.float32(1e-40)
    assert torch.set_flush_denormal(flushing)
    try:
        model.step(*pictures(16))
        model.predict(pictures(1)[0])
        assert (denormal * np.float32(2)).view(np.uint32).any() != flushing
    finally:
        torch.set_flush_denormal(False)


def test_fast_math_in_cflags_changes_no_result(tmp_path, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-O2 -funsafe-math-optimizations -ffinite-math-only")
    (tmp_path / "soft.net").write_text("input 3; relu; softmax")
    scores = convgen.compile(tmp_path / "soft.net", target="cpu", threads=1).predict([[1, 2, 4], [1, np.nan, 0]])
    np.testing.assert_allclose(scores[0], np.exp([1, 2, 4]) / np.exp([1, 2, 4]).sum(), rtol=1e-6)
    assert np.isnan(scores[1]).all()
