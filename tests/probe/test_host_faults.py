"""What is wrong with a host is never held against the image. A double of the driver plants each fault."""

import getpass
import json
import subprocess
from types import SimpleNamespace

import pytest

from imgbuild.check import gpu, loader, process
from imgbuild.check import linking as paths
from imgbuild.check.frameworks import TRITON
from imgbuild.check.gpu import Survey, gpu_tier, hiding_unfit, only_visible, planned_work, survey_gpus
from imgbuild.check.host_faults import host_remedy
from imgbuild.check.inventory import Inventory
from imgbuild.check.linking import check_driver_files
from imgbuild.check.main import summarise
from imgbuild.check.process import ProcessRunner
from imgbuild.check.results import Check, Finding, conclude, table
from imgbuild.check.workers import Fault, api
from imgbuild.context import Context
from imgbuild.probe import host
from imgbuild.probe.host import check_environment, host_checks, host_gpus
from imgbuild.probe.model import ProbeOptions
from support.engines import require_root
from support.environments import Result, shared_object
from support.wheels import make_wheel


@pytest.mark.parametrize(
    ("setting", "reason", "remedy"),
    [
        ({"DOUBLE_FAIL": "cuInit:803"}, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "reboot"),
        ({"DOUBLE_FAIL": "cuInit:12345"}, "status 12345", "nvidia-smi"),
        ({"DOUBLE_CUDA": 11040}, "too old for CUDA 12, which needs 525.60.13", "Upgrade the host's driver"),
        ({"DOUBLE_SM": 35}, "(Double 0, sm_35) is not served by", "files.architectures"),
        ({"DOUBLE_FAIL": "cuMemAlloc_v2:2"}, "is not free", "Free some of the GPU's memory"),
        ({"DOUBLE_FAIL": "cuDevicePrimaryCtxRetain:46"}, "is not free", "exclusive mode"),
    ],
)
def test_it_is_not_run_with_its_reason(small, driver, setting, reason, remedy):
    result = small.check("gpu", LD_LIBRARY_PATH=driver, **setting)
    result.assert_fault("gpu.driver", reason, remedy=remedy, status="skipped")
    assert (result["status"], result["gpu"], result["gpus"]) == ("passed", "not-run", [])
    assert remedy in table(result)
    assert result["gpu.driver"]["origin"] == "host"


def test_a_gpu_that_is_newer_than_the_stack_is_not_run(torch, driver):
    result = torch.check("gpu", LD_LIBRARY_PATH=driver, DOUBLE_SM=120)
    result.assert_fault("gpu.driver", "sm_120) is not served by", remedy="Use a GPU", status="skipped")


@pytest.mark.parametrize(("status", "remedy"), [(34, "off the loader's path"), (804, "cuda-compat")])
def test_a_libcuda_of_the_images_own_still_fails(small, driver, status, remedy):
    result = small.check("gpu", LD_LIBRARY_PATH=driver, DOUBLE_FAIL=f"cuInit:{status}")
    result.assert_fault("gpu.driver", f"({status})", remedy=remedy)
    assert result["gpu"] == "failed"


def test_a_libcuda_of_the_images_own_that_does_not_load_fails(small, tmp_path):
    (tmp_path / "libcuda.so.1").write_text("no library")
    result = small.check("gpu", LD_LIBRARY_PATH=tmp_path)
    result.assert_fault("gpu.driver", "libcuda.so.1", remedy="Remove this libcuda")


@pytest.mark.parametrize("setting", [{"DOUBLE_FAIL": "cuInit:804"}, {}])
def test_a_libcuda_that_the_host_mounts_never_fails_the_image(driver, monkeypatch, setting):
    for name, value in {"LD_LIBRARY_PATH": str(driver), **setting}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(loader, "_mount_points", lambda: {str(driver / "libcuda.so.1")})
    found = survey_gpus(Inventory(None, in_image=True), ProcessRunner(60, None))
    assert (found.driver.status, found.usable) == ("skipped", {})


def test_doctor_judges_the_host_and_so_fails(small, driver, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver))
    monkeypatch.setenv("DOUBLE_CUDA", "11040")
    Result(check_environment(str(small.python), Context(), ProbeOptions()).to_json()).assert_fault(
        "gpu.driver", remedy="Upgrade"
    )


