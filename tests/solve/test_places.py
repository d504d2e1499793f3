"""Locking and fetching packages that a spec names by a URL, a repository or a path."""

import hashlib
import shutil
import tarfile

import pytest

from imgbuild.context import Context
from imgbuild.errors import BadInput, Refused, SurroundingsError
from imgbuild.fetch.download import fetch_file
from imgbuild.fetch.user_config import index_settings
from imgbuild.image.render import render_context
from imgbuild.solve.pins import Upgrade, lock_status
from imgbuild.solve.update import ensure_lock, update_lock
from support.solving import stack_of
from support.sources import commit, git, make_archive, project_files, write_tree
from support.wheels import make_wheel

CUDA = "cuda: 12.1 | cudnn: none | libraries: [] | "


@pytest.fixture(autouse=True)
def tools(tiny):
    for name in ("setuptools", "wheel"):
        tiny.release(name, "70.0", "2022-01-01")


def names_in(source, spec):
    with tarfile.open(fetch_file(source, spec, index_settings())) as archive:
        return [name.removeprefix("source/") for name in archive.getnames()]


def test_a_repository_with_a_submodule_and_a_subdirectory(write, tmp_path, empty_cache):
    commit(tmp_path / "vendored", {"data.txt": "data"})
    repository = tmp_path / "repository"
    commit(repository, {f"py/{path}": text for path, text in project_files("tool", "1.2").items()})
    git(repository, "submodule", "add", tmp_path / "vendored", "py/vendored")
    tagged = commit(repository, {}, "v1.2")
    commit(repository, {"later": ""})

    spec = write(CUDA + f"packages: ['tool @ git+{repository.as_uri()}@v1.2#subdirectory=py']")
    [source] = stack_of(ensure_lock(spec)).sources
    assert (source.name, source.version, source.kind, source.commit) == ("tool", "1.2", "git", tagged)
    assert str(tmp_path) not in spec.lock_path.read_text()
    shutil.rmtree(empty_cache / "downloads")
    assert names_in(source, spec) == [
        ".gitmodules",
        "py/pyproject.toml",
        "py/tool/__init__.py",
        "py/vendored/data.txt",
    ]


def test_a_branch_stays_at_its_commit_until_it_is_upgraded(write, tmp_path, empty_cache):
    first = commit(tmp_path / "tool", project_files("tool"))
    line = f"git+{(tmp_path / 'tool').as_uri()}@main"
    ensure_lock(write(CUDA + f"packages: ['{line}']"))
    second = commit(tmp_path / "tool", {"more.py": ""})
    shutil.rmtree(empty_cache)

    spec = write(CUDA + f"packages: ['{line}', wheel]")
    assert stack_of(ensure_lock(spec)).sources[0].commit == first
    [change] = update_lock(spec, Upgrade(packages=("tool",)), Context()).changes
    assert str(change) == f"  tool 1.0 ({first[:8]}) -> 1.0 ({second[:8]})"


def test_a_moved_tag_is_refused_and_leaves_nothing(write, tmp_path, empty_cache):
    first = commit(tmp_path / "tool", project_files("tool"), "v1")
    spec = write(CUDA + f"packages: ['tool @ git+{(tmp_path / 'tool').as_uri()}@v1']")
    [source] = stack_of(ensure_lock(spec)).sources
    commit(tmp_path / "tool", {"more.py": ""}, "v1")
    shutil.rmtree(empty_cache / "downloads")
    with pytest.raises(Refused, match=f"the tag v1 has moved from {first[:12]}") as caught:
        fetch_file(source, spec, index_settings())
    assert "--upgrade-package tool" in caught.value.remedy
    assert [*(empty_cache / "downloads").iterdir(), *(empty_cache / "tmp").iterdir()] == []


def test_an_unknown_ref_and_a_wrong_name(refuse, tmp_path):
    commit(tmp_path / "tool", project_files("tool"))
    url = (tmp_path / "tool").as_uri()
    assert "no branch, tag or commit v9" in refuse(CUDA + f"packages: ['git+{url}@v9']", SurroundingsError)
    assert "holds tool, not other" in refuse(CUDA + f"packages: ['other @ git+{url}']")


def test_places_out_of_reach_are_reported_before_anything_is_resolved(tiny, refuse, tmp_path, monkeypatch):
    monkeypatch.setattr("imgbuild.solve.uv._run", lambda *_: pytest.fail("uv was asked"))
    places = f"- git+{(tmp_path / 'gone').as_uri()} | - lost @ {tiny.root}/files/lost.zip"
    message = refuse(CUDA + f"packages: | - misspelt | {places}", SurroundingsError)
    assert "app.yaml:6: cannot fetch git+file:" in message
    assert "lost.zip (the server answered 404" in message


def test_a_wheel_at_a_url_is_fetched_once_whatever_is_tried(tiny, refuse):
    wheel = make_wheel(tiny.folder / "elsewhere", "attn", requires=["lib==1"])
    for version in ("1", "2"):
        make_wheel(tiny.folder, "lib", version)
    assert "resolves:\n  lib==1" in refuse(
        CUDA + f"packages: [lib==2, '{tiny.root}/files/elsewhere/{wheel.name}']"
    )
    assert sum(wheel.name in path for path, _ in tiny.requests) == 1


