"""The devel image, used as its users would. Each image here is gigabytes, so CI leaves these out."""

import pytest

from imgbuild.engine.jobs import temporary_tag
from imgbuild.engine.model import Build, Run
from imgbuild.oci.reference import image_tag
from support.cli import ROOT
from support.images import Project

pytestmark = [pytest.mark.engine, pytest.mark.extended, pytest.mark.timeout(1800)]

RUNTIME, DEVEL = "cu121-cudnn8-runtime", "cu121-cudnn8-devel"
VERSIONS = "cudart 12010, cuBLAS 12.1.3, cuDNN 8902\n"

CMAKE = """
cmake_minimum_required(VERSION 3.20)
project(versions LANGUAGES CXX CUDA)
find_package(CUDAToolkit 12.1 REQUIRED)
add_executable(versions versions.cu)
target_link_libraries(versions CUDA::cublas cudnn)
"""

EXTENSION = """
from torch.utils.cpp_extension import load_inline
source = '''
__global__ void twice(float *x) { x[threadIdx.x] *= 2; }
int64_t launch(torch::Tensor x) {
    if (x.is_cuda()) twice<<<1, x.numel()>>>(x.data_ptr<float>());
    return x.numel();
}
'''
module = load_inline("twice", "int64_t launch(torch::Tensor x);", source, functions=["launch"])
print(module.launch(__import__("torch").ones(3)))
"""


@pytest.fixture(scope="module")
def devel(podman, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("devel"), podman)
    project("build", RUNTIME, DEVEL, "--locked")
    yield project
    for name in (RUNTIME, DEVEL, "with-cmake", "with-torch"):
        podman.engine.remove(image_tag(name))


def test_the_native_example_compiles_in_devel_and_runs_in_runtime(devel):
    engine = devel.running.engine
    with temporary_tag(engine) as tag:
        engine.build(Build(ROOT / "examples/native", tag, "linux/amd64", cache=False))
        assert engine.run(tag, Run(["env", "-i", "/usr/local/bin/versions"])).stdout == VERSIONS


def test_devel_adds_under_900_mb(devel):
    runtime, larger = (int(devel.shell(name, "du -sxb /").split()[0]) for name in (RUNTIME, DEVEL))
    assert larger - runtime < 900e6


def test_cmake_finds_the_toolkit(devel):
    spec = devel.spec("with-cmake", f"extends: {DEVEL}\napt: [cmake]\ncopy: {{src/: /src/}}")
    (spec.parent / "src").mkdir()
    (spec.parent / "src/CMakeLists.txt").write_text(CMAKE)
    (spec.parent / "src/versions.cu").write_text((ROOT / "examples/native/versions.cu").read_text())
    devel.build("with-cmake")
    script = "cmake -S /src -B /build >&2; cmake --build /build >&2; /build/versions"
    assert devel.shell("with-cmake", script) == VERSIONS


def test_a_torch_extension_compiles(devel):
    devel.spec(
        "with-torch", f"extends: {DEVEL}\npackages: [torch==2.3.1]\nenv: {{TORCH_CUDA_ARCH_LIST: 8.6}}"
    )
    devel("build", "with-torch")
    assert devel("run", "with-torch", "--", "python", "-c", EXTENSION).stdout.splitlines()[-1] == "3"
