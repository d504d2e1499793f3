"""Specs as people type them give the same result as a clean file."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from imgbuild.errors import BadInput

CLEAN = "description: Müller\ncuda: '12.1'\ngpus: [a100]\ntested_on: [a100]\nenv:\n  A: b\napt:\n  - git\n"
reusing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        f"# a comment\n---\n{CLEAN}...\n",
        f"%YAML 1.2\n---\n{CLEAN}---\n",
        CLEAN.replace("\n", "  # why\n"),
        CLEAN.replace("gpus: ", "gpus: &all ").replace("on: [a100]", "on: *all"),
        CLEAN.replace("  A: b", "  <<: {A: overridden}\n  A: b"),
        CLEAN.replace("tested_on", "Tested-On").replace("cuda", "CUDA"),
        CLEAN.replace("\n  A: b", " [A=b]"),
        f"{CLEAN}  -\npackages:\nlabels: ~\ncudnn: null\nuser: ''\nplatforms: []\n",
    ],
    ids=lambda content: "",
)
def test_a_file_saved_another_way_is_the_same_spec(load, content):
    assert load(content) == load(CLEAN)


@pytest.mark.parametrize(
    ("line", "field", "expected"),
    [
        ("python: 3.10", "python", "3.10"),
        ("python: py311", "python", "3.11"),
        ("cudnn: 9.10", "cudnn", "9.10"),
        ("cudnn: None", "cudnn", "none"),
        ("cudnn: no", "cudnn", "none"),
        ("cuda: cu121", "cuda", "12.1"),
        ("cuda: CU130", "cuda", "13.0"),
        ("cuda: 12.10", "cuda", "12.10"),
        ("cuda: v12.1.1", "cuda", "12.1.1"),
        ("driver: 535.104.05", "driver", "535.104.05"),
        ("driver: R535", "driver", "535"),
        ("flavor: Devel", "flavor", "devel"),
        ('gpus: [A100, "RTX  4090", 8.6]', "gpus", ("a100", "rtx 4090", "8.6")),
        ("gpus: A100, RTX 4090", "gpus", ("a100", "rtx 4090")),
        ("apt: ffmpeg", "apt", ("ffmpeg",)),
        ("apt: git g++ libc6:amd64=2.36-9+deb12u1", "apt", ("git", "g++", "libc6:amd64=2.36-9+deb12u1")),
        ("libraries: cuBLAS", "libraries", ("cublas",)),
        ("libraries: []", "libraries", ()),
        ("platforms: [aarch64, linux/amd64]", "platforms", ("linux/arm64", "linux/amd64")),
        ("path: /a:/b", "search_path", ("/a", "/b")),
        ("user: 1000:0100", "user", "1000:0100"),
        ("run: echo a, b && true", "run", ("echo a, b && true",)),
        ("run: |\n  cd /srv\n  make\n", "run", ("cd /srv\nmake",)),
        ("cmd: sh -c 'echo $HOME'", "cmd", ("sh", "-c", "echo $HOME")),
        ("cmd: [sleep, 010, '', null]", "cmd", ("sleep", "010", "", "null")),
        ("description: |\n  Two  spaces\n\n  and lines\n", "description", "Two  spaces and lines"),
        ("env: {DEBUG: yes, PORT: 8080, M: 0755}", "env", {"DEBUG": "yes", "PORT": "8080", "M": "0755"}),
        ("env: {A: é, B: , C: null}", "env", {"A": "é", "B": "", "C": "null"}),
        ("env:\n  A: >\n    folded\n    text\n", "env", {"A": "folded text"}),
        ("indexes: {NVIDIA_*: 'https://a.example/x'}", "indexes", {"nvidia-*": "https://a.example/x"}),
        ("base: localhost:5000/team/os:1.0", "base", "localhost:5000/team/os:1.0"),
    ],
)
def test_a_value_is_read_as_it_was_meant(load, line, field, expected):
    assert getattr(load(f"packages: [numpy]\n{line}\n"), field) == expected


@reusing_fixtures
@given(
    st.text(st.characters(exclude_categories=("Cc", "Cs", "Cn", "Zl", "Zp")) | st.sampled_from("'\"$\\{}# "))
)
def test_printable_text_is_kept_exactly(load, text):
    quoted = json.dumps(text, ensure_ascii=False)
    spec = load(f"cuda: 12.1\nenv: {{A: {quoted}}}\nlabels: {{a: {quoted}}}\ndescription: {quoted}\n")
    assert (spec.env["A"], spec.labels["a"], spec.description) == (text, text, text)


@reusing_fixtures
@given(
    st.sampled_from(
        ["extends", "packages", "requirements", "indexes", "env", "copy", "cmd", "template", "base"]
    ),
    st.lists(
        st.sampled_from([*"[]{}:,-*&!|>'\"#@/~.\n\t a1é", ": ", "<<", ".whl", ".yaml", "\\0", "file://"])
    ),
)
def test_any_text_loads_or_is_refused_with_a_line(load, key, pieces):
    try:
        assert load(f"cuda: 12.1\n{key}: {''.join(pieces)}").cuda == "12.1"
    except BadInput as error:
        assert "images/app.yaml:" in str(error)


def test_ports_are_read_as_docker_reads_them(load, refusal):
    assert load("cuda: 12.1\nexpose: 8080, 53/UDP 8080/tcp").expose == ("8080/tcp", "53/udp")
    for typed in ("0", "65536", "'80:8080'", "http"):
        assert "from 1 to 65535" in refusal(f"cuda: 12.1\nexpose: [{typed}]")