def test_a_wheel_and_an_archive_at_urls(tiny, write, empty_cache):
    wheel = make_wheel(tiny.folder / "elsewhere", "attn", "2.0+cu121")
    archive = make_archive(tiny.folder / "elsewhere", "tool", requires=["attn"])
    root = f"{tiny.root}/files/elsewhere"
    spec = write(CUDA + f"packages: | - {root}/{wheel.name} | - {root}/{archive.name}")
    stack = stack_of(ensure_lock(spec))
    assert (stack.packages["attn"], stack.packages["tool"]) == ("2.0+cu121", "1.0")
    assert "127.0.0.1" not in spec.lock_path.read_text()

    shutil.rmtree(empty_cache / "downloads")
    locked = next(it for it in stack.wheels if it.source == "url")
    with pytest.raises(SurroundingsError, match="--offline forbids"):
        fetch_file(stack.sources[0], spec, index_settings(offline=True))
    assert fetch_file(locked, spec, index_settings()).read_bytes() == wheel.read_bytes()
    make_archive(tiny.folder / "elsewhere", "tool", more={"evil.py": ""})
    with pytest.raises(SurroundingsError, match="does not match the sha256 hash in the lock"):
        fetch_file(stack.sources[0], spec, index_settings())
    assert list(empty_cache.rglob("tool*")) == []


def test_a_hash_in_the_address_is_enforced(tiny, solve, refuse, empty_cache):
    archive = make_archive(tiny.folder / "elsewhere", "tool")
    line = CUDA + f"packages: ['tool @ {tiny.root}/files/elsewhere/{archive.name}#sha256=%s']"
    assert "does not match the sha256 hash in the spec" in refuse(line % ("0" * 64))
    assert list(empty_cache.rglob("tool*")) == []
    assert solve(line % hashlib.sha256(archive.read_bytes()).hexdigest()).packages["tool"] == "1.0"


def test_a_folder_that_holds_its_own_spec(write, tmp_path):
    junk = {
        ".env": "TOKEN=1",
        ".git/HEAD": "",
        "env/pyvenv.cfg": "",
        "data/big": "",
        "tool/__pycache__/x.pyc": "",
    }
    folder = write_tree(tmp_path / "project", project_files("tool") | junk | {".gitignore": "data/\n"})
    (folder / "images").mkdir()
    spec = write(CUDA + "packages: [..]", "project/images/app")
    [source] = stack_of(ensure_lock(spec)).sources
    assert names_in(source, spec) == [".gitignore", "pyproject.toml", "tool/__init__.py"]
    assert lock_status(spec).state == "current"
    (folder / "tool/__init__.py").write_text("changed")
    assert lock_status(spec).state == "stale"


def test_a_folder_whose_build_names_an_empty_submodule(solve, refuse, tmp_path):
    files = {
        "a.c": "",
        "setup.py": "setup(include_dirs=['vendor/glm'])",
        ".gitmodules": "path = vendor/glm\n",
    }
    folder = write_tree(tmp_path / "tool", project_files("tool") | files)
    assert "git submodule update --init" in refuse(CUDA + "packages: [./tool]")
    write_tree(folder, {"vendor/glm/glm.h": ""})
    assert solve(CUDA + "packages: [./tool]").packages["tool"] == "1.0"


def test_an_empty_folder_may_be_a_submodule(write, tmp_path):
    (tmp_path / "kernels").mkdir()
    with pytest.raises(BadInput, match=r"(?s)kernels' is empty.*git submodule update"):
        write(CUDA + "packages: [./kernels]")


def test_a_folder_in_rust_is_refused_when_locking(refuse, tmp_path):
    write_tree(tmp_path / "tool", project_files("tool", build_requires=["maturin"]) | {"Cargo.toml": ""})
    assert "tool is written in Rust" in refuse(CUDA + "packages: [./tool]")


def test_a_folders_links_stay_in_the_project(write, tmp_path):
    folder = write_tree(tmp_path / "project/libs/tool", project_files("tool"))
    (tmp_path / "project/README.md").write_text("shared")
    (folder / "README.md").symlink_to("../../README.md")
    spec = write(CUDA + "packages: [./libs/tool]", "project/app")
    assert "README.md" in names_in(stack_of(ensure_lock(spec)).sources[0], spec)
    (tmp_path / "secret").write_text("secret")
    (folder / "secret").symlink_to(tmp_path / "secret")
    with pytest.raises(BadInput, match="secret is a link that leads out"):
        ensure_lock(spec)


@pytest.mark.parametrize("page", ["flat/torch-2.3.0+cu121.html", "flat/index.html"])
def test_a_flat_page_of_wheels(tiny, write, empty_cache, page):
    wheels = [make_wheel(tiny.folder / "flat", name, "2.1+cu121") for name in ("scatter", "sparse")]
    (tiny.folder / page).write_text(
        "".join(f'<a href="{it.name.replace("+", "%2B")}">x</a>' for it in wheels)
    )
    url = f"{tiny.root}/files/{page}"
    spec = write(CUDA + f"packages: [scatter] | indexes: {{scatter: '{url}'}}")
    lock = ensure_lock(spec)
    [locked] = [it for it in stack_of(lock).wheels if it.role == "other"]
    shutil.rmtree(empty_cache / "downloads")
    assert fetch_file(locked, spec, index_settings()).read_bytes() == wheels[0].read_bytes()
    assert f"--find-links {url}\n".encode() in render_context(spec, lock)["stack/requirements-2.txt"]
