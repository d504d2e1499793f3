"""As much of the gpu tier as runs without a GPU. A double drives the code; it never proves a GPU pass."""

import ctypes
import subprocess
from pathlib import Path

import pytest

from imgbuild import probe
from imgbuild.probe.imgbuild_check.checks.gpu import work_checks
from imgbuild.probe.imgbuild_check.inventory import Inventory
from imgbuild.probe.imgbuild_check.process import ProcessRunner
from imgbuild.probe.imgbuild_check.workers import Fault, api, kernel, numbers
from support.environments import compiler, shared_object

DOUBLE = (Path(__file__).parent / "double.c").read_text()

# Prints each function's result and parameters as the headers declare them, such as "i4 *i4 u8".
DESCRIBE = """
#include <cuda.h>
#include <nvrtc.h>
#include <cublas_v2.h>
#include <cudnn.h>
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
template <class R, class... A> std::string show(R (*)(A...)) { return (type<R>() + ... + (" " + type<A>())); }
"""


def includes(env):
    return [f"-I{folder}" for folder in env.site.glob("nvidia/*/include")]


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
def driver(cudnn8, tmp_path_factory):
    """A folder for LD_LIBRARY_PATH."""
    return shared_object(tmp_path_factory.mktemp("driver") / "libcuda.so.1", DOUBLE, *includes(cudnn8)).parent


@pytest.fixture(scope="module")
def libraries(stack, tmp_path_factory):
    (real,) = stack.folder("cudnn").glob("libcudnn.so.*")
    flags = ("-DWITH_LIBRARIES", "-w", *includes(stack), real, f"-Wl,-rpath,{real.parent}")
    return str(shared_object(tmp_path_factory.mktemp("libraries") / "libdouble.so", DOUBLE, *flags))


def test_every_prototype_and_constant_is_the_headers(stack, tmp_path):
    constants = {name: value for name, value in vars(api).items() if name.startswith("CU")}
    constants |= {name: status for status, (name, _) in api.DRIVER_ERRORS.items()}
    values = [f"show(decltype(&{name})())" for name in api.PROTOTYPES] + [
        f"int({name})" for name in constants
    ]
    main = "".join(f'std::cout << {value} << "\\n";' for value in values)
    command = [
        compiler("c++"),
        "-std=c++17",
        "-w",
        *includes(stack),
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
        # A void pointer also carries the address of floats on the device.
        assert all(a == b or (a, b) == ("*v", "*f4") for a, b in zip(ours, theirs, strict=True)), (
            name,
            theirs,
        )


def test_the_built_in_ptx_assembles(cudnn8, tmp_path):
    (tmp_path / "kernel.ptx").write_bytes(kernel.PTX)
    ptxas = cudnn8.site / "nvidia/cuda_nvcc/bin/ptxas"
    subprocess.run([ptxas, "-arch=sm_86", "kernel.ptx", "-o", "kernel.cubin"], cwd=tmp_path, check=True)
    assert kernel.NAME in (tmp_path / "kernel.cubin").read_bytes()


@pytest.mark.parametrize(
    ("sm", "has_nvrtc", "kind"), [(86, True, "cubin"), (120, True, "ptx"), (86, False, "ptx")]
)
def test_the_kernel_is_native_code_wherever_nvrtc_knows_the_gpu(small, driver, sm, has_nvrtc, kind):
    nvrtc = str(small.folder("cuda_nvrtc") / "libnvrtc.so.12") if has_nvrtc else None
    answer = small.call(
        "workers.gpu.run", "kernel", nvrtc, 0, LD_LIBRARY_PATH=driver, DOUBLE_SM=sm, DOUBLE_ACCEPTS=kind
    )
    assert answer["error"] == ""


@pytest.mark.parametrize("work", ["cublas", "cudnn"])
def test_the_library_calls_give_the_reference_and_a_wrong_number_fails(stack, driver, libraries, work):
    assert stack.call("workers.gpu.run", work, libraries, 0, LD_LIBRARY_PATH=driver)["error"] == ""
    answer = stack.call("workers.gpu.run", work, libraries, 0, LD_LIBRARY_PATH=driver, DOUBLE_WRONG=0)
    assert answer["error"].startswith("wrong result")


def test_every_gpu_is_tried(driver, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver))
    monkeypatch.setenv("DOUBLE_WRONG", "1")
    inventory = Inventory(None, in_image=False)
    inventory.libraries = []
    gpus = [{"name": name, "architecture": "sm_86"} for name in ("first", "second", "third")]
    (check,) = work_checks(inventory, ProcessRunner(60, None), gpus)
    assert (check.id, check.status) == ("gpu.kernel", "failed")
    assert check.summary.startswith("kernel on GPU 1 (second, sm_86): wrong result")
    assert "\n" not in check.summary


def test_a_double_that_computes_correctly_is_still_no_gpu(small, driver):
    result = small.check("gpu", options=["--require-gpu"], LD_LIBRARY_PATH=driver, DOUBLE_GPUS=2)
    result.assert_fault("gpu.driver", driver, "opened no NVIDIA device", remedy="Only NVIDIA's own driver")
    assert (result["gpu"], result["gpus"]) == ("failed", [])


@pytest.mark.parametrize(
    ("setting", "naming", "remedy"),
    [
        ({"DOUBLE_FAIL": "cuInit:34"}, "CUDA_ERROR_STUB_LIBRARY", "off the loader's path"),
        ({"DOUBLE_FAIL": "cuInit:803"}, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "reboot"),
        ({"DOUBLE_FAIL": "cuInit:804"}, "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE", "cuda-compat"),
        ({"DOUBLE_FAIL": "cuInit:12345"}, "status 12345", "nvidia-smi"),
        ({"DOUBLE_CUDA": 11040}, "too old for CUDA 12, which needs 525.60.13", "Upgrade the host's driver"),
    ],
)
def test_the_drivers_errors_get_remedies(small, driver, setting, naming, remedy):
    result = small.check("gpu", LD_LIBRARY_PATH=driver, **setting)
    result.assert_fault("gpu.driver", naming, remedy=remedy)
    assert result["gpu"] == "failed"


@pytest.mark.parametrize(
    ("status", "remedy"), [(209, "code for this GPU"), (222, "Upgrade the host's driver")]
)
def test_a_kernel_that_the_driver_refuses_gets_a_remedy(small, driver, status, remedy):
    answer = small.call(
        "workers.gpu.run", "kernel", None, 0, LD_LIBRARY_PATH=driver, DOUBLE_FAIL=f"cuModuleLoadData:{status}"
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
    assert env.call("workers.frameworks.compute", framework, None)["error"] == ""
    spoilt = env.call("workers.frameworks.compute", framework, None, before=SPOILERS[framework])
    assert spoilt["error"].startswith("wrong result")


def test_onnxruntime_cannot_pass_by_falling_back_to_the_cpu(onnxruntime):
    assert onnxruntime.call("workers.frameworks.compute", "onnxruntime", 0)["error"]


@pytest.mark.skipif(not probe.host_gpus(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("fixture", ["torch", "cudnn9", "onnxruntime"])
@pytest.mark.usefixtures("environments")
def test_on_a_real_gpu(request, fixture):
    env = request.getfixturevalue(fixture)
    result = env.check("gpu", LD_LIBRARY_PATH=env.library_path, CUDA_VISIBLE_DEVICES=None)
    result.assert_healthy()
    assert result["gpu"] == "passed"
    assert {"gpu.kernel", "gpu.cublas", "gpu.cudnn"} < result.having("passed")
