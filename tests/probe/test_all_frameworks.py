"""All six frameworks in one environment, and CUDA 11. Too large for every run."""

import pytest

from imgbuild.check.frameworks import FRAMEWORKS
from imgbuild.context import Context
from imgbuild.fetch.conda import conda_environment
from imgbuild.probe.host import check_environment
from imgbuild.probe.model import ProbeOptions
from support.environments import CUDNN8, CUDNN9, Environment, Result

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1800)]


def test_all_six_load_alone_and_together(everything):
    result = everything.check(LD_LIBRARY_PATH=everything.library_path)
    result.assert_healthy()
    assert {f"load.{framework.name}" for framework in FRAMEWORKS} | {"load.together"} < result.having(
        "passed"
    )


def test_tensorflow_with_the_wrong_cudnn_major(everything, copy):
    result = copy(everything).install(CUDNN8).check("load.tensorflow")
    result.assert_fault("load.tensorflow", "libcudnn.so.9", remedy="cudnn 9")


def test_jax_and_tensorflow_with_an_older_cudnn_than_they_were_built_with(everything, copy):
    result = copy(everything).install(CUDNN9).check("load.jax", "load.tensorflow")
    result.assert_fault("load.jax", "only 9.1.0", remedy="cuDNN 9.10 or")
    result.assert_fault("load.tensorflow", "only 9.1.0", remedy="cuDNN 9.3 or")


def test_cupy_without_cudas_headers(everything, copy):
    env = copy(everything)
    (env.site / "nvidia/cuda_runtime/include/cuda_fp16.h").unlink()
    env.check("load.cupy").assert_fault("load.cupy", "headers", remedy="include folders")


def test_condas_real_cpu_only_torch():
    prefix = conda_environment("cpu-torch", ["python 3.12.*", "pytorch * cpu_generic*"])
    result = Result(check_environment(str(prefix), Context(), ProbeOptions()).to_json())
    result.assert_fault("load.torch", "CPU-only", remedy="CUDA build")


def test_onnxruntime_1_18_on_cuda_11_is_healthy(tmp_path):
    env = Environment.create(tmp_path / "env", "nvidia-cudnn-cu11==8.9.6.50")
    env.install("onnxruntime-gpu==1.18.0", "numpy<2", dependencies=True)
    env.install("cuda-toolkit[cudart,cublas,cufft,curand,nvrtc]==11.8.0", dependencies=True)
    env.check(LD_LIBRARY_PATH=env.library_path).assert_healthy()
