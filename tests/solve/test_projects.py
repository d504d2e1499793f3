"""Solving from a project's own files, some of which the real uv and pip write here."""

import hashlib
import subprocess
import sys

import pytest
from uv import find_uv_bin

from imgbuild.fetch.download import fetch_files
from imgbuild.fetch.user_config import index_settings
from imgbuild.image.render import render_context
from imgbuild.solve.pins import lock_status
from imgbuild.solve.update import ensure_lock
from support.indexes import USER, serve_index
from support.solving import stack_of
from support.sources import project_files, write_tree
from support.wheels import make_wheel

CUDA = "cuda: 12.1 | cudnn: none | libraries: [] | "


@pytest.mark.parametrize("file", ["uv.lock", "pylock.toml", "exported.txt"])
def test_what_uv_wrote_keeps_its_versions(tiny, write, tmp_path, file):
    for name, requires in (
        ("lib", ["base"]),
        ("base", []),
        ("checker", []),
        ("setuptools", []),
        ("wheel", []),
    ):
        tiny.release(name, "70.0", "2026-01-01", requires=requires)
    files = project_files("app", requires=["lib"])
    files["pyproject.toml"] += '[dependency-groups]\ndev = ["checker"]\n'
    write_tree(tmp_path, files)
    for arguments in (["lock"], ["export", "--no-dev", "-o", file])[: 1 + (file != "uv.lock")]:
        subprocess.run([find_uv_bin(), *arguments, "-q", "--no-cache", "-p", sys.executable], check=True)
    tiny.release("base", "71.0", "2026-02-01")

    spec = write(CUDA + f"requirements: [{file}]")
    packages = stack_of(ensure_lock(spec)).packages
    assert (packages["base"], "checker" in packages, "app" in packages) == ("70.0", False, file != "uv.lock")
    if file == "uv.lock":
        assert [it.name for it in spec.packages if it.is_direct] == ["lib"]
        assert "checker" in stack_of(ensure_lock(write(CUDA + "requirements: ['uv.lock[dev]']"))).packages


def test_hashes_are_enforced_and_choose_among_wheels(tiny, write, refuse, tmp_path):
    plain = make_wheel(tiny.folder, "lib", "1.0")
    make_wheel(tiny.folder, "lib", "1.0", tag="cp311-cp311-manylinux_2_17_x86_64")
    (tmp_path / "r.txt").write_text(f"lib==1.0 --hash=sha256:{'0' * 64}")
    assert "r.txt:1: lib-1.0-cp311" in refuse(CUDA + "requirements: [r.txt]")

    (tmp_path / "r.txt").write_text(
        f"lib==1.0 --hash=sha256:{hashlib.sha256(plain.read_bytes()).hexdigest()}"
    )
    assert stack_of(ensure_lock(write(CUDA + "requirements: [r.txt]"))).wheels[-1].filename == plain.name
    (tmp_path / "r.txt").write_text(f"lib==1.0 --hash=sha256:{'0' * 64}")
    assert lock_status(write(CUDA + "requirements: [r.txt]")).state == "stale"


@pytest.mark.parametrize(("option", "version"), [("--index-url", "1.0+cu121"), ("--extra-index-url", "2.0")])
def test_index_lines_and_folders_of_wheels(tiny, write, tmp_path, option, version):
    make_wheel(tiny.folder, "lib", "2.0")
    make_wheel(tmp_path / "wheels", "own")
    with serve_index(tmp_path / "private", password="s3cret-word") as private:
        make_wheel(private.folder, "lib", "1.0+cu121")
        make_wheel(private.folder, "secret")
        (tmp_path / "r.txt").write_text(f"{option} {private.login_url}\n-f wheels\nlib\nsecret\nown")
        spec = write(CUDA + "requirements: [r.txt]")
        lock = ensure_lock(spec)
        assert stack_of(lock).packages["lib"] == version
        assert len(fetch_files(stack_of(lock).wheels, spec, index_settings())) == len(stack_of(lock).wheels)
    files = render_context(spec, lock)
    assert "stack/wheels/own-1.0-py3-none-any.whl" in files
    text = b"".join(it for it in files.values() if isinstance(it, bytes)) + spec.lock_path.read_bytes()
    assert (private.url.encode() in text, b"s3cret" in text, f"{USER}:".encode() + b"s3" in text) == (
        True,
        False,
        False,
    )


def test_a_lock_that_cannot_work_names_the_change_and_where_to_make_it(real_index, refuse, tmp_path):
    entries = "".join(
        f'[[packages]]\nname = "{name}"\nversion = "{version}"\n'
        for name, version in (("torch", "2.3.1"), ("ctranslate2", "4.5.0"))
    )
    (tmp_path / "pylock.toml").write_text(f'lock-version = "1.0"\n{entries}')
    message = refuse("requirements: [pylock.toml]")
    for part in ("pylock.toml:6", "cannot share one cuDNN", "ctranslate2==4.4.0", "change in pyproject.toml"):
        assert part in message