@pytest.fixture
def tier(driver, monkeypatch):
    """Run the trials on two GPUs. The survey is made up, since it lets no double through."""

    def run(limit=60, **variables):
        for name, value in {"LD_LIBRARY_PATH": driver, **variables}.items():
            monkeypatch.setenv(name, str(value))
        inventory = Inventory(None, in_image=False)
        inventory.libraries = []
        gpus = {0: {"name": "first", "architecture": "sm_86"}, 1: {"name": "second", "architecture": "sm_90"}}
        found = gpu_tier(
            inventory, ProcessRunner(limit, None), Survey(Check("gpu.driver", "passed", ""), gpus)
        )
        return Result(summarise(found.checks, found))

    return run


def test_a_wrong_number_on_any_gpu_fails(tier):
    result = tier(DOUBLE_WRONG=1)
    assert result["gpu.kernel"]["summary"].startswith("kernel on GPU 1 (second, sm_90): wrong result")
    assert (result["gpu"], len(result["gpus"])) == ("failed", 2)
    assert (result["gpu.kernel"]["origin"], result["gpu.kernel"]["cause"]) == ("image", "wrong numbers")


def test_a_gpu_that_fills_up_on_the_way_is_left_out(tier):
    result = tier(DOUBLE_FAIL="cuModuleLoadData:2", DOUBLE_ONLY=1)
    result.assert_fault("gpu.host", "GPU 1 (second, sm_90)", remedy="Free some", status="skipped")
    assert [it["name"] for it in result["gpus"]] == ["first"]


@pytest.mark.parametrize("status", [102, 214, 220, 802, 803, 806, 999])
def test_a_gpu_that_breaks_down_on_the_way_is_left_out(tier, status):
    result = tier(DOUBLE_FAIL=f"cuLaunchKernel:{status}", DOUBLE_ONLY=1)
    result.assert_fault("gpu.host", f"({status})", remedy=api.DRIVER_ERRORS[status][1], status="skipped")
    assert (result["status"], len(result["gpus"])) == ("passed", 1)


@pytest.mark.parametrize(("status", "is_lost", "is_the_hosts"), [(719, 1, 1), (719, 0, 0), (700, 1, 0)])
def test_an_error_that_says_little_is_the_hosts_if_the_gpu_is_gone(
    tier, tmp_path, status, is_lost, is_the_hosts
):
    lost = {"DOUBLE_LOST": tmp_path / "lost"} if is_lost else {}
    result = tier(DOUBLE_FAIL=f"cuLaunchKernel:{status}", DOUBLE_ONLY=1, **lost)
    assert result.having("failed", "skipped") == {"gpu.host" if is_the_hosts else "gpu.kernel"}


NVLS = "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error 401"


@pytest.mark.parametrize(
    ("setting", "status", "reason"),
    [
        ({"DOUBLE_RANKS": 2, "DOUBLE_REASON": NVLS}, "skipped", NVLS),
        (
            {"DOUBLE_RANKS": 2, "DOUBLE_REASON": "Connect to 192.0.2.7<4001> failed"},
            "skipped",
            "to HOST<4001>",
        ),
        ({"DOUBLE_RANKS": 1, "DOUBLE_REASON": "Cuda failure 'out of memory'"}, "skipped", "out of memory"),
        ({"DOUBLE_RANKS": 1, "DOUBLE_REASON": "Cuda failure 'invalid argument'"}, "failed", "alone"),
        ({"DOUBLE_RANKS": 2, "DOUBLE_REASON": "Cuda failure 'no kernel image'"}, "failed", "no kernel image"),
        ({"DOUBLE_WRONG": 1}, "failed", "wrong result"),
    ],
)
def test_nccl_is_the_hosts_fault_if_each_gpu_passes_alone(
    tier, torch, math, monkeypatch, driver, setting, status, reason
):
    monkeypatch.setattr(gpu, "library_to_open", lambda inventory, name: math if name == "nccl" else None)
    result = tier(LD_LIBRARY_PATH=f"{driver}:{torch.library_path}", **setting)
    result.assert_fault("gpu.nccl", reason, remedy="", status=status)
    assert (result["gpu.nccl"].get("cause") == "wrong numbers") == ("DOUBLE_WRONG" in setting)


