"""A torch whose wheel has CUDA inside it. The stand-ins have the real numbers, which the rules go by."""

from dataclasses import replace

import pytest

from imgbuild.errors import BadInput
from imgbuild.fetch.rules import PROJECTS
from imgbuild.image.recipe import Recipe
from imgbuild.project.init import init_spec
from imgbuild.solve.pins import lock_status
from imgbuild.solve.update import ensure_lock
from imgbuild.spec.loading import load_spec
from support.cli import imgbuild
from support.indexes import serve_index
from support.solving import LINUX, offers, stack_of
from support.sources import commit, write_tree
from support.wheels import elf, make_wheel

OLD, NEW = (f"cp{it}-cp{it}-manylinux1_x86_64" for it in (310, 311))
PYTHON = "python: '3.10' | "
TO_TURING = ("sm_37", "sm_50", "sm_52", "sm_60", "sm_61", "sm_70", "sm_75")
NVIDIAS = {"cuda-runtime": "11.7.99", "cuda-nvrtc": "11.7.99", "cublas": "11.10.3.66", "cudnn": "8.5.0.96"}


def bundling(folder, version, cudart="10.2"):
    files = {"torch/__init__.py": "", f"torch/lib/libcudart-80664282.so.{cudart}": elf()}
    return make_wheel(folder, "torch", version, files, tag=OLD)


@pytest.fixture(autouse=True)
def old(tiny, monkeypatch):
    monkeypatch.setattr("imgbuild.solve.stack.python_packages", lambda *_: ())
    for name, version in NVIDIAS.items():
        make_wheel(tiny.folder, f"nvidia-{name}-cu11", version, tag=LINUX)
    pins = [f"nvidia-{name}-cu11=={version}" for name, version in NVIDIAS.items()]
    for torch, vision in (("1.11.0", "0.12.0"), ("1.12.1", "0.13.1"), ("1.13.1", "0.14.1")):
        make_wheel(tiny.folder, "torchvision", vision, requires=[f"torch=={torch}", "pillow"], tag=OLD)
    for version in ("1.11.0", "1.12.1"):
        bundling(tiny.folder, version)
    for tag in (OLD, NEW):
        make_wheel(tiny.folder, "torch", "1.13.1", requires=pins, tag=tag)
    for name, versions in {
        "numpy": "1.23.5 1.26.4 2.0",
        "setuptools": "69.0 80.0",
        "pillow": "9.5 11.0",
    }.items():
        for version in versions.split():
            make_wheel(tiny.folder, name, version)
    make_wheel(tiny.folder, "six", "1.16")
    make_wheel(tiny.folder, "nvidia-nccl-cu11", "2.14.3", tag=LINUX)
    return tiny


def extension(index, *links):
    make_wheel(index.folder, "ops", "1", {"ops/__init__.py": "", "ops/_C.so": elf(links)}, tag=LINUX)


def test_the_cuda_inside_torch_is_the_only_one(write, capsys):
    spec = write(PYTHON + "packages: [torchvision==0.12.0]")
    lock = ensure_lock(spec)
    stack, recipe = stack_of(lock), Recipe(spec, lock, "linux/amd64")
    assert (stack.cuda, stack.cudnn, stack.bundled_by, stack.driver) == ("10.2", "7.6.5", "torch", "440.33")
    assert stack.gpus == TO_TURING
    assert stack.packages == {
        "torch": "1.11.0",
        "torchvision": "0.12.0",
        "numpy": "1.23.5",
        "setuptools": "69.0",
        "pillow": "9.5",
        "six": "1.16",
    }
    assert {"nvidia-cuda-runtime-cu11<0", "nvidia-cublas-cu12<0", "torch==1.11.0"} <= set(stack.constraints)
    assert recipe.env["NVIDIA_REQUIRE_CUDA"] == "cuda>=10.2"
    assert (recipe.labels["imgbuild.cuda"], recipe.labels["imgbuild.driver"]) == ("10.2", "440.33")
    assert capsys.readouterr().err.count("does not run on an A100") == 1
    assert "10.2, inside torch" in imgbuild("show", "--offline", spec.path).stdout


def test_what_an_old_torch_only_prefers_gives_way_to_a_pin(solve):
    stack = solve(PYTHON + "packages: [torch==1.11.0, numpy==1.26.4, pillow]")
    assert (stack.packages["numpy"], stack.packages["pillow"]) == ("1.26.4", "9.5")


def test_cuda_10_asks_for_the_torch_that_has_it(solve):
    assert solve(PYTHON + "cuda: 10.2.89 | cudnn: 7 | packages: [torch]").packages["torch"] == "1.12.1"


