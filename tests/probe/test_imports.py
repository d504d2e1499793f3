"""The import tier, declared requirements and `accept`."""

from ctypes.util import find_library

import pytest

from support.environments import shared_object
from support.wheels import make_wheel


@pytest.fixture
def install(empty, tmp_path):
    def install(name, files, **options):
        files = {f"{name}/__init__.py": files} if isinstance(files, str) else files
        return empty.install(make_wheel(tmp_path, name, files=files, **options))

    return install


@pytest.fixture
def check(empty):
    """Run the files and import tiers, as in an image whose spec names `app`."""
    return lambda *only, **fields: empty.check(
        *(only or ("files", "import")), options=empty.lock(**{"named": ["app"], **fields})
    )


def extension(tmp_path, *needs):
    libraries = [shared_object(tmp_path / "needed" / name) for name in needs]
    return shared_object(tmp_path / "user.so", "", *libraries).read_bytes()


def test_a_failure_shows_the_exception_and_where_it_came_from(install, check):
    install("hub", "")
    install("middle", "from hub import Folder")
    install("app", "import middle")
    result = check()
    assert result.having("failed", "warning") == {"import.app"}
    naming = ("ImportError: cannot import name 'Folder'", "raised in middle 1.0, about hub 1.0")
    result.assert_fault("import.app", *naming, remedy="--repair")
    assert result["import.app"]["involved"] == ["app", "middle", "hub"]
    assert result["import.app"]["summary"] == f"{result['import.app']['cause']} ({naming[1]})"


@pytest.mark.parametrize(
    ("code", "naming", "remedy"),
    [
        ("import os; os.abort()", "SIGABRT (raised in app 1.0)", "--repair"),
        ("raise SystemExit(0)", "SystemExit", "--repair"),
        ("import os; os._exit(0)", "exited with status 0", "--repair"),
        ("import yaml", "No module named 'yaml'", "  packages: [pyyaml]"),
        ("import sys; sys.audit('socket.connect', None, ('files.example', 443))", "unreachable", "network"),
        ("import sys; print('No NVIDIA driver', file=sys.stderr); 1 / 0", "ZeroDivisionError", "--repair"),
        ("raise OSError('libz9.so.1: cannot open shared object file. See the CUDA driver')", "libz9", "apt"),
        ("__all__ = ['f']\ndef __getattr__(name):\n  from os import absent", "from app import f", "--repair"),
    ],
)
def test_ways_in_which_an_import_fails(install, check, code, naming, remedy):
    install("app", code)
    check("import").assert_fault("import.app", naming, remedy=remedy)


@pytest.mark.parametrize(
    "code",
    [
        "import ctypes; ctypes.CDLL('libcuda.so.1')",
        "raise RuntimeError('Found no NVIDIA driver on your system')",
        "raise ImportError('CUDA is not available')",
    ],
)
def test_needing_a_driver_is_no_fault(install, check, code):
    install("app", code)
    result = check("import")
    assert (result["status"], result["import.app"]["status"]) == ("passed", "skipped")


@pytest.mark.parametrize(("broken", "status"), [("h", "warning"), ("gh", "failed")])
def test_one_of_many_loose_modules_may_lack_a_package(install, check, broken, status):
    install("app", {f"tree/{it}.py": "import notebook_tool" * (it in broken) for it in "abcdefgh"})
    check("import").assert_fault("import.app", "notebook_tool", remedy="notebook-tool", status=status)


KERNELS = """
import sys
if sys.platform == "linux":
    def autotune(function): raise RuntimeError("0 active drivers ([]). There should only be one.")
    @autotune
    def kernel(): pass
TABLE = [kernel]
"""


@pytest.mark.parametrize(
    ("later", "status"),
    [
        ("if True:\n    from json.ops import model", "failed"),
        ("from json import gone", "failed"),
        ("try:\n    import absent\nexcept ImportError:\n    pass", "skipped"),
        ("if kernel:\n    import for_another_gpu", "skipped"),
    ],
)
def test_an_import_goes_on_past_the_driver_and_makes_nothing_up(install, empty, check, later, status):
    files = {
        "__init__": "from .kernels import kernel\nfrom . import later",
        "kernels": KERNELS,
        "later": later,
    }
    install("app", {f"app/{name}.py": text for name, text in files.items()})
    result = check("import")["import.app"]
    assert (result["status"], "json" in result["summary"]) == (status, status == "failed")
    said = empty.run(*empty.lock(named=["app"]), "--only=import").stdout
    assert ("Unproven, since they need a driver: app." in said) == (status == "skipped")


