"""Solving from a project's own files, some of which the real uv and pip write here."""

import hashlib
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from uv import find_uv_bin

from imgbuild.fetch.download import fetch_files
from imgbuild.fetch.indexes import download_order, index_options
from imgbuild.fetch.pytorch_index import with_default_builds
from imgbuild.fetch.rules import PROJECTS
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
        f'sdist = {{url = "https://x.example/{name}-{version}.tar.gz", hashes.blake2b = "00"}}\n'
        for name, version in (("torch", "2.3.1"), ("ctranslate2", "4.5.0"))
    )
    (tmp_path / "pylock.toml").write_text(f'lock-version = "1.0"\ncreated-by = "a test"\n{entries}')
    message = refuse("requirements: [pylock.toml]")
    for part in ("pylock.toml:8", "cannot share one cuDNN", "ctranslate2==4.4.0", "change in pyproject.toml"):
        assert part in message


def uv(*arguments):
    subprocess.run([find_uv_bin(), *arguments, "-q", "--no-cache", "-p", sys.executable], check=True)


@pytest.mark.parametrize("file", ["uv.lock", "pylock.toml", "pylock.pip.toml"])
def test_a_lock_keeps_an_index_that_only_it_names(tiny, write, tmp_path, file):
    make_wheel(tiny.folder, "secret", "1.0", requires=["strangers"])
    with serve_index(tmp_path / "private") as private:
        wheel = make_wheel(private.folder, "secret", "1.0")
        project = '[project]\nname = "app"\nversion = "1"\ndependencies = ["secret"]\n'
        write_tree(tmp_path, {"pyproject.toml": project})
        uv("lock", "--default-index", private.url)
        uv("export", "--frozen", "--no-emit-project", "-o", "pylock.toml")
        # pip writes only each file's address.
        lines = (tmp_path / "pylock.toml").read_text().splitlines(keepends=True)
        (tmp_path / "pylock.pip.toml").write_text("".join(it for it in lines if not it.startswith("index =")))
        write_tree(tmp_path, {"pyproject.toml": f'{project}[tool.uv]\nrequired-version = "==0.5.1"'})

        spec = write(CUDA + f"requirements: [{file}]")
        locked = stack_of(ensure_lock(spec)).wheels[-1]
        assert locked.sha256 == hashlib.sha256(wheel.read_bytes()).hexdigest()
        assert fetch_files([locked], spec, index_settings())[locked.sha256].is_file()
    assert not [it for it in tiny.requests if "secret" in str(it)]
    assert index_options("secret", spec)[0][1].startswith(private.url.removesuffix("/simple"))


def test_a_locks_mirror_that_is_gone_gives_way_to_the_same_files(tiny, write, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PIP_RETRIES", "0")
    wheel = make_wheel(tiny.folder, "lib")
    with serve_index(tmp_path / "mirror") as mirror:
        shutil.copy(wheel, mirror.folder)
        write_tree(
            tmp_path, {"pyproject.toml": '[project]\nname = "a"\nversion = "1"\ndependencies = ["lib"]'}
        )
        uv("lock", "--default-index", mirror.url)
    spec = write(CUDA + "requirements: [uv.lock]")
    locked = stack_of(ensure_lock(spec)).wheels[-1]
    assert fetch_files([locked], spec, index_settings())[locked.sha256].read_bytes() == wheel.read_bytes()
    assert "sought elsewhere, by hash" in capsys.readouterr().err


def test_each_platform_has_its_own_index(tiny, write, tmp_path):
    tags = [f"py3-none-manylinux_2_17_{machine}" for machine in ("x86_64", "aarch64")]
    make_wheel(tiny.folder, "nvidia-cuda-runtime-cu12", "12.1.105", tag=tags[1])
    with serve_index(tmp_path / "gpu") as gpu:
        for tag in tags:
            make_wheel(tiny.folder, "lib", "2.0", tag=tag)
            make_wheel(gpu.folder, "lib", "1.0+gpu", tag=tag)
        text = f"""
            [project]
            name = "app"
            dependencies = ["lib"]
            [tool.uv]
            index = [{{name = "gpu", url = "{gpu.url}", explicit = true}}]
            sources.lib = {{index = "gpu", marker = "platform_machine == 'x86_64'"}}
        """
        write_tree(tmp_path, {"pyproject.toml": text})
        spec = write(CUDA + "requirements: [pyproject.toml] | platforms: [linux/amd64, linux/arm64]")
        locked = [stack.wheels[-1] for stack in ensure_lock(spec).platforms.values()]
        assert [it.version for it in locked] == ["1.0+gpu", "2.0"]
        assert len(fetch_files(locked, spec, index_settings())) == 2


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('requires-python = ">=3.13"', "locked for Python 3.13"),
        ("""environments = ["sys_platform == 'darwin'"]""", "not locked for linux/amd64"),
    ],
)
def test_a_lock_for_another_host_is_refused(tiny, refuse, tmp_path, line, words):
    write_tree(tmp_path, {"pylock.toml": f'lock-version = "1.0"\ncreated-by = "x"\n{line}\npackages = []'})
    said = refuse(CUDA + "requirements: [pylock.toml]")
    assert said.startswith("pylock.toml:3: ") and words in said


