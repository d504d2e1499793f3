"""Tiny source archives and git repositories."""

import io
import subprocess
import tarfile

C_MODULE = """
#include <Python.h>
#ifdef __AVX512F__
#error built for this machine alone
#endif
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "NAME", "compiled", -1, NULL};
PyMODINIT_FUNC PyInit_NAME(void) { return PyModule_Create(&module); }
"""

NATIVE_SETUP = """
from setuptools import Extension, setup
setup(ext_modules=[Extension("demo_c.core", ["core.c"], extra_compile_args=["-march=native"])])
"""

KERNEL = """
__global__ void twice(float *x) { x[threadIdx.x] *= 2; }
extern "C" void launch(float *x) { twice<<<1, 32>>>(x); }
"""

# As many do, it fixes its own architectures, and leaves the kernel out unless it is told otherwise.
KERNEL_SETUP = """
import os, subprocess
from setuptools import setup
if os.environ.get("ONE_KERNEL") and "egg_info" not in os.sys.argv:
    fixed = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in os.environ["ONE_KERNEL"].split()]
    output = ["-shared", "-Xcompiler", "-fPIC", "-o", "kernel/libkernel.so"]
    subprocess.check_call(["nvcc", *fixed, *output, "twice.cu"])
setup(name="kernel", version="1.0", packages=["kernel"], package_data={"kernel": ["*.so"]})
"""


def project_files(name, version="1.0", *, requires=(), build_requires=("setuptools",)):
    """A project with static metadata."""
    return {
        "pyproject.toml": f"[build-system]\nrequires = {list(build_requires)}\n"
        'build-backend = "setuptools.build_meta"\n'
        f'[project]\nname = "{name}"\nversion = "{version}"\ndependencies = {list(requires)}\n',
        f"{name.replace('-', '_')}/__init__.py": f"VERSION = {version!r}\n",
    }


def make_archive(folder, name, version="1.0", files=None, *, more=None, members=(), **options):
    """Write an sdist of `files`, or else of a project with static metadata and `more`."""
    stem = f"{name.replace('-', '_')}-{version}"
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(folder / f"{stem}.tar.gz", "w:gz") as archive:
        for path, text in ((files or project_files(name, version, **options)) | (more or {})).items():
            member = tarfile.TarInfo(f"{stem}/{path}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
        for member in members:
            archive.addfile(member)
    return folder / f"{stem}.tar.gz"


def write_tree(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


def git(folder, *arguments):
    settings = ["user.name=tests", "user.email=tests@example.com", "protocol.file.allow=always"]
    options = [word for setting in settings for word in ("-c", setting)]
    command = ["git", *options, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder, files, tag=None):
    """Commit files to a repository, which is made if need be, and return the commit."""
    git(write_tree(folder, files), "init", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--message=change")
    if tag:
        git(folder, "tag", "--force", tag)
    return git(folder, "rev-parse", "HEAD")


def compiled_sources(folder):
    """Write the folder `native`, with a C extension, and kernel-1.0.tar.gz."""
    native = {"setup.py": NATIVE_SETUP, "core.c": C_MODULE.replace("NAME", "core")}
    write_tree(folder / "native", project_files("demo-c") | native)
    kernel = {"setup.py": KERNEL_SETUP, "twice.cu": KERNEL, "kernel/__init__.py": "NAME = 1"}
    make_archive(
        folder, "kernel", files=kernel | {"PKG-INFO": "Metadata-Version: 2.1\nName: kernel\nVersion: 1.0\n"}
    )
