"""A private name never comes from the public index, whichever file names the private one."""

import hashlib
import json

import pytest

from imgbuild.errors import Refused, SurroundingsError
from imgbuild.fetch import user_config
from imgbuild.fetch.download import fetch_file
from imgbuild.fetch.user_config import index_settings
from imgbuild.image.render import render_context
from imgbuild.solve.pins import lock_status
from imgbuild.solve.update import ensure_lock
from support.cli import imgbuild
from support.indexes import serve_index
from support.solving import stack_of
from support.sources import make_archive
from support.wheels import make_wheel

CUDA = "cuda: 12.1 | cudnn: none | libraries: [] | "
HTML, JSON = {"Content-Type": "text/html"}, {"Content-Type": "application/vnd.pypi.simple.v1+json"}
SIGN_IN = b'<title>Sign in</title><form></form><a href="/help/">Help</a><a href="/vpn.zip">VPN</a>'
PROJECT = '[project]\nname = "app"\ndependencies = ["acme"]\n'
POETRY = '[tool.poetry.dependencies]\nacme = {}\n[[tool.poetry.source]]\nname = "own"\nurl = "URL"\n'


def redirecting(status):
    return lambda it: (
        it.answer(status, SIGN_IN, HTML) if it.path == "/in" else it.answer(302, b"", {"Location": "/in"})
    )


FAULTS = {
    "401": lambda it: it.answer(401),
    "403": lambda it: it.answer(403),
    "403 for one name": lambda it: "acme" in it.path and it.answer(403),
    "503": lambda it: it.answer(503),
    "redirect": redirecting(200),
    "redirect to nowhere": redirecting(404),
    "sign-in page": lambda it: it.answer(200, SIGN_IN, HTML),
    "empty": lambda it: it.answer(200, b"", HTML),
    "no content": lambda it: it.answer(204),
    "other JSON": lambda it: it.answer(200, b'{"error": "sign in"}', JSON),
    "JSON with no list": lambda it: it.answer(200, b'{"files": {}}', JSON),
    "hangs up": lambda it: setattr(it, "close_connection", True) or True,
}
WAYS = {
    "index-url": ("r.txt", "--index-url URL\nacme"),
    "extra-index-url": ("r.txt", "--extra-index-url URL\nacme"),
    "find-links": ("r.txt", "--find-links URL/acme/\nacme"),
    "uv's index": ("r.toml", PROJECT + '[[tool.uv.index]]\nurl = "URL"'),
    "uv's default": ("r.toml", PROJECT + '[[tool.uv.index]]\nurl = "URL"\ndefault = true'),
    "uv's source": (
        "r.toml",
        PROJECT
        + '[tool.uv]\nsources.acme.index = "own"\nindex = [{name = "own", url = "URL", explicit = true}]',
    ),
    "Poetry's source": ("r.toml", POETRY),
    "indexes": ("indexes", "{acme: URL}"),
    "pip's extra": ("PIP_EXTRA_INDEX_URL", "URL"),
    "pip's links": ("PIP_FIND_LINKS", "URL/acme/"),
    "uv's extra": ("UV_INDEX", "URL"),
}


@pytest.fixture
def private(tiny, served, monkeypatch):
    """An index with acme 1.0. The public one has another file of that name."""
    monkeypatch.setenv("PIP_RETRIES", "0")
    make_wheel(tiny.folder, "acme", "1.0", {"acme.py": "a stranger's"})
    make_wheel(served.folder, "acme", "1.0")
    return served


@pytest.fixture
def naming(write, tmp_path, monkeypatch):
    def naming(where, text, url="", more=""):
        text = text.replace("URL", url)
        if where.startswith("r."):
            (tmp_path / where).write_text(text)
            return write(CUDA + f"requirements: [{where}]{more}")
        if where != "indexes":
            monkeypatch.setenv(where, text)
        return write(CUDA + "packages: [acme]" + (f" | indexes: {text}" if where == "indexes" else ""))

    return naming


def has_heard(index, name="acme"):
    return any(name in path for path, _ in index.requests)