def test_the_real_nccl_gives_its_reason(tier, torch, monkeypatch):
    """It finds that the double is no whole driver."""
    nccl = str(torch.folder("nccl") / "libnccl.so.2")
    monkeypatch.setattr(gpu, "library_to_open", lambda inventory, name: nccl if name == "nccl" else None)
    tier().assert_fault("gpu.nccl", "alone: ncclCommInitAll failed with status 1", "Cuda failure", remedy="")


@pytest.mark.parametrize(
    ("function", "status"),
    [
        ("cudnnCreate", 2),
        ("cudnnCreate", 4003),
        ("cudnnConvolutionForward", 4004),
        ("nvrtcCompileProgram", 1),
    ],
)
def test_a_librarys_lack_of_memory_is_the_hosts(function, status):
    with pytest.raises(Fault) as caught:
        api.raise_for(function, status)
    assert "Free some" in host_remedy(str(caught.value))


WARNED = "W bfc_allocator.cc:291] Allocator (GPU_0_bfc) ran out of memory. This is not a failure."


@pytest.mark.parametrize(
    ("trial", "is_the_hosts"),
    [
        ("raise RuntimeError('CUDA failed with error out of memory')", True),
        ("raise RuntimeError('BFCArena ' * 80 + 'Failed to allocate memory for requested buffer')", True),
        ("raise RuntimeError('Graph execution error:\\n\\nOOM when allocating tensor' + '\\nat' * 30)", True),
        ("raise RuntimeError('RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes')", True),
        ("raise RuntimeError('CUDA failure 999: unknown error ; GPU=0 ; hostname=secret ; file=a.cc')", True),
        ("print('  what():  CUDA error: uncorrectable ECC error encountered\\nframe #0'); os.abort()", True),
        ("raise RuntimeError('RESOURCE_EXHAUSTED: Shared memory size limit exceeded')", False),
        (f"print({WARNED!r}); raise RuntimeError('No algorithm worked!')", False),
        (f"print({WARNED!r}); os.kill(os.getpid(), 11)", False),
        (f"print({WARNED!r}); print('Check failed: cudnn_version'); os.abort()", False),
    ],
)
def test_a_framework_is_judged_by_its_error_and_not_by_its_log(tier, monkeypatch, trial, is_the_hosts):
    code = f"import os, imgbuild.check.workers.gpu as it; it.run = lambda *_: exec({trial!r});"
    monkeypatch.setattr(process, "_START_WORKER", process._START_WORKER.replace(" serve(*", f"{code}serve(*"))
    result = tier()
    assert result.having("failed", "skipped") == {"gpu.host" if is_the_hosts else "gpu.kernel"}
    assert "secret" not in json.dumps(result)


def test_a_trial_that_runs_out_of_time_proves_nothing(tier):
    result = tier(limit=0.5, DOUBLE_FAIL="cuModuleLoadData:0")
    result.assert_fault("gpu.host", "did not finish in time", remedy="--timeout", status="skipped")
    assert (result["status"], result["gpu"], result["gpus"]) == ("passed", "not-run", [])


@pytest.mark.parametrize(
    ("packages", "accept", "is_tried"),
    [({"triton": "3"}, {}, True), ({}, {}, False), ({"triton": "3"}, {"load.triton": "no compiler"}, False)],
)
def test_triton_is_launched_only_where_the_image_promises_it(packages, accept, is_tried):
    inventory = Inventory(SimpleNamespace(packages=packages, accept=accept), in_image=False)
    inventory.compilers = {TRITON: SimpleNamespace(name="triton", requested=False)}
    assert ("triton" in [work.name for work in planned_work(inventory)]) == is_tried


KILLED, FULL = "import os; os.kill(os.getpid(), 9)", "raise OSError(28, 'No space left on device')"


