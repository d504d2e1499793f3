"""Where packages come from: other indexes, local wheels and placeholders."""

import hashlib
import os

import pytest

from imgbuild.errors import Refused, SurroundingsError
from imgbuild.fetch.download import fetch_files
from imgbuild.fetch.user_config import index_settings
from imgbuild.solve.pins import lock_status
from imgbuild.solve.update import ensure_lock
from support.indexes import USER, Handler, serve_index
from support.solving import LINUX, stack_of
from support.wheels import make_wheel


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def locked(spec):
    return {wheel.name: wheel for wheel in stack_of(ensure_lock(spec)).wheels}


@pytest.mark.parametrize("options", [{}, {"html": True, "ranges": False}, {"hashes": False}])
def test_a_pattern_sends_dependencies_to_their_index_and_no_other(tiny, write, tmp_path, options):
    make_wheel(tiny.folder, "acme-core", "9.0")
    make_wheel(tiny.folder, "public")
    with serve_index(tmp_path / "private", **options) as private:
        make_wheel(private.folder, "acme-app", requires=["acme-core", "public"])
        core = make_wheel(private.folder, "acme-core", "1.0")
        spec = write(f"cuda: 12.1 | packages: [acme-app] | indexes: {{acme-*: '{private.url}'}}")
        wheels = locked(spec)
    assert (wheels["acme-core"].sha256, wheels["acme-core"].size) == (sha256(core), core.stat().st_size)
    assert not [path for path, _ in tiny.requests if "acme" in path]
    assert not [path for path, _ in private.requests if "public" in path]
    assert "127.0.0.1" not in spec.lock_path.read_text()


def test_a_package_that_its_index_lacks_is_not_taken_from_another(tiny, write, tmp_path):
    make_wheel(tiny.folder, "acme-core")
    with serve_index(tmp_path / "private") as private, pytest.raises(Refused, match="acme-core"):
        ensure_lock(write(f"cuda: 12.1 | packages: [acme-core] | indexes: {{acme-core: '{private.url}'}}"))
    assert not [path for path, _ in tiny.requests if "acme" in path]


def test_another_build_is_not_held_to_the_tables(tiny, write, tmp_path, capsys):
    make_wheel(tiny.folder, "onnxruntime-gpu", "1.18.0", tag=LINUX)
    with serve_index(tmp_path / "feed") as feed:
        build = make_wheel(feed.folder, "onnxruntime-gpu", "1.18.0", {"cuda12.py": ""}, tag=LINUX)
        text = f"cuda: 12.1 | cudnn: 8 | packages: [onnxruntime-gpu] | indexes: {{onnx*: '{feed.url}'}}"
        assert locked(write(text))["onnxruntime-gpu"].sha256 == sha256(build)
    assert "onnxruntime-gpu" not in capsys.readouterr().err


def test_a_local_version_resolves_from_its_index(tiny, write, tmp_path):
    make_wheel(tiny.folder, "numpy")
    make_wheel(tiny.folder, "setuptools")
    with serve_index(tmp_path / "pytorch", html=True) as own:
        make_wheel(own.folder, "torch", "2.5.1+cu121", requires=["nvidia-cudnn-cu12==9.1.0.70"], tag=LINUX)
        stack = stack_of(
            ensure_lock(write(f"packages: [torch==2.5.1+cu121] | indexes: {{torch: '{own.url}'}}"))
        )
    assert (stack.cuda, stack.cudnn, stack.packages["torch"]) == ("12.1.1", "9.1.0.70", "2.5.1+cu121")


