"""Builds a wheel from a source archive, or asks it for its metadata. This runs only in a container.

Usage: build.py wheel|describe JOB.json ARCHIVE FOLDER

FOLDER gets the wheel, or description.json. Progress goes to stdout, and the build's own output to stderr.
"""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

from compilers import NVCC, install_wrappers
from job import WRONG_WHEEL, Failure, Job
from loose_code import fill_if_empty, loose_files
from supervisor import parallel_jobs, supervise

# Paths and times end up in wheels, so they are the same on every machine.
WORK = Path("/tmp/imgbuild-source")
TIME = 315619200


def unpack(archive: Path, folder: Path) -> Path:
    """Unpack an archive that was checked when it was locked, and return its top folder."""
    with archive.open("rb") as stream:
        is_zip = stream.read(2) == b"PK"
    if is_zip:
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                os.chmod(zipped.extract(entry, folder), entry.external_attr >> 16 & 0o111 | 0o644)
    else:
        with tarfile.open(archive) as tar:
            tar.extraction_filter = _without_owner
            tar.extractall(folder)
    for path in (path for path in folder.rglob("*") if not path.is_symlink()):
        path.chmod(0o755 if path.is_dir() or path.stat().st_mode & 0o100 else 0o644)
        os.utime(path, (TIME, max(path.stat().st_mtime, TIME)))
    tops = [path for path in folder.iterdir() if path.name != "__MACOSX"]
    return tops[0] if len(tops) == 1 and tops[0].is_dir() else folder


def _without_owner(member: tarfile.TarInfo, _: str) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def back_end(project: Path) -> list[str]:
    """Return the name of the project's back end, and then the folders that it is imported from."""
    # The image's Python may be older than 3.11, and pip is always there.
    toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "pip._vendor.tomli")
    path = project / "pyproject.toml"
    system = toml.loads(path.read_text("utf-8-sig") if path.exists() else "").get("build-system", {})
    return [system.get("build-backend", "setuptools.build_meta:__legacy__"), *system.get("backend-path", [])]


def list_tracked_files(project: Path) -> None:
    """Stand in for setuptools-scm, which gives setuptools every file that git tracks. A tar has no .git."""
    manifest = project / "MANIFEST.in"
    manifest.write_bytes(b"global-include *\n" + (manifest.read_bytes() if manifest.exists() else b""))


def environment(job: Job) -> dict[str, str]:
    jobs = job.env.get("MAX_JOBS") or str(parallel_jobs(job.job_gb))
    path = [str(WORK / "bin"), "/opt/venv/bin", "/usr/local/cuda/bin", os.environ["PATH"]]
    env = {name: it for name, it in os.environ.items() if not name.lower().endswith("_proxy")}
    env.update(PATH=os.pathsep.join(path), HOME=str(WORK), LANG="C.UTF-8", PIP_NO_INDEX="1")
    env.update(SOURCE_DATE_EPOCH=str(TIME), PYTHONHASHSEED="0", PYTHONUNBUFFERED="1")
    env.update(MAX_JOBS=jobs, CMAKE_BUILD_PARALLEL_LEVEL=jobs, MAKEFLAGS=f"-j{jobs}", NVCC_THREADS="1")
    if gpus := job.gpus or ([80] if job.stand_ins else []):
        env["CUDA_HOME"] = env["CUDA_PATH"] = "/usr/local/cuda"
        env["TORCH_CUDA_ARCH_LIST"] = ";".join(f"{gpu // 10}.{gpu % 10}" for gpu in gpus)
        env["CUDAARCHS"] = ";".join(map(str, gpus))
        env["FORCE_CUDA"] = "1"
    env["IMGBUILD_GPUS"] = " ".join(map(str, job.gpus))
    env.update({f"IMGBUILD_{name.upper()}": version for name, version in job.stand_ins.items()})
    return {**env, **job.env}


def install_stand_ins(versions: dict[str, str]) -> None:
    if cuda := versions.get("cuda"):
        NVCC.parent.mkdir(parents=True, exist_ok=True)
        NVCC.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {cuda}, V{cuda}.0'\n")
        NVCC.chmod(0o755)
    if torch := versions.get("torch"):
        site = Path(sysconfig.get_path("purelib"))
        shutil.copy(Path(__file__).with_name("stand_in.py"), site / "torch.py")
        info = site / f"torch-{torch}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {torch}\n")


def repack(wheel: Path, target: Path) -> None:
    """Write the wheel again, without the order, times and modes that the machine gave its files."""
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(target, "w") as new:
        for entry in sorted(old.infolist(), key=lambda entry: entry.filename):
            if not entry.is_dir():
                member = zipfile.ZipInfo(entry.filename)
                member.external_attr = (0o100755 if entry.external_attr >> 16 & 0o100 else 0o100644) << 16
                member.compress_type, member.file_size = zipfile.ZIP_DEFLATED, entry.file_size
                with old.open(entry) as source, new.open(member, "w") as stream:
                    shutil.copyfileobj(source, stream)


def check_name(job: Job, wheel: Path) -> None:
    """Hold the wheel to the lock. A local version such as +cu121 may come and go."""
    from pip._vendor.packaging.utils import canonicalize_name, parse_wheel_filename
    from pip._vendor.packaging.version import Version

    name, version, _, _ = parse_wheel_filename(wheel.name)
    if (name, Version(version.public)) != (canonicalize_name(job.name), Version(Version(job.version).public)):
        raise Failure(WRONG_WHEEL, f"it built {name} {version}, and the lock has {job.name} {job.version}")


def main(hook: str, job: Job, archive: Path, folder: Path) -> None:
    os.umask(0o022)
    for each in (WORK / "tree", WORK / "result", folder):
        each.mkdir(parents=True, exist_ok=True)
    project = unpack(archive, WORK / "tree") / job.subdirectory
    if job.is_checkout and importlib.util.find_spec("setuptools_scm"):
        list_tracked_files(project)
    loose = loose_files(project) if job.is_project else []
    env = environment(job)
    install_wrappers(job, WORK / "bin", env["PATH"])
    install_stand_ins(job.stand_ins)
    command = [sys.executable, str(Path(__file__).with_name("hooks.py")), hook, str(WORK / "result")]
    supervise([*command, *back_end(project)], project, env, job.timeout)

    if hook == "describe":
        shutil.copy(WORK / "result/description.json", folder)
        return
    [wheel] = (WORK / "result").glob("*.whl")
    check_name(job, wheel)
    if job.gpus:
        from kernels import check_kernels

        check_kernels(job, wheel, WORK / "binaries")
    repack(fill_if_empty(wheel, project, loose, WORK / "filled.whl"), folder / wheel.name)


if __name__ == "__main__":
    try:
        main(sys.argv[1], Job.read(Path(sys.argv[2])), Path(sys.argv[3]), Path(sys.argv[4]))
    except Failure as failure:
        print(f"\nimgbuild: {failure}", file=sys.stderr)
        sys.exit(failure.status)
