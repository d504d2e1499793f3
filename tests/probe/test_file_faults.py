"""Faults that the files tier finds, planted with small wheels."""

import pytest

from support.environments import CUDART, shared_object
from support.wheels import make_wheel


@pytest.fixture
def linked(tmp_path):
    """The bytes of a library that needs one of that name."""

    def link(needs):
        needed = shared_object(tmp_path / "needed" / needs)
        return shared_object(tmp_path / "libuser.so", "", needed).read_bytes()

    return link


def test_a_search_path_entry_that_is_a_file(small):
    folder = small.folder("cuda_runtime")
    small.check("files.search-path", LD_LIBRARY_PATH=f"{folder}:/usr/local/nvidia/lib64:").assert_healthy()
    result = small.check("files.search-path", LD_LIBRARY_PATH=f"/usr/lib:{folder}/libcudart.so.12")
    result.assert_fault(
        "files.search-path", f"{folder}/libcudart.so.12, which is a file", remedy=f"{folder} instead"
    )


@pytest.mark.parametrize(
    "entry", ["{site}/nvidia/cuda_runtime", "/usr/lib/python3.7/site-packages/nvidia/cuda_runtime/lib"]
)
def test_a_search_path_entry_that_is_the_wrong_folder(small, entry):
    entry = entry.format(site=small.site)
    result = small.check("files.search-path", LD_LIBRARY_PATH=entry)
    result.assert_fault("files.search-path", entry, remedy=small.folder("cuda_runtime"))


def test_an_unrelated_entry_that_does_not_exist_is_only_a_warning(small):
    result = small.check("files.search-path", LD_LIBRARY_PATH="/srv/not-mounted/lib")
    result.assert_fault("files.search-path", "/srv/not-mounted/lib", remedy="remove", status="warning")


@pytest.mark.parametrize("name", ["libcuda.so.1", "libcuda.so"])
def test_a_stub_driver_on_the_search_path(small, tmp_path, name):
    stub = shared_object(tmp_path / "stubs" / name)
    small.check("files.driver", LIBRARY_PATH=stub.parent).assert_healthy()
    result = small.check("files.driver", LD_LIBRARY_PATH=stub.parent)
    result.assert_fault("files.driver", stub, remedy=f"Take {stub.parent} out of LD_LIBRARY_PATH")


def test_a_binary_that_needs_a_missing_library(empty, tmp_path, linked):
    empty.install(make_wheel(tmp_path, "app", files={"app/core.so": linked("libzbar.so.0")}))
    empty.check("files.needs").assert_fault(
        "files.needs", "app/core.so", "libzbar.so.0", remedy="apt: [libzbar0", status="warning"
    )
    empty.check("files.needs", LD_LIBRARY_PATH=tmp_path / "needed").assert_healthy()


@pytest.mark.parametrize("needs", ["libnvinfer.so.10", "libmpi.so.40", "libibverbs.so.1", "libcuda.so.1"])
def test_plug_ins_and_the_driver_may_be_absent(empty, tmp_path, linked, needs):
    empty.install(make_wheel(tmp_path, "app", files={"app/plugin.so": linked(needs)}))
    empty.check("files.needs").assert_healthy()


def test_a_wheel_may_ship_a_build_for_each_cuda(empty, tmp_path, linked):
    builds = {f"app/libapp_cuda{major}.so": linked(f"libcudart.so.{major}") for major in (10, 12)}
    empty.install(CUDART, make_wheel(tmp_path, "app", files=builds)).check("files.needs").assert_healthy()


