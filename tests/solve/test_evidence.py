"""What wheels show of their needs chooses a release at lock time."""

import os

import pytest

from imgbuild.fetch.evidence import Contents
from imgbuild.solve.needs import nvcc_users
from imgbuild.solve.update import ensure_lock
from support.solving import LINUX, offers, stack_of
from support.wheels import elf, make_wheel

CUDA = "cuda: 12.1 | libraries: [] | "


@pytest.fixture
def torch(tiny):
    """Stand-ins for two releases that the tables know."""
    for version, day in (("2.2.0", "2024-01-30"), ("2.3.1", "2024-06-05")):
        tiny.release("torch", version, day, tag=LINUX)
    for name in ("numpy", "setuptools", "ninja"):
        tiny.release(name, "1.26", "2023-01-01")
    return tiny


def ops(index, version, *links, name="ops", day="2024-01-01", more=None, **options):
    files = {f"{name}/__init__.py": "", f"{name}/_C.so": elf(links), **(more or {})}
    return index.release(name, version, day, files, tag=LINUX, **options)


def test_the_newest_release_whose_binaries_suit_the_cuda(tiny, solve, refuse):
    for version, major in (("1", "11.0"), ("2", "12"), ("3", "13"), ("4", "13")):
        ops(tiny, version, f"libcudart.so.{major}")
    message = refuse(CUDA + "packages: [ops==4]")
    assert "ops 4 links to libcudart.so.13, and the stack has CUDA 12" in message
    assert offers(message) == ["ops==2"]
    assert solve(CUDA + "packages: [ops]").packages["ops"] == "2"


def test_a_dependency_is_read_too(tiny, solve):
    ops(tiny, "1", "libcudart.so.12")
    ops(tiny, "2", "libcudart.so.13")
    make_wheel(tiny.folder, "app", requires=["ops"])
    assert solve(CUDA + "packages: [app]").packages["ops"] == "1"


def test_no_older_release_is_taken_for_want_of_evidence(tiny, refuse):
    tiny.release("ops", "0.1", "2020-01-01")
    ops(tiny, "1", "libcudart.so.11.0")
    assert "links to libcudart.so.11.0" in refuse(CUDA + "packages: [ops]")


def test_the_libraries_that_a_binary_links_to_are_added(tiny, solve):
    ops(tiny, "1", "libcublas.so.12", "libcudnn.so.8")
    stack = solve(CUDA + "packages: [ops]")
    assert (stack.cudnn, "nvidia-cublas-cu12" in stack.packages) == ("8.9.2.26", True)


def test_one_build_of_several_suffices(tiny, solve):
    builds = {f"ops/lib{major}.so": elf([f"libcudart.so.{major}"]) for major in (12, 13)}
    ops(tiny, "1", more=builds)
    assert solve(CUDA + "packages: [ops]").packages["ops"] == "1"


def test_a_large_wheel_is_read_in_parts_and_once(tiny, write, monkeypatch):
    wheel = ops(tiny, "1", "libcudart.so.12", more={"ops/weights": os.urandom(12 << 20)})

    def own_requests():
        return [it for path, it in tiny.requests if wheel.name in path and "imgbuild" in it["User-Agent"]]

    ensure_lock(write(CUDA + "packages: [ops]"))
    ranges = [it["Range"].removeprefix("bytes=").split("-") for it in own_requests()]
    assert 0 < sum(int(last) - int(first) for first, last in ranges) < 1 << 20
    tiny.requests.clear()
    ensure_lock(write(CUDA + "packages: [ops]", "again"))
    assert not own_requests()


def test_a_server_without_ranges_still_locks(tiny, solve, capsys):
    tiny.ranges = False
    ops(tiny, "1", "libcudart.so.12", name="ops-gpu", more={"ops/weights": os.urandom(9 << 20)})
    assert solve(CUDA + "packages: [ops-gpu]").packages["ops-gpu"] == "1"
    assert "ops-gpu 1 does not tell its CUDA" in capsys.readouterr().err


