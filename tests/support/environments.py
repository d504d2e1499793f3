"""Real Python environments to plant faults in. Their files are hard links, so a copy costs almost nothing."""

import json
import os
import shutil
import subprocess
import zipfile
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from packaging.utils import canonicalize_name
from uv import find_uv_bin

from imgbuild.fetch.conda import conda_environment
from imgbuild.fetch.user_config import index_settings
from imgbuild.host.cache import cache_dir
from imgbuild.image import program as program_module

CUDART = "nvidia-cuda-runtime-cu12==12.1.105"
NVRTC = "nvidia-cuda-nvrtc-cu12==12.1.105"
CUBLAS = "nvidia-cublas-cu12==12.1.3.1"
NVCC = "nvidia-cuda-nvcc-cu12==12.1.105"
CCCL = "nvidia-cuda-cccl-cu12==12.6.77"  # The wheel of 12.1 lacks nv/target, which its own headers need.
CUDNN8 = "nvidia-cudnn-cu12==8.9.2.26"
CUDNN9 = "nvidia-cudnn-cu12==9.1.0.70"
DOUBLE = (Path(__file__).parents[1] / "probe/double.c").read_text()


def conda_prefix(python):
    # 3.12 is also the one that `audit` brings along, and 3.8 doubles as an example of conda's CUDA layout.
    name = "audit-python" if python == "3.12" else f"python{python}"
    return conda_environment(name, [f"python {python}.*", *(["cuda-cudart 12.1.*"] * (python == "3.8"))])


def compiler(language="c"):
    program = {"c": "gcc", "c++": "g++"}[language]
    return shutil.which(program) or str(conda_environment("gcc", ["gcc", "gxx"]) / "bin" / program)


def shared_object(path, source="", *flags):
    """Compile C into a library that is named after its file and keeps every library that it is linked to."""
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [compiler(), "-shared", "-fPIC", f"-Wl,-soname,{path.name},--no-as-needed", "-o", path]
    subprocess.run([*command, "-xc", "-", "-xnone", *flags], input=source, text=True, check=True)
    return path


class Result(dict):
    """The JSON of a run. Its checks can be looked up by id too."""

    def __missing__(self, check_id):
        (check,) = [check for check in self["checks"] if check["id"] == check_id]
        return check

    def having(self, *statuses):
        return {check["id"] for check in self["checks"] if check["status"] in statuses}

    def assert_healthy(self):
        complaints = [check for check in self["checks"] if check["status"] in ("failed", "warning")]
        assert not complaints, json.dumps(complaints, indent=2)
        assert self["status"] == "passed"
        assert self.having("passed")

    def assert_fault(self, check_id, *naming, remedy, status="failed"):
        check = self[check_id]
        assert check["status"] == status, check
        for text in naming:
            assert str(text) in check["summary"], check
        assert str(remedy) in check["remedy"], check


@dataclass(frozen=True)
class Environment:
    prefix: Path

    @classmethod
    def create(cls, prefix, *requirements, python="3.12"):
        """With exactly those packages: dependencies are not followed."""
        subprocess.run(
            [conda_prefix(python) / "bin/python", "-m", "venv", "--without-pip", prefix], check=True
        )
        (prefix / "imgbuild-check").write_bytes(program_module.program())
        return cls(prefix).install(*requirements) if requirements else cls(prefix)

    @property
    def python(self):
        return self.prefix / "bin" / "python"

    @property
    def site(self):
        return next(self.prefix.glob("lib/python*/site-packages"))

    def folder(self, component):
        return self.site / "nvidia" / component / "lib"

    @property
    def library_path(self):
        return ":".join(map(str, sorted(self.site.glob("nvidia/*/lib"))))

    @property
    def includes(self):
        return [f"-I{folder}" for folder in self.site.glob("nvidia/*/include")]

    def install(self, *requirements, dependencies=False):
        settings = index_settings()
        command = [
            find_uv_bin(),
            "pip",
            "install",
            "--quiet",
            "--python",
            self.python,
            "--link-mode=hardlink",
        ]
        command += ["--cache-dir", cache_dir("test-wheels"), *settings.uv_arguments()]
        command += [] if dependencies else ["--no-deps"]
        subprocess.run([*command, *requirements], env=settings.uv_environment(), check=True)
        return self

    def with_program_unpacked(self):
        """Python keeps no bytecode for an archive, and compiling it would be a third of most runs."""
        program = self.prefix / "imgbuild-check"
        with zipfile.ZipFile(program.rename(program.with_suffix(".zip"))) as archive:
            archive.extractall(program)
        subprocess.run([self.python, "-m", "compileall", "-q", program], check=True)
        return self

    def with_bytecode(self, *modules):
        """The probe writes none, and so would compile these at every import."""
        assert self.execute("-c", f"import {', '.join(modules)}").returncode == 0
        return self

    def copy(self, prefix):
        subprocess.run(["cp", "-al", self.prefix, prefix], check=True)
        return Environment(prefix)

    def write(self, path, content):
        """Replace a file without touching the other environments that link to it."""
        target = self.site / path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        target.write_bytes(content.encode() if isinstance(content, str) else content)
        return target

    def lock(self, **fields):
        """Record what is installed now, as an image's stack.json does, and return the arguments to use it."""
        packages = {canonicalize_name(it.name): it.version for it in distributions(path=[str(self.site)])}
        stack = {
            "format": 1,
            "flavor": "runtime",
            "cuda": "12.1.1",
            "driver": "525.60.13",
            "packages": packages,
            "for_any_user": True,
        }
        path = self.prefix / "stack.json"
        path.write_text(json.dumps({**stack, "gpus": [], "tested_on": [], "probes": {}, **fields}))
        return ("--stack", path)

    def execute(self, *arguments, **variables):
        """Run its Python with none of this host's settings, and no GPU."""
        env = {"PATH": os.environ["PATH"], "HOME": self.prefix, "CUDA_VISIBLE_DEVICES": "", **variables}
        env = {name: str(value) for name, value in env.items() if value is not None}
        return subprocess.run([self.python, *arguments], env=env, capture_output=True, text=True)

    def run(self, *arguments, **variables):
        done = self.execute(self.prefix / "imgbuild-check", *arguments, **variables)
        assert "Traceback (most recent call last)" not in done.stderr, done.stderr
        return done

    def check(self, *only, options=(), **variables):
        """Run those checks or tiers, or else all of them."""
        done = self.run("--json", *options, *(f"--only={name}" for name in only), **variables)
        result = Result(json.loads(done.stdout))
        assert done.returncode == (result["status"] != "passed")
        return result

    def call(self, function, *arguments, before="", **variables):
        """Run one of the program's workers, after the Python code `before`, and return its answer."""
        start = f"import sys; sys.path.insert(0, sys.argv[1])\n{before}\n"
        start += "from imgbuild.check.workers import serve; serve(*sys.argv[2:])"
        done = self.execute(
            "-c", start, self.prefix / "imgbuild-check", function, json.dumps(arguments), **variables
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout.rpartition("imgbuild-check answer: ")[2])
