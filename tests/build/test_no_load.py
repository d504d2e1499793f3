"""`--no-load` probes a folder that imgbuild unpacked, so the folder must be what an engine would unpack."""

import json
import random
import tarfile
from contextlib import ExitStack

import pytest

from imgbuild.build.pipeline import Options, build_image
from imgbuild.context import Context
from imgbuild.engine.embedded import embedded_podman
from imgbuild.engine.jobs import loaded
from imgbuild.engine.model import Run
from imgbuild.engine.podman import Rootfs
from imgbuild.image.root_folder import RootFolder, podman_aside
from imgbuild.oci.store import DamagedLayer, Store
from imgbuild.probe import images as images_module
from imgbuild.spec.loading import load_spec
from support.engines import on_podman_first
from support.images import Project
from support.layers import damage, member, symlink, tar_layer
from support.wheels import make_wheel

pytestmark = pytest.mark.engine

# All that a program can see of the files, but for what each engine mounts, and the folders that it is in.
SURVEY = """
import hashlib, json, os, stat
mounted = {"/proc", "/sys", "/dev", "/run", "/.dockerenv", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf"}
seen = {}
for folder, folders, files in os.walk("/"):
    folders[:] = [it for it in folders if os.path.join(folder, it) not in mounted]
    for path in {os.path.join(folder, it) for it in folders + files} - mounted - {"/etc/mtab"}:
        it = os.lstat(path)
        seen[path] = [it.st_mode, it.st_uid, it.st_gid, 0 if path == "/etc" else it.st_mtime]
        if stat.S_ISLNK(it.st_mode):
            seen[path].append(os.readlink(path))
        elif stat.S_ISREG(it.st_mode):
            extended = {name: os.getxattr(path, name).hex() for name in os.listxattr(path)}
            seen[path] += [hashlib.sha256(open(path, "rb").read()).hexdigest(), it.st_nlink, extended]
print(json.dumps(seen))
"""
SETTINGS = "import os; print(os.getuid(), os.getgid(), os.getcwd(), sorted(set(os.environ.items())))"
CAP_NET_RAW = "\x01\0\0\x02\0\x20" + "\0" * 14


def output(sandbox, reference, code, user=None):
    outcome = sandbox.run(reference, Run(["/opt/venv/bin/python", "-Bc", code], {"HOSTNAME": "x"}, user))
    assert outcome.status == 0, outcome.stderr
    return outcome.stdout


def survey(sandbox, reference):
    return json.loads(output(sandbox, reference, SURVEY, "0:0"))


def differences(ours, theirs):
    return {it: (ours.get(it), theirs.get(it)) for it in ours | theirs if ours.get(it) != theirs.get(it)}


def stacked_on(image, *layers):
    history = [*image.settings["history"], *({"created_by": "tests"} for _ in layers)]
    return Store().put_image({**image.settings, "history": history}, [*image.layers, *layers])


@pytest.fixture
def tree(podman):
    with ExitStack() as held:
        yield RootFolder(Context(found_engine=podman.engine), held)


def test_a_build_probes_the_files_and_settings_that_an_engine_gives(project, monkeypatch):
    images, noise = project.folder / "images", random.Random()
    large = {
        "large/__init__.py": "X = 1",
        "large/café " + "n" * 120: noise.randbytes(8_100_000),
        "large/0": "",
    }
    make_wheel(images, "large", files=large | {"shared/f": "large"}, scripts={"large": "large:X"})
    make_wheel(images, "tiny", files={"tiny.py": f"X = {noise.random()}"})
    (images / "app").mkdir()
    (images / "app/main.py").write_text("pass")
    keys = "packages: [./large-1.0-py3-none-any.whl, ./tiny-1.0-py3-none-any.whl]\nenv: {A: b c=d}\n"
    spec = load_spec(str(project.spec("flat", keys + "user: app\nworkdir: /srv/app\ncopy: {app: /srv/app}")))
    engine, probe_image, seen = project.running.engine, images_module.probe_image, []

    def surveying(sandbox, reference, **options):
        assert isinstance(sandbox, Rootfs)
        seen.extend([survey(sandbox, reference), output(sandbox, reference, SETTINGS), sandbox.folder])
        return probe_image(sandbox, reference, **options)

    with monkeypatch.context() as patch:
        patch.setattr("imgbuild.build.pipeline.probe_image", surveying)
        patch.setattr(type(engine), "load", None)
        built = build_image(spec, engine, Options(load=False))
    assert (built.receipt.status, built.receipt.image_id, built.loaded) == ("passed", built.image.id, False)
    assert not seen[2].exists()
    with loaded(engine, Store(), built.image) as reference:
        assert differences(seen[0], survey(engine, reference)) == {}
        assert seen[1] == output(engine, reference, SETTINGS)
    assert seen[0]["/srv/app/main.py"][1] == 1000
    assert any(path.endswith(".pyc") and "/large/" in path for path in seen[0])

    Store().untag(built.recipe.tag)
    assert project.build("flat").id == built.image.id


