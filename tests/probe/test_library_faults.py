"""Faults of NVIDIA's libraries, planted among the real wheels."""

import shutil
import subprocess
import sys

import pytest

from support.environments import NVRTC, Environment, shared_object


def test_every_library_of_the_flagship_loads_and_reports_its_wheels_version(torch):
    result = torch.check()
    result.assert_healthy()
    reported = {check["id"]: check["summary"].split()[0] for check in result["checks"]}
    assert reported["load.cudnn"] == "8.9.2"
    assert reported["load.cublas"] == "12.1.3"
    assert reported["load.cudart"] == reported["load.nvrtc"] == "12.1"
    assert reported["load.nccl"] == "2.20.5"
    assert result["load.torch"]["summary"] == "2.3.1, CUDA 12.1, cuDNN 8.9.2"
    assert result["gpu"] == "not-run"


def test_cudnn_9_is_healthy(cudnn9):
    cudnn9.check(LD_LIBRARY_PATH=cudnn9.library_path).assert_healthy()


@pytest.mark.parametrize("part", ["engines_precompiled", "engines_runtime_compiled", "heuristic", "adv"])
def test_a_missing_part_of_cudnn_9(cudnn9, copy, part):
    env = copy(cudnn9)
    lost = env.folder("cudnn") / f"libcudnn_{part}.so.9"
    lost.unlink()
    result = env.check("load.cudnn", "files.intact")
    result.assert_fault("load.cudnn", lost, remedy="nvidia-cudnn-cu12==9.1.0.70")
    result.assert_fault("files.intact", lost, remedy="nvidia-cudnn-cu12==9.1.0.70")


def test_a_missing_part_of_cudnn_8_aborts_and_the_other_checks_still_run(cudnn8, copy):
    env = copy(cudnn8)
    lost = env.folder("cudnn") / "libcudnn_adv_train.so.8"
    lost.unlink()
    result = env.check("load")
    result.assert_fault("load.cudnn", lost, remedy="Reinstall")
    assert "Could not load library libcudnn_adv_train.so.8" in result["load.cudnn"]["output"]
    assert result.having("passed") == {"load.cudart", "load.cublas", "load.nvrtc"}


def test_nvrtc_without_its_builtins(small, copy):
    small.check().assert_healthy()
    env = copy(small)
    (builtins,) = env.folder("cuda_nvrtc").glob("libnvrtc-builtins*")
    builtins.unlink()
    env.check("load.nvrtc").assert_fault("load.nvrtc", builtins, remedy="nvidia-cuda-nvrtc-cu12==12.1.105")


def test_nvjitlink_older_than_cusparse_needs(torch, copy):
    env = copy(torch).install("nvidia-nvjitlink-cu12==12.0.140")
    result = env.check("files.needs", "files.symbols", "load.cusparse")
    assert result["files.needs"]["status"] == "passed"
    old = env.folder("nvjitlink") / "libnvJitLink.so.12"
    result.assert_fault(
        "files.symbols", "libcusparse.so.12", "__nvJitLink", old, remedy="Upgrade nvidia-nvjitlink"
    )
    result.assert_fault("load.cusparse", "libcusparse.so.12", "__nvJitLink", remedy="too old")


def test_an_old_nvjitlink_on_the_search_path(torch, tmp_path):
    folder = Environment.create(tmp_path / "old", "nvidia-nvjitlink-cu12==12.0.140").folder("nvjitlink")
    result = torch.check("files.symbols", LD_LIBRARY_PATH=folder)
    result.assert_fault("files.symbols", folder, remedy=f"Take {folder} out of LD_LIBRARY_PATH")


def test_a_library_overwritten_by_another_release(small, copy, tmp_path):
    other = Environment.create(tmp_path / "other", "nvidia-cuda-runtime-cu12==12.4.127")
    env = copy(small)
    locked = env.lock()
    file = env.write(
        "nvidia/cuda_runtime/lib/libcudart.so.12",
        (other.folder("cuda_runtime") / "libcudart.so.12").read_bytes(),
    )
    result = env.check("files.intact", "load.cudart", options=locked, LD_LIBRARY_PATH=env.library_path)
    result.assert_fault("load.cudart", file, "12.4", "12.1.105", remedy="Reinstall")
    result.assert_fault("files.intact", file, remedy="Reinstall")


def test_a_locked_library_must_load_by_name(small, copy):
    env = copy(small)
    result = env.check("load.cudart", options=env.lock())
    result.assert_fault("load.cudart", env.folder("cuda_runtime"), remedy="/etc/ld.so.conf.d")


