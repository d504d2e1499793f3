"""What is read from a source without running it, and the advice after a failure."""

import zipfile
from pathlib import Path

import pytest
import yaml

from imgbuild.fetch.archives import BadArchive
from imgbuild.fetch.outline import read_outline
from imgbuild.fetch.recipes import advice, recipe_for, telling_lines
from imgbuild.spec.model import SourceSettings, Spec
from support.sources import make_archive

PKG_INFO = "Metadata-Version: {}\nName: Tool\nVersion: 1.0\nRequires-Dist: six\n{}"


@pytest.fixture
def outline(tmp_path):
    return lambda files: read_outline(make_archive(tmp_path, "tool", files={"setup.py": ""} | files), "")


@pytest.mark.parametrize(
    ("version", "more", "is_static"),
    [("2.1", "", False), ("2.2", "", True), ("2.4", "Dynamic: requires-dist\n", False)],
)
def test_only_binding_metadata_is_static(outline, version, more, is_static):
    found = outline({"PKG-INFO": PKG_INFO.format(version, more), "setup.py": "setup(**anything())"})
    assert (found.published.requires, found.static is not None) == (["six"], is_static)


EGG_INFO = {
    "PKG-INFO": "Metadata-Version: 1.0\nName: t\nVersion: 1\n",
    "t.egg-info/PKG-INFO": "",
    "t.egg-info/requires.txt": "a\n[x]\nb\n",
    "o.egg-info/requires.txt": "vendored",
}
OPENING = "import os, sys, platform\nfrom setuptools import setup\n"


@pytest.mark.parametrize(
    "script",
    [
        "setup(install_requires=open(os.path.join(os.path.dirname(__file__), 'r.txt')).readlines())",
        "def read():\n with open('r.txt') as f: return list(f)\nsetup(install_requires=read())",
        "more = {'x': ['b']}\nmore['all'] = sum(more.values(), [])\nsetup(extras_require=more)",
        "f = []\nif sys.platform == 'win32': f.append('/O2')\nsetup(install_requires=list('a'), flags=f)",
    ],
)
def test_an_egg_info_holds_for_every_machine_if_the_script_asks_none_of_them(outline, script):
    assert outline(EGG_INFO | {"setup.py": OPENING + script}).static.requires == ["a", 'b; extra == "x"']


@pytest.mark.parametrize(
    "lines",
    [
        "if sys.version_info < (3, 8): needs.append('b')",
        "needs += ['b'] * (platform.system() == 'Darwin')",
        "try: import cv2\nexcept ImportError: needs.append('b')",
        "if os.environ.get('GPU'): needs[0] = 'b'",
        "same = needs\nif os.name == 'nt': same.append('b')",
        "def add(to): to.append(sys.platform)\nadd(needs)",
        "def add(): needs.append('b')\nif sys.maxsize > 2**32: add()",
        "for name in os.environ: needs.append(name)",
        "from helpers import more\nneeds.extend(more)",
        "from helpers import *",
        "setup(name='another')",
        "print 'Python 2'",
    ],
)
@pytest.mark.parametrize(
    "call", ["setup({}, install_requires=needs)", "setup({}, **dict(install_requires=needs))"]
)
def test_requirements_that_depend_on_the_machine_are_not_static(outline, lines, call):
    script = f"{OPENING}needs = ['a']\n{lines}\n{call.format('name=NAME')}".replace("NAME", "'t'")
    assert outline(EGG_INFO | {"setup.py": script}).static is None
    assert outline({"setup.py": script}).static is None


def test_a_script_or_a_setup_cfg_that_spells_everything_out_is_static(outline):
    script = "NAME = 'A_b'\nNEEDS = ['a>=1']\n"
    script += "setup(name=NAME, install_requires=NEEDS, extras_require={'x': ['b']})"
    config = "[metadata]\nname = A_b\n[options]\ninstall_requires =\n  a>=1  # why\n"
    config += "[options.extras_require]\nx = b"
    for files in ({"setup.py": script}, {"setup.cfg": config}):
        found = outline(files).static
        assert (found.name, found.version, found.requires) == ("a-b", "0.0.0", ["a>=1", "b ; extra == 'x'"])
    assert outline({"setup.cfg": "[metadata]\nname = t\nversion = attr: t.VERSION"}).static is None
    assert outline({"setup.py": "setup(name='t', use_scm_version=True)"}).static is None
    assert outline({"setup.py": "setup(name='t', setup_requires=['a-plugin'])"}).static is None


@pytest.mark.parametrize(
    ("arguments", "follows"),
    [
        ("ext_modules=[extension(torch.__version__)], install_requires=list(open('r.txt'))", False),
        ("install_requires=[f'core-cu{torch.version.cuda[:2]}']", True),
        ("version='1.0+' + torch.__version__", True),
    ],
)
def test_only_a_script_whose_metadata_asks_torch_follows_the_stack(outline, arguments, follows):
    assert outline({"setup.py": f"import torch\nsetup({arguments})"}).follows_stack is follows


