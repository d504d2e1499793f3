"""As much of the gpu tier as runs without a GPU. A double drives the code; it never proves a GPU pass."""

import ctypes
import json
import os
import runpy
import subprocess
import sys

import pytest

from imgbuild.check.workers import Fault, api, numbers
from imgbuild.probe.host import host_gpus
from support.cli import ROOT
from support.environments import DOUBLE, compiler, shared_object

# Prints each function's result and parameters as the headers declare them, such as "i4 *i4 u8".
DESCRIBE = """
#include <cuda.h>
#include <nvrtc.h>
#include <cublas_v2.h>
#include <cudnn.h>
#include <cufft.h>
#include <curand.h>
#include <cusolverDn.h>
#include <cusparse.h>
#include <nccl.h>
#include <iostream>
#include <type_traits>
template <class Given> std::string type() {
    using T = std::remove_cv_t<Given>;
    if constexpr (std::is_pointer_v<T>) return "*" + type<std::remove_pointer_t<T>>();
    else if constexpr (std::is_void_v<T> || std::is_class_v<T>) return "v";
    else if constexpr (std::is_same_v<T, char>) return "c";
    else return (std::is_floating_point_v<T> ? "f" : std::is_unsigned_v<T> ? "u" : "i")
        + std::to_string(sizeof(T));
}
// C++ has a second cublasGemmEx. The library's own is the one that takes a cublasComputeType_t.
template <class A, class B, class C, class D, class E, class F>
auto exported(cublasStatus_t (*f)(
    A, B, B, C, C, C, D, D, E, C, D, E, C, D, F, E, C, cublasComputeType_t, cublasGemmAlgo_t)) { return f; }
template <class R, class... A> std::string show(R (*)(A...)) { return (type<R>() + ... + (" " + type<A>())); }
"""


def describe(ctype):
    if ctype in (ctypes.c_void_p, ctypes.c_char_p):
        return "*v" if ctype is ctypes.c_void_p else "*c"
    if hasattr(ctype, "contents"):
        return "*" + describe(ctype._type_)
    kind = "f" if ctype is ctypes.c_float else "u" if ctype(-1).value > 0 else "i"
    return f"{kind}{ctypes.sizeof(ctype)}"


@pytest.fixture(scope="module", params=["cudnn8", "cudnn9"])
def stack(request, environments):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def libraries(stack, tmp_path_factory):
    (real,) = stack.folder("cudnn").glob("libcudnn.so.*")
    flags = ("-DWITH_LIBRARIES", "-w", *stack.includes, real, f"-Wl,-rpath,{real.parent}")
    return str(shared_object(tmp_path_factory.mktemp("libraries") / "libdouble.so", DOUBLE, *flags))


def test_every_prototype_and_constant_is_the_headers(stack, torch, tmp_path):
    constants = {name: value for name, value in vars(api).items() if name.startswith("CU")}
    constants |= {name: status for status, (name, _) in api.DRIVER_ERRORS.items()}
    constants |= {name: status for status, name in api.SHORTAGES.values()} | api.NCCL_CONSTANTS
    major = int(next(stack.folder("cudnn").glob("libcudnn.so.*")).suffix[1:])
    constants |= {name: status for status, name in api.SHORTAGES_OF_CUDNN[major].items()}
    values = [f"show(decltype(&{name})())" for name in api.PROTOTYPES] + [
        f"int({name})" for name in constants
    ]
    values = [it.replace("&cublasGemmEx", "exported(cublasGemmEx)") for it in values]
    main = "".join(f'std::cout << {value} << "\\n";' for value in values)
    command = [
        compiler("c++"),
        "-std=c++17",
        "-w",
        *stack.includes,
        *torch.includes,
        "-xc++",
        "-",
        "-o",
        tmp_path / "describe",
    ]
    subprocess.run(command, input=f"{DESCRIBE} int main() {{ {main} }}", text=True, check=True)
    lines = subprocess.check_output([tmp_path / "describe"], text=True).splitlines()
    declared = dict(zip([*api.PROTOTYPES, *constants], lines, strict=True))

    assert {name: int(declared[name]) for name in constants} == constants
    for name, parameters in api.PROTOTYPES.items():
        ours, theirs = ["i4", *map(describe, parameters)], declared[name].split()
        assert len(ours) == len(theirs), name
        # A void pointer also carries the address of numbers on the device.
        assert all(
            a == b or (a == "*v" and b in ("*f4", "*i4")) for a, b in zip(ours, theirs, strict=True)
        ), (
            name,
            theirs,
        )


