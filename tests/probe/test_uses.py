"""What a package's code says of the programs and libraries that it needs, and Debian's packages for them."""

import pytest

from imgbuild.check.debian import owners, suite_for, system_package
from imgbuild.check.uses import find_uses

RUN = "import os, shlex, shutil, subprocess\n"
OPEN = "import ctypes.util\n"


def uses(code, about="", name="app", more=0, files=()):
    modules = {"app/__init__.py": "from .core import *", "app/core.py": code}
    modules |= {f"app/part{number}.py": "" for number in range(more)}
    return {use.name: use.is_main for use in find_uses(name, about, modules, files, ())}


@pytest.mark.parametrize(
    "code",
    [
        "subprocess.run(['sox', path])",
        "def f(path):\n  words = ['sox', '-r']\n  words += [path]\n  subprocess.check_output(words)",
        "os.system(f'sox {path}')",
        "subprocess.Popen(shlex.split('sox %s' % path))",
        "def f(program='sox'): subprocess.call([program])",
        "def find(): return os.environ.get('SOX', 'sox')\nsubprocess.run([find()])",
        "for it in ('sox', 'absent'): shutil.which(it)",
    ],
)
def test_ways_to_start_a_program(code):
    assert uses(RUN + code) == {"sox": False}


@pytest.mark.parametrize(
    "code",
    [
        "subprocess.run(['ls', 'sox'])",
        "'''sox is no longer needed.'''\nsubprocess.run(words)",
        "mode = 'display'\nsubprocess.run(words)",
        "subprocess.run(['git', 'describe'])",
        "print 'sox'",
    ],
)
def test_what_is_no_need(code):
    assert uses(RUN + code) == {}


@pytest.mark.parametrize(
    ("name", "about", "is_main"),
    [
        ("pytesseract", "", True),
        ("app", "A reader\nRun `sudo apt-get install tesseract-ocr`.", True),
        ("app", "A reader\nThis requires Tesseract 4.", True),
        ("app", "OCR for receipts", True),
        ("app", "A reader\nIt is faster than tesseract.", False),
        ("app", "A reader\nInstall from https://example.org/tesseract/app", False),
    ],
)
def test_the_name_or_the_description_tells_the_main_job(name, about, is_main):
    assert uses(RUN + "subprocess.run(['tesseract'])", about, name) == {"tesseract": is_main}


def test_a_rare_feature_of_a_large_package_is_worth_no_word():
    code = RUN + "subprocess.run(['ffmpeg'])"
    assert uses(code, more=200) == {}
    assert uses(code, "\nbrew install ffmpeg", more=200) == {"ffmpeg": True}


def test_a_package_that_does_its_job_in_java():
    assert uses("", "A wrapper of tool-java", files=["app/tool.jar"]) == {"java": True}
    assert uses("", more=500, files=[f"app/jars/{number}.jar" for number in range(10)]) == {"java": True}
    assert "java" in uses("", "For Java", files=["app/java-utils.jar", "app/java_gateway.pyi"])
    assert uses("", "For Java", files=["app/tool.jar", "app/jre/bin/java"]) == {}
    assert uses(RUN + "subprocess.run(['java'])", "A checker\nIt requires Java 17.") == {"java": True}
    assert uses(RUN + "subprocess.run(['java'])", "A scheduler", more=500, files=["app/bridge.jar"]) == {}


def test_what_a_package_brings_itself_is_no_need():
    code = RUN + OPEN + "subprocess.run(['ffmpeg'])\nctypes.util.find_library('sndfile')"
    assert uses(code, files=["app/bin/ffmpeg-linux64", "app/libsndfile_x86_64.so"]) == {}


@pytest.mark.parametrize(
    ("code", "is_main"),
    [
        ("ctypes.CDLL('libzbar.so.0')", True),
        ("for it in ('zbar', 'zbar.dll'): ffi.dlopen(ctypes.util.find_library(it))", True),
        ("try: ctypes.CDLL('libzbar.so.0')\nexcept OSError: raise ImportError", True),
        ("try: ctypes.CDLL('libzbar.so.0')\nexcept OSError: pass", False),
        ("def scan(): ctypes.cdll.LoadLibrary('libzbar.so.0')", False),
    ],
)
def test_a_library_is_for_the_main_job_if_the_import_needs_it(code, is_main):
    assert uses(OPEN + code + "\nctypes.CDLL('libc.so.6')") == {"libzbar.so": is_main}


def test_each_suite_has_its_own_names():
    assert [suite_for(it) for it in ("2.31", "glibc 2.36", "2.39", "2.41")] == ["bookworm"] * 2 + [
        "trixie"
    ] * 2
    assert system_package("libgthread-2.0.so.0", "bookworm") == "libglib2.0-0"
    assert system_package("libgthread-2.0.so.0", "trixie") == "libglib2.0-0t64"
    assert [system_package(f"libavcodec.so.{it}", "bookworm") for it in (59, 61)] == ["ffmpeg", None]
    assert owners("bookworm")["pdftoppm"].package == "poppler-utils"