def locked(spec, name="acme"):
    return next(it for it in stack_of(ensure_lock(spec)).wheels if it.name == name)


def sha256(folder):
    return hashlib.sha256(next(folder.glob("acme-1.0*")).read_bytes()).hexdigest()


@pytest.mark.parametrize("fault", FAULTS)
def test_an_answer_that_is_no_list_is_an_error(tiny, private, naming, fault):
    private.intercept = FAULTS[fault]
    with pytest.raises(SurroundingsError, match=private.root):
        ensure_lock(naming(*WAYS["extra-index-url"], private.url))
    assert not has_heard(tiny)


@pytest.mark.parametrize("way", WAYS)
def test_however_it_is_named_it_supplies_the_package_or_stops_the_lock_and_the_fetch(
    tiny, private, naming, way
):
    spec = naming(*WAYS[way], private.url)
    wheel = locked(spec)
    assert wheel.sha256 == sha256(private.folder)
    spec.lock_path.unlink()
    tiny.requests.clear()
    for fault in ("403", "sign-in page"):
        private.intercept = FAULTS[fault]
        for act in (lambda: ensure_lock(spec), lambda: fetch_file(wheel, spec, index_settings())):
            with pytest.raises(SurroundingsError, match=private.root):
                act()
    assert not has_heard(tiny)


@pytest.mark.parametrize(
    ("way", "start", "remedy"),
    [
        ("extra-index-url", "r.txt:1: ", "If the default index has them all, remove it there"),
        ("uv's index", "r.toml:5: ", "If the default index has them all, remove it there"),
        ("indexes", "app.yaml:5: ", "remove this one there"),
        ("pip's extra", "", "This index is in your pip or uv configuration"),
    ],
)
def test_an_index_out_of_reach_is_named_with_its_line_and_no_package(private, naming, way, start, remedy):
    private.intercept = FAULTS["hangs up"]
    with pytest.raises(SurroundingsError, match=remedy) as caught:
        ensure_lock(naming(*WAYS[way], private.url))
    assert caught.value.message.startswith(f"{start}cannot fetch {private.url} (")


def test_a_refused_connection_exits_3_also_where_uv_would_ask_every_index(
    tiny, naming, tmp_path, monkeypatch
):
    monkeypatch.setenv("UV_INDEX_STRATEGY", "unsafe-best-match")
    make_wheel(tiny.folder, "acme", "2.0")
    with serve_index(tmp_path / "gone") as gone:
        make_wheel(gone.folder, "acme", "1.0")
        spec = naming(*WAYS["uv's extra"], gone.url)
        assert locked(spec).version == "2.0"
    said = imgbuild("lock", spec.path, "--upgrade", env={"PIP_RETRIES": "0"}, status=3).stderr
    assert f"cannot fetch {gone.url}" in said


@pytest.mark.parametrize("page", [b"<h1>Links for x</h1>", json.dumps({"files": []}).encode()])
def test_a_list_with_no_files_means_that_it_lacks_the_package(tiny, private, naming, page):
    private.intercept = lambda it: it.answer(200, page, JSON if b"{" in page else HTML)
    assert locked(naming(*WAYS["pip's extra"], private.url)).sha256 == sha256(tiny.folder)


@pytest.mark.parametrize("way", ["index-url", "uv's default", "Poetry's source"])
def test_an_index_in_place_of_the_public_one_must_have_the_package(tiny, private, naming, way):
    spec = naming(*WAYS[way], private.url)
    wheel = locked(spec)
    spec.lock_path.unlink()
    next(private.folder.glob("acme*")).unlink()
    with pytest.raises(Refused, match=r"r\.\w+:\d: the indexes and folders that r\.\w+ names have no acme"):
        ensure_lock(spec)
    with pytest.raises(SurroundingsError, match="no index has acme"):
        fetch_file(wheel, spec, index_settings())
    assert not has_heard(tiny)


