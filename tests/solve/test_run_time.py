"""What the packages need of the OS when they run is added to the lock, and from there to the image."""

import re

import pytest

from imgbuild.image.recipe import Recipe
from imgbuild.image.system import vendor_files
from imgbuild.solve.update import ensure_lock
from support.solving import LINUX, stack_of
from support.wheels import elf

DAY = "2024-01-01"
STARTS = "import subprocess\ndef run(): subprocess.run([{!r}])"


@pytest.fixture
def recipe(tiny, write):
    def recipe(text):
        spec = write(f"cuda: 12.1 | cudnn: none | libraries: [] | {text}")
        return Recipe(spec, ensure_lock(spec), "linux/amd64")

    return recipe


def test_a_named_package_gets_what_its_main_job_needs_and_no_more(tiny, recipe):
    code = {"talk/__init__.py": STARTS.format("ffmpeg"), "talk/plot.py": STARTS.format("dot")}
    tiny.release("talk", "1.0", DAY, code, metadata="\napt install ffmpeg", requires=["scan", "sound"])
    tiny.release(
        "scan", "1.0", DAY, {"scan.py": "import ctypes; ctypes.CDLL('libzbar.so.0')"}, requires=["see"]
    )
    tiny.release("sound", "1.0", DAY, {"sound.py": STARTS.format("sox")}, metadata="Summary: Edits audio\n")
    binaries = {
        "see/core.so": elf(["libQt5Gui-1a.so.5", "libavcodec-2b.so.58", "libglib-2.0.so.0", "libc.so.6"]),
        "see.libs/libavcodec-2b.so.58": elf(),
        "see.libs/libQt5Gui-1a.so.5": elf(["libGL.so.1", "libz.so.1"]),
        "see/for_clusters.so": elf(["libmpi.so.40", "libnuma.so.1"]),
    }
    tiny.release("see", "1.0", DAY, binaries, tag=LINUX)
    made = recipe("packages: [talk]")
    assert made.stack.system == ("ffmpeg", "libgl1", "libglib2.0-0", "libzbar0")
    assert made.env["NVIDIA_DRIVER_CAPABILITIES"] == "compute,utility,video"
    assert recipe("packages: [talk] | omit: [ffmpeg] | apt: [git]").packages == [
        "git",
        "libgl1",
        "libglib2.0-0",
        "libzbar0",
    ]


def test_a_program_that_a_dependency_starts_and_the_named_package_asks_for(tiny, recipe):
    code = {f"charts/part{number}.py": "" for number in range(40)}
    tiny.release(
        "charts", "1.0", DAY, code, metadata="\nYou need to install Graphviz.", requires=["graphviz"]
    )
    tiny.release("graphviz", "1.0", DAY, {"graphviz.py": STARTS.format("dot")})
    assert recipe("packages: [charts]").stack.system == ("graphviz",)


def test_the_library_that_a_variable_chooses_to_draw_with(recipe):
    assert recipe("env: {MUJOCO_GL: osmesa, KERAS_BACKEND: torch}").packages == ["libosmesa6"]
    assert recipe("env: {PYOPENGL_PLATFORM: egl}").env["NVIDIA_DRIVER_CAPABILITIES"].endswith(",graphics")


def test_a_source_archive_is_read_too(tiny, recipe):
    for tool in ("setuptools", "wheel"):
        tiny.release(tool, "70.0", DAY)
    tiny.archive("hear", "1.0", DAY, more={"hear.py": STARTS.format("sox"), "README.md": "brew install sox"})
    assert recipe("packages: [hear]").stack.system == ("sox",)


@pytest.mark.parametrize(
    ("opened", "packages", "files", "capabilities"),
    [
        ("libOpenCL.so.1", ["ocl-icd-libopencl1"], ["/etc/OpenCL/vendors/nvidia.icd"], ""),
        ("libEGL.so.1", ["libegl1"], ["/usr/share/glvnd/egl_vendor.d/10_nvidia.json"], ",graphics"),
        ("libvulkan.so.1", ["libegl1", "libvulkan1"], ["/etc/vulkan/icd.d/nvidia_icd.json"], ",graphics"),
        ("libnvcuvid.so.1", [], [], ",video"),
    ],
)
def test_each_other_way_to_a_gpu(tiny, recipe, opened, packages, files, capabilities):
    tiny.release("draw", "1.0", DAY, {"draw/core.so": elf(opens=[opened])}, tag=LINUX)
    made = recipe("packages: [draw]")
    assert (made.packages, list(vendor_files(made.spec, made.stack))) == (packages, files)
    assert made.env["NVIDIA_DRIVER_CAPABILITIES"] == f"compute,utility{capabilities}"


