"""Only the image of the spec as it stands is released, and a release goes back only when asked to."""

import shutil

import pytest

from imgbuild.lock import read_lock, write_lock
from imgbuild.oci.store import Store
from support.fronts import Reply
from support.locks import wheel
from support.registries import push_image
from support.releases import compose_image, prove

SPEC = "extends: parent\nenv: {MODE: fast}\ncopy: {app: /srv/app}\n"


@pytest.fixture
def images(site):
    """The folder of a spec that has a parent and copies a folder."""
    folder = site.folder / "images"
    site.write_spec("apt: [curl]", "parent")
    (folder / "demo.yaml").write_text(SPEC)
    (folder / "app/lib").mkdir(parents=True)
    for name in ("main.py", "lib/util.py"):
        (folder / "app" / name).write_text("pass")
    return folder


def build(folder):
    return prove(compose_image(spec=folder / "demo.yaml"), "sm_86")


def appending(name, text):
    def edit(folder):
        with (folder / name).open("a") as stream:
            stream.write(text)

    return edit


def relock(folder):
    lock = read_lock(folder / "demo.lock")
    stack = lock.platforms["linux/amd64"]
    wheels = (stack.wheels[0], wheel("torch", "2.4.0", role="framework"))
    platforms = {"linux/amd64": stack.model_copy(update={"wheels": wheels})}
    write_lock(folder / "demo.lock", lock.model_copy(update={"platforms": platforms}))


EDITS = {
    "images/app/lib/util.py has changed": appending("app/lib/util.py", "1"),
    "images/app/new.py is new": appending("app/new.py", ""),
    "images/app/main.py has gone": lambda folder: (folder / "app/main.py").unlink(),
    "images/app/main.py has changed": lambda folder: (folder / "app/main.py").chmod(0o755),
    "demo.yaml:2: `env` has changed": lambda it: (it / "demo.yaml").write_text(SPEC.replace("fast", "slow")),
    "`packages` has changed": appending("demo.yaml", "packages: [six]"),
    "`probes` has changed": appending("demo.yaml", "probes: {new: 'false'}"),
    "`run` has changed": appending("demo.yaml", "run: ['false']"),
    "parent.yaml:3: `user` has changed": appending("parent.yaml", "user: app"),
    "torch 2.3.1+cu121 -> 2.4.0": relock,
}


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("change", EDITS)
def test_a_change_since_the_build_is_refused_by_name(site, images, change, staged):
    build(images)
    if staged:
        site.filled_by("staged", lambda: site.publish("--stage"))
        site.move_to("promoter")
    EDITS[change](images)
    assert change in " ".join(site.refusal().split())
    assert "demo" not in site.tags()


def test_a_stale_image_is_not_staged_either(site, images):
    build(images)
    appending("app/main.py", "1")(images)
    site.refusal("--stage")
    assert site.tags() == {}


def test_another_checkout_promotes_what_differs_only_in_form(site, images, monkeypatch):
    image = build(images)
    site.publish("--stage")
    site.move_to("promoter")
    other = shutil.copytree(images, site.folder / "elsewhere/images", copy_function=shutil.copyfile)
    (other / "demo.yaml").write_text("# Ours\n" + "\n".join(reversed(SPEC.splitlines())))
    (other / "app/main.py").chmod(0o664)
    (other / "app/empty").mkdir()
    monkeypatch.chdir(other.parent)
    assert "warning" not in site.run("publish", "demo", "--to", site.to)[1]
    assert site.tags()["demo"] == image.manifest.digest


def test_a_change_among_thousands_of_files_is_found_and_the_label_stays_small(site, images):
    for number in range(2000):
        (images / f"app/lib/module{number}.py").write_text("pass")
    assert len(build(images).labels["imgbuild.inputs"]) < 4000
    appending("app/lib/module1234.py", "1")(images)
    assert "images/app/lib has changed" in site.refusal()


def test_another_folders_spec_of_that_name_is_not_built(site, images, monkeypatch):
    build(images)
    (site.folder / "other/images").mkdir(parents=True)
    (site.folder / "other/images/demo.yaml").write_text("cuda: 12.1")
    monkeypatch.chdir(site.folder / "other")
    assert f"was built from {images / 'demo.yaml'}" in site.refusal(status=2)
    assert site.tags() == {}


def test_two_specs_of_one_name_each_publish_their_own_image(site, images):
    first = build(images)
    other = shutil.copytree(images, site.folder / "other/images")
    appending("app/main.py", "1")(other)
    build(other)
    site.publish()
    assert site.tags()["demo"] == first.manifest.digest