def test_a_binary_that_needs_a_newer_symbol_version(empty, tmp_path):
    def library(folder, version):
        (tmp_path / "map").write_text(f"{version} {{ global: f; }};")
        return shared_object(
            tmp_path / folder / "libf.so.1", "void f(void) {}", f"-Wl,--version-script={tmp_path}/map"
        )

    new, old = library("new", "F_2"), library("old", "F_1")
    user = shared_object(tmp_path / "user.so", "void f(void); void g(void) { f(); }", new)
    empty.install(make_wheel(tmp_path, "app", files={"app/user.so": user.read_bytes()}))
    empty.check("files.symbols", LD_LIBRARY_PATH=new.parent).assert_healthy()
    empty.check("files.symbols", LD_LIBRARY_PATH=old.parent).assert_fault(
        "files.symbols", "F_2", old, remedy=old.parent, status="warning"
    )


@pytest.mark.parametrize(
    ("path", "contents", "status"),
    [
        ("shared/core.py", ("a = 1", "a = 2"), "warning"),
        ("shared/__init__.py", ("a = 1", "a = 2"), "warning"),
        ("shared/core.py", ("a = 1", "a = 1"), "passed"),
        ("shared/__init__.py", ("", "# Copyright\n"), "passed"),
        ("tests/test_it.py", ("a = 1", "a = 2"), "passed"),
        ("README.md", ("one", "two"), "passed"),
    ],
)
def test_two_wheels_may_share_a_file_only_where_it_cannot_matter(empty, tmp_path, path, contents, status):
    for name, content in zip(("first", "second"), contents, strict=True):
        empty.install(make_wheel(tmp_path, name, files={path: content}))
    assert empty.check("files.owners")["files.owners"]["status"] == status


@pytest.mark.parametrize(
    ("package", "status", "naming"),
    [
        ("nvidia-cuda-runtime-cu12==12.4.127", "failed", "locked at 12.1.105, and is now 12.4.127"),
        ("nvidia-cuda-runtime-cu11==11.8.89", "failed", "another CUDA"),
        ("nvidia-cuda-runtime==13.0.96", "failed", "another CUDA"),
        ("nvidia-nvtx-cu11==11.8.86", "failed", "another CUDA"),
        ("nvidia-nvtx-cu12==12.1.105", "passed", "locked ones"),
        ("six==1.17.0", "passed", "locked ones"),
    ],
)
def test_what_a_child_installs_is_judged_against_the_record(empty, package, status, naming):
    env = empty.install(CUDART, "six==1.16.0")
    locked = env.lock()
    check = env.install(package).check("files.stack", options=locked)["files.stack"]
    assert (check["status"], naming in check["summary"]) == (status, True), check


def test_a_locked_library_that_is_gone(empty):
    result = empty.check(
        "files.stack", "load.cudnn", options=empty.lock(packages={"nvidia-cudnn-cu12": "8.9.2.26"})
    )
    result.assert_fault("files.stack", "nvidia-cudnn-cu12", "gone", remedy="constraints.txt")
    result.assert_fault("load.cudnn", "missing", remedy="Reinstall")


@pytest.mark.parametrize("text", [None, "", "[]", '{"format": 2}', '{"format": 1}'])
def test_a_record_that_cannot_be_read_fails(small, tmp_path, text):
    if text is not None:
        (tmp_path / "stack.json").write_text(text)
    result = small.check("files.stack", options=["--stack", tmp_path / "stack.json"])
    result.assert_fault("files.stack", "cannot read", remedy="Build the image again")


def test_an_environment_without_cuda_is_not_silently_passed(empty):
    result = empty.check("files.stack")
    if result["facts"]["cuda"]:
        pytest.skip("this host has CUDA libraries in its loader's cache")
    result.assert_fault("files.stack", "no CUDA library", remedy="PATH", status="warning")


def test_broken_metadata_is_passed_over(small, copy):
    env = copy(small)
    env.write("odd-1.dist-info/METADATA", b"Name: odd\nVersion: 1\n\xff")
    env.write("odd-1.dist-info/RECORD", b'a,b\n\0\xfe,"\n,,\nodd.py,sha256=,many\n' + b"x" * 200_000)
    env.write("nameless-1.dist-info/METADATA", b"")
    env.check("files").assert_healthy()
