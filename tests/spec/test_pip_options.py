"""Command lines and requirements files mean here what they mean to pip and uv."""

import optparse
import random
import re
import subprocess

import pytest
from packaging.requirements import Requirement
from pip._internal.commands import create_command
from pip._internal.models.format_control import FormatControl
from pip._internal.req.req_file import parse_requirements
from uv import find_uv_bin

from imgbuild.spec.projects.pip_files import parse_line
from imgbuild.spec.projects.pip_options import ALL, OPTIONS, REASONS, parse_install
from imgbuild.spec.text import Invalid

FORMATS = ["a", "A_b,c", ":all:", ":none:", "a,:all:,c"]
VALUES = {
    "--upgrade-strategy": ["eager"],
    "--progress-bar": ["off"],
    "--timeout": ["9"],
    "--root-user-action": ["ignore"],
    "--no-binary": FORMATS,
    "--only-binary": FORMATS,
    **{
        option: ["x", "two words", "-dashed"]
        for option in ("--requirement", "--constraint", "--editable", "--target", "--src", "--trusted-host")
    },
    **{option: ["https://x.example/a=b"] for option in ("--index-url", "--extra-index-url", "--find-links")},
    **dict.fromkeys(["--no-deps", "--pre", "--upgrade", "--quiet", "--no-index", "--no-cache-dir", "--user"]),
}


def arities(tool):
    return {name: entry.endswith("=") for entry in OPTIONS[tool] for name in entry.rstrip("=").split("/")}


def test_each_of_pips_options_is_known_with_its_arity():
    options = create_command("install").parser.option_list_all
    theirs = {name: it.takes_value() for it in options for name in (*it._short_opts, *it._long_opts)}
    assert len(theirs) > 90 and theirs.items() - arities("pip").items() == set()
    assert REASONS.keys() <= arities("pip").keys() | arities("uv").keys()


def test_each_of_uvs_options_is_known_with_its_arity():
    script = subprocess.check_output([find_uv_bin(), "generate-shell-completion", "fish"], text=True)
    theirs = {}
    for line in re.findall(r'subcommand pip; and __fish_seen_subcommand_from install" (.*)', script):
        words = re.sub(r" -d '(\\.|[^'])*'", "", line)
        for kind, name in re.findall(r"-([sl]) (\S+)", words):
            theirs[f"-{name}" if kind == "s" else f"--{name}"] = bool(re.search(r" -r( |$)", words))
    assert len(theirs) > 100 and theirs.items() - arities("uv").items() == set()


def some_words(chance, parser):
    name = chance.choice(list(VALUES))
    option = parser.get_option(name)
    typed = chance.choice([*option._short_opts, *option._long_opts])
    typed = typed[:-1] if typed.startswith("--") and chance.random() < 0.2 else typed
    if VALUES[name] is None:
        return [typed, *chance.choice([[], ["six>=1"]])]
    value = chance.choice([it for it in VALUES[name] if "binary" not in name or it[0] != "-"])
    return chance.choice([[typed, value], [typed + ("=" if typed.startswith("--") else "") + value]])


def test_command_lines_are_read_as_pip_reads_them():
    refused = 0
    for seed in range(60):
        chance, parser = random.Random(seed), create_command("install", isolated=True).parser
        words = [word for _ in range(5) for word in some_words(chance, parser)]
        parser.get_default_values = lambda parser=parser: optparse.OptionParser.get_default_values(parser)
        for option in parser.option_list_all:
            if option.action == "append":
                parser.defaults[option.dest] = []
        try:
            theirs, names = parser.parse_args(words)
        except SystemExit:
            refused += 1
            with pytest.raises(Invalid, match="pip would refuse this"):
                parse_install(words)
            continue
        ours = parse_install(words)
        assert sorted(ours.requirements) == sorted([*names, *theirs.editables]), words
        assert (ours.files, ours.constraint_files) == (theirs.requirements, theirs.constraints), words
        assert (ours.extra_indexes, ours.find_links) == (theirs.extra_index_urls, theirs.find_links), words
        assert ours.index_url == (theirs.index_url if "x.example" in theirs.index_url else ""), words
        assert (ours.no_deps, ours.no_index) == (theirs.ignore_dependencies, theirs.no_index), words
        assert (ALL in ours.pre) == theirs.pre, words
        assert FormatControl(ours.no_binary, ours.only_binary) == theirs.format_control, words
    assert 0 < refused < 20


def test_uvs_own_options():
    words = (
        "--torch-backend auto --index own=https://x.example -p 3.11 six --prerelease=allow -t lib --system"
    )
    install = parse_install([*words.split(), "--exclude-newer-package", "A_b=2024-01-01"], "uv")
    assert (install.requirements, install.torch_backend, install.pre) == (["six"], "auto", {ALL})
    assert (install.first_indexes, install.exclude_newer) == (["https://x.example"], {"a-b": "2024-01-01"})
    assert install.no_effect == ["--python", "--system"]
    assert install.left_out == [
        "the option --target, since every package goes into the image's one environment"
    ]


def test_a_line_gives_its_requirement_whole():
    assert parse_line("a >= 1 ; os_name == 'posix' --hash sha256:00").requirements == [
        "a >= 1 ; os_name == 'posix'"
    ]
    assert parse_line("-e ./two words[x]").requirements == ["./two words[x]"]
    assert parse_line("-r my file.txt").files == ["my file.txt"]


def some_line(chance, number):
    name = f"Pkg_{number}"
    line = chance.choice(
        [
            f"{name}",
            f"  {name}[a,b] >=1.0, <2",
            f"{name}==1.0 ; python_version < '3.12'",
            f"{name}==${{RELEASE}}",
            f"{name}==1 --hash=sha256:ab \\\n    --hash sha256:cd",
            f"{name}\\\n>=2",
            f"{name} --index-url https://x.example/simple",
            f"{name} -C key=value",
            f"# {name} \\\n{name}-b",
            f"--pre {name}",
            "",
            "--prefer-binary",
            chance.choice(["-r ", "-r", "--requirement="]) + f"more/{number}.txt",
            chance.choice(["-c ", "--constraint ", "--constr "]) + f"more/{number}.txt",
        ]
    )
    return line + chance.choice(["", "  # why", "\t"])


def test_requirements_files_are_read_as_pip_reads_them(load, write, monkeypatch):
    monkeypatch.setenv("RELEASE", "3.1")
    for number in range(8):
        write(f"more/{number}.txt", f"inner{number}<9")
    for seed in range(60):
        chance = random.Random(seed)
        text = "\n".join(some_line(chance, number) for number in range(8))
        theirs = set()
        for it in parse_requirements(str(write("r.txt", text)), session=None):
            hashes = (it.options or {}).get("hashes", {}).get("sha256", ())
            theirs.add((Requirement(it.requirement), it.constraint, tuple(hashes)))
        spec = load("requirements: r.txt")
        limits = [it for it in spec.constraints if "dev0" not in it.requirement]
        ours = {(Requirement(it.requirement), it in limits, it.hashes) for it in (*spec.packages, *limits)}
        assert (ours, spec.more_indexes) == (theirs, ()), text
        assert len(spec.left_out) == len(re.findall(r"--index-url|-C |--pre ", text)), text
