"""Runs the cells of the tables in docs/combinations.md: pytest tests/combinations -m slow"""

import platform
from functools import cache

import pytest
from huggingface_hub import constants

import convgen
from convgen import profiling
from convgen.backends.cpu import peaks
from convgen.language import read_model
from tests.combinations import stand_ins
from tests.combinations.cells import CELLS, MESSAGES, REFUSED, WORKS, trials
from tests.combinations.checks import CHECKS
from tests.combinations.projects import TRAITS, Projects
from tests.distributed.test_ranks import needs_mpi
from tests.portability.builds import ON_LINUX, needs
from tests.portability.devices import ARM_GCC, WITH_NEWLIB

MARKS = {"MPI": [needs_mpi], "Cortex-M4": [needs(ARM_GCC, "qemu-system-arm"), WITH_NEWLIB]}
SCENARIOS = {
    "a detector in bfloat16 on two ranks, resumed": ({"detector", "bfloat16", "MPI"}, ["detector", "MPI", "--resume"]),
    "a pretrained backbone with two heads, quantised and exported": (
        {"pretrained", "outputs", "int8"},
        ["pretrained", "int8", "predict", "ONNX export", "C export"],
    ),
    "a 3-D network from PyTorch": ({"3-D", "map", "from_torch"}, ["from_torch", "predict", "evaluate"]),
    "a streaming int8 keyword model": ({"sound", "causal", "int8"}, ["int8", "causal", "Cortex-M4"]),
}
pytestmark = [ON_LINUX, needs("gcc")]


def case(*values, names, label):
    return pytest.param(*values, id=label, marks=[mark for name in names for mark in MARKS.get(name, ())])


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("projects")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "hub")}.items():
            patch.setenv(name, value)  # for the ranks
            patch.setattr(constants, name, value)
        # Building takes most of the time, and is quickest in one piece and with no intrinsics.
        patch.setenv("CFLAGS", "-O0" + " -march=x86-64" * (platform.machine() == "x86_64"))
        patch.setenv("LOKY_MAX_CPU_COUNT", "1")
        patch.setattr(profiling.profile, "__defaults__", (0,))  # seconds
        patch.setattr(peaks, "measure", cache(peaks.measure))
        stand_ins.narrow_everything(patch)
        yield Projects(folder)


def attempt(projects, traits, names, monkeypatch):
    if "CUDA" in traits:
        stand_ins.provide_gpu(monkeypatch)
    for name in names:
        projects(traits).passed(CHECKS[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("traits", "name"),
    [
        case(traits, name, names={*traits, name}, label=f"{'+'.join(sorted(traits))}: {name}")
        for traits, name in trials()
    ],
)
def test_it_works(traits, name, projects, monkeypatch):
    attempt(projects, traits, [name], monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("pair", [case(pair, names=pair, label=" with ".join(pair)) for pair in REFUSED])
def test_it_is_refused_with_the_reason(pair, projects, monkeypatch):
    traits = TRAITS.intersection(pair)
    with pytest.raises(convgen.Error) as refusal:
        read_model(projects(traits).own_file)  # a model that cannot be has no data either
        attempt(projects, traits, pair[::-1], monkeypatch)
    assert REFUSED[pair] in str(refusal.value).replace("`", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("traits", "names"), [case(*each, names={*each[0], *each[1]}, label=label) for label, each in SCENARIOS.items()]
)
def test_a_scenario(traits, names, projects, monkeypatch):
    attempt(projects, traits, names, monkeypatch)


def test_the_tables_have_every_check_and_reason():
    assert {name for pair in CELLS for name in pair} == CHECKS.keys()
    assert {*CELLS.values()} == {WORKS, *MESSAGES}