@pytest.mark.parametrize(("back_ends", "status"), [([], "failed"), (["sound"], "passed")])
def test_a_package_needs_one_back_end_that_works(install, check, back_ends, status):
    install("app", f"def list_audio_backends(): return {back_ends}")
    result = check("import")["import.app"]
    assert (result["status"], "list_audio_backends() is empty" in result["summary"]) == (
        status,
        not back_ends,
    )


def test_a_program_for_the_main_job_fails_and_another_warns(install, empty, tmp_path):
    code = (
        "import subprocess\ndef load(): subprocess.run(['ffmpeg', '-i'])\ndef plot(): subprocess.run(['dot'])"
    )
    install("app", code, metadata="\nFirst, `apt install ffmpeg`.")

    def programs(**fields):
        return empty.check("load.programs", options=empty.lock(named=["app"], **fields), PATH=tmp_path)

    programs().assert_fault("load.programs", "app 1.0 starts ffmpeg", remedy="apt: [ffmpeg, graphviz]")
    assert programs(for_any_user=False)["load.programs"]["status"] == "warning"
    assert programs(omitted=["ffmpeg", "graphviz"])["load.programs"]["status"] == "warning"
    (tmp_path / "ffmpeg").touch(0o755)
    naming = "a part of app 1.0 starts dot"
    programs().assert_fault("load.programs", naming, remedy="apt: [graphviz]", status="warning")
    (tmp_path / "dot").touch(0o755)
    programs().assert_healthy()


def test_a_fault_behind_the_need_for_a_driver_still_shows(install, check, tmp_path):
    code = "import ctypes; ctypes.CDLL(__path__[0] + '/core.so')\nimport absent"
    install("app", {"app/__init__.py": code, "app/core.so": extension(tmp_path, "libcuda.so.1")})
    check("import").assert_fault("import.app", "absent", remedy="packages: [absent]")


def test_modules_come_from_the_record_and_strays_are_passed_over(install, check):
    strays = ("tests/__init__.py", "examples/a/__init__.py", "setup.py", "build_backend.py", "conftest.py")
    lazy = "__all__ = ['extra']\ndef __getattr__(name):\n  import optional_package"
    files = {"PIL/__init__.py": lazy, "space/inner/__init__.py": "", **dict.fromkeys(strays, "1 / 0")}
    install("app", files)
    result = check()
    result.assert_healthy()
    assert result["import.app"]["summary"] == "import PIL, space.inner (1.0)"


def test_a_loose_script_beside_the_package_only_warns(install, check):
    install("app", {"app/__init__.py": "", "train.py": "1 / 0"})
    check("import").assert_fault("import.app", "import train", remedy="imports", status="warning")


def test_a_second_module_that_needs_an_extra_only_warns(install, check):
    files = {"app/__init__.py": "", "appd/__init__.py": "import server"}
    install("app", files)
    assert check("import")["import.app"]["status"] == "failed"
    install("app", files, version="2", requires=["server; extra == 'd'"])
    assert check("import")["import.app"]["status"] == "warning"


@pytest.mark.parametrize(("broken", "status"), [(25, "passed"), (26, "failed")])
def test_of_many_lazy_names_most_must_load(install, check, broken, status):
    code = (
        f"__all__ = [f'n{{n}}' for n in range(100)]\ndef __getattr__(name): 1 / (int(name[1:]) >= {broken})"
    )
    install("app", code.replace("(name): 1", "(name):\n  if name[0] == '_': raise AttributeError\n  1"))
    assert check("import")["import.app"]["status"] == status