def test_the_built_in_ptx_assembles(cudnn8, tmp_path):
    (tmp_path / "kernel.ptx").write_bytes(api.KERNEL_PTX)
    ptxas = cudnn8.site / "nvidia/cuda_nvcc/bin/ptxas"
    subprocess.run([ptxas, "-arch=sm_86", "kernel.ptx", "-o", "kernel.cubin"], cwd=tmp_path, check=True)
    assert api.KERNEL_NAME in (tmp_path / "kernel.cubin").read_bytes()


@pytest.mark.parametrize(
    ("sm", "has_nvrtc", "kind"), [(86, True, "cubin"), (120, True, "ptx"), (86, False, "ptx")]
)
def test_the_kernel_is_native_code_wherever_nvrtc_knows_the_gpu(small, driver, sm, has_nvrtc, kind):
    nvrtc = str(small.folder("cuda_nvrtc") / "libnvrtc.so.12") if has_nvrtc else None
    answer = small.call(
        "gpu:run", "kernel", nvrtc, 0, LD_LIBRARY_PATH=driver, DOUBLE_SM=sm, DOUBLE_ACCEPTS=kind
    )
    assert answer["error"] == ""


@pytest.mark.parametrize("work", ["cublas", "fp16", "bf16", "cudnn"])
def test_the_library_calls_give_the_reference_and_a_wrong_number_fails(stack, driver, libraries, work):
    assert stack.call("gpu:run", work, libraries, 0, LD_LIBRARY_PATH=driver)["error"] == ""
    answer = stack.call("gpu:run", work, libraries, 0, LD_LIBRARY_PATH=driver, DOUBLE_WRONG=0)
    assert answer["error"].startswith("wrong result")


@pytest.mark.parametrize("work", ["cufft", "curand", "cusolver", "cusparse", "nccl"])
def test_the_math_libraries_give_the_reference_and_a_wrong_number_fails(torch, driver, math, work):
    call = ("gpu:all_reduce", math, [0, 1, 2]) if work == "nccl" else ("gpu:run", work, math, 1)
    path = f"{driver}:{torch.library_path}"
    assert torch.call(*call, LD_LIBRARY_PATH=path)["error"] == ""
    assert torch.call(*call, LD_LIBRARY_PATH=path, DOUBLE_WRONG=1)["error"].startswith("wrong result")


def test_a_double_that_computes_correctly_is_still_no_gpu(small, driver):
    result = small.check("gpu", options=["--require-gpu"], LD_LIBRARY_PATH=driver, DOUBLE_GPUS=2)
    result.assert_fault("gpu.driver", driver, "opened no NVIDIA device", remedy="Only NVIDIA's own driver")
    assert (result["gpu"], result["gpus"]) == ("failed", [])


@pytest.mark.parametrize(
    ("status", "remedy"), [(209, "code for this GPU"), (222, "Upgrade the host's driver")]
)
def test_a_kernel_that_the_driver_refuses_gets_a_remedy(small, driver, status, remedy):
    answer = small.call(
        "gpu:run", "kernel", None, 0, LD_LIBRARY_PATH=driver, DOUBLE_FAIL=f"cuModuleLoadData:{status}"
    )
    assert remedy in answer["remedy"]


@pytest.mark.parametrize("setting", [{"DOUBLE_FAIL": "cuInit:100"}, {"DOUBLE_GPUS": 0}])
def test_a_driver_without_a_gpu_is_not_run(small, driver, setting):
    result = small.check("gpu", LD_LIBRARY_PATH=driver, **setting)
    assert (result["status"], result["gpu"]) == ("passed", "not-run")


def test_require_gpu_fails_without_one(small):
    result = small.check("gpu", options=["--require-gpu"])
    assert (result["status"], result["gpu"], result.having("failed")) == (
        "failed",
        "not-run",
        {"gpu.required"},
    )


@pytest.mark.parametrize(
    ("trial", "message"),
    [
        (numbers.Trial([1.0], [1.0], None), "ran on the CPU"),
        (numbers.Trial([1.0], [1.0], 1), "ran on GPU 1"),
        (numbers.Trial([float("nan")], [1.0], 0), "wrong result"),
        (numbers.Trial([], [1.0], 0), "0 values"),
    ],
)
def test_work_must_be_right_and_on_the_gpu_that_was_asked(trial, message):
    with pytest.raises(Fault, match=message):
        numbers.verify(trial, 0)


