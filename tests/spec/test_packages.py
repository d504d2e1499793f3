import re

import pytest

from support.wheels import make_wheel


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("Faster_Whisper", ["faster-whisper"]),
        ("torch == 2.3.1+cu121", ["torch==2.3.1+cu121"]),
        ("[torch>=2.3,<2.5, numpy]", ["torch<2.5,>=2.3", "numpy"]),
        ("torch>=2.3,<2.5 numpy, jax[a,b]", ["torch<2.5,>=2.3", "numpy", "jax[a,b]"]),
        ("|\n  torch  # why\n  numpy\n", ["torch", "numpy"]),
        ("[torch>=2, torch<3, torch<3]", ["torch>=2", "torch<3"]),
        ("\n  - JAX[CUDA12]; python_version >= '3.10'", ['jax[cuda12]; python_version >= "3.10"']),
    ],
)
def test_requirements_are_normalised(load, typed, expected):
    assert [package.requirement for package in load(f"packages: {typed}").packages] == expected


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("torch=2.3.1", "Did you mean torch==2.3.1?"),
        ("torch 2.3.1", "Did you mean torch==2.3.1?"),
        ("pip install torch", "List only the packages"),
        ("-torch", "a space after each dash"),
        ("a @ file://[/a.whl", "there is no file"),
        ("./project", "there is no file or folder"),
        ("a-1.0.tar.gz", "there is no file"),
        ("requirements.txt", "under `requirements`"),
        ("absent-1-py3-none-any.whl", "there is no file"),
    ],
)
def test_what_is_no_requirement_is_refused(refusal, typed, words):
    assert words in refusal(f"packages: {typed}")


@pytest.mark.parametrize("form", ["wheels/{name}", "My_Tool @ {uri}", "my-tool @ ./wheels/{name}"])
def test_a_local_wheel_pins_its_own_version(load, project, form):
    wheel = make_wheel(project / "images/wheels", "My-Tool", "1.2+local")
    (package,) = load(f"packages: {form.format(name=wheel.name, uri=wheel.as_uri())}").packages
    assert (package.requirement, package.wheel) == ("my-tool==1.2+local", wheel)


def test_a_requirements_file_is_read_as_pip_reads_it(load, write, project):
    wheel = make_wheel(project / "images/more", "tool")
    text = (
        "# pins\r\n--only-binary :all:\r\nNumPy==1.26.4 \\\r\n  --hash=sha256:00  # why\r\n-r more/b.txt\r\n"
    )
    write("a.txt", text.encode("utf-16"))
    write("more/b.txt", f"-r ../a.txt\n./{wheel.name}[fast]")
    assert [(p.requirement, str(p.origin)) for p in load("requirements: a.txt").packages] == [
        ("numpy==1.26.4", "images/a.txt:3"),
        ("tool[fast]==1.0", "images/more/b.txt:2"),
    ]


@pytest.mark.parametrize("typed", ["[faster whisper]", "[numpy, torch cu121]", "\n  - faster whisper"])
def test_an_item_of_a_list_is_never_split(refusal, typed):
    assert re.search(
        "is not one requirement\n.*Did you mean (faster-whisper|torch-cu121)", refusal(f"packages: {typed}")
    )