def test_1_13_takes_nvidias_wheels(solve):
    stack = solve(PYTHON + "libraries: [] | gpus: [A100] | packages: [torch<2]")
    assert (stack.cuda, stack.cudnn, stack.bundled_by) == ("11.7.1", "8.5.0.96", "")
    assert stack.gpus == (*TO_TURING[1:], "sm_80", "sm_86")


def test_no_conflict_ends_in_a_bundled_cuda(refuse):
    assert "driver: 450" in offers(refuse(PYTHON + "libraries: [] | driver: 440 | packages: [torch]"))[0]


@pytest.mark.parametrize("pin", ["==1.12.1+cu113", ""])
def test_a_build_from_pytorchs_index_has_the_cuda_of_its_label(write, tmp_path, pin):
    bundling(tmp_path / "own", "1.12.1+cu113", "11.0")
    with serve_index(tmp_path / "own") as own:
        keys = f"cuda: 11.3 | cudnn: 8 | gpus: [A100] | indexes: {{torch: '{own.url}'}} | "
        spec = write(f"{PYTHON}{keys}packages: [torch{pin}]")
        lock = ensure_lock(spec)
    stack = stack_of(lock)
    assert (stack.cuda, stack.cudnn, stack.bundled_by) == ("11.3", "8", "torch")
    assert (stack.driver, stack.ptx_driver) == ("450.80.02", "465.19.01")
    assert stack.gpus == (*TO_TURING, "sm_80", "sm_86")
    assert sorted(stack.packages) == ["numpy", "setuptools", "six", "torch"]
    assert Recipe(spec, lock, "linux/amd64").env["NVIDIA_REQUIRE_CUDA"] == "cuda>=11.0"


def labelled(folder, version, *libraries, requires=()):
    files = {f"torch/lib/{name}": elf() for name in ("libtorch_cuda.so", *libraries)}
    make_wheel(folder, "torch", version, files, requires=requires, tag=NEW)
    return f"indexes: {{torch: '{folder.as_uri()}'}} | packages: [torch=={version}]"


@pytest.mark.parametrize(
    ("version", "cuda", "cudnn", "gpus"),
    [
        ("2.0.1+cu118", "11.8", "8", ("sm_37", "sm_90")),
        ("2.1.2+cu121", "12.1", "8", ("sm_50", "sm_90")),
        ("2.6.0+cu126", "12.6", "9", ("sm_50", "sm_90")),
    ],
)
def test_a_later_torch_whose_files_have_cuda_gets_no_second(solve, tmp_path, version, cuda, cudnn, gpus):
    stack = solve(labelled(tmp_path / "own", version, "libcudart-d0da41ae.so.1", f"libcudnn.so.{cudnn}"))
    assert (stack.cuda, stack.cudnn, stack.bundled_by) == (cuda, cudnn, "torch")
    assert (stack.gpus[0], stack.gpus[-1]) == gpus
    assert sorted(stack.packages) == ["numpy", "setuptools", "torch"]


def test_the_first_labelled_torch_without_cuda_in_its_files_is_offered(solve, refuse, tmp_path):
    older = labelled(tmp_path / "own", "2.1.0+cu121", "libcudart-9335f6a2.so.12")
    newer = labelled(tmp_path / "own", "2.1.2+cu121", requires=["nvidia-cudnn-cu12==8.9.2.26"])
    message = refuse(f"libraries: [cublas] | {older}")
    assert "torch 2.1.0+cu121 has its own CUDA 12.1 inside it, and shares none" in message
    assert offers(message) == ["torch==2.1.2+cu121"]
    stack = solve(f"libraries: [cublas] | {newer}")
    assert (stack.cuda, stack.cudnn, stack.bundled_by) == ("12.1.1", "8.9.2.26", "")


@pytest.mark.parametrize(("has_it", "cuda"), [(True, "11.3"), (False, "10.2")])
def test_init_asks_pytorchs_index_for_the_authors_cuda(tmp_path, monkeypatch, has_it, cuda):
    bundling(tmp_path / "own", "1.12.1+cu113" if has_it else "1.11.0+cu113", "11.0")
    dockerfile = "FROM nvidia/cuda:11.3.1-devel-ubuntu22.04\nRUN pip install torch==1.12.1"
    monkeypatch.chdir(write_tree(tmp_path / "app", {"Dockerfile": dockerfile}))
    with serve_index(tmp_path / "own") as own:
        monkeypatch.setitem(PROJECTS, "torch", replace(PROJECTS["torch"], index=own.url))
        done = init_spec()
    assert (done.stack.cuda, "sm_80" in done.stack.gpus) == (cuda, has_it)
    assert ("indexes" in done.path.read_text()) == has_it
    assert any("could not be had" in it for it in done.left) != has_it
    assert f"flavor: devel, since there is no nvcc to be had for CUDA {cuda}" in done.left
    assert lock_status(load_spec("app")).state == "current"