def test_setup_py_is_parsed_and_not_run(outline, tmp_path):
    script = f"""
import numpy.distutils
open({str(tmp_path / "ran")!r}, "w")
try:
    from torch.utils import cpp_extension
except ImportError:
    pass
setup(name="tool", setup_requires=["psutil"], ext_modules=[CUDAExtension()])
"""
    found = outline({"setup.py": script, "src/a.cu": ""})
    assert (found.name, found.imports, found.may_import) == ("tool", ["numpy"], ["torch"])
    assert ("psutil" in found.build_requires, found.must_ask, found.has_kernels) == (True, False, True)
    assert not (tmp_path / "ran").exists()
    assert outline({"setup.py": "setup(setup_requires=computed())"}).must_ask
    assert not outline({"examples/a.cu": ""}).compiles


def test_kernels_count_only_if_the_build_could_compile_them(outline):
    assert not outline({"setup.py": "setup(name='t')", "ops/a.cu": ""}).has_kernels
    assert outline({"setup.py": "setup(**arguments())", "ops/a.cu": ""}).has_kernels


@pytest.mark.parametrize(
    ("more", "code"),
    [
        ("# 'arch=compute_60,code=sm_60'", ["compute_90", "sm_75"]),
        ("flags.append(f'arch=compute_{n},code=sm_{n}')", []),
        ("if os.environ.get('TORCH_CUDA_ARCH_LIST'): flags = []", []),
        ("for_amd = ['--offload-arch=native']", ["compute_90", "sm_75"]),
        ("flags.append('-arch=native')", []),
        ("other = CUDAExtension('b')", []),
    ],
)
def test_a_list_of_architectures_counts_only_if_it_is_fixed(outline, more, code):
    script = "flags = ['-gencode=arch=compute_75,code=sm_75', 'arch=compute_90,code=compute_90']\n"
    script += f"{more}\nsetup(ext_modules=[CUDAExtension('a', flags)])"
    assert outline({"setup.py": script}).gpu_code == code


def test_hatchlings_hooks_add_their_requirements(outline):
    text = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
    found = outline(
        {"pyproject.toml": text + '[tool.hatch.build.targets.wheel.hooks.a]\ndependencies = ["b"]'}
    )
    assert (found.build_requires, found.must_ask) == (["hatchling", "b"], False)
    assert outline({"pyproject.toml": text + "[tool.hatch.build.hooks.custom]"}).must_ask


def test_a_zip_with_no_top_folder_and_a_file_that_is_no_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("setup.cfg", "\ufeff[metadata]\r\nname = tool\r\n")
        archive.writestr("tool/a.py", "")
    assert read_outline(tmp_path / "a.zip", "").name == "tool"
    (tmp_path / "page").write_text("<html>Sign in</html>")
    with pytest.raises(BadArchive, match="not a whole tar or zip"):
        read_outline(tmp_path / "page", "")


def with_source(**entries):
    return Spec("app", Path("app.yaml"), source=entries)


def test_the_spec_overrides_a_recipe():
    assert recipe_for("mmcv", with_source()).env["FORCE_CUDA"] == "1"
    assert recipe_for("mmcv", with_source(mmcv=SourceSettings({"FORCE_CUDA": "0"}))).env["FORCE_CUDA"] == "0"
    assert "FORCE_CUDA" not in recipe_for("mmcv", with_source(mmcv=SourceSettings(cuda=False))).env
    for name, cuda in (("DS_BUILD_FUSED_ADAM", True), ("DS_BUILD_CPU_ADAM", False)):
        assert recipe_for("deepspeed", with_source(deepspeed=SourceSettings({name: "1"}))).cuda is cuda


@pytest.mark.parametrize(
    ("log", "entry"),
    [
        ("ModuleNotFoundError: No module named 'Cython'", {"requires": ["cython"]}),
        ("a.c:1:10: fatal error: ffi.h: No such file or directory", {"apt": ["git", "libffi-dev"]}),
        ("error: command 'gcc' failed: No such file or directory", {"apt": ["git", "g++"]}),
        ("g++: fatal error: Killed signal terminated program cc1plus", {"env": {"MAX_JOBS": "1"}}),
        ("OSError: CUDA_HOME environment variable is not set", {"cuda": True}),
        ("something new", {"env": {}, "requires": []}),
    ],
)
def test_advice_is_an_entry_that_keeps_what_the_spec_has(log, entry):
    text = advice("tool", with_source(tool=SourceSettings(apt=("git",))), log, 1)
    assert yaml.safe_load(text.partition("\n")[2]) == {"source": {"tool": {"apt": ["git"]} | entry}}


def test_a_compilers_error_is_shown_above_the_traceback():
    lines = telling_lines(
        "start\na.cu(3): error: no such type\n" + "  File x\n" * 50 + "RuntimeError: failed"
    )
    assert (lines[0], lines[-1], len(lines)) == ("a.cu(3): error: no such type", "RuntimeError: failed", 17)
