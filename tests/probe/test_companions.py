"""Compiled companions, builds for several releases, and compilers at run time."""

import pytest

from support.environments import CUDART, compiler, shared_object
from support.wheels import make_wheel


def test_pytorchs_own_libraries_for_another_torch(torch, copy):
    env = copy(torch).install("torchvision==0.19.1", "torchaudio==2.4.1", "pillow")
    result = env.check("files.torch", "files.requirements", "import.torchvision", "import.torchaudio")
    for name, release in (("torchvision", "0.18.1"), ("torchaudio", "2.3.1")):
        for check_id in ("files.torch", "files.requirements", f"import.{name}"):
            result.assert_fault(check_id, name, "2.3.1", remedy=f"packages: [{name}=={release}]")
    env.install("torchvision==0.18.1", "torchaudio==2.3.1", "soundfile", "cffi", "pycparser")
    env.check("files.torch", "files.requirements", "import.torchvision", "import.torchaudio").assert_healthy()


def test_torch_compiles_a_graph_unless_it_has_no_compiler(torch, tmp_path):
    options = torch.lock()
    lacking = torch.check("compile.torch", options=options, PATH=tmp_path)
    lacking.assert_fault("compile.torch", "no C++ compiler", remedy="apt: [g++]")
    omitted = torch.check("compile.torch", options=torch.lock(omitted=["g++"]), PATH=tmp_path)[
        "compile.torch"
    ]
    assert (omitted["status"], "torch.compile will fail" in omitted["summary"]) == ("warning", True)
    # This torch declines on Python 3.12. tests/build/test_in_use.py compiles in a real image.
    declined = torch.check("compile.torch", options=torch.lock(), CXX="sh")
    declined.assert_fault("compile.torch", "Python 3.12", remedy="older `python`", status="warning")


@pytest.mark.parametrize(
    ("compiled", "naming"),
    [("lambda x: Values(x)", "wrong"), ("__import__('setuptools_absent')", "setuptools_absent")],
)
def test_a_graph_that_does_not_compile_or_gives_other_numbers_fails(empty, tmp_path, compiled, naming):
    code = f"class Values(list):\n tolist = list.copy\ntensor = Values\ncompile = lambda _: {compiled}"
    empty.install(make_wheel(tmp_path, "torch", "2.5.0", {"torch/__init__.py": code}))
    empty.check("compile.torch", options=empty.lock(), CXX="sh").assert_fault(
        "compile.torch", naming, remedy=""
    )


def test_the_other_cxx_abi(torch, copy, tmp_path):
    symbol = "_ZN3c106detail14torchCheckFailEPKcS2_jRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
    source = f"void {symbol}(void); void f(void) {{ {symbol}(); }}"
    binary = shared_object(tmp_path / "ops.so", source, torch.site / "torch/lib/libc10.so")
    env = copy(torch).install(make_wheel(tmp_path, "ops", files={"ops/ops.so": binary.read_bytes()}))
    env.check("files.torch").assert_fault("files.torch", "ops 1.0", "the new C++ ABI", remedy="torch 2.3.1")


def test_builds_that_name_their_torch_give_the_release_to_use(torch, copy, tmp_path):
    source = "void _ZN3c104goneEv(void); void f(void) { _ZN3c104goneEv(); }"
    binary = shared_object(tmp_path / "ops.so", source, torch.site / "torch/lib/libc10.so").read_bytes()
    files = {f"ops/ops_pytorch_{release}.so": binary for release in ("1.13.1", "2.2.1", "2.0.0")}
    env = copy(torch).install(make_wheel(tmp_path, "ops", files=files))
    env.check("files.torch").assert_fault("files.torch", "ops 1.0", remedy="packages: [torch==2.2.1]")


@pytest.fixture
def builds(empty, tmp_path):
    """Install a package with one binary for each of these libraries, by the digits in its name."""

    def install(needs, name="app", version="1.0", source="", more=0):
        files = {
            f"{name}/{letter}.so": shared_object(tmp_path / "more.so").read_bytes() for letter in "abc"[:more]
        }
        for digits, library in needs.items():
            needed = shared_object(tmp_path / "needed" / library)
            files[f"{name}/lib_cuda{digits}.so"] = shared_object(
                tmp_path / "it.so", source, needed
            ).read_bytes()
        return empty.install(CUDART, make_wheel(tmp_path, name, version, files)).check("load.variants")

    return install


def test_one_build_must_suit_the_cuda_and_load(builds):
    both = {"102": "libcudart.so.10", "121": "libcudart.so.12"}
    builds(both).assert_healthy()
    neither = builds({"91": "libcudart.so.9", "102": "libcudart.so.10"}, version="2")
    neither.assert_fault("load.variants", "none of app 2's builds", remedy="built for cudart")
    broken = builds(both, version="3", source="void absent(void); void f(void) { absent(); }")
    broken.assert_fault("load.variants", "lib_cuda121.so", "absent", remedy="")


@pytest.mark.parametrize(("version", "status"), [("0.49.2", "failed"), ("0.50.0", "passed")])
def test_bitsandbytes_once_needed_the_very_minor_release(builds, version, status):
    result = builds({"120": "libcudart.so.12", "124": "libcudart.so.12"}, "bitsandbytes", version)
    assert result["load.variants"]["status"] == status


@pytest.mark.parametrize(("more", "status"), [(0, "failed"), (3, "warning")])
def test_no_ffmpeg_fails_a_package_that_is_mostly_for_it(builds, more, status):
    result = builds({"1": "libavcodec.so.41", "2": "libavcodec.so.42"}, more=more)
    result.assert_fault("load.variants", "libavcodec.so.4", remedy="", status=status)


def test_triton_compiles_with_its_own_ptxas(torch, copy):
    env = copy(torch).install("triton==2.3.1", "setuptools")
    result = env.check("compile.triton", options=env.lock(gpus=["sm_86"]), CC=compiler())
    result.assert_healthy()
    assert result["compile.triton"]["summary"].endswith("for sm_86")
    next(env.site.glob("triton/**/ptxas")).unlink()
    env.check("compile.triton").assert_fault("compile.triton", "sm_90", "ptxas", remedy="packages")


def test_numba_needs_nvvm(empty):
    env = empty.install("numba-cuda==0.30.4", "cuda-bindings<13", "numpy<2.5", dependencies=True)
    env.check("compile.numba-cuda").assert_fault("compile.numba-cuda", "cannot compile", remedy="")
    env.install("numba-cuda[cu12]==0.30.4", dependencies=True).check("compile.numba-cuda").assert_healthy()


@pytest.mark.parametrize("package", ["flashinfer-python", "deepspeed"])
def test_a_compiler_that_cannot_start_fails(empty, tmp_path, package):
    module = package.partition("-")[0]
    code = "raise RuntimeError('/bin/sh: c++: not found')"
    files = {f"{module}/__init__.py": code, "torch/utils/cpp_extension.py": "CUDA_HOME = ''"}
    result = empty.install(make_wheel(tmp_path, package, files=files)).check("compile")
    result.assert_fault(f"compile.{module}", "cannot compile for sm_", remedy="apt: [g++]")


def test_import_order_covers_compilers(torch, copy, tmp_path):
    code = "import os, sys\nif 'torch' in sys.modules: os.abort()"
    env = copy(torch).install(make_wheel(tmp_path, "deepspeed", files={"deepspeed/__init__.py": code}))
    env.check("load.together").assert_fault("load.together", "import torch, deepspeed", remedy="order")