def test_a_wheel_for_the_cpu_gets_the_way_to_its_gpu_build(tiny, recipe, capsys):
    def release(name, module, links=()):
        files = {f"{module}/__init__.py": "", f"{module}/core.so": elf(links)}
        tiny.release(name, "1.0", DAY, files, tag=LINUX, metadata="Summary: Search, also on a GPU\n")

    release("find-cpu", "find")
    release("find-gpu-cu12", "find", ["libcudart.so.12"])
    release("sort", "sort")
    release("sort-gpu", "something_else", ["libcudart.so.12"])
    release("lightgbm", "lightgbm")
    recipe("packages: [find-cpu, sort, lightgbm]")
    said = capsys.readouterr().err
    assert "find-cpu 1.0 has no CUDA code" in said and "packages: [find-gpu-cu12]" in said
    assert "source: {lightgbm: {cuda: true}}" in said and "sort-gpu" not in said


def test_compilers_and_verbs_follow_from_a_lock_that_does_not_list_them(tmp_path, write):
    def packages(text, apt=True):
        spec = write(text)
        lock = ensure_lock(spec.parent, locked=True)
        lock = lock.model_copy(update={"base": lock.base.model_copy(update={"apt": apt})})
        return set(Recipe(spec, lock, "linux/amd64").packages)

    verbs = {"ibverbs-providers", "libibverbs1", "librdmacm1"}
    assert packages("extends: cu121-cudnn8-runtime") == verbs
    assert packages("extends: cu121-cudnn8-runtime", apt=False) == set()
    assert packages("extends: cu121-cudnn8-torch2.3") == verbs | {"g++", "gcc", "libc6-dev", "python3-dev"}
    assert packages("extends: cu121-cudnn8-torch2.3 | omit: [compilers]") == verbs
    assert packages("extends: cu121-cudnn8-torch2.3 | omit: [compilers, verbs] | apt: [gcc]") == {"gcc"}


@pytest.mark.parametrize(
    ("more", "locked"),
    [
        ("", {"flashinfer-cubin": "0.6.0", "flashinfer-jit-cache": "0.6.0+cu121"}),
        ("| as_of: 2024-03-01", {"flashinfer-jit-cache": "0.6.0+cu120"}),
        (
            "| overrides: [\"flashinfer-cubin; sys_platform == 'never'\"]",
            {"flashinfer-jit-cache": "0.6.0+cu121"},
        ),
        ("| constraints: [flashinfer-jit-cache<0.6]", {"flashinfer-cubin": "0.6.0"}),
        ("| constraints: [flashinfer-python<0.6]", {}),
    ],
)
def test_flashinfer_gets_the_prebuilt_kernels_of_its_own_release_and_cuda(tiny, write, more, locked):
    for version in ("0.5.0", "0.6.0"):
        tiny.release("flashinfer-python", version, DAY)
    tiny.release("ninja", "1.0", DAY)
    for version in ("0.4.0", "0.6.0", "0.7.0"):
        tiny.release("flashinfer-cubin", version, "2024-06-01")
    # Anyone could publish the one with no label.
    for version in ("0.5.0", "0.6.0+cu120", "0.6.0+cu129", "0.6.0+cu130"):
        tiny.release("flashinfer-jit-cache", version, DAY)
    tiny.release("flashinfer-jit-cache", "0.6.0+cu121", "2024-06-01")
    more += f" | indexes: {{flashinfer-jit*: '{tiny.url}'}}"
    spec = write(f"cuda: 12.1 | cudnn: none | libraries: [] | packages: [flashinfer-python] {more}")
    found = stack_of(ensure_lock(spec)).packages
    assert {name: found[name] for name in found if re.match("flashinfer-(cubin|jit)", name)} == locked


def test_a_mirror_that_refuses_the_prebuilt_kernels_fails_no_lock(tiny, solve):
    for name in ("flashinfer-python", "ninja"):
        tiny.release(name, "0.6.0", DAY)
    tiny.intercept = lambda request: "flashinfer-cubin" in request.path and (request.answer(403) or True)
    found = solve("cuda: 12.1 | cudnn: none | libraries: [] | packages: [flashinfer-python]").packages
    assert [name for name in found if "flashinfer" in name] == ["flashinfer-python"]
    assert not any("jit-cache" in path for path, _ in tiny.requests)