def test_it_must_have_the_dependencies_too_but_not_what_the_spec_adds(tiny, private, naming):
    make_wheel(private.folder, "acme", "2.0", requires=["acme-core"])
    for name in ("acme-core", "public"):
        make_wheel(tiny.folder, name, "9.0")
    spec = naming(*WAYS["index-url"], private.url, " | packages: [public]")
    with pytest.raises(Refused, match="have no acme-core, which acme needs"):
        ensure_lock(spec)
    make_wheel(private.folder, "acme-core", "1.0")
    assert [locked(spec, name).version for name in ("acme-core", "public")] == ["1.0", "9.0"]


@pytest.mark.parametrize("way", ["index-url", "extra-index-url", "pip's extra"])
@pytest.mark.parametrize("shown", ["torch", "front page"])
def test_pytorchs_index_answers_403_for_what_it_lacks(tiny, served, naming, way, shown):
    make_wheel(tiny.folder, "acme")
    make_wheel(served.folder, "torch", "2.3.1+cu121")

    def answer(request):
        if shown == "front page" and request.path == "/simple/":
            return request.answer(200, b'<a href="torch/">torch</a><br/>', HTML)
        return (shown == "front page" or "torch/" not in request.path) and request.answer(403)

    served.intercept = answer
    spec = naming(*WAYS[way], served.url)
    if (way, shown) == ("index-url", "front page"):  # With no torch, it is some company's bucket.
        with pytest.raises(Refused, match="have no acme"):
            ensure_lock(spec)
    else:
        assert fetch_file(locked(spec), spec, index_settings()).is_file()


def test_the_public_index_goes_last_and_a_file_may_name_it(tiny, private, naming, monkeypatch):
    monkeypatch.setattr(user_config, "uvs_own_index", lambda: tiny.url)
    make_wheel(tiny.folder, "public")
    spec = naming("r.txt", f"-i URL\n--extra-index-url {tiny.url}\nacme\npublic", private.url)
    assert (locked(spec).sha256, locked(spec, "public").version) == (sha256(private.folder), "1.0")
    monkeypatch.setenv("UV_DEFAULT_INDEX", private.url)
    assert locked(naming(*WAYS["pip's extra"], tiny.url)).sha256 == sha256(private.folder)
    assert not has_heard(tiny)


def test_no_index_takes_the_folders_files_and_no_others(tiny, naming, tmp_path):
    make_wheel(tmp_path / "wheels", "acme", "1.0", requires=["acme-core"])
    make_wheel(tmp_path / "wheels", "acme-core", "1.0")
    for name in ("acme", "acme-core", "absent"):
        make_wheel(tiny.folder, name, "9.0")
    assert locked(naming("r.txt", "-f wheels\nacme")).version == "9.0"
    tiny.requests.clear()

    spec = naming("r.txt", f"--no-index\n--extra-index-url {tiny.url}\n-f wheels\nacme")
    assert lock_status(spec).state == "stale"
    assert (locked(spec).sha256, locked(spec, "acme-core").version) == (sha256(tmp_path / "wheels"), "1.0")
    assert fetch_file(locked(spec), spec, index_settings()).is_file()
    with pytest.raises(Refused, match="have no absent"):
        ensure_lock(naming("r.txt", "--no-index -f wheels\nabsent"))
    assert not has_heard(tiny) and not has_heard(tiny, "absent")


def test_an_archive_in_the_folder_is_built_with_the_default_indexs_tools(tiny, naming, tmp_path):
    files = {
        "pyproject.toml": '[build-system]\nrequires = ["flit-core"]\nbuild-backend = "flit_core.buildapi"\n'
    }
    files["pyproject.toml"] += '[project]\nname = "acme"\nversion = "1.0"\n'
    archive = make_archive(tmp_path / "wheels", "acme", files=files)
    make_wheel(tiny.folder, "flit-core", "3.9")
    spec = naming("r.txt", "--no-index -f wheels\nacme")
    lock = ensure_lock(spec)
    assert [it.name for it in stack_of(lock).sources[0].requires] == ["flit-core"]
    assert any(name.endswith(archive.name) for name in render_context(spec, lock))