def test_imports_may_name_code_in_the_working_folder(install, check, tmp_path, monkeypatch):
    install("app", "")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/server.py").write_text("import app")
    (tmp_path / "app.py").write_text("")
    monkeypatch.chdir(tmp_path)
    result = check("import", imports=["mine.server", "mine.absent"])
    assert result.having("passed") == {"import.app", "import.mine.server"}
    result.assert_fault("import.mine.absent", "No module named 'mine.absent'", remedy="workdir")


def test_without_a_spec_whatever_uses_a_framework_is_imported(install, empty):
    install("onnxruntime", "")
    install("user", "1 / 0", requires=["onnxruntime; extra == 'onnx'"])
    install("bystander", "1 / 0", requires=["onnxruntime; extra == 'test'"])
    result = empty.check("import")
    assert (result.having("failed"), result.having("passed")) == ({"import.user"}, {"import.onnxruntime"})


def test_a_missing_library_fails_the_import_that_needs_it_with_a_whole_remedy(install, check, tmp_path):
    packages = {
        "libzbar.so.0": "libzbar0",
        "libvips.so.42": "libvips42",
        "libOSMesa.so.6": "libosmesa6",
        "libportaudio.so.2": "libportaudio2",
        "libaio.so.1": "libaio1",
        "libGLU.so.1": "libglu1-mesa",
        "libGLESv2.so.2": "libgles2",
        "libusb-1.0.so.0": "libusb-1.0-0",
    }
    names = [name for name in packages if not find_library(name[3:].partition(".so")[0])]
    install("dep", {"dep/__init__.py": "", "dep/core.so": extension(tmp_path, *names[1:])})
    plug_in = {"app/__init__.py": "", "app/core.so": extension(tmp_path, names[0])}
    install("app", plug_in, requires=["dep"])
    result = check()
    assert (result.having("failed", "warning"), result["status"]) == ({"files.needs"}, "passed")
    plug_in["app/__init__.py"] = "import ctypes; ctypes.CDLL(__path__[0] + '/core.so')"
    install("app", plug_in, requires=["dep"], version="2")
    remedy = f"  apt: [{', '.join(sorted(map(packages.get, names)))}]"
    check("import").assert_fault("import.app", names[0], remedy=remedy)


@pytest.mark.parametrize(("code", "status"), [("import shared", "failed"), ("", "warning")])
def test_a_clash_fails_if_an_import_loads_the_file(install, check, code, status):
    install("other", {"shared.py": "a = 1"})
    install("third", {"shared.py": "a = 2"})
    install("app", code)
    assert check("files.owners")["files.owners"]["status"] == status


def test_declared_requirements(install, check):
    install("dep", "")
    install("idle", "", requires=["absent", "windows-only; os_name == 'nt'", "more; extra == 'x'"])
    install("app", "")
    result = check("files.requirements")
    result.assert_fault("files.requirements", "idle 1.0 requires absent", remedy="packages", status="warning")
    assert result["files.requirements"]["summary"].count("\n") == 0
    install("app", "", requires=["Dep>=2"], version="2")
    check("files.requirements").assert_fault(
        "files.requirements", "app 2 requires dep>=2, and 1.0 is installed", remedy="packages"
    )
    assert check(overridden=["dep"])["status"] == "passed"
    assert [check(no_deps=[name])["status"] for name in ("app", "dep")] == ["passed", "failed"]


def test_accept_makes_one_failure_a_warning_and_reports_idle_entries(install, check):
    install("app", "1 / 0")
    accept = {"import.app": "it opens a camera", "files.needs": "old", "import.gone": "older"}
    result = check("files", "import", accept=accept)
    assert (result["status"], result["import.app"]["accepted"]) == ("passed", "it opens a camera")
    result.assert_fault(
        "accept.unused", "files.needs, which does not fail", remedy="Remove", status="warning"
    )
    assert check("import", accept=accept, imports=["absent"])["status"] == "failed"


def test_accept_does_not_cover_a_missing_cuda_library(install, check, tmp_path):
    install("app", {"app/__init__.py": "", "app/core.so": extension(tmp_path, "libcudnn.so.7")})
    check("files.needs", accept={"files.needs": "please"}).assert_fault(
        "files.needs", "does not cover", remedy="cudnn"
    )
