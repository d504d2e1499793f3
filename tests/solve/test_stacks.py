"""Specs that have a working stack, against real releases."""

import pytest
from packaging.version import Version

from imgbuild.solve.update import ensure_lock

pytestmark = pytest.mark.usefixtures("real_index")


def test_ctranslate2_goes_back_to_the_last_release_for_cudnn_8(solve):
    stack = solve("cuda: 12.1 | cudnn: 8 | packages: [torch==2.3.1, ctranslate2<4.6]")
    assert (stack.cuda, stack.cudnn) == ("12.1.1", "8.9.2.26")
    assert stack.packages["ctranslate2"] == "4.4.0"
    assert stack.packages["nvidia-nvjitlink-cu12"] == "12.1.105"
    assert stack.system == ("gcc", "libc6-dev", "python3-dev")


def test_torch_2_4_and_ctranslate2_4_5_share_cudnn_9(solve):
    assert solve("cuda: 12.1 | packages: [torch==2.4.1, ctranslate2==4.5.0]").cudnn == "9.1.0.70"


def test_a_pair_that_nvidia_has_no_image_for(solve):
    stack = solve("cuda: 12.4 | cudnn: 8 | packages: [ctranslate2==4.4.0]")
    assert (stack.cuda, stack.cudnn) == ("12.4.1", "8.9.7.29")


def test_cpu_onnxruntime_becomes_a_placeholder(solve):
    stack = solve("cuda: 12.4 | cudnn: 9 | packages: [onnxruntime-gpu, faster-whisper]")
    version = stack.packages["onnxruntime-gpu"]
    assert Version("1.19") <= Version(version) < Version("1.27")
    (placeholder,) = (wheel for wheel in stack.wheels if wheel.name == "onnxruntime")
    assert (placeholder.source, placeholder.version) == ("placeholder", f"{version}+gpu")
    assert f"onnxruntime=={version}+gpu" in stack.constraints


def test_an_undeclared_numpy_ceiling_holds_here_and_in_children(solve):
    stack = solve("cuda: 11.8 | cudnn: 8 | packages: [onnxruntime-gpu==1.18.0]")
    assert Version(stack.packages["numpy"]) < Version("2")
    assert "numpy<2" in stack.constraints


def test_cuda_and_cudnn_follow_from_torch(solve):
    stack = solve("packages: [torch==2.7.1]")
    assert (stack.cuda, stack.cudnn) == ("12.6.3", "9.5.1.17")
    # torch takes NVRTC from an earlier patch, and cuFile is not among the default libraries.
    assert stack.packages["nvidia-cuda-nvrtc-cu12"] == "12.6.77"
    assert {"nvidia-cufile-cu12", "nvidia-cusparselt-cu12"} <= set(stack.packages)


def test_a_dependency_keeps_an_unpinned_torch_on_cuda_12(solve):
    stack = solve("packages: [torch, faster-whisper]")
    assert (stack.cuda, stack.packages["torch"]) == ("12.8.1", "2.10.0")


def test_an_old_driver_keeps_torch_and_torchaudio_on_cuda_12(solve):
    stack = solve("packages: [torch, torchaudio] | driver: 535")
    assert (stack.packages["torch"], stack.packages["torchaudio"]) == ("2.10.0", "2.10.0")


def test_a_v100_keeps_cudnn_below_9_11_and_the_frontend_in_step(solve):
    stack = solve("cuda: 12.8 | cudnn: 9 | gpus: [V100] | packages: [nvidia-cudnn-frontend]")
    assert (stack.cudnn, stack.packages["nvidia-cudnn-frontend"]) == ("9.10.2.21", "1.12.0")
    assert "sm_70" in stack.gpus


def test_tensorflow_without_its_extra_still_gets_its_cuda_and_ptxas(solve):
    stack = solve("packages: [tensorflow==2.17.1] | libraries: []")
    assert (stack.cuda, stack.cudnn) == ("12.3.2", "8.9.7.29")
    assert {"nvidia-cuda-nvcc-cu12", "nvidia-cusolver-cu12"} <= set(stack.packages)


def test_plain_jax_gets_its_plugin_and_a_ptxas_newer_than_the_toolkit(solve):
    stack = solve("cuda: 12.4 | packages: [jax==0.6.2]")
    assert stack.packages["jax-cuda12-plugin"] == "0.6.2"
    assert Version(stack.packages["nvidia-cuda-nvcc-cu12"]) >= Version("12.6.85")
    assert stack.packages["nvidia-nvjitlink-cu12"] == "12.4.127"


def test_a_narrowed_fork_keeps_what_cudnn_opens(solve):
    stack = solve("extends: cu121-cudnn8-runtime | libraries: []")
    assert [wheel.name.removeprefix("nvidia-").removesuffix("-cu12") for wheel in stack.wheels] == [
        "cublas",
        "cuda-nvrtc",
        "cuda-runtime",
        "cudnn",
    ]


def test_the_nccl_pin_of_a_parent_yields_to_a_framework(solve, capsys):
    stack = solve("extends: cu121-cudnn8-runtime | packages: [torch==2.2.2]")
    assert (stack.packages["nvidia-nccl-cu12"], stack.packages["numpy"]) == ("2.19.3", "1.26.4")
    assert "nvidia-nccl-cu12==2.20.5 gives way to 2.19.3" in capsys.readouterr().err


def test_arm64_locks_the_same_versions_from_its_own_files(write):
    lock = ensure_lock(write("cuda: 12.8.1 | cudnn: 9 | platforms: [linux/amd64, linux/arm64]"))
    intel, arm = lock.platforms.values()
    assert intel.packages == arm.packages
    assert all(wheel.filename.endswith("aarch64.whl") for wheel in arm.wheels)


@pytest.mark.network
def test_devel_takes_nvcc_and_python_from_conda_forge_and_no_second_runtime(solve):
    stack = solve("cuda: 12.4 | libraries: [] | flavor: devel | python: 3.13")
    nvcc = {package.name: package.version for package in stack.conda if package.role == "nvcc"}
    python = {package.name: package for package in stack.conda if package.role == "python"}
    assert nvcc["cuda-nvcc-tools"] == nvcc["cuda-nvvm-tools"] == "12.4.131"
    assert all(name.startswith("cuda-") for name in nvcc)
    assert not {"cuda-cudart", "cuda-cudart_linux-64"} & set(nvcc)
    assert python["python"].build.endswith("_cp313")
    assert "pip" in python
    assert stack.system == ("g++", "g++-12", "libc6-dev", "make")


def test_cuda_13_devel_pins_the_compilers_wheels_together(solve):
    stack = solve("cuda: 13.0.2 | libraries: [] | flavor: devel | base: debian:trixie-slim")
    assert {stack.packages[f"nvidia-{name}"] for name in ("cuda-nvcc", "nvvm", "cuda-crt")} == {"13.0.88"}
    assert (stack.conda, stack.python) == ((), "3.13")
    assert {"g++-14", "python3-dev"} <= set(stack.system)
