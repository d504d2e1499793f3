"""The parts of reading a Dockerfile that are ours, against bash and against BuildKit, on seeded cases."""

import os
import random
import shutil
import subprocess

import pytest

from imgbuild.project.docker.shell import Shell, Variables
from imgbuild.project.docker.stage import Stage
from imgbuild.project.dockerfiles import read_dockerfile
from imgbuild.project.findings import Findings
from support.sources import write_tree

WORDS = [
    *("a", '"a b"', "'$A'", r"\$A", r"a\ b", '""', "$A", '"$B"', "$A$B", "${C}x", "${A%.*}", "${A##*.}"),
    *("${D:-d e}", '"${C:-c}"', "${C-c}", '${A:+"p q"}', "${D+p}"),
]
VARIABLES = {"A": "1.2.3", "B": "x  y", "C": ""}


def random_script(chance, depth=0):
    def word():
        return chance.choice(WORDS)

    def inner():
        return random_script(chance, depth + 1)

    def test():
        left = chance.choice(['"$A"', '"$C"', '"$D"', "1.2.3"])
        return chance.choice(
            [f"[ {left} = 1.2.3 ]", f"test -n {left}", f"[ ! -z {left} ]", f"[[ {left} == 1* ]]"]
        )

    simple = [
        lambda: f"say {word()} {word()}",
        lambda: f"{chance.choice(['', 'export '])}{chance.choice('ABCD')}={word()}",
        lambda: f"{test()} && say {word()} || say {word()}",
    ]
    compound = [
        lambda: (
            f"if {test()}; then {inner()}; elif ! {test()} || {test()}; then {inner()}; else {inner()}; fi"
        ),
        lambda: f"for D in {word()} {word()}; do {inner()}; done",
        lambda: f'case "$A" in x|1.*) {inner()};; *) {inner()};; esac',
        lambda: f"( {inner()} )",
        lambda: f"{{ {inner()}; }}",
    ]
    return "; ".join(chance.choice(simple if depth > 1 else simple + compound)() for _ in range(3 - depth))


@pytest.mark.parametrize("seed", range(30))
def test_a_script_runs_the_commands_that_bash_would(seed):
    script = random_script(random.Random(seed)) + '; say "$A" "$B" "$C" "$D"'
    say = "say() { for it; do printf '<%s>' \"$it\"; done; echo; }; "
    theirs = subprocess.check_output([shutil.which("bash"), "-c", say + script], env=VARIABLES, text=True)
    commands = Shell(Stage("", "", ""), Variables(VARIABLES), "/").run(script)
    ours = ["".join(f"<{word}>" for word in it.calls[0].words[1:]) for it in commands]
    assert ours == theirs.splitlines(), script


FILES = ("a.txt", "b.txt", ".hidden", "pkg/a.txt", "pkg/sub/c.py", "pkg/skip.log", "other/a.txt")
SOURCES = (
    "a.txt",
    "b.txt",
    "*.txt",
    "pkg",
    "pkg/",
    "pkg/sub",
    "./other",
    "pkg/*.txt",
    "$F",
    "a.txt b.txt",
    ".",
)


def random_case(chance, number):
    """Lines that keep to their own folder and variables, so that one build holds every case."""
    lines = [f"WORKDIR /{number}"]
    for _ in range(7):
        name, used = chance.choice("AB") + str(number), chance.choice("AB") + str(number)
        value = chance.choice(["v", '"a b"', f"${used}", f"${{{used}:-d}}", f"x${{{used}:+p}}", f"'${used}'"])
        source = chance.choice(SOURCES)
        folders = ["./", "x/", f"/{number}/y/", "x/z/"]
        is_one = " " not in source and "*" not in source
        renamed = ["x"] if source[-1] in "gbr/." else ["a.txt", "new", "."]
        lines.append(
            chance.choice(
                [
                    f"ARG {name}={value}",
                    f"ENV {name}={value} C{number}=${name}",
                    f"WORKDIR {chance.choice(['w', f'/{number}/x'])}",
                    *[f"COPY {source} {chance.choice(folders + renamed * is_one)}"] * 3,
                ]
            )
        )
    return [*lines, f'ENV SEEN{number}="$A{number}|$B{number}|$C{number}"']


def files_in(folder):
    return {str(it.relative_to(folder)): it.read_text() for it in folder.rglob("*") if it.is_file()}


@pytest.mark.engine
@pytest.mark.extended
def test_variables_and_copies_are_those_of_a_build(docker_containerd, tmp_path):
    chance, cases = random.Random(1), range(20)
    lines = ["ARG F=b.txt", "FROM scratch AS first", "ARG F"]
    lines += [line for number in cases for line in random_case(chance, number)]
    text = "\n".join([*lines, "FROM first", "ARG G=unused", ""])
    project = write_tree(tmp_path / "project", {it: it for it in FILES})
    write_tree(project, {"Dockerfile": text, "Dockerfile.dockerignore": "**/*.log\nDockerfile*\nreport*"})
    report = "".join(f"$SEEN{number}\n" for number in cases)
    write_tree(project, {"report": f"{text}COPY <<END /seen\n{report}END\n"})
    shutil.copy(project / "Dockerfile.dockerignore", project / "report.dockerignore")
    command = ["docker", "buildx", "build", "-q", "-f", "report", "--output", tmp_path / "theirs", "."]
    subprocess.run(command, cwd=project, env=os.environ | docker_containerd.env, check=True)
    theirs = files_in(tmp_path / "theirs")

    found = Findings(project)
    read_dockerfile(found, "Dockerfile")
    assert [found.keys["env"][f"SEEN{it}"] for it in cases] == theirs.pop("seen").splitlines()
    root = tmp_path / "ours"
    for name, target in found.keys["copy"].items():
        source, place = project / name[3:], root / target[1:]
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copytree(source, place, dirs_exist_ok=True) if source.is_dir() else shutil.copy(source, place)
    for step in found.keys["run"]:
        subprocess.run(["sh", "-ec", step.replace(" /", " ./")], cwd=root, check=True)
    assert files_in(root) == theirs
