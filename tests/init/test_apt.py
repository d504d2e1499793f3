"""The names in `apt`, against an archive on loopback."""

import lzma

import pytest

from imgbuild.context import Context
from imgbuild.errors import BadInput
from imgbuild.host.http import Handler, serving
from imgbuild.image.apt_names import archive_in, check_apt
from imgbuild.project.apt import map_apt
from imgbuild.project.findings import Findings
from imgbuild.solve.update import ensure_lock
from imgbuild.spec.loading import load_spec
from imgbuild.spec.model import DEFAULT_BASE

MAIN = """git ffmpeg libasound2 libceres3 libgoogle-glog0v6 libboost-filesystem1.74.0
    libboost-filesystem1.81.0 openjdk-17-jdk libjpeg62-turbo llvm"""
LISTS = {
    "bookworm": "".join(f"Package: {it}\n\n" for it in MAIN.split())
    + "Package: libsndfile1-dev\nProvides: libsndfile-dev (= 1), sndfile-headers\n",
    "bookworm-updates": "Package: newcomer\n",
}


@pytest.fixture
def asked(empty_cache, monkeypatch):
    asked = []

    class Mirror(Handler):
        def do_GET(self):
            asked.append(self.path)
            text = LISTS.get(self.path.split("/")[3]) if self.path.startswith("/debian/") else None
            body = lzma.compress(text.encode()) if text else b""
            self.send_response(200 if text else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with serving(Mirror) as port:
        monkeypatch.setenv("IMGBUILD_APT_MIRROR", f"http://127.0.0.1:{port}/debian")
        yield asked


def spec_with(folder, text):
    (folder / "app.yaml").write_text(f"cuda: 12.1\n{text}")
    return load_spec(folder / "app.yaml")


def test_a_name_that_the_base_lacks_is_refused_before_solving(asked, tmp_path):
    with pytest.raises(BadInput, match=r"app.yaml:2: apt: Debian bookworm has no fmpeg, libceres2") as raised:
        ensure_lock(spec_with(tmp_path, "apt: [git, fmpeg, libceres2]"))
    assert raised.value.remedy == "For fmpeg, did you mean ffmpeg?\nFor libceres2, did you mean libceres3?"


def test_the_list_is_fetched_only_for_a_name_that_is_not_known_yet(asked, tmp_path):
    for text in ("", "apt: [a1]\nbase: registry.example/own", "apt: [a1/bookworm-backports]"):
        check_apt(spec_with(tmp_path, text), Context())
    assert asked == []
    for text in ("apt: [git=1.2]", "apt: [ffmpeg:amd64, libsndfile-dev]"):
        check_apt(spec_with(tmp_path, text), Context())
    assert asked == ["/debian/dists/bookworm/main/binary-amd64/Packages.xz"]
    check_apt(spec_with(tmp_path, "apt: [newcomer]"), Context())
    assert "bookworm-updates" in asked[-1]


def test_a_list_that_cannot_be_had_refuses_nothing(asked, tmp_path, capfd):
    check_apt(spec_with(tmp_path, "apt: [a1]\nbase: debian:trixie"), Context())
    assert "the names in `apt` are not checked" in capfd.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "# deb http://old.example bookworm\ndeb [arch=amd64] http://a.example/debian/ bookworm main",
        "Types: deb\n# http://old.example\nURIs: http://a.example/debian\n\nURIs: http://b/c",
    ],
)
def test_with_no_mirror_the_base_names_its_archive(text):
    assert archive_in(text) == "http://a.example/debian"


def test_init_finds_debians_names(asked, tmp_path):
    names = """git=1:2.34 libasound2t64 libceres2 libgoogle-glog0v5 libboost-filesystem1.74.0
        openjdk-11-jdk llvm-9 libjpeg-turbo8 libsndfile-dev python3-pip libcudnn8=8.9 cuda-nvcc-12-1
        python3-opencv python3-gi ubuntu-only"""
    found = Findings(tmp_path, keys={"apt": names.split()})
    map_apt(found, DEFAULT_BASE, Context())
    assert " ".join(found.keys["apt"]) == (
        "git libasound2 libceres3 libgoogle-glog0v6 libboost-filesystem1.74.0 openjdk-17-jdk llvm "
        "libjpeg62-turbo libsndfile1-dev"
    )
    assert found.keys["packages"] == ["opencv-python-headless"]
    assert [it.split(", which")[0] for it in found.left] == [
        "apt: python3-pip",
        "apt: libcudnn8 cuda-nvcc-12-1",
        "apt: python3-gi",
        "apt: ubuntu-only",
    ]
