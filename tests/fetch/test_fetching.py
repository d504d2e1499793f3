import hashlib
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from installer.sources import WheelFile

from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.fetch.download import fetch_file, fetch_files, placeholder_wheel
from imgbuild.fetch.indexes import index_for, project_files
from imgbuild.fetch.listing import IndexFile
from imgbuild.fetch.transfer import discard, is_cached
from imgbuild.fetch.user_config import index_settings
from imgbuild.lock import CondaPackage, Wheel
from imgbuild.spec.loading import load_spec
from imgbuild.spec.model import Spec
from support.indexes import serve_index

SPEC = Spec("app", Path("app.yaml"))


def downloads(index):
    return [path for path, _ in index.requests if "/files/" in path]


@pytest.mark.parametrize(("html", "hashes"), [(False, True), (True, True), (True, False)])
def test_a_file_lands_under_its_hash(index, publish, empty_cache, html, hashes):
    index.html, index.hashes = html, hashes
    file = publish(index.folder, "My-Tool", "1.0+cu121")
    counted = []
    path = fetch_file(file, SPEC, index_settings(), advance=counted.append)
    assert path == empty_cache / "downloads" / file.sha256 / file.filename
    assert path.read_bytes() == (index.folder / file.filename).read_bytes()
    assert sum(counted) == file.size


def test_a_cached_file_needs_no_network_until_it_is_discarded(index, publish, empty_cache):
    file = publish(index.folder)
    fetch_file(file, SPEC, index_settings())
    index.requests.clear()
    assert is_cached(file)
    assert fetch_files([file], SPEC, index_settings(offline=True))[file.sha256].is_file()

    discard(file)
    assert not list((empty_cache / "downloads").iterdir())
    with pytest.raises(SurroundingsError, match="imgbuild fetch app"):
        fetch_file(file, SPEC, index_settings(offline=True))
    assert not index.requests


def test_a_damaged_cached_file_is_fetched_again(index, publish):
    file = publish(index.folder)
    fetch_file(file, SPEC, index_settings()).write_bytes(bytes(file.size))
    assert hashlib.sha256(fetch_file(file, SPEC, index_settings()).read_bytes()).hexdigest() == file.sha256


@pytest.mark.parametrize("hashes", [True, False])
def test_a_wrong_hash_names_the_file_and_leaves_nothing(index, publish, empty_cache, hashes):
    index.hashes = hashes
    file, other = publish(index.folder), publish(index.folder, build=1)
    with pytest.raises(SurroundingsError, match=f"(?s){file.filename} .*{file.sha256}.*{other.sha256}"):
        fetch_files([file], SPEC, index_settings())
    assert not list((empty_cache / "downloads").iterdir())


def test_files_are_fetched_at_the_same_time(index, publish):
    files = [publish(index.folder, f"tool{number}") for number in range(4)]
    together = threading.Barrier(len(files), timeout=30)
    index.intercept = lambda request: "/files/" in request.path and together.wait() < 0
    assert fetch_files(files, SPEC, index_settings()).keys() == {file.sha256 for file in files}
    assert not together.broken


def test_callers_that_want_one_file_share_one_download(index, publish):
    file = publish(index.folder, size=500_000)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: fetch_file(file, SPEC, index_settings()), range(4)))) == 1
    assert len(downloads(index)) == 1


def test_the_specs_index_is_the_only_one_asked(index, publish, tmp_path):
    with serve_index(tmp_path / "own") as own:
        file = publish(own.folder, "Acme_Audio")
        spec = Spec("app", SPEC.path, indexes={"*": index.url, "acme-*": own.url})
        assert fetch_file(file, spec, index_settings()).is_file()
    assert not index.requests


def test_an_exact_name_wins_over_any_pattern():
    indexes = {"torch": "exact", "torch*": "long", "t*": "short"}
    assert [index_for(name, indexes) for name in ("Torch", "torchaudio", "tqdm", "jax")] == [
        *("exact", "long", "short", None)
    ]


@pytest.mark.parametrize("size", [100, 200])
def test_another_build_in_a_local_folder_is_passed_over(index, publish, configure, tmp_path, size):
    publish(tmp_path / "wheels", size=size, build=1)
    configure(PIP_FIND_LINKS=tmp_path / "wheels")
    file = publish(index.folder)
    assert (
        fetch_file(file, SPEC, index_settings()).read_bytes() == (index.folder / file.filename).read_bytes()
    )