SPOILERS = {
    # Code that makes the framework's own result slightly wrong.
    "torch": "import torch.nn.functional as F; real = F.conv2d; F.conv2d = lambda *a: real(*a) + 0.1",
    "onnxruntime": "from onnxruntime import InferenceSession as S; real = S.run; "
    "S.run = lambda *a: [real(*a)[0] + 0.1]",
    "ctranslate2": "from ctranslate2 import StorageView as V; real = V.from_array; kept = []; "
    "V.from_array = lambda a: real(kept.append(a + 0.25) or kept[0])",
    "cupy": "import numpy; real = numpy.convolve; numpy.convolve = lambda *a: real(*a) + 0.1",
    "tensorflow": "import tensorflow as tf; real = tf.nn.conv2d; "
    "tf.nn.conv2d = lambda *a, **k: real(*a, **k) + 0.1",
    "jax": "import jax; real = jax.lax.conv; jax.lax.conv = lambda *a: real(*a) + 0.1",
}


@pytest.mark.parametrize(
    ("framework", "fixture"),
    [
        ("torch", "torch"),
        ("onnxruntime", "onnxruntime"),
        ("ctranslate2", "cudnn9"),
        ("cupy", "cudnn9"),
        pytest.param("tensorflow", "everything", marks=pytest.mark.extended),
        pytest.param("jax", "everything", marks=pytest.mark.extended),
    ],
)
@pytest.mark.usefixtures("environments")
def test_each_frameworks_numerical_check_passes_on_the_cpu_and_can_fail(request, framework, fixture):
    env = request.getfixturevalue(fixture)
    assert env.call("python:compute", framework, None)["error"] == ""
    spoilt = env.call("python:compute", framework, None, before=SPOILERS[framework])
    assert spoilt["error"].startswith("wrong result")


def test_onnxruntime_cannot_pass_by_falling_back_to_the_cpu(onnxruntime):
    assert onnxruntime.call("python:compute", "onnxruntime", 0)["error"]


DEEPER = {
    "torch": (
        "attention",
        "import torch.nn.functional as F; real = F.scaled_dot_product_attention; "
        "F.scaled_dot_product_attention = lambda *a: real(*a) + 0.1",
    ),
    "triton": (
        "compute",
        "import imgbuild.check.frameworks.triton as it; it._SOURCE = it._SOURCE.replace('* 2', '* 3')",
    ),
    "tensorflow": ("xla", "import tensorflow as tf; real = tf.constant; tf.constant = lambda a: real(a) + 1"),
    "jax": ("xla", "import jax; real = jax.jit; jax.jit = lambda f: real(lambda *a: f(*a) + 1)"),
}


@pytest.mark.parametrize(
    ("package", "fixture"),
    [
        ("torch", "torch"),
        ("triton", "triton"),
        *(pytest.param(name, "everything", marks=pytest.mark.extended) for name in DEEPER),
    ],
)
@pytest.mark.usefixtures("environments")
def test_each_deeper_trial_passes_on_the_cpu_and_can_fail(request, tmp_path, package, fixture):
    (work, spoiler), env = DEEPER[package], request.getfixturevalue(fixture)
    call = ("python:compute", package, None, work)
    answer = env.call(*call, HOME=tmp_path)
    assert (answer["error"], answer["value"]) == ("", ["math", "flash"] if work == "attention" else None)
    assert "wrong result" in env.call(*call, before=spoiler, HOME=tmp_path)["error"]


def test_check_gpu_reports_that_nothing_was_proven_without_one(small, tmp_path):
    command = [
        sys.executable,
        "-S",
        ROOT / "scripts/check-gpu",
        small.prefix,
        "--output",
        tmp_path / "report",
    ]
    env = {"PATH": os.environ["PATH"], "CUDA_VISIBLE_DEVICES": "", "HOME": str(small.prefix)}
    assert subprocess.run(command, env=env).returncode == 1
    text = (tmp_path / "report").read_text()
    report = json.loads(text)
    assert (report["verdict"], report["tier"]["gpu"], str(small.prefix) in text) == (
        "not-run",
        "not-run",
        False,
    )
    assert report["tests"] == {"with the GPUs hidden, the tier does not pass": "passed"}


def test_check_gpu_spoils_the_reference_of_a_trial_that_passes(small, driver):
    spoil = runpy.run_path(ROOT / "scripts/check-gpu")["SPOIL"]
    answer = small.call("gpu:run", "kernel", None, 0, before=spoil, LD_LIBRARY_PATH=driver)
    assert answer["error"].startswith("wrong result")


@pytest.mark.skipif(not host_gpus(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("fixture", ["torch", "cudnn9", "onnxruntime"])
@pytest.mark.usefixtures("environments")
def test_on_a_real_gpu(request, fixture, tmp_path):
    env = request.getfixturevalue(fixture)
    command = [ROOT / "scripts/check-gpu", env.python, "--output", tmp_path / "report.json"]
    subprocess.run(command, env=os.environ | {"LD_LIBRARY_PATH": env.library_path}, check=True)
