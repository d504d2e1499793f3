"""What `init` finds in a project's files."""

import pytest

from imgbuild.errors import BadInput
from imgbuild.project.init import init_spec
from imgbuild.project.reading import read_project
from support.credentials import GITHUB, HF, WORD, noise, pem
from support.sources import write_tree


@pytest.mark.parametrize(
    ("files", "keys"),
    [
        (
            {
                "cog.yaml": "build: {cuda: 12.1, python_version: 3.10, "
                "system_packages: [sox], python_packages: [a==1]}"
            },
            {"cuda": "12.1", "python": "3.10", "apt": ["sox"], "packages": ["a==1"], "copy": {"..": "/src"}},
        ),
        (
            {"pyproject.toml": '[project]\nname="a-b"\nrequires-python=">=3.12"', "src/a_b/__init__.py": ""},
            {"python": "3.12", "env": {"PYTHONPATH": "/app/src"}, "imports": ["a_b"]},
        ),
        (
            {"pyproject.toml": '[project]\nname="a"\nscripts={a="a:main"}', "uv.lock": ""},
            {"requirements": ["../uv.lock"], "packages": [".."]},
        ),
    ],
)
def test_each_kind_of_project(folder, files, keys):
    project = read_project(write_tree(folder, files))
    own = project.found.keys | project.found.hints | {"python": project.pythons[0]}
    assert {key: own.get(key) for key in keys} == keys


WRITING = {"setup.py": "open('kit/version.py', 'w').write('')\nsetup(name='a')", "kit/__init__.py": ""}
SCM = '[project]\nname = "kit"\n[tool.setuptools_scm]\nversion_file = "kit/_version.py"'


@pytest.mark.parametrize(
    ("files", "copy"),
    [
        (WRITING | {"requirements.txt": "six"}, "/app/kit"),
        (WRITING | {"cog.yaml": "build: {python_packages: [six]}"}, "/src/kit"),
        (WRITING | {"Dockerfile": "FROM python\nCOPY . /w/\nRUN cd /w && python setup.py develop"}, "/w/kit"),
        ({"setup.py": "setup(name='kit', ext_modules=found)", "kit/__init__.py": ""}, "/app/kit"),
        ({"pyproject.toml": SCM, "kit/__init__.py": ""}, "/app/kit"),
        ({"pyproject.toml": SCM, "src/kit/__init__.py": ""}, None),
    ],
)
def test_a_copy_that_hides_the_installed_package_gets_its_built_files(folder, files, copy):
    keys = read_project(write_tree(folder, files)).found.keys
    steps = [f"cp -RT /opt/venv/lib/python/site-packages/kit {copy}"] if copy else []
    assert ".." in keys["packages"]
    assert keys.get("run", []) == steps


CONDA = "dependencies: [{pip: [six]}]\n"
LOGIN = f"https://me:{WORD}@host.example"


@pytest.mark.parametrize(
    ("name", "text", "listed"),
    [
        ("environment.yml", f"{CONDA}variables: {{HF_TOKEN: {HF}, A: b}}", "HF_TOKEN"),
        ("environment.yml", f"{CONDA}variables:\n  PGPASSWORD: *{WORD}", "environment.yml:3"),
        ("environment.yml", f"{CONDA}variables:\n  PGPASSWORD: '{WORD}", "environment.yml:3"),
        ("environment.yml", f"dependencies: [{{pip: [six]}}, '{LOGIN}/a b c d']", "host.example"),
        ("environment.yml", f"dependencies: [{{pip: ['-i {LOGIN}/simple', a]}}]", "host.example"),
        ("cog.yaml", f"build: {{cuda: 12.1, run: ['PGPASSWORD={WORD} psql']}}", "PGPASSWORD"),
    ],
    ids=lambda text: text if text in ("environment.yml", "cog.yaml") else "",
)
def test_a_credential_is_named_and_never_shown(folder, name, text, listed):
    write_tree(folder, {name: text, "deploy_key": pem()})
    try:
        found = read_project(folder).found
        said = f"{found.keys} {found.left}"
    except BadInput as error:
        said = str(error)
    assert listed in said
    assert not any(it in said for it in (WORD, HF, GITHUB, noise(32), "../deploy_key"))


@pytest.mark.parametrize("depth", [70, 5000])
@pytest.mark.parametrize(
    ("name", "sign", "limit"),
    [("environment.yml", ":", 16), ("cog.yaml", ":", 16), ("pyproject.toml", "=", 64)],
)
def test_deep_nesting_meets_a_stated_limit(folder, name, sign, limit, depth):
    write_tree(folder, {name: f"dependencies{sign} " + "[" * depth + "]" * depth})
    with pytest.raises(BadInput, match=f"{name}:.* over the limit of {limit} levels"):
        init_spec()


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (
            {"Dockerfile": "FROM python:3.11", ".dockerignore": "a["},
            r"'a\[' in .*\.dockerignore is not a pattern",
        ),
        ({"cog.yaml": "build: {python_packages: [--nope]}"}, "^cog.yaml: pip would refuse this"),
        ({"cog.yaml": "build: [a]", "setup.py": ""}, "^cog.yaml has an entry"),
    ],
)
def test_a_fault_is_told_with_its_own_file(folder, files, said):
    with pytest.raises(BadInput, match=said):
        read_project(write_tree(folder, files))
