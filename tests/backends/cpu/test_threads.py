"""How many threads a model takes, and how they share cores with others."""

import io
import os
import sys
import time
from pathlib import Path

import pytest
from loky.backend import context

import convgen
from convgen.distributed.process_group import ProcessGroup
from convgen.util import cores
from convgen.util.cores import usable_cores
from tests.toys import assert_same_bits, compiled, in_a_child, pictures

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cgroups, affinity and /proc"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]


@pytest.fixture
def quota(monkeypatch, tmp_path):
    """A host of 64 cores, on which a container has the quota that this sets."""
    files, exists = {}, os.path.exists
    monkeypatch.setattr(cores, "_PROC", tmp_path)
    monkeypatch.delenv("LOKY_MAX_CPU_COUNT", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(os.path, "exists", lambda path: path in files or exists(path))
    monkeypatch.setattr(context, "_count_physical_cores", lambda *_: (64, None))
    monkeypatch.setattr(context, "open", lambda path: io.StringIO(files[path]), raising=False)
    return lambda text: files.update({"/sys/fs/cgroup/cpu.max": text})


@pytest.mark.parametrize(("limit", "threads"), [("300000 100000", 3), ("50000 100000", 1), ("max 100000", 64)])
def test_the_default_follows_a_containers_quota(tmp_path, quota, limit, threads):
    quota(limit)
    assert compiled(tmp_path).state.options.threads == threads


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("root", "limits", "threads"),
    [
        ("/", {"pods/a/job": 3}, 3),
        ("/", {"pods": 2.5, "pods/a": 6, "pods/a/job": None, "pods/b": 1}, 3),
        ("/", {"pods/a/job": None}, 64),
        ("/pods/a", {".": 8, "job": 5}, 5),
        ("/elsewhere", {"pods/a/job": 3}, 64),
    ],
)
def test_the_least_quota_of_nested_cgroups_counts(tmp_path, quota, version, root, limits, threads):
    quota("max 100000")
    mount = tmp_path / "mount"
    kind, line = ("cgroup", "4:cpu,cpuacct:/pods/a/job") if version == 1 else ("cgroup2", "0::/pods/a/job")
    (tmp_path / "cgroup").write_text(f"5:cpuset:/other\n{line}\n" if version == 1 else line)
    (tmp_path / "mountinfo").write_text(
        f"20 1 8:1 / / rw - ext4 /dev/sda1 rw\n31 20 0:27 {root} {mount} rw shared:9 - {kind} cgroup rw\n"
    )
    for name, limit in limits.items():
        (folder := mount / name).mkdir(parents=True, exist_ok=True)
        microseconds = limit and int(limit * 50_000)
        if version == 1:
            (folder / "cpu.cfs_quota_us").write_text(f"{microseconds or -1}\n")
            (folder / "cpu.cfs_period_us").write_text("50000\n")
        else:
            (folder / "cpu.max").write_text(f"{microseconds or 'max'} 50000\n")
    assert usable_cores() == threads


@pytest.mark.parametrize(("sharers", "threads"), [(2, 4), (3, 2), (9, 1)])
def test_ranks_share_their_machines_cores(quota, sharers, threads):
    quota("800000 100000")
    world = ProcessGroup()
    world.core_sharers = sharers
    assert usable_cores(world.core_sharers) == threads


def test_two_trainers_on_one_core_give_the_bits_of_one_alone(tmp_path):
    alone, model = (compiled(tmp_path, threads=2, epochs=10) for _ in range(2))
    alone.fit(pictures(64), progress=False)

    def two_at_once():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        other = os.fork()
        model.fit(pictures(64), out=tmp_path / ("first" if other else "second"), progress=False)
        assert not other or os.waitpid(other, 0)[1] == 0

    assert not in_a_child(two_at_once)
    for run in ("first", "second"):
        assert_same_bits(convgen.load(tmp_path / run).tensors(), alone.tensors())


def test_idle_threads_sleep(tmp_path):
    model, tasks = compiled(tmp_path, threads=2), Path("/proc/self/task")
    model.state.engine().build_ahead()
    before = set(tasks.iterdir())
    model.step(*pictures(16))
    (worker,) = set(tasks.iterdir()) - before
    deadline = time.monotonic() + 60
    while "State:\tS" not in (worker / "status").read_text():
        assert time.monotonic() < deadline, "it still spins"
        time.sleep(0.01)
