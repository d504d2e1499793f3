"""The environments that the probe's tests share. A test that changes one takes a copy first."""

import shutil

import pytest

from imgbuild.host.cache import cache_dir
from support.environments import (
    CCCL,
    CUBLAS,
    CUDART,
    CUDNN8,
    CUDNN9,
    DOUBLE,
    NVCC,
    NVRTC,
    Environment,
    shared_object,
)


@pytest.fixture(scope="package")
def environments(shared_cache, tmp_path_factory):
    """Makes an environment that lasts for the probe's tests."""
    folder = tmp_path_factory.mktemp("environments")
    bare = Environment.create(folder / "bare").with_program_unpacked()

    def make(name, *requirements):
        """An absolute path in place of a name puts it there."""
        env = bare.copy(folder / name)
        return env.install(*requirements) if requirements else env

    yield make
    # These take 9 GB, which the tests that follow need.
    shutil.rmtree(folder)
    wheels = cache_dir("test-wheels")
    if not wheels.is_symlink():
        shutil.rmtree(wheels)


@pytest.fixture(scope="package")
def small(environments):
    return environments("small", CUDART, NVRTC)


@pytest.fixture(scope="package")
def cudnn8(environments):
    return environments("cudnn8", CUDART, NVRTC, NVCC, CCCL, CUBLAS, CUDNN8)


@pytest.fixture(scope="package")
def cudnn9(environments):
    """ctranslate2 4.5.0 and all that it needs, as pip alone leaves them."""
    return environments(
        "cudnn9",
        CUDART,
        NVRTC,
        NVCC,
        CCCL,
        CUBLAS,
        CUDNN9,
        "ctranslate2==4.5.0",
        "numpy<2",
        "pyyaml",
        "setuptools",
    ).with_bytecode("ctranslate2")


@pytest.fixture(scope="package")
def torch(environments):
    env = environments("torch")
    env.install("torch==2.3.1", "nvidia-nvjitlink-cu12==12.1.105", "numpy<2", dependencies=True)
    return env.with_bytecode("torch")


@pytest.fixture(scope="package")
def triton(torch):
    """torch 2.3 brings it only on older Pythons."""
    return torch.copy(torch.prefix.with_name("triton")).install("triton==2.3.1", "setuptools<80")


@pytest.fixture(scope="package")
def onnxruntime(environments):
    return (
        environments(
            "onnxruntime",
            *(CUDART, CUBLAS, CUDNN9, "nvidia-cufft-cu12==11.0.2.54", "nvidia-curand-cu12==10.3.2.106"),
        )
        .install("onnxruntime-gpu==1.19.2", "numpy<2", dependencies=True)
        .with_bytecode("onnxruntime")
    )


@pytest.fixture(scope="package")
def driver(cudnn8, tmp_path_factory):
    """A folder for LD_LIBRARY_PATH, with a double of the driver."""
    return shared_object(tmp_path_factory.mktemp("driver") / "libcuda.so.1", DOUBLE, *cudnn8.includes).parent


@pytest.fixture(scope="package")
def math(torch, cudnn8, tmp_path_factory):
    real = [next(torch.folder(name).glob(f"lib{name}.so.*")) for name in ("curand", "cusparse")]
    flags = ("-DWITH_MATH", "-w", *cudnn8.includes, *torch.includes, *real, "-lm")
    return str(shared_object(tmp_path_factory.mktemp("math") / "libdouble.so", DOUBLE, *flags))


@pytest.fixture
def copy(tmp_path):
    return lambda environment: environment.copy(tmp_path / "copy")


@pytest.fixture
def empty(environments, tmp_path):
    return environments(tmp_path / "empty")


@pytest.fixture(scope="package")
def everything(environments):
    """All six frameworks on CUDA 12.8, for the extended tests."""
    env = environments("everything")
    frameworks = (
        "torch==2.10.0",
        "tensorflow[and-cuda]==2.20.0",
        "jax[cuda12]==0.12.1",
        "cupy-cuda12x==14.3.0",
    )
    more = ("onnxruntime-gpu==1.26.0", "ctranslate2==4.9.4", "nvidia-cuda-nvcc-cu12==12.8.93")
    env.install(*frameworks, *more, dependencies=True)
    return env.with_bytecode("torch", "tensorflow", "jax", "cupy")