def test_options_take_effect_and_the_rest_is_said_once(tiny, write, tmp_path, capsys):
    for name in ("early", "dated", "needed"):
        tiny.release(name, "1.0", "2024-01-01")
    tiny.release("early", "2.0rc1", "2024-06-01")
    tiny.release("dated", "2.0", "2024-06-01")
    tiny.release("alone", "1.0", "2024-01-01", requires=["absent"])
    tiny.release("shared", "1.0", "2024-01-01", requires=["needed"])
    project = '[project]\nname = "app"\nrequires-python = "<3.11"\ndependencies = ["dated", "shared"]\n'
    project += '[tool.uv]\nexclude-newer-package.dated = "2024-02-01"'
    write_tree(tmp_path, {"r.txt": "--pre\nearly\n--trusted-host x.example", "pyproject.toml": project})
    spec = write(
        CUDA + "requirements: [r.txt, pyproject.toml] | packages: [alone --no-deps, shared --no-deps]"
    )
    packages = stack_of(ensure_lock(spec)).packages
    assert [packages[it] for it in ("early", "dated", "alone", "needed")] == ["2.0rc1", "1.0", "1.0", "1.0"]
    ensure_lock(spec)
    said = capsys.readouterr().err
    assert said.count("r.txt:3: the option --trusted-host") == 1
    assert "pyproject.toml:3: the project does not allow Python 3.11" in said


def test_only_binary_rules_out_a_build(tiny, refuse, tmp_path):
    tiny.archive("lib", "1.0", files=project_files("lib"))
    (tmp_path / "r.txt").write_text("--only-binary :all:\nlib")
    assert "wheel" in refuse(CUDA + "requirements: [r.txt]")


def test_a_projects_build_settings_do_not_force_a_build(tiny, write, tmp_path, capsys):
    tiny.release("lib", "1.0", "2024-01-01")
    tiny.archive("lib", "1.0", files=project_files("lib"))
    project = (
        '[project]\nname = "app"\ndependencies = ["lib"]\n[tool.uv]\nextra-build-variables.lib.FAST = "1"'
    )
    write_tree(tmp_path, {"pyproject.toml": project})
    assert stack_of(ensure_lock(write(CUDA + "requirements: [pyproject.toml]"))).sources == ()
    assert "has no effect" not in capsys.readouterr().err


@pytest.fixture
def pytorch(tmp_path, monkeypatch):
    """Stands in for PyTorch's own indexes."""
    with serve_index(tmp_path / "pytorch") as server:
        server.root = server.url.removesuffix("simple") + "whl"
        monkeypatch.setitem(PROJECTS, "torch", replace(PROJECTS["torch"], index=server.root + "/cu{cuda}"))
        yield server


@pytest.mark.parametrize(
    ("text", "is_needed"),
    [
        ("--extra-index-url WHL/cu117 | torch==2.0.0", False),
        ("-i WHL/cu121 | torch==2.3.1+cu121 | torchvision==0.18.1+cu121", False),
        ("-f WHL/torch_stable.html | torch==2.0.1+cu117", False),
        ("--extra-index-url WHL/cu118 | torch>=2", False),
        ("--extra-index-url WHL/cu121 | torch==2.6.0", False),
        ("--extra-index-url WHL/cu118 | torch==2.1.0", True),
        ("--extra-index-url WHL/cu118 | torch<2.3", True),
        ("-f WHL/torch_stable.html | torch==2.0.1+cu118", True),
        ("-i WHL/cu118 | torch", True),
        ("-i WHL/cpu | torch==2.3.1", True),
        ("-i WHL/cu121 | torch==2.3.1+cu121 --hash=sha256:00", True),
    ],
)
def test_pytorchs_index_is_used_only_for_what_the_default_one_lacks(
    pytorch, write, tmp_path, text, is_needed
):
    (tmp_path / "r.txt").write_text(text.replace("WHL", pytorch.root).replace(" | ", "\n"))
    spec = write("requirements: [r.txt]")
    solved = with_default_builds(spec)
    if is_needed:
        assert solved == spec
    else:
        assert not solved.more_indexes and not any("+" in it.requirement for it in solved.packages)


def test_the_same_build_is_locked_and_fetched_without_pytorchs_index(real_index, pytorch, write, tmp_path):
    text = f"""
        [project]
        name = "app"
        dependencies = ["torch==2.3.1"]
        [tool.uv]
        index = [{{name = "gpu", url = "{pytorch.root}/cu121", explicit = true}}]
        sources.torch.index = "gpu"
    """
    write_tree(tmp_path, {"pyproject.toml": text})
    spec = write("requirements: [pyproject.toml]")
    stack = stack_of(ensure_lock(spec))
    assert (stack.packages["torch"], stack.cuda[:4], lock_status(spec).state) == ("2.3.1", "12.1", "current")
    order = [it.url for it in download_order("torch", spec, index_settings(), is_flat=False)]
    assert (order[-2:], pytorch.requests) == ([index_settings().default.url, f"{pytorch.root}/cu121"], [])
    assert index_options("torch", spec) == [("--extra-index-url", f"{pytorch.root}/cu121")]