def test_an_image_with_no_record_of_its_inputs_is_refused_on_every_route(site, monkeypatch):
    digest = prove(compose_image(spec=False), "sm_86").manifest.digest
    for options in ([], ["--stage"]):
        assert "Run `imgbuild build demo` again" in site.refusal(*options)
    with monkeypatch.context() as patch:
        patch.setattr("imgbuild.publish.releasing.require_current", lambda *_, **__: None)
        site.publish("--stage")
    site.move_to("promoter")
    for options in ([], ["--candidate", digest]):
        assert "no record of its inputs" in site.refusal(*options)
    assert "demo" not in site.tags()


@pytest.mark.parametrize("edited", [False, True])
def test_only_a_named_candidate_takes_a_release_back(site, images, edited):
    old = build(images).manifest.digest
    site.publish("--stage")
    if edited:
        appending("app/main.py", "1")(images)
    new = build(images).manifest.digest
    site.publish()

    site.move_to("empty")
    assert f"--candidate {old}" in site.refusal()
    assert site.tags()["demo"] == new
    assert (
        "back to an image that is older"
        in site.run("publish", "demo", "--to", site.to, "--candidate", old)[1]
    )
    assert site.tags()["demo"] == old


def test_a_machine_with_an_older_build_of_the_same_inputs_does_not_take_a_release_back(site, images):
    build(images)
    site.move_to("weekly")
    new = build(images)
    site.publish()
    site.move_to("builder")
    assert "--refresh-os" in site.refusal()
    assert site.tags()["demo"] == new.manifest.digest


def test_a_spec_that_was_changed_back_releases_its_earlier_image(site, images):
    old = build(images)
    site.publish()
    appending("app/main.py", "1")(images)
    build(images)
    site.publish()
    (images / "app/main.py").write_text("pass")
    Store().tag("localhost/imgbuild/demo:latest", old)
    site.publish()
    assert site.tags()["demo"] == old.manifest.digest


def test_a_registry_that_fails_to_show_the_release_does_not_let_it_go_back(site, images):
    build(images)
    site.move_to("weekly")
    new = build(images)
    site.publish()
    site.move_to("builder")
    site.server.hook = lambda request: Reply(503) if request.path.endswith(new.id) else None
    site.refusal(status=3)
    assert site.tags()["demo"] == new.manifest.digest


def release_both(site):
    site.move_to("both")
    for platform in ("linux/amd64", "linux/arm64"):
        prove(compose_image(platform=platform), "sm_86")
    site.publish()
    site.move_to("builder")


def test_a_release_loses_a_platform_only_when_the_spec_drops_it(site):
    site.write_spec("optional_platforms: [arm64]")
    site.write_spec(name="first")
    prove(compose_image("first"), "sm_86")
    prove(compose_image(), "sm_86")
    older = site.publish("--stage")["digest"]
    release_both(site)
    prove(compose_image(), "sm_86")
    before = site.tags()
    for options in ([], ["--stage"], ["--dry-run"], ["--candidate", older], ["first"]):
        assert "`imgbuild build demo --platform linux/arm64`" in site.refusal(*options)
    site.server.hook = lambda request: Reply(503) if request.path.endswith("/manifests/demo") else None
    site.refusal("--stage", "--candidate", older, status=3)
    assert site.tags() == before

    site.server.hook = lambda request: None
    site.write_spec()
    prove(compose_image(), "sm_86")
    assert list(site.publish()["image_ids"]) == ["linux/amd64"]


def test_a_platform_that_is_released_during_the_upload_stops_every_specs_tags(site):
    site.write_spec("optional_platforms: [arm64]")
    site.write_spec(name="first")
    prove(compose_image("first"), "sm_86")
    arm = compose_image(platform="linux/arm64", tag="rival")
    prove(compose_image(), "sm_86")
    late = [lambda: push_image(Store(), arm, f"{site.to}:demo") and None]
    site.server.hook = lambda request: late.pop()() if late and request.is_upload else None
    assert "has linux/arm64" in site.run("publish", "first", "demo", "--to", site.to, status=1)[1]
    assert site.tags() == {"demo": arm.manifest.digest}


def test_a_child_takes_no_platform_from_its_name(site, monkeypatch):
    image = prove(compose_image(), "sm_86")
    push_image(Store(), compose_image(platform="linux/arm64"), f"{site.to}:child")
    monkeypatch.setattr("imgbuild.publish.candidates._read_child", lambda *_: (image, {}))
    said = site.run("publish", "child", "--image", "any", "--to", site.to, status=1)[1]
    assert "its last release has linux/arm64" in said
