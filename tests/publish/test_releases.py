"""Tags, history, going back, and what show and diff say of published images."""

import json
import re

import pytest

from support import releases
from support.releases import compose_image, prove


def release(site, *options, **composing):
    image = prove(compose_image(**composing), "sm_86")
    return image, site.publish(*options)["digest"]


def ask(site, *words):
    return json.loads(site.run(*words, "--json")[0])


def history(site):
    return [
        (it["digest"], [tag for tag in it["tags"] if "-cuda" not in tag])
        for it in ask(site, "history", f"{site.to}:demo")
    ]


def test_a_tag_stays_with_its_release_unless_it_is_moved(site):
    _, first = release(site, "--tag", "v1", "--tag", "latest")
    assert site.publish("--tag", "v1")["moved"] is False
    before = site.tags()
    prove(compose_image(), "sm_86")
    assert f"latest already names {first}" in site.refusal("--tag", "v2", "--tag", "latest")
    assert site.tags() == before
    second = site.publish("--tag", "v2", "--tag", "latest", "--move-tags")["digest"]
    assert [(digest, sorted(tags)) for digest, tags in history(site)] == [
        (second, ["demo", "latest", "v2"]),
        (first, ["v1"]),
    ]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--tag", "feature/x+1"], "such as feature-x-1"),
        (["--tag", ""], "cannot be a tag"),
        (["--tag", "_candidate-demo"], "that imgbuild sets"),
        (["--tag", f"sha256-{'0' * 64}.sig"], "that imgbuild sets"),
        (["--tag", "v1", "--stage"], "--stage makes none"),
    ],
)
def test_a_bad_tag_sends_nothing(site, options, said):
    prove(compose_image(), "sm_86")
    assert said in site.refusal(*options, status=2)
    assert site.tags() == {}


def test_any_tag_takes_a_release_back_and_forth_though_the_spec_has_moved_on(site):
    _, first = release(site, "--tag", "v1")
    site.write_spec("env: {A: b}")
    _, second = release(site, "--tag", "v2")
    site.write_spec("env: {A: unreleased}")
    site.move_to("another machine")
    (fixed,) = (tag for tag, digest in site.tags().items() if digest == first and "-cuda" in tag)
    for tag, digest in (("v1", first), (f"{site.to}:v2", second), (fixed, first)):
        assert site.publish("--candidate", tag)["digest"] == site.tags()["demo"] == digest
    assert [digest for digest, _ in history(site)] == [second, first]
    assert "does not exist" in site.refusal("--candidate", "v3", status=3)


def test_a_history_has_dates_and_receipts_and_only_that_images_releases(site):
    prove(compose_image())
    site.publish("--allow-no-gpu")
    release(site)
    site.write_spec(name="demo-cuda")
    prove(compose_image("demo-cuda"), "sm_86")
    site.run("publish", "demo-cuda", "--to", site.to, "--tag", "theirs")
    prove(compose_image(), "sm_86")
    site.publish("--stage")

    new, old = ask(site, "history", "demo", "--repository", site.to)
    assert new["created"] > old["created"] and (new["current"], old["current"]) == (True, False)
    lines = site.run("history", f"{site.to}@{old['digest']}")[0].splitlines()
    assert "passed on A10G" in lines[1] and "passed, GPU waived" in lines[2]


def test_the_downloads_of_a_history_do_not_grow_with_it(site):
    counts = []
    for total in (1, 4):
        while len(counts) < total:
            release(site, "--tag", f"v{len(counts)}")
            counts.append(None)
        site.move_to(f"reader {total}")
        site.server.requests.clear()
        assert len(history(site)) == total
        counts[-1] = len([it for it in site.server.requests if it.method == "GET"])
    assert counts[0] == counts[3] and len(site.server.pulls()) == 2


