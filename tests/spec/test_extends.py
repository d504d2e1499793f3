import pytest

from imgbuild.errors import BadInput
from imgbuild.spec import limits
from imgbuild.spec.loading import load_spec, project_specs

PARENT = """
cuda: 12.1
cudnn: 8
user: one
packages: [torch==2.3.1, Faster_Whisper>=1, faster-whisper<2]
apt: [git, curl]
run: [sync]
path: [/one]
library_paths: [/one]
env: {A: one, B: one}
labels: {a: one}
probes: {a: one}
indexes: {a: 'https://one.example'}
gpus: [t4]
tested_on: [t4]
libraries: [cublas]
platforms: [linux/amd64]
entrypoint: [one]
cmd: [one]
"""
CHILD = """
extends: parent
user: two
cudnn:
packages: [FASTER.whisper==1.0.3, numpy]
apt: [curl, ffmpeg]
run: [sync]
path: [/two]
library_paths: [/two]
env: {B: two}
labels: {b: two}
probes: {b: two}
indexes: {b: 'https://two.example'}
gpus: [l4]
tested_on: []
libraries: [nvrtc]
platforms: [linux/arm64]
entrypoint: []
cmd: [two]
"""


@pytest.fixture
def child(write, load):
    write("parent.yaml", PARENT)
    return load(CHILD)


def test_scalars_override(child):
    assert (child.name, child.cuda, child.cudnn, child.user, child.parent.user) == (
        "app",
        "12.1",
        "8",
        "two",
        "one",
    )


def test_maps_merge(child):
    assert child.env == {"A": "one", "B": "two"}
    assert child.labels == child.probes == {"a": "one", "b": "two"}
    assert list(child.indexes) == ["a", "b"]


def test_lists_append(child):
    assert (child.apt, child.run) == (("git", "curl", "ffmpeg"), ("sync", "sync"))
    assert child.search_path == child.library_paths == ("/one", "/two")


def test_six_lists_replace(child):
    assert (child.gpus, child.tested_on, child.libraries) == (("l4",), (), ("nvrtc",))
    assert (child.platforms, child.entrypoint, child.cmd) == (("linux/arm64",), (), ("two",))


def test_a_requirement_replaces_all_of_the_parents_for_that_package(child):
    assert [p.requirement for p in child.packages] == ["torch==2.3.1", "faster-whisper==1.0.3", "numpy"]


def test_each_value_knows_the_line_that_set_it(child):
    assert (str(child.origin("cuda")), str(child.origin("user"))) == (
        "images/parent.yaml:2",
        "images/app.yaml:3",
    )


def test_a_parents_paths_start_from_its_own_folder(write, load):
    write("team/base.yml", "requirements: needs.txt\ncopy: {ca.pem: /a}\ntemplate: t.j2\n")
    write("team/needs.txt", "numpy")
    template, theirs, ours = write("team/t.j2", ""), write("team/ca.pem", ""), write("ca.pem", "")
    spec = load("extends: team/base.yml\ncopy: {ca.pem: /b}\n")
    assert (spec.template, spec.packages[0].name) == (template, "numpy")
    assert [copy.source for copy in spec.copy] == [theirs, ours]


def test_a_parent_beside_the_child_wins(write):
    write("parent.yaml", "cuda: 11.8")
    write("team/parent.yaml", "cuda: 12.1")
    assert load_spec(write("team/app.yaml", "extends: parent")).cuda == "12.1"


def test_a_cycle_is_spelt_out(write, refusal):
    write("b.yaml", "\nextends: ./app.yaml")
    assert "images/b.yaml:2: extends: these specs form a cycle: app -> b -> app" in refusal("extends: b")


def test_extending_itself_is_a_cycle(refusal):
    assert "app -> app" in refusal("extends: app")


def test_a_misspelt_parent_gets_the_nearest_name(write, refusal):
    write("company-base.yaml", "cuda: 12.1")
    assert "Did you mean company-base?" in refusal("extends: compny-base")


def test_the_depth_is_limited(write):
    write("s0.yaml", "cuda: 12.1")
    for depth in range(1, limits.EXTENDS_DEPTH + 2):
        write(f"s{depth}.yaml", f"extends: s{depth - 1}")
    assert load_spec(f"s{limits.EXTENDS_DEPTH}").cuda == "12.1"
    with pytest.raises(BadInput, match="limit of 32 parents"):
        load_spec(f"s{limits.EXTENDS_DEPTH + 1}")


def test_parents_come_before_their_children(write):
    for name, text in {"a": "extends: b", "b": "extends: c", "c": "cuda: 12.1"}.items():
        write(f"{name}.yaml", text)
    assert [spec.name for spec in project_specs()] == ["c", "b", "a"]
