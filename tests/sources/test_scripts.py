"""The scripts that run in a builder, as far as they can be tried without one."""

import importlib
import os
import sys

import pytest

from imgbuild.fetch.recipes import HUNG, NO_KERNELS
from imgbuild.host.files import shipped
from support.sources import write_tree


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(shipped("templates") / "source")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return importlib.import_module


def gencodes(*numbers):
    return [f"-gencode=arch=compute_{it},code=sm_{it}" for it in numbers]


@pytest.mark.parametrize(
    ("given", "gpus", "wanted"),
    [
        (gencodes(75, 80, 87, 90), [90], gencodes(90)),
        (["-gencode", "arch=compute_80,code=sm_80", *gencodes(90)], [86], gencodes(80)),
        (gencodes(80, "90a"), [90], gencodes("90a")),
        (
            [*gencodes(70), "-gencode=arch=compute_80,code=compute_80"],
            [90],
            ["-gencode=arch=compute_80,code=compute_80"],
        ),
        (gencodes(70), [90], gencodes(70)),
        ([], [80, 90], gencodes(80, 90)),
        (["-arch=native"], [90], gencodes(90)),
        (["-arch", "sm_80"], [90], ["-arch=sm_80"]),
        (["-ptx"], [80, 90], ["-ptx"]),
    ],
)
def test_nvcc_compiles_for_the_wanted_gpus_and_no_others(script, given, gpus, wanted):
    assert script("compilers").for_gpus(["-c", "a.cu", *given], gpus) == ["-c", "a.cu", *wanted]


def test_nothing_is_compiled_for_this_machine_alone(script):
    words = script("compilers").for_any_host(["-march=native", "-mtune=native", "-DA", "-O3"], {"-DA": "-DB"})
    assert ("native" in " ".join(words), words[0][:7], words[-2:]) == (False, "-march=", ["-DB", "-O3"])


@pytest.mark.parametrize(
    ("limits", "jobs"),
    [
        ({}, 20),
        ({"memory.max": "max", "cpu.max": "max 100000"}, 20),
        ({"memory.max": "11000000000"}, 2),
        ({"memory/memory.limit_in_bytes": "1000"}, 1),
        ({"cpu.max": "300000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 20),
    ],
)
def test_jobs_are_limited_by_cores_and_memory(script, tmp_path, monkeypatch, limits, jobs):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    write_tree(tmp_path, {"proc/meminfo": "MemAvailable:  100000000 kB\n"})
    write_tree(tmp_path / "sys/fs/cgroup", limits)
    assert script("supervisor").parallel_jobs(5, tmp_path) == jobs


def test_a_build_that_does_nothing_is_ended(script, tmp_path, monkeypatch):
    supervisor = script("supervisor")
    monkeypatch.setattr(supervisor, "IDLE_SECONDS", 0.2)
    with pytest.raises(script("job").Failure, match="printed and computed nothing") as caught:
        supervisor.supervise(["sleep", "600"], tmp_path, {**os.environ, "MAX_JOBS": "1"}, 600)
    assert (caught.value.status, script("job").NO_KERNELS) == (HUNG, NO_KERNELS)