def test_a_failure_has_its_origin_in_the_host_only_for_want_of_time_memory_or_disk(empty):
    modules = {"killed": KILLED, "full": FULL, "aborts": "import os; os.abort()", "divides": "1 / 0"}
    for name, code in modules.items():
        empty.write(f"{name}.py", code)
    probes = {
        "killed": "exit 137",
        "full": "echo torch.OutOfMemoryError: CUDA out of memory; exit 1",
        "recovers": "echo out of memory, retrying; echo AssertionError; exit 1",
    }
    result = empty.check("import", "spec", options=empty.lock(imports=list(modules), probes=probes))
    assert {check["id"]: check["origin"] for check in result["checks"]} == {
        **dict.fromkeys(["import.killed", "import.full", "spec.killed", "spec.full"], "host"),
        **dict.fromkeys(["import.aborts", "import.divides", "spec.recovers"], "image"),
    }


def test_one_fault_of_the_images_makes_a_check_the_images():
    late, crashed = Finding("a, b", "", origin="host"), Finding("b, a", "")
    assert [conclude("load.together", it, "").origin for it in ([late], [late, crashed])] == ["host", "image"]


def test_newer_ptx_is_the_hosts_fault_only_where_the_image_says_so():
    error = "CUDA error: the provided PTX was compiled with an unsupported toolchain"
    assert (host_remedy(error), "Upgrade" in host_remedy(error, only_ptx=True)) == (None, True)


def test_the_other_tiers_see_only_the_fit_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a, 5,7")
    with hiding_unfit(Survey(Check("gpu.driver", "passed", ""), {0: {}, 2: {}}, [Finding("full", "")])):
        assert subprocess.check_output(["printenv", "CUDA_VISIBLE_DEVICES"]) == b"GPU-a,7\n"
    assert only_visible([1]) == {"CUDA_VISIBLE_DEVICES": "5"}


@pytest.mark.skipif(bool(host_gpus()), reason="triton would find the host's own driver")
def test_triton_without_the_drivers_unversioned_name(triton, driver):
    done = triton.execute(
        "-c", "from triton.common import build; build.libcuda_dirs()", LD_LIBRARY_PATH=driver
    )
    assert "WSL 2" in host_remedy(done.stderr)


def test_a_claim_that_the_compiler_cannot_keep_fails(small, copy, tmp_path):
    env = copy(small).install(make_wheel(tmp_path, "cupy-cuda12x"))
    result = env.check("load.targets", options=env.lock(), LD_LIBRARY_PATH=env.library_path)
    assert result["load.targets"]["summary"].endswith("86 89 90")
    result = env.check("load.targets", options=env.lock(cuda="12.8.1"), LD_LIBRARY_PATH=env.library_path)
    assert result["load.targets"]["summary"].endswith("86 89 90"), "the lock's own NVRTC limits its claims"
    newer = env.lock(cuda="12.8.1", packages={"cupy-cuda12x": "1.0", "nvidia-cuda-nvrtc-cu12": "12.8.93"})
    result = env.check("load.targets", options=newer, LD_LIBRARY_PATH=env.library_path)
    result.assert_fault("load.targets", "cannot compile for sm_100", remedy="Keep the NVRTC")
    gpus = result["facts"]["gpus"]
    assert [gpus[f"sm_{it}"] for it in (100, 103, 120, 121)] == ["native", "unsupported"] * 2


def test_the_probe_lends_no_home_that_a_program_would_lack(small, copy):
    env = copy(small)
    options = env.lock(probes={"home": 'touch "$HOME/.cache-of-kernels"'})
    env.check("spec", options=options, HOME="/proc/nowhere").assert_fault("spec.home", remedy="Fix")


def test_a_library_that_the_host_mounts_beside_its_driver_is_a_warning(small, copy, tmp_path):
    require_root()
    env, target = copy(small), "/usr/local/nvidia/lib64"
    source = "int cudaRuntimeGetVersion(int *version) { *version = 12010; return 0; }"
    folder = shared_object(tmp_path / "host/libcudart.so.12", source).parent
    script = 'mount -t tmpfs none /usr/local; mkdir -p "$1"; mount --bind "$0" "$1"; shift; exec "$@"'
    command = ["unshare", "--mount", "sh", "-ec", script, folder, target, env.python]
    command += [env.prefix / "imgbuild-check", "--json", *env.lock(), "--only=load.cudart"]
    printed = subprocess.check_output(command, env={"PATH": "/usr/bin:/bin", "LD_LIBRARY_PATH": target})
    Result(json.loads(printed)).assert_fault("load.cudart", "host mounts", remedy="GKE", status="warning")


