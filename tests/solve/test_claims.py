"""A lock claims only the GPUs that every package and every compiler serves."""

import io
import os

import pytest

from imgbuild.check.gpus import Code
from imgbuild.fetch.claims import newer_drivers, obstacle
from imgbuild.fetch.kernels import containers_in
from imgbuild.image.config import measured_labels
from support.solving import LINUX, offers
from support.wheels import elf, fat_binary, make_wheel

CUDA = "cuda: 12.1 | libraries: [] | "
BLACKWELL = {"sm_100", "sm_120"}


def kernels(*numbers, ptx=None, suffix=""):
    return frozenset([*(Code(False, it, suffix) for it in numbers), *([Code(True, ptx)] if ptx else [])])


def ops(index, version, *containers):
    binary = elf(["libcudart.so.12"]) + fat_binary(containers)
    make_wheel(index.folder, "ops", version, {"ops/__init__.py": "", "ops/_C.so": binary}, tag=LINUX)


def test_containers_are_found_across_chunks_and_among_other_bytes(monkeypatch):
    monkeypatch.setattr("imgbuild.fetch.kernels._CHUNK", 7)
    first, second = kernels(70, 80, ptx=80), kernels(90, suffix="a")
    lookalike = fat_binary([first])[:8] + b"\x30" + bytes(7) + b"\xff" * 5
    data = b"".join([os.urandom(100), lookalike, fat_binary([first]), bytes(3), fat_binary([second]), b"end"])
    assert [set(it) for it in containers_in(io.BytesIO(data))] == [{first}, {second}]


def test_a_named_wheels_kernels_limit_the_lock_and_the_label(tiny, solve):
    ops(tiny, "1", kernels(70, 80), kernels(70, 80), kernels(90, suffix="a"))
    stack = solve(CUDA + "packages: [ops]")
    assert stack.gpus == ("sm_70", "sm_75", "sm_80", "sm_86", "sm_89")
    assert obstacle(stack, "sm_90") == "ops 1 has no code for sm_90"
    facts = dict.fromkeys(("cuda", "cudnn", "python", "driver")) | {"packages": {}}
    labels = measured_labels(stack, facts | {"gpus": {"sm_80": "native", "sm_90": "native"}})
    assert labels["imgbuild.gpus"] == "sm_80"


def test_its_ptx_serves_later_gpus_with_a_newer_driver(tiny, solve):
    ops(tiny, "1", kernels(70, 80, ptx=80))
    stack = solve(CUDA + "packages: [ops]")
    assert (stack.gpus[-1], newer_drivers(stack)) == ("sm_90", {"sm_90": "530.30.02"})


def test_gpus_chooses_a_release_that_has_the_code(tiny, solve, refuse):
    ops(tiny, "1", kernels(60, 70, 80))
    ops(tiny, "2", kernels(80, 90))
    message = refuse(CUDA + "gpus: [V100] | packages: [ops==2]")
    assert "ops 2 has no code for sm_70 (v100), only for sm_80, sm_90" in message
    assert offers(message)[0] == "ops==1"
    assert solve(CUDA + "gpus: [V100] | packages: [ops]").packages["ops"] == "1"


@pytest.fixture
def cuda_12_8(tiny):
    stems = {"cudart": "cuda-runtime", "nvrtc": "cuda-nvrtc", "nvcc": "cuda-nvcc"}
    requires = [f"nvidia-{stem}-cu12==12.8.93.*; extra == '{extra}'" for extra, stem in stems.items()]
    make_wheel(tiny.folder, "cuda-toolkit", "12.8.1", requires=requires)
    for stem in stems.values():
        for version in ("12.1.105", "12.8.93"):
            make_wheel(tiny.folder, f"nvidia-{stem}-cu12", version, tag=LINUX)
    for name, version in (("triton", "3.2.0"), ("triton", "3.3.1"), ("cupy-cuda12x", "13.4.1")):
        make_wheel(tiny.folder, name, version, tag=LINUX)
    make_wheel(tiny.folder, "numba-cuda", "0.20", metadata="Provides-Extra: cu12\n")


@pytest.mark.parametrize(
    ("user", "old", "new"),
    [
        ("", "triton==3.2.0", "triton==3.3.1"),
        ("cupy-cuda12x, ", "nvidia-cuda-nvrtc-cu12==12.1.105", "nvidia-cuda-nvrtc-cu12==12.8.93"),
        ("numba-cuda, ", "nvidia-cuda-nvcc-cu12==12.1.105", "nvidia-cuda-nvcc-cu12==12.8.93"),
    ],
)
def test_a_compiler_older_than_the_stack(cuda_12_8, solve, refuse, user, old, new):
    keys = "cuda: 12.8 | libraries: [] | "
    message = refuse(f"{keys}gpus: [sm_120] | packages: [{user}{old}]")
    assert "which does not know sm_120" in message
    assert new in offers(message)
    assert not BLACKWELL & set(solve(f"{keys}packages: [{user}{old}]").gpus)
    assert set(solve(f"{keys}packages: [{user}{new}]").gpus) >= BLACKWELL


def test_a_compiler_that_nothing_runs_limits_nothing(cuda_12_8, solve):
    stack = solve("cuda: 12.8 | libraries: [] | packages: [cupy-cuda12x, nvidia-cuda-nvcc-cu12==12.1.105]")
    assert set(stack.gpus) >= BLACKWELL


def test_jax_from_before_its_plug_in(cuda_12_8, tiny, refuse):
    for version in ("0.4.20", "0.4.28", "0.5.0"):
        make_wheel(tiny.folder, "jaxlib", version, tag=LINUX)
        make_wheel(
            tiny.folder, "jax", version, requires=[f"jaxlib=={version}"], metadata="Provides-Extra: cuda12\n"
        )
    for version in ("0.4.28", "0.5.0"):
        make_wheel(tiny.folder, "jax-cuda12-plugin", version, requires=[f"jax=={version}"], tag=LINUX)
    message = refuse("cuda: 12.8 | libraries: [] | packages: [jax==0.4.20, jaxlib==0.4.20]")
    assert "jax 0.4.20 runs on the CPU alone with the default index's wheels" in message
    assert offers(message) == ["jax==0.4.28 and jaxlib==0.4.28"]


@pytest.mark.usefixtures("real_index")
class TestRealReleases:
    def test_jax_with_an_old_ptxas(self, solve):
        assert solve("cuda: 12.8 | packages: [jax, nvidia-cuda-nvcc-cu12==12.1.105]").gpus[-1] == "sm_90"

    def test_onnxruntime_whose_ptx_is_for_hopper_alone(self, refuse):
        message = refuse("gpus: [sm_120] | packages: [onnxruntime-gpu==1.23.0]")
        assert "onnxruntime-gpu 1.23.0 has no code for sm_120" in message
        assert "onnxruntime-gpu==1.23.2" in offers(message)