def test_only_a_package_that_may_open_another_cuda_gets_a_notice(tiny, solve, capsys):
    gpu = "Classifier: Environment :: GPU :: NVIDIA CUDA\n"
    opens = {"old": ["libcublas.so.11"], "any": ["libcublas.so.11", "libcublas.so.12"], "own": []}
    for name, libraries in opens.items():
        files = {f"{name}/cuda/_gpu.so": elf(opens=libraries)}
        make_wheel(tiny.folder, name, "1", files, tag=LINUX, metadata=gpu)
    solve(CUDA + "packages: [old, any, own]")
    [notice] = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert "old 1 may open libcublas.so.11 when it is used, which CUDA 12.1 does not have" in notice


def test_a_range_under_an_extra_guides_what_is_not_pinned(torch, solve, write):
    for version, floor in (("1", "2.0"), ("2", "2.2"), ("3", "2.6")):
        requires = [f"torch>={floor}; extra == 'torch'", "torch>=9; extra == 'dev'"]
        make_wheel(torch.folder, "models", version, requires=requires)
    assert solve(CUDA + "packages: [torch==2.3.1, models]").packages["models"] == "2"
    for name, text in (
        ("alone", "packages: [models]"),
        ("pinned", "packages: [torch==2.3.1, models==3]"),
        ("no-torch-fits", "packages: [torch, models==3]"),
        ("no-release-fits", "packages: [torch==2.3.1, models>2]"),
        ("told", "packages: [torch, models] | overrides: [torch==2.3.1]"),
    ):
        assert stack_of(ensure_lock(write(CUDA + text, name))).packages["models"] == "3"


def test_a_named_packages_ceiling_under_an_extra_moves_the_framework(torch, solve):
    make_wheel(torch.folder, "models", requires=["torch<2.3; extra == 'all'"])
    assert solve(CUDA + "packages: [torch, models]").packages["torch"] == "2.2.0"


@pytest.mark.parametrize("need", ["torch<2.2", "triton==1.0"])
def test_a_ceiling_under_an_extra_refuses_nothing_and_holds_no_part_of_torch(torch, solve, need):
    for version in ("1.0", "2.3"):
        make_wheel(torch.folder, "triton", version)
    make_wheel(torch.folder, "models", requires=[f"{need}; extra == 'all'"])
    packages = solve(CUDA + "packages: [torch, triton, models]").packages
    assert (packages["torch"], packages["triton"]) == ("2.3.1", "2.3")


def test_an_extra_that_is_asked_for_does_refuse(torch, refuse):
    make_wheel(torch.folder, "models", requires=["torch<2.3; extra == 'all'"])
    assert offers(refuse(CUDA + "packages: [torch==2.3.1, 'models[all]']")) == ["torch==2.2.0"]


def test_twins_that_are_pinned_apart_both_keep_their_pins(tiny, solve):
    for name, version in (("opencv-python", "4.8"), ("opencv-python-headless", "4.10")):
        make_wheel(tiny.folder, name, version)
    packages = solve(CUDA + "packages: [opencv-python==4.8, opencv-python-headless==4.10]").packages
    assert (packages["opencv-python"], packages["opencv-python-headless"]) == ("4.8+headless", "4.10")


def test_tensorboard_stands_in_for_its_nightly_build(tiny, solve):
    for name in ("tensorboard", "tb-nightly"):
        make_wheel(tiny.folder, name, "2.12")
    assert solve(CUDA + "packages: [tb-nightly, tensorboard]").packages["tb-nightly"] == "2.12+stable"


@pytest.mark.parametrize("label", ["cu123torch2.2cxx11abiFALSE", "cu.12.1.torch.2.2", "pt22cu121"])
def test_a_local_version_chooses_the_torch(torch, solve, refuse, tmp_path, label):
    """As flash-attn's are, the wheel is named for more than its metadata says."""
    wheel = make_wheel(tmp_path, "attn", "2.6.3", tag=LINUX)
    wheel = wheel.rename(tmp_path / wheel.name.replace("2.6.3", f"2.6.3+{label}"))
    assert "labelled for torch 2.2" in refuse(CUDA + f"packages: [torch==2.3.1, {wheel.name}]")
    assert solve(CUDA + f"packages: [{wheel.name}]").packages["torch"] == "2.2.0"