def test_a_private_index_gets_its_password_and_says_when_it_is_missing(tiny, write, tmp_path, monkeypatch):
    with serve_index(tmp_path / "private", tls=True, password="s3cret-word") as private:
        make_wheel(private.folder, "acme")
        monkeypatch.setenv("PIP_CERT", str(private.ca))
        spec = write(f"cuda: 12.1 | packages: [acme] | indexes: {{acme: '{private.url}'}}")
        with pytest.raises(SurroundingsError, match="needs credentials"):
            ensure_lock(spec)
        (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login {USER} password s3cret-word\n")
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        assert "acme" in locked(spec)
    files = [path for path in (*(tmp_path / "cache").rglob("*"), spec.lock_path) if path.is_file()]
    assert not [path for path in files if b"s3cret-word" in path.read_bytes()]


def test_a_local_wheel_brings_its_dependencies_and_a_rebuild_makes_the_lock_stale(tiny, write, tmp_path):
    make_wheel(tiny.folder, "helper")
    make_wheel(tiny.folder, "mine", "2.0")
    path = make_wheel(tmp_path / "my wheels", "mine", requires=["helper"])
    spec = write(f"cuda: 12.1 | packages: ['my wheels/{path.name}']")
    wheels = locked(spec)
    assert (wheels["mine"].source, wheels["mine"].sha256) == ("local", sha256(path))
    assert "helper" in wheels
    make_wheel(path.parent, "mine", files={"mine.py": "rebuilt"})
    assert lock_status(spec).state == "stale"


def test_a_local_wheel_for_another_python_is_refused(tiny, write, tmp_path):
    path = make_wheel(tmp_path, "mine", tag="cp312-cp312-linux_x86_64")
    with pytest.raises(Refused, match=r"app.yaml:2: mine-.* does not install on Python 3.11"):
        ensure_lock(write(f"cuda: 12.1 | packages: [{path.name}]"))


def test_a_package_with_no_wheel_for_the_image_says_what_to_do(tiny, write):
    make_wheel(tiny.folder, "native", tag="py3-none-win_amd64")
    with pytest.raises(Refused, match=r"(?s)native has no wheel for Python 3.11.*native @ git\+URL"):
        ensure_lock(write("cuda: 12.1 | packages: [native]"))


def test_wheel_tags_follow_the_glibc_of_the_base(tiny, write):
    for glibc in (17, 34, 39):
        make_wheel(tiny.folder, "native", tag=f"py3-none-manylinux_2_{glibc}_x86_64")
    assert "2_34" in locked(write("cuda: 12.1 | packages: [native]"))["native"].filename
    assert (
        "2_39"
        in locked(write("cuda: 12.1 | packages: [native] | base: debian:trixie", "new"))["native"].filename
    )


def test_pip_is_locked_only_on_request_and_markers_are_the_images(tiny, write):
    make_wheel(tiny.folder, "pip")
    make_wheel(tiny.folder, "tool", requires=["pip"])
    assert "pip" not in locked(write("""cuda: 12.1 | packages: [tool, "absent; sys_platform == 'darwin'"]"""))
    assert "pip" in locked(write("cuda: 12.1 | packages: [tool, pip]", "asked"))


def test_a_ceiling_on_cpu_onnxruntime_holds_for_its_substitute(tiny, write):
    make_wheel(tiny.folder, "user", requires=["onnxruntime<1.21"])
    for version in ("1.20.0", "1.22.0"):
        make_wheel(tiny.folder, "onnxruntime", version, tag=LINUX)
        make_wheel(tiny.folder, "onnxruntime-gpu", version, tag=LINUX)
    wheels = locked(write("packages: [user, onnxruntime-gpu]"))
    assert (wheels["onnxruntime-gpu"].version, wheels["onnxruntime"].version) == ("1.20.0", "1.20.0+gpu")


def test_an_extra_is_not_lost_by_going_back_to_a_release_without_it(tiny, write):
    make_wheel(tiny.folder, "onnxruntime-gpu", "1.22.0", tag=LINUX)
    make_wheel(tiny.folder, "tool", "1.0")
    extra = {"requires": ["onnxruntime-gpu; extra == 'gpu'"], "metadata": "Provides-Extra: gpu\n"}
    make_wheel(tiny.folder, "tool", "2.0", **extra)
    with pytest.raises(Refused, match=r"onnxruntime-gpu 1.22.0 \(for tool\) +needs CUDA 12 and cuDNN 9"):
        ensure_lock(write("cuda: 12.1 | cudnn: 8 | packages: ['tool[gpu]']"))


def test_a_release_newer_than_the_tables_is_accepted_with_a_warning(tiny, write, capsys):
    make_wheel(tiny.folder, "onnxruntime-gpu", "3.0.0", tag=LINUX)
    assert "onnxruntime-gpu" in locked(write("cuda: 12.1 | packages: [onnxruntime-gpu==3.0.0]"))
    assert "onnxruntime-gpu 3.0.0 is newer than imgbuild's tables know" in capsys.readouterr().err


def test_an_index_that_fails_is_not_a_conflict(tiny, write, monkeypatch):
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    tiny.intercept = lambda handler: "/flaky/" in handler.path and handler.answer(500)
    spec = write("cuda: 12.1 | packages: [flaky]")
    with pytest.raises(SurroundingsError, match="500"):
        ensure_lock(spec)
    assert not spec.lock_path.exists()


@pytest.mark.parametrize("named_by", ["indexes", "PIP_EXTRA_INDEX_URL"])
def test_a_wheel_with_no_hash_is_downloaded_once_in_all(tiny, write, tmp_path, monkeypatch, named_by):
    with serve_index(tmp_path / "pytorch", html=True, hashes=False) as own:
        path = make_wheel(own.folder, "acme", files={"acme/data": os.urandom(3_000_000)})
        monkeypatch.setenv(named_by, own.url)
        routed = f" | indexes: {{acme: '{own.url}'}}" if named_by == "indexes" else ""
        spec = write(f"cuda: 12.1 | packages: [acme]{routed}")
        served, send = [], Handler.answer

        def count_and_cut_once(handler, status, body=b"", headers=None):
            if handler.command == "GET" and len(body) > 2_000_000 and max(served) < 2_000_000:
                body, headers = body[:2_000_000], {**headers, "Content-Length": len(body)}
                handler.close_connection = True
            served.append(len(body) * (handler.command == "GET"))
            return send(handler, status, body, headers)

        monkeypatch.setattr(Handler, "answer", count_and_cut_once)
        wheel = locked(spec)["acme"]
        assert sha256(fetch_files([wheel], spec, index_settings())[wheel.sha256]) == sha256(path)
    assert 2_000_000 in served
    assert sum(served) < 1.2 * path.stat().st_size


def test_a_403_from_an_open_index_means_that_it_lacks_the_package(tiny, write, tmp_path):
    with serve_index(tmp_path / "pytorch") as own:
        own.intercept = lambda handler: "acme-extra" in handler.path and handler.answer(403)
        make_wheel(own.folder, "acme", requires=["acme-extra"])
        with pytest.raises(Refused, match=r"sends acme-extra to .*, which does not list it"):
            ensure_lock(write(f"cuda: 12.1 | packages: [acme] | indexes: {{acme*: '{own.url}'}}"))
