"""setup.cfg gives what setuptools reads, and none of the project's code runs."""

import json
import random
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from imgbuild.errors import BadInput
from imgbuild.spec.projects.reading import describe
from support.sources import write_tree

VALUES = [
    "a>=1",
    "a>=1,<2; B_c",
    "\n    a >= 1\n    # why\n    b; python_version < '3.12'\n\n    c[x]  # why",
    "a\n\tb",
    "file: one.txt, more/two.txt",
]


# In a process of its own, since setuptools cannot be imported after pip.
SETUPTOOLS = """
import json, sys
from setuptools.config.setupcfg import read_configuration
options = [read_configuration(path)["options"] for path in sys.argv[1:]]
print(json.dumps([it["install_requires"] + list(it["extras_require"].values())[-1] for it in options]))
"""


def test_setuptools_reads_the_same(read, project):
    files = {"one.txt": "d<2\n# why\ne; os_name == 'posix'\n", "more/two.txt": "f\n"}
    names = [f"setup{seed}.cfg" for seed in range(20)]
    for name in names:
        chance = random.Random(name)
        text = f"[options]\ninstall_requires {chance.choice('=:')} {chance.choice(VALUES)}\n"
        files[name] = (
            f"{text}[options.extras_require]\nbase = g\nGPU_x = {chance.choice([*VALUES, '%(base)s'])}"
        )
    write_tree(project, files)
    answers = json.loads(subprocess.check_output([sys.executable, "-Wignore", "-c", SETUPTOOLS, *names]))
    for name, lines in zip(names, answers, strict=True):
        ours = {Requirement(it.requirement) for it in read(f"{name}[gpu-x]", {}).packages}
        assert ours == {Requirement(line.partition(" #")[0]) for line in lines}, files[name]


def test_its_own_extras_and_no_code(read, project):
    text = """
[metadata]
name = My_App
version = attr: app.VERSION
[options]
python_requires = >=3.10, <3.12
install_requires = lib
dependency_links = https://x.example
[options.extras_require]
gpu = fast
all = my-app[gpu]
"""
    spec = read("setup.cfg[all]", {"setup.cfg": text, "app.py": "open('has-run', 'w')\nVERSION = str(1)"})
    assert [(it.name, it.origin.line) for it in spec.packages] == [("lib", 7), ("fast", 10)]
    assert spec.left_out[0].startswith("setup.cfg:8: dependency_links") and not (project / "has-run").exists()
    assert describe(project / "setup.cfg")[:2] == (("3.10", "3.11"), ("gpu", "all"))


def test_an_extra_of_its_own_keeps_the_marker_that_names_it(read):
    text = """
[metadata]
name = app
[options.extras_require]
win =
    pywin32; python_version > '3'
    app[all]
all =
    app[win]; os_name == 'nt'
"""
    spec = read("setup.cfg[all]", {"setup.cfg": text})
    assert [it.requirement for it in spec.packages] == ['pywin32; python_version > "3" and os_name == "nt"']


@pytest.mark.parametrize(
    ("text", "words"),
    [("[flake8]\nmax = 1", "has no install_requires"), ("[a]\n[a]", "setup.cfg:2: .* not a valid setup.cfg")],
)
def test_what_cannot_be_used_says_why(read, text, words):
    with pytest.raises(BadInput, match=words):
        read("setup.cfg", {"setup.cfg": text})