def test_a_library_that_a_child_image_added_need_not_load_by_name(empty):
    locked = empty.lock()
    empty.install(NVRTC).check(options=locked).assert_healthy()


def test_a_preloaded_library_displaces_the_locked_one(small, copy, tmp_path):
    other = Environment.create(tmp_path / "other", "nvidia-cuda-runtime-cu12==12.4.127")
    preloaded = other.folder("cuda_runtime") / "libcudart.so.12"
    env = copy(small)
    result = env.check("load.cudart", options=env.lock(), LD_PRELOAD=preloaded)
    result.assert_fault("load.cudart", preloaded, env.folder("cuda_runtime"), remedy="LD_PRELOAD")


def test_the_pip_line_that_is_offered_mends_the_fault(small, copy):
    env = copy(small)
    (env.folder("cuda_runtime") / "libcudart.so.12").unlink()
    (line,) = env.check()["dockerfile"]
    # The environment has no pip of its own, so the tests' one acts on it.
    command = line.replace(f"RUN {env.python} -m pip", f"{sys.executable} -m pip --python {env.python}")
    subprocess.run(command, shell=True, check=True, capture_output=True)
    env.check().assert_healthy()


def test_a_locked_stack_must_not_depend_on_ld_library_path(small, copy):
    env = copy(small)
    result = env.check(options=env.lock(), LD_LIBRARY_PATH=env.library_path)
    assert result.having("failed") == {"load.replaced-path"}
    result.assert_fault("load.replaced-path", "load.cudart", "load.nvrtc", remedy="/etc/ld.so.conf.d")


def test_an_identical_copy_earlier_on_the_path_does_no_harm(cudnn9, tmp_path):
    shutil.copy(cudnn9.folder("cudnn") / "libcudnn_graph.so.9", tmp_path)
    cudnn9.check("load.cudnn", LD_LIBRARY_PATH=f"{tmp_path}:{cudnn9.library_path}").assert_healthy()


def test_a_cudnn_that_was_built_for_another_cuda(cudnn8, copy):
    env = copy(cudnn8)
    result = env.check("load.cudnn", options=env.lock(cuda="11.8.0"), LD_LIBRARY_PATH=env.library_path)
    result.assert_fault("load.cudnn", "for CUDA 12, not for CUDA 11", remedy="nvidia-cudnn-cu11")


@pytest.mark.parametrize("kept", [0, 10, 100_000])
def test_a_truncated_library_is_reported(small, copy, kept):
    env = copy(small)
    path = "nvidia/cuda_runtime/lib/libcudart.so.12"
    file = env.write(path, (env.site / path).read_bytes()[:kept])
    result = env.check()
    result.assert_fault("files.needs", file, "damaged", remedy="nvidia-cuda-runtime-cu12")
    assert result.having("failed") == {"files.needs", "load.cudart"}


@pytest.mark.parametrize(
    ("body", "ending"),
    [("for (;;) pause();", "did not finish in time"), ("abort();", "crashed with SIGABRT")],
)
def test_a_library_that_hangs_or_crashes_fails_with_its_output(small, copy, tmp_path, body, ending):
    source = f"""#include <stdlib.h>
        #include <unistd.h>
        __attribute__((constructor)) void start(void) {{ if (write(2, "last words", 10)) {{ {body} }} }}"""
    env = copy(small)
    env.write(
        "nvidia/cuda_runtime/lib/libcudart.so.12",
        shared_object(tmp_path / "libcudart.so.12", source).read_bytes(),
    )
    result = env.check("load.cudart", "files.owners", options=["--timeout=3"])
    result.assert_fault("load.cudart", ending, remedy="Reinstall")
    assert result["load.cudart"]["output"] == "last words"
    assert result["load.cudart"]["origin"] == ("image" if "abort" in body else "host")
    assert result["files.owners"]["status"] == "passed"


def test_libraries_that_link_the_driver_load_without_one_whichever_functions_each_needs(
    cudnn9, copy, tmp_path
):
    """As the engines of newer cuDNN releases do."""
    env = copy(cudnn9)
    driver = shared_object(tmp_path / "libcuda.so.1")
    for part, function in (("libcudnn_one.so.9", "cuInit"), ("libcudnn_two.so.9", "cuTensorMapEncodeIm2col")):
        shared_object(
            env.folder("cudnn") / part, f"int {function}(); int f() {{ return {function}(); }}", driver
        )
    result = env.check("load.cudnn", "files.needs", "gpu")
    result.assert_healthy()
    assert result["gpu"] == "not-run"