@on_podman_first
def test_whiteouts_links_owners_and_capabilities_come_out_as_in_each_engine(any_engine, small_image, tree):
    store = Store()
    lower = [member(f"t/{name}") for name in ("", "opaque", "gone", "to-file", "real", "kept")]
    lower += [
        member(f"t/{name}", b"old") for name in ("opaque/a", "gone/a", "to-file/a", "to-folder", "kept/a")
    ]
    lower += [symlink("t/link", "/t/real"), member("t/real/a", b"a"), member("t/dropped", b"")]
    upper = [
        *(member(f"t/{name}", mtime=7) for name in ("", "opaque", "to-folder", "link")),
        *(member(f"t/{name}", b"") for name in ("opaque/.wh..wh..opq", ".wh.gone", ".wh.dropped")),
        *(member(f"t/{name}", b"new") for name in ("opaque/b", "to-file", "to-folder/b", "link/b")),
        member("t/kept", mode=0o2550, uid=7, gid=8, mtime=9),
        member("t/kept/tool", b"x", mode=0o6755, uid=42, gid=43),
        member("t/kept/twin", type=tarfile.LNKTYPE, linkname="t/kept/tool", mode=0o6755, uid=42, gid=43),
        member("t/ping", b"x", pax_headers={"SCHILY.xattr.security.capability": CAP_NET_RAW}),
        member("t/pipe", type=tarfile.FIFOTYPE),
    ]
    first = stacked_on(store.get(small_image.tag), tar_layer(store, *lower))
    image = stacked_on(first, tar_layer(store, *upper))

    assert "/t/gone/a" in survey(tree.showing(first), "")
    ours = survey(tree.showing(image), "")
    with loaded(any_engine.engine, store, image) as reference:
        assert differences(ours, survey(any_engine.engine, reference)) == {}
    assert not {"/t/gone", "/t/opaque/a", "/t/real/b"} & ours.keys()
    assert ours["/t/ping"][-1] == {"security.capability": CAP_NET_RAW.encode().hex()}


def test_no_layer_reaches_a_file_of_the_hosts(small_image, tree, tmp_path):
    store, small = Store(), Store().get(small_image.tag)
    (tmp_path / "kept").write_text("mine")
    link = symlink("out", str(tmp_path))
    across = [member("out/.wh.kept", b""), member("out/new", b""), member(f"../../..{tmp_path}/new", b"")]
    assert tree.showing(stacked_on(small, tar_layer(store, link), tar_layer(store, *across)))
    # Within one layer, engines differ.
    assert tree.showing(stacked_on(small, tar_layer(store, link, member("out/new", b"")))) is None
    assert [(it.name, it.read_text()) for it in tmp_path.iterdir()] == [("kept", "mine")]


def test_a_damaged_layer_is_not_probed(small_image, tree, monkeypatch):
    store = Store()
    layer = tar_layer(store, member("noise", random.Random(1).randbytes(100_000)))
    image = stacked_on(store.get(small_image.tag), layer)
    damage(store.path(layer.blob.digest))
    with pytest.raises(DamagedLayer):
        tree.showing(image)


@pytest.mark.extended
def test_it_is_probed_published_and_run_though_the_engine_has_an_older_image(project, registry):
    engine, tag = project.running.engine, "localhost/imgbuild/aside:latest"
    project.spec("aside")
    old = project.build("aside")
    env = {"SOURCE_DATE_EPOCH": "1700000000"}
    new = project.build("aside", "--no-load", env=env)
    assert json.loads(project("probe", "aside", "--json").stdout)["image_id"] == new.id != old.id
    published = project("publish", "aside", "--to", f"{registry.host}/gpu", "--allow-no-gpu", "--json")
    assert json.loads(published.stdout)["image_ids"] == {"linux/amd64": new.id}
    assert (engine.inspect(tag).id, engine.inspect(new.id)) == (old.id, None)
    assert project.shell("aside", "echo runs") == "runs\n"
    assert engine.inspect(tag).id == new.id


@pytest.mark.extended
def test_docker_gets_nothing_even_for_steps(docker_containerd, small_image, tmp_path):
    project = Project(tmp_path, docker_containerd)
    for name, keys, status in (("plain", "probes: {'no': 'false'}", 1), ("stepped", "run: [touch /made]", 0)):
        project.spec(name, keys)
        done = project("build", name, "--no-load", "--json", status=status)
        assert "in Docker" not in done.stderr
        image = Store().get(json.loads(done.stdout)["image"])
        assert docker_containerd.engine.inspect(image.manifest.digest) is None
    assert project.shell("stepped", "ls /made") == "/made\n"
    assert embedded_podman().inspect(image.id) is None

    Store().untag("localhost/imgbuild/stepped:latest")
    again = project("build", "stepped", "--no-probe", "--json")
    assert "own steps" in again.stderr
    assert json.loads(again.stdout)["image_id"] == image.id


def test_steps_stay_in_the_engine_if_the_embedded_podman_would_lose_their_owners(
    docker_classic, monkeypatch, capsys
):
    context, aside = Context(found_engine=docker_classic.engine), embedded_podman()
    monkeypatch.setattr("imgbuild.image.root_folder.embedded_podman", lambda **_: aside)
    assert podman_aside(context, gpus=False, builds=True) is aside
    aside.single_id = True
    assert [podman_aside(context, gpus=False, builds=it) for it in (True, False)] == [None, aside]
    assert "subordinate IDs" in capsys.readouterr().err
