"""Training on MPI ranks, which `mpiexec` starts on this machine."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import convgen
from convgen import cli
from convgen.runtime.cuda import device as cuda_device
from convgen.util.cores import usable_cores
from tests import emulator
from tests.several.toys import PETS, pets, with_gaps
from tests.toys import NOISY, SEGMENTER, assert_same_bits, compiled, masks, metrics, pictures, write_idx, write_model

ROOT = Path(__file__).parents[2]
MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs the mpi extra")
NORMALISED = "input 2x4x5; batchnorm momentum=1; conv 3 1; train { batch 8; normalize none; epochs 1 }"
MUON = "input 2x4x5; conv 3 1; train { batch 8; epochs 1; optimizer muon 0.1 ns_steps=1 }"
# Of 27 samples, the last batch has three. Of 25 it has one, which leaves a rank with none.
CASES = {
    "uneven": (SEGMENTER, 27, "cpu"),
    "idle": (SEGMENTER, 25, "cpu"),
    "on_gpu": (SEGMENTER, 25, "cuda"),
    "normalised": (NORMALISED, 7, "cpu"),
    "muon": (MUON, 25, "cpu"),
    "heads": (PETS.replace("batchnorm; ", "").replace("adam", "sgd"), 27, "cpu"),
}


def launch(*arguments):
    return subprocess.Popen(
        [MPIEXEC, "-n", "2", sys.executable, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )


def ending_of(job):
    with job:
        try:
            output = job.communicate(timeout=120)[0]
        finally:
            job.kill()
    return job.returncode, output


def data_for(case, count):
    """Some shards count for little, or nothing."""
    if case == "heads":
        return [(x, with_gaps(y)) for x, y in (pets(count), pets(13, 1))]
    x, y = masks(count)
    has_void = CASES[case][0] is SEGMENTER
    y[: count // 3] = 255 if has_void else 0
    return ((x, y), masks(13, seed=1)) if has_void else ((x, y % 3), None)


def train_cases(folder, distributed):
    folder = Path(folder)
    if distributed and cuda_device.why_unusable():
        emulator.install(pytest.MonkeyPatch())
    for name, (text, count, target) in CASES.items():
        options = {"threads": 1, "precision": "float32", "distributed": distributed}
        model = compiled(folder / str(os.getpid()), text, target if distributed else "cpu", **options)
        training, validation = data_for(name, count)
        model.fit(training, validation=validation, out=folder / name, progress=False)
        model.save(folder / f"{name}-{model.state.world.rank}.safetensors")
    if distributed:
        disagree(folder / str(os.getpid()), model.state.world.rank)


def disagree(folder, rank):
    for name, text, settings, arguments in [
        ("seed", SEGMENTER, {"seed": rank}, {}),
        ("optimizer", SEGMENTER, {"optimizer": f"sgd lr={rank + 1}"}, {}),
        ("epochs", SEGMENTER, {}, {"epochs": rank + 1}),
        ("layers", SEGMENTER.replace("tanh", ["tanh", "relu"][rank]), {}, {}),
    ]:
        with pytest.raises(convgen.Error, match=f"ranks 0 and 1 differ in `{name}`"):
            compiled(folder, text, "cpu", distributed=True, **settings).fit(masks(8), **arguments)
    model = compiled(folder, SEGMENTER, "cpu", threads=1, precision="float32", distributed=True)
    with model.trainer(masks(8)) as trainer:  # as if the second rank's processor rounded differently
        trainer.run(np.arange(8))
        model.state.write({model.state.trainable[1]: np.full(4, rank)})
        trainer.finish_epoch()
    assert not model.parameters()["conv1.bias"].any()


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """The job also checks that ranks which disagree are refused, and that those which drift are brought back."""
    folder = tmp_path_factory.mktemp("cases")
    train_cases(folder / "one", distributed=False)
    code = (
        "import sys; from tests.distributed.test_ranks import train_cases; train_cases(sys.argv[1], distributed=True)"
    )
    assert ending_of(launch("-c", code, folder / "two")) == (0, "")
    return folder


@needs_mpi
@pytest.mark.parametrize("name", ["uneven", "idle", "on_gpu", "muon", "heads"])
@pytest.mark.sweep(every=3)
def test_two_ranks_give_the_weights_of_one(cases, name):
    """With dropout, augmentation, class weights, ignored pixels, missing labels and clipping."""
    one, two = (convgen.load(cases / ranks / name).tensors() for ranks in ("one", "two"))
    for tensor in one:
        np.testing.assert_allclose(two[tensor], one[tensor], rtol=1e-4, atol=1e-5)
    for line, other in zip(*(metrics(cases / ranks / name, timed=False) for ranks in ("one", "two")), strict=True):
        assert other == {key: value and pytest.approx(value, rel=1e-4) for key, value in line.items()}
    assert_same_bits(convgen.load(cases / "two" / f"{name}-1.safetensors").tensors(), two)


@needs_mpi
def test_running_statistics_are_the_mean_of_the_ranks(cases, tmp_path):
    x, y = masks(7)
    with compiled(tmp_path, NORMALISED, threads=1).trainer((x, y % 3)) as trainer:
        shards = np.split(x[trainer.shuffled()].astype(float), [3])
    first, second = (convgen.load(cases / "two" / f"normalised-{rank}.safetensors").tensors() for rank in range(2))
    assert_same_bits(first, second)
    variance = sum(len(shard) / 7 * shard.var(axis=(0, 2, 3), ddof=1) for shard in shards)
    np.testing.assert_allclose(first["batchnorm1.running_mean"], x.mean(axis=(0, 2, 3)), rtol=1e-5)
    np.testing.assert_allclose(first["batchnorm1.running_var"], variance, rtol=1e-5)


@needs_mpi
@pytest.mark.slow
def test_a_job_that_fails_or_is_stopped_says_so_once_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_idx(tmp_path / "data", *pictures(50))
    cli.main(["compile", str(write_model(tmp_path, NOISY)), "--data=data", "--target=cpu"])
    trainer = Path("build/toy/train.py")

    def with_mishap(epoch, statement):
        """The second rank has it, after an epoch's first step."""
        line = "                bar.update(len(samples))\n"
        mishap = f"                if (epoch, trainer.learner.team.rank) == ({epoch}, 1): {statement}\n"
        edited = trainer.read_text().replace("seconds=0.05", "seconds=0").replace(line, line + mishap)
        trainer.with_name("edited.py").write_text("import os\n" + edited)
        return trainer.with_name("edited.py")

    status, output = ending_of(launch(trainer, "--out=whole"))
    assert status == 0
    assert output.count(f"({max(1, usable_cores() // 2)} thread") == output.count("in each of 2 ranks") == 1
    assert output.count("epoch 4: loss") == 1

    status, output = ending_of(launch(trainer, "--out=whole"))
    assert (status, output.count("already holds a run"), "Abort" in output) == (2, 1, False)

    status, output = ending_of(launch(with_mishap(2, "raise MemoryError")))
    assert status == 2
    assert "rank 1 of 2, on" in output
    assert "failed: out of memory\nThe job ends here. --resume continues" in output

    status, output = ending_of(launch(with_mishap(3, f"os.kill(os.getpid(), {signal.SIGTERM:d})"), "--resume"))
    assert (status, output.count("Stopped after step 2 of epoch 3"), "Abort" in output) == (143, 1, False)

    assert ending_of(launch(with_mishap(4, f"os.kill(os.getpid(), {signal.SIGKILL:d})"), "--resume"))[0]
    assert ending_of(launch(trainer, "--resume"))[0] == 0
    assert_same_bits(convgen.load("runs/toy").tensors(), convgen.load("whole").tensors())
    assert metrics(Path("runs/toy"), timed=False) == metrics(Path("whole"), timed=False)


def test_mpi_is_loaded_only_under_a_launcher(tmp_path):
    code = (
        "import sys, convgen; sys.modules['mpi4py'] = None\n"
        "try: convgen.compile(sys.argv[1], distributed=True)\n"
        "except convgen.Error as error: print(error)"
    )
    command = [sys.executable, "-c", code, write_model(tmp_path)]
    assert subprocess.check_output(command, text=True) == ""
    message = subprocess.check_output(command, text=True, env=os.environ | {"PMI_SIZE": "2"})
    assert "training on 2 ranks needs MPI" in message
    assert "its `mpi` extra" in message