@pytest.fixture
def two(site, monkeypatch):
    (site.folder / "app").mkdir()
    (site.folder / "app/main.py").write_text("1")
    site.write_spec("copy: {../app: /app}\nprobes: {old: 'true'}")
    old, _ = release(site, "--tag", "v1")
    torch = releases.STACK.wheels[1].model_copy(
        update={"version": "2.4.0", "filename": "torch-2.4.0-py3-none-any.whl", "sha256": "c" * 64}
    )
    changes = {"wheels": (releases.STACK.wheels[0], torch), "driver": "550.54.14", "gpus": ("sm_90",)}
    monkeypatch.setattr(releases, "STACK", releases.STACK.model_copy(update=changes))
    libc, _ = releases.INVENTORY["os"]
    wheels = [
        {
            "name": "torch",
            "version": "2.4.0",
            "size": 9000,
            "requires": ["nvidia-cudnn-cu12", "pip; extra == 'x'"],
        },
        {"name": "nvidia_cudnn_cu12", "version": "8.9.2.26", "size": 50_000},
        {"name": "pip", "version": "25.0", "size": 7},
    ]
    inventory = {
        "os": [libc | {"version": "2.36-10", "size": "4096"}],
        "wheels": [it | {"license": ""} for it in wheels],
    }
    monkeypatch.setattr(releases, "INVENTORY", releases.INVENTORY | inventory)
    (site.folder / "app/main.py").write_text("22")
    site.write_spec("copy: {../app: /app}\nprobes: {new: 'a | b `c` <b>'}\nrun: ['true']")
    new, _ = release(site, "--tag", "v2")
    site.move_to("reader")
    site.server.requests.clear()
    yield new
    layers = {it.blob.digest for image in (old, new) for it in image.layers}
    assert not [
        it for it in site.server.requests if it.method == "GET" and it.path.rpartition("/")[2] in layers
    ]


def test_diff_names_each_kind_of_change(site, two):
    found = ask(site, "diff", f"{site.to}:v1", f"{site.to}:v2")
    changes = {
        kind: {it["name"]: (it["old"], it["new"]) for it in found[kind]}
        for kind in ("stack", "packages", "os", "settings", "files")
    }
    assert changes["packages"] == {"torch": ("2.3.1+cu121", "2.4.0"), "pip": ("24.0", "25.0")}
    assert changes["os"] == {"libc6": ("2.36-9", "2.36-10"), "libstdc++6": ("1:12.2", None)}
    assert changes["stack"]["driver"] == ("525.60.13", "550.54.14")
    assert changes["stack"]["GPUs"] == ("sm_80 sm_86 sm_90", "sm_90")
    assert set(changes["settings"]) == {"probes old", "probes new", "run"}
    assert list(changes["files"]) == ["/app/main.py"]
    assert (found["pull_bytes"], found["estimated"]) == (sum(it.blob.size for it in two.layers), False)

    text = site.run("diff", f"{site.to}:v1", f"{site.to}:v2")[0]
    assert re.search(r"(?m)^\| torch +\| 2\.3\.1\+cu121 +\| 2\.4\.0 +\|$", text)
    assert "`` a \\| b `c` <b> ``" in text
    same = site.run("diff", f"{site.to}:v2", f"{site.to}:demo")[0]
    assert "No package or setting differs" in same and "pulls 0 B" in same


def test_show_says_why_an_image_is_large(site, two):
    shown = ask(site, "show", f"{site.to}:v2")
    assert (shown["name"], shown["cuda"], shown["packages"]["torch"]) == ("demo", "12.1.1", "2.4.0")
    sizes = shown["sizes"]
    assert [(it["name"], it["unpacked"], it["needed_by"]) for it in sizes["packages"]] == [
        ("nvidia-cudnn-cu12", 50_000, ["torch"]),
        ("torch", 9000, []),
        ("pip", 7, []),
    ]
    assert sizes["copied"] == [{"target": "/app", "files": 1, "size": 2, "largest": {"main.py": 2}}]
    text = site.run("show", f"{site.to}:v2")[0]
    assert re.search(r"nvidia-cudnn-cu12 .* 50 kB +torch\n", text) and "libc6 4 kB" in text


def test_specs_that_are_not_built_are_compared_by_their_locks(site):
    found = ask(site, "diff", "cu121-cudnn8-runtime", "cu121-cudnn8-torch2.3")
    assert {"name": "torch", "old": None, "new": "2.3.1"} in found["packages"]
    assert "g++" in [it["name"] for it in found["os"]]
    assert found["estimated"] and 900e6 < found["pull_bytes"] < 1200e6


def test_a_staged_image_and_a_strangers_cannot_be_extended(site):
    image = prove(compose_image(), "sm_86")
    site.publish("--stage")
    (site.folder / "images/child.yaml").write_text(f"extends: {site.to}:_candidate-demo")
    assert "only a candidate" in site.run("lock", "child", status=1)[1]
    site.publish()
    site.report(image, "sm_86", failed="gpu.kernel")
    (site.folder / "images/child.yaml").write_text(f"extends: {site.to}:demo")
    assert "cannot extend" in site.run("lock", "child", status=1)[1]
    assert not (site.folder / "images/child.lock").exists()
