"""The scripts that run in a builder, as far as they can be tried without one."""

import importlib
import os
import sys
import zipfile
from types import SimpleNamespace

import pytest

from imgbuild.fetch.recipes import HUNG, NO_KERNELS
from imgbuild.host.files import shipped
from support.sources import write_tree
from support.wheels import make_wheel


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


@pytest.mark.parametrize(
    ("given", "required", "wanted"),
    [
        (gencodes(60, 70), [90], gencodes(90)),
        (gencodes(80, 90), [75, 86], gencodes(80)),
        (gencodes("90a"), [100], gencodes("90a")),
        (["-arch=sm_70"], [90], ["-arch=sm_70"]),
    ],
)
def test_a_fixed_list_gains_only_a_newer_gpu_that_the_spec_names(script, given, required, wanted):
    assert script("compilers").for_gpus(given, required, required) == wanted


@pytest.mark.parametrize(
    ("flag", "wanted"),
    [
        ("-std=c++17", "-std=c++20"),
        ("--std=c++14", "--std=c++20"),
        ("-std=gnu++1z", "-std=gnu++20"),
        ("-std=c++23", "-std=c++23"),
        ("-std=c11", "-std=c11"),
    ],
)
def test_what_includes_torch_gets_at_least_its_cpp_standard(script, flag, wanted):
    for_torch, include = script("compilers").for_torch, "-I/opt/venv/site-packages/torch/include"
    assert for_torch([include, flag], 20) == [include, wanted]
    assert for_torch(["-Ithird_party", flag], 20) == ["-Ithird_party", flag]


def test_a_setup_py_sees_a_card_for_each_architecture_and_torch_sees_none(script):
    names = ("is_available", "device_count", "current_device", "get_device_name")
    names += ("get_device_capability", "get_device_properties")
    torch = SimpleNamespace(cuda=SimpleNamespace(**dict.fromkeys(names, lambda: False)))
    script("hooks").show_gpus(torch, [80, 120])
    cards = [torch.cuda.get_device_capability(it) for it in range(torch.cuda.device_count())]
    assert (torch.cuda.is_available(), cards) == (True, [(8, 0), (12, 0)])
    assert torch.cuda.is_bf16_supported(including_emulation=False)
    assert eval("torch.cuda.is_available()", {"__name__": "torch.utils", "torch": torch}) is False
    asks = "if torch.cuda.is_available(): use(torch.cuda.get_device_capability())"
    assert script("hooks").wants_a_gpu(asks)
    assert not script("hooks").wants_a_gpu(f"{asks}\nelse: use(os.environ['CUDA_ARCH_LIST'])")


def test_only_an_empty_wheel_gets_the_projects_loose_code(script, tmp_path):
    loose = script("loose_code")
    files = ["setup.py", "train.py", "datasets/deep/a.py", "datasets/labels.txt", "assets/a.png"]
    project = write_tree(tmp_path / "project", dict.fromkeys(files, ""))
    full, empty = make_wheel(tmp_path, "full", files={"full.py": ""}), tmp_path / "lab-1-py3-none-any.whl"
    with zipfile.ZipFile(empty, "w") as wheel:
        wheel.writestr("lab-1.dist-info/RECORD", "")
    arguments = (project, loose.loose_files(project), tmp_path / "filled.whl")
    assert loose.fill_if_empty(full, *arguments) == full
    with zipfile.ZipFile(loose.fill_if_empty(empty, *arguments)) as wheel:
        assert wheel.read("lab.source.pth") == b"lab.source\n"
        assert {it for it in wheel.namelist() if it.startswith("lab.source/")} == {
            f"lab.source/{it}" for it in files[1:4]
        }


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