@pytest.mark.parametrize(("folder", "status"), [(".singularity.d/libs", "skipped"), ("opt/libs", "failed")])
def test_a_library_of_the_hosts_that_does_not_load_under_apptainer(empty, tmp_path, folder, status):
    """As with a libGL that needs a newer glibc than the image has."""
    (tmp_path / "versions").write_text("NEWER { global: *; };")
    script = f"-Wl,--version-script={tmp_path / 'versions'}"
    newer = shared_object(tmp_path / "newer/libbase.so", "void f() {}", script)
    shared_object(tmp_path / folder / "libGL.so.1", "void f(); void g() { f(); }", newer)
    (tmp_path / "versions").write_text("OLDER { global: *; };")
    older = shared_object(tmp_path / "older/libbase.so", "void f() {}", script)
    empty.write("viewer.py", "import ctypes; ctypes.CDLL('libGL.so.1')")
    options = empty.lock(imports=["viewer"], probes={"shows": f"{empty.python} -c 'import viewer'"})
    result = empty.check(
        "import", "spec", options=options, LD_LIBRARY_PATH=f"{tmp_path / folder}:{older.parent}"
    )
    assert result.having(status) == {"import.viewer", "spec.shows"}


def test_a_specs_probe_fails_as_another_user_only_if_the_gpu_has_a_part(empty):
    probes = {
        "needs-its-user": 'test "$(id -u)" = 54321',
        "writes": 'test -z "$CUDA_VISIBLE_DEVICES" || { echo "cache: Permission denied"; exit 1; }',
        "computes": 'test -z "$CUDA_VISIBLE_DEVICES"',
        "needs-a-gpu": 'test -n "$CUDA_VISIBLE_DEVICES" && echo inexact || echo no GPU; exit 1',
    }
    options = empty.lock(probes=probes)
    result = empty.check("spec", options=[*options, "--image-user=54321:0"], CUDA_VISIBLE_DEVICES=0)
    assert result.having("skipped") == {"spec.needs-its-user", "spec.writes"}
    assert result.having("failed") == {"spec.computes", "spec.needs-a-gpu"}
    own = empty.check("spec", options=[*options, f"--image-user={getpass.getuser()}"], CUDA_VISIBLE_DEVICES=0)
    assert len(own.having("failed")) == len(probes)


def test_the_drivers_own_files_are_not_the_images_wherever_they_are_mounted(tmp_path, monkeypatch):
    files = [str(tmp_path / name) for name in ("libGLX_nvidia.so.0", "libown.so")]
    inventory = Inventory(None, in_image=True)
    monkeypatch.setattr(loader, "_mount_points", set)
    assert inventory.unowned(files) == files
    monkeypatch.setattr(loader, "_mount_points", lambda: set(files))
    assert inventory.unowned(files) == files[1:]


def test_a_driver_that_shows_no_mount_is_only_suspect_beside_a_gpu(tmp_path, monkeypatch):
    (tmp_path / "libcuda.so.1").write_bytes(bytes(2 << 20))
    monkeypatch.setattr(paths, "candidates", lambda name: [str(tmp_path / name)])
    monkeypatch.setattr(paths, "is_mounted", lambda path: False)
    for devices, status in (([], "failed"), (["/dev/null"], "warning")):
        monkeypatch.setattr(paths, "GPU_DEVICES", devices)
        assert check_driver_files(Inventory(None, in_image=True)).status == status


OLD_SMI = """#!/bin/sh
case "$1" in *compute_cap*) echo 'Field "compute_cap" is not a valid field to query.'; exit 2 ;; esac
echo 'Tesla T4, 470.82.01'
"""


def test_an_old_nvidia_smi_and_a_toolkit_in_dockers_own_machine(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(OLD_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    desktop = SimpleNamespace(has_gpu=lambda: True, describe=lambda: "Docker")
    monkeypatch.setattr(host, "find_cdi_spec", lambda: None)
    summaries = [(check.status, check.summary) for check in host_checks(Context(found_engine=desktop))]
    assert summaries == [
        ("passed", "driver 470.82.01: Tesla T4 (sm_75)"),
        ("passed", "Docker offers the GPUs"),
    ]