def test_an_extension_may_link_to_the_runtime_that_torch_brings(old, solve):
    extension(old, "libcudart.so.10.2")
    assert solve(PYTHON + "packages: [torch==1.11.0, ops]").bundled_by == "torch"


def test_but_not_beside_nvidias_wheels(old, refuse):
    extension(old, "libcudart.so.10.2")
    assert "ops 1 links to libcudart.so.10.2, and the stack has CUDA 12" in refuse(
        "cuda: 12.1 | libraries: [] | packages: [ops]"
    )


def test_a_package_that_needs_more_of_cuda_gets_no_second_copy(old, refuse):
    extension(old, "libcurand.so.10")
    message = refuse(PYTHON + "libraries: [] | packages: [torch==1.11.0, ops]")
    assert "ops 1 links to libcurand.so.10, and the only CUDA is the 10.2 inside torch" in message


def test_nor_does_a_framework(old, refuse):
    make_wheel(old.folder, "tensorflow", "2.10.1", tag=LINUX)
    message = refuse(PYTHON + "packages: [torch==1.11.0, tensorflow]")
    assert "torch 1.11.0 has its own CUDA 10.2 inside it, which tensorflow cannot use" in message


NEWER = "torch==1.13.1 and torchvision==0.14.1"


@pytest.mark.parametrize(
    ("keys", "cause", "expected"),
    [
        (PYTHON + "cuda: 11.3", "cannot use CUDA 11.3", ["cuda: 10.2", f"{NEWER} and cuda: 11.7"]),
        (PYTHON + "gpus: [A100]", "has no code for sm_80 (a100)", [NEWER]),
        (PYTHON + "cuda: 11.3 | gpus: [A100]", "cannot use CUDA 11.3", [f"{NEWER} and cuda: 11.7"]),
        (
            "cuda: 11.3",
            "has no wheel for Python 3.11",
            ["cuda: 10.2 and python: 3.10", f"{NEWER} and cuda: 11.7 and python: 3.10"],
        ),
    ],
)
def test_one_message_offers_the_nearest_to_the_authors_stack(refuse, keys, cause, expected):
    message = refuse(keys + " | libraries: [] | packages: [torch==1.11.0, torchvision==0.12.0]")
    assert "torch 1.11.0 has its own CUDA 10.2 inside it, and " in message
    assert cause in message
    assert sorted(offers(message)) == sorted(expected)
    assert "indexes: {torch: https://download.pytorch.org/whl/cu113, torchvision: https" in message
    assert ("cu113}\n  python: 3.10\n" in message) == (PYTHON not in keys)


def test_a_python_before_3_8_is_told_what_resolves(refuse):
    message = refuse("python: 3.7 | cuda: 12.1 | libraries: [] | packages: [six]", BadInput)
    assert "app.yaml:1: Python 3.7 is not supported" in message
    assert offers(message) == ["python: 3.8"]
    message = refuse("python: 3.6 | cuda: 11.3 | libraries: [] | packages: [torch==1.11.0]", BadInput)
    assert "cuda: 10.2 and python: 3.10" in offers(message)


def test_a_conda_package_for_a_later_cuda_is_refused(channels, refuse):
    channels.add("cuda-version", "12.1", files={}, subdir="noarch")
    channels.add("sim", depends=["cuda-version 12.1.*"])
    assert "CUDA 10.2" in refuse(PYTHON + "packages: [torch==1.11.0] | conda: [sim]")


@pytest.mark.parametrize(("needs", "torch"), [("torchvision", "1.13.1"), ("torchvision==0.13.1", "1.12.1")])
def test_an_old_project_that_pins_no_torch_gets_one_for_an_a100(old, tmp_path, monkeypatch, needs, torch):
    monkeypatch.setattr("imgbuild.fetch.digest.DEFAULT_LIBRARIES", ())
    for wheel in old.folder.iterdir():
        is_late = wheel.name.startswith(("torch-1.13", "torchvision-0.14"))
        old.days[wheel.name] = "2022-12-15" if is_late else "2022-01-01"
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2022-08-01T12:00:00Z")
    commit(tmp_path / "old", {"requirements.txt": needs, ".python-version": "3.10"})
    monkeypatch.chdir(tmp_path / "old")
    stack = init_spec().stack
    assert (stack.packages["torch"], "sm_80" in stack.gpus) == (torch, torch == "1.13.1")