@pytest.mark.parametrize(("label", "text"), [("cu130", "labelled for CUDA 13"), ("cxx11abiTRUE", "C++ ABI")])
def test_a_local_version_for_another_stack_is_refused(torch, refuse, tmp_path, label, text):
    wheel = make_wheel(tmp_path, "attn", f"1+{label}", requires=["torch"], tag=LINUX)
    assert text in refuse(CUDA + f"packages: [{wheel.name}]")


def test_dates_choose_a_companion_that_names_no_torch(torch, solve, write):
    for version, day in (("1", "2024-02-10"), ("2", "2024-06-10")):
        ops(torch, version, day=day, requires=["torch"], more={"ops/ext.so": elf(opens=["_ZN3c105Error"])})
    assert solve(CUDA + "packages: [torch==2.2.0, ops]").packages["ops"] == "1"
    insisting = stack_of(ensure_lock(write(CUDA + "packages: [torch==2.2.0, ops==2]", "both")))
    assert insisting.packages["ops"] == "2"


def test_a_gpu_build_stands_in_for_its_twin_only_if_they_share_a_module(tiny, solve):
    for name, module in (("near-cpu", "near"), ("near-gpu", "near"), ("far", "far"), ("far-gpu", "far_gpu")):
        make_wheel(tiny.folder, name, files={f"{module}/__init__.py": name})
    stack = solve(CUDA + "packages: [near-cpu, near-gpu, far, far-gpu]")
    assert [wheel.name for wheel in stack.wheels if wheel.source == "placeholder"] == ["near-cpu"]


@pytest.mark.parametrize(("requires", "users"), [(["ninja>=1"], ["splat"]), (["ninja; extra == 'dev'"], [])])
def test_cuda_sources_with_ninja_mean_a_compiler_at_run_time(requires, users):
    contents = {
        "splat": Contents(has_cuda_sources=True, requires=requires),
        "other": Contents(requires=["ninja"]),
    }
    assert nvcc_users(contents | {"flashinfer-python": Contents()}) == [*users, "flashinfer-python"]


@pytest.mark.usefixtures("real_index")
class TestRealReleases:
    def test_transformers_for_an_old_torch(self, solve):
        assert (
            solve("extends: cu121-cudnn8-torch2.3 | packages: [transformers]").packages["transformers"]
            == "5.0.0"
        )

    def test_torchcodec_follows_torch_and_gets_ffmpeg(self, solve, refuse):
        assert "torchcodec==0.7.0" in offers(refuse("packages: [torch==2.8.0, torchcodec==0.9.1]"))
        stack = solve("packages: [torch==2.10.0, torchaudio, torchcodec]")
        assert (stack.packages["torchcodec"], "ffmpeg" in stack.system) == ("0.10.0", True)

    def test_bitsandbytes_needs_a_library_for_the_cuda(self, refuse):
        assert "bitsandbytes==0.48.2" in offers(refuse("packages: [torch==2.11.0, bitsandbytes==0.46.0]"))

    def test_xformers_for_another_cuda(self, refuse):
        assert "links to libcudart.so.12" in refuse("packages: [torch==2.14.1, xformers==0.0.35]")

    def test_paddle_gets_the_cuda_that_it_was_built_with(self, solve):
        stack = solve("packages: [paddlepaddle-gpu==2.6.2]")
        assert (stack.cuda, stack.cudnn[0], "setuptools" in stack.packages) == ("11.8.0", "8", True)

    def test_numba_gets_its_compiler(self, solve):
        assert "nvidia-cuda-nvcc-cu12" in solve("cuda: 12.8 | packages: [numba-cuda]").packages

    def test_the_fullest_opencv_stands_in_for_the_others(self, solve):
        stack = solve(CUDA + "packages: [opencv-contrib-python-headless, albumentations]")
        assert [it.name for it in stack.wheels if it.source == "placeholder"] == ["opencv-python-headless"]

    def test_a_plug_in_must_match_jax(self, refuse):
        assert "must match the release of jax" in refuse("packages: [jax==0.9.0.1, jax-cuda12-plugin==0.9.2]")

    def test_tensorrt_is_offered_no_release_from_years_ago(self, refuse):
        message = refuse("packages: [tensorrt]")
        assert ("indexes: {tensorrt-cu13-libs:" in message, offers(message)) == (True, [])