@pytest.mark.parametrize("variable", ["PIP_FIND_LINKS", "UV_FIND_LINKS", "PIP_EXTRA_INDEX_URL"])
def test_a_local_folder_serves_even_offline(index, publish, configure, tmp_path, variable):
    file = publish(tmp_path / "my wheels/tool")
    folder = tmp_path / "my wheels" if "INDEX" in variable else tmp_path / "my wheels/tool"
    configure(**{variable: folder.as_uri()})
    assert fetch_file(file, SPEC, index_settings(offline=True)).is_file()
    assert not index.requests


def test_a_local_index_may_link_to_its_files(index, publish, configure, tmp_path):
    file = publish(tmp_path / "packages")
    (tmp_path / "simple/tool").mkdir(parents=True)
    (tmp_path / "simple/tool/index.html").write_text(f'<a href="../../packages/{file.filename}">x</a>')
    configure(PIP_EXTRA_INDEX_URL=(tmp_path / "simple").as_uri())
    assert fetch_file(file, SPEC, index_settings()).is_file()


def test_a_file_that_is_nowhere_lists_the_places_searched(index, publish, tmp_path):
    with pytest.raises(SurroundingsError, match=f"(?s)no index has tool-1.0.*{index.url}/tool/.*`indexes`"):
        fetch_file(publish(tmp_path / "elsewhere"), SPEC, index_settings())


def test_a_server_cannot_name_a_local_file(index, publish, tmp_path):
    file = publish(tmp_path / "private")
    link = f'<a href="{(tmp_path / "private" / file.filename).as_uri()}">x</a>'
    index.intercept = lambda request: request.answer(200, link.encode())
    assert project_files("tool", index_settings()) == []


def test_a_local_wheel_comes_through_the_spec_and_is_checked(publish, tmp_path):
    file = publish(tmp_path, source="local")
    (tmp_path / "app.yaml").write_text(f"packages: {file.filename}")
    assert fetch_file(file, load_spec("app.yaml"), index_settings(offline=True)).is_file()

    discard(file)
    publish(tmp_path, build=1)
    with pytest.raises(SurroundingsError, match="does not match"):
        fetch_file(file, load_spec("app.yaml"), index_settings())


def test_a_placeholder_is_a_valid_wheel_that_never_changes():
    filename, data = placeholder_wheel("OnnxRuntime", "1.18.0")
    sha256 = "56230c8180f89809308d2cae40801228060e3aea985a961a3f751eb6d732e160"
    assert hashlib.sha256(data).hexdigest() == sha256
    file = Wheel(
        name="onnxruntime",
        version="1.18.0",
        filename=filename,
        size=len(data),
        sha256=sha256,
        source="placeholder",
    )
    with zipfile.ZipFile(fetch_file(file, SPEC, index_settings(offline=True))) as archive:
        WheelFile(archive).validate_record()


def test_a_conda_package_comes_from_the_channel(index, publish, configure):
    entry = publish(index.folder / "linux-64").model_dump(exclude={"role", "source"})
    configure(IMGBUILD_CONDA_CHANNEL=f"{index.root}/files")
    assert fetch_file(
        CondaPackage(**entry, role="nvcc", build="0", subdir="linux-64"), SPEC, index_settings()
    ).is_file()


@pytest.mark.parametrize("change", [{"filename": "../../x.whl"}, {"sha256": "../x"}])
def test_a_lock_cannot_lead_out_of_the_cache(index, publish, change):
    with pytest.raises(BadInput):
        fetch_file(publish(index.folder).model_copy(update=change), SPEC, index_settings())


def test_a_page_in_html_gives_each_files_facts(index):
    page = b'<base href="/x/"><a href="a%2Bb.whl#sha256=AB" data-requires-python="&gt;=3.9" data-yanked>a</a>'
    index.intercept = lambda request: request.answer(200, page)
    expected = IndexFile("a+b.whl", f"{index.root}/x/a%2Bb.whl", "ab", None, ">=3.9", yanked=True)
    assert project_files("a", index_settings()) == [expected]
