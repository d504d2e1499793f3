import re

import pytest

from imgbuild.errors import BadInput
from imgbuild.image.folders import context_drift, files_digest, write_context
from imgbuild.image.render import render_context
from imgbuild.oci.reference import image_tag
from imgbuild.spec.loading import load_spec
from support.images import Project
from support.locks import BOOKWORM, make_lock, wheel


@pytest.fixture
def render(tmp_path):
    def rendered(text="", lock=None, **options):
        return render_context(
            load_spec(str(Project(tmp_path).spec("x", text))), lock or make_lock(), **options
        )

    return rendered


def test_the_dockerfile_has_three_stages_and_needs_no_frontend_image(render):
    text = render()["Dockerfile"].decode()
    assert re.findall(r"^FROM .* AS (\w+)$", text, re.MULTILINE) == ["os", "stack", "image"]
    assert "syntax" not in text


def test_the_driver_floor_is_the_familys_and_not_the_toolkits(render):
    assert 'NVIDIA_REQUIRE_CUDA="cuda>=12.0"' in render()["Dockerfile"].decode()


def test_a_pinned_base_is_named_by_its_digest(render):
    digest = "sha256:" + "1" * 64
    text = render(lock=make_lock(base=BOOKWORM.model_copy(update={"digest": digest})))["Dockerfile"].decode()
    assert f"ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim@{digest}\n" in text


def test_a_package_with_its_own_index_gets_its_own_requirements(render):
    files = render("indexes: {'acme-*': https://wheels.example/simple}", make_lock(wheel("acme-ml")))
    assert files["stack/requirements-2.txt"].decode() == (
        f"--index-url https://wheels.example/simple\nacme-ml==1.0 --hash=sha256:{'ab' * 32}\n"
    )
    assert [name for name, data in files.items() if b"wheels.example" in data] == ["stack/requirements-2.txt"]


def test_a_prefix_moves_all_but_the_tools(render):
    files = render(prefix="x/")
    assert {name.split("/")[0] for name in files} == {"x", "tools"}
    for source in re.findall(r"source=([^,]+),", files["x/Dockerfile"].decode()):
        assert any(name.startswith(f"{source}/") for name in files)


def test_a_step_of_several_lines_stays_one_instruction(render):
    text = render('run: ["true\\nFROM scratch"]')["Dockerfile"].decode()
    assert "\nFROM scratch" not in text
    assert 'true\\nFROM scratch"]' in text


def test_apt_is_refused_on_a_base_without_it(render):
    with pytest.raises(BadInput, match=r"x\.yaml:4: .* has no apt"):
        render("apt: [ffmpeg]", make_lock(base=BOOKWORM.model_copy(update={"apt": False})))


def test_a_platform_that_the_spec_lacks_is_refused(render):
    with pytest.raises(BadInput, match="is for linux/amd64, not linux/arm64"):
        render(platform="linux/arm64")


def test_each_platform_has_a_tag():
    assert image_tag("x", "linux/amd64") == "localhost/imgbuild/x:latest"
    assert image_tag("x", "linux/arm64") == "localhost/imgbuild/x:latest-arm64"


def test_rendering_again_drops_stale_files_and_keeps_the_users(tmp_path):
    write_context({"Dockerfile": b"1", "old/file": b"1"}, tmp_path)
    (tmp_path / "notes").write_text("mine")
    write_context({"Dockerfile": b"2"}, tmp_path)
    assert not (tmp_path / "old").exists()
    assert context_drift({"Dockerfile": b"2"}, tmp_path) == ["notes"]
    assert context_drift({"Dockerfile": b"3", "notes": b"mine", "new": b""}, tmp_path) == [
        "Dockerfile",
        "new",
    ]


def test_a_users_own_dockerfile_is_never_overwritten(tmp_path):
    (tmp_path / "Dockerfile").write_text("mine")
    with pytest.raises(BadInput, match="imgbuild did not write it"):
        write_context({"Dockerfile": b"new"}, tmp_path)
    assert (tmp_path / "Dockerfile").read_text() == "mine"


def test_the_digest_notices_a_copied_files_content_and_mode(tmp_path):
    script = tmp_path / "script"
    digests = set()
    for text, mode in (("a", 0o644), ("b", 0o644), ("b", 0o755)):
        script.write_text(text)
        script.chmod(mode)
        digests.add(files_digest({"copy/0": tmp_path}))
    assert len(digests) == 3
