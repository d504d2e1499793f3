"""What `init` finds in a project's files."""

import pytest

from imgbuild.errors import BadInput
from imgbuild.project.init import init_spec
from imgbuild.project.reading import read_project
from support.credentials import GITHUB, HF, WORD, noise, pem
from support.sources import write_tree

DOCKERFILE = """
ARG CUDA=12.1.1
FROM golang AS tools
RUN go build
FROM nvidia/cuda:${CUDA}-cudnn8-runtime-ubuntu22.04 AS base
ENV DEBIAN_FRONTEND=noninteractive MODE="a b" PATH=/usr/local/cuda/bin:/srv/bin:$PATH
ENV HF_TOKEN hf_abc
RUN apt-get update && apt-get install -y --no-install-recommends \\
    python3.11 python3-pip git=1:2.34 \\
    # a comment
    && rm -rf /var/lib/apt/lists/*
FROM base
WORKDIR /srv
COPY requirements.txt .
RUN pip3 install -U pip; pip3 install torch==2.3.1+cu121 --index-url https://download.pytorch.org/whl/cu121
RUN --mount=type=cache,target=/root/.cache python3 -m pip install -r /srv/requirements.txt "numpy<2"
RUN curl -L https://me:hunter2@files.example/m.bin | tar x
COPY --from=tools /go/bin/tool /usr/bin/
COPY --chown=svc . .
USER svc
EXPOSE 8000
CMD python3 -m app
"""


def test_a_dockerfile(folder):
    found = read_project(write_tree(folder, {"Dockerfile": DOCKERFILE, "requirements.txt": ""})).found
    del found.keys["description"]
    assert found.keys | found.hints == {
        "cuda": "12.1",
        "cudnn": "8",
        "env": {"MODE": "a b"},
        "path": ["/srv/bin"],
        "apt": ["git"],
        "workdir": "/srv",
        "copy": {"../requirements.txt": "/srv/", "..": "/srv/"},
        "packages": ["torch==2.3.1+cu121", "numpy<2"],
        "requirements": ["../requirements.txt"],
        "user": "svc",
        "expose": ["8000"],
        "cmd": ["/bin/sh", "-c", "python3 -m app"],
    }
    assert [line.split(": ")[0] for line in found.left] == ["Dockerfile:7", "Dockerfile:17", "Dockerfile:18"]
    assert not any(secret in str(found) for secret in ("hunter2", "hf_abc"))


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
            {
                "environment.yml": "dependencies: [python=3.12.1, 'pytorch::pytorch=2.3', pytorch-cuda=12.1, "
                "'numpy >=1,<2', libgcc-ng, six=1.16.0=pyhd3_1, gmp=6.2=h29_3, ffmpeg, {pip: [b==2]}]"
            },
            {
                "python": "3.12",
                "apt": ["ffmpeg"],
                "packages": ["torch==2.3.*", "numpy>=1,<2", "six==1.16.0", "b==2"],
            },
        ),
        (
            {
                "Dockerfile": "FROM pytorch/pytorch:2.4.0-cuda12.4-cudnn9-devel",
                "train.py": "import torchaudio",
            },
            {
                "cuda": "12.4",
                "cudnn": "9",
                "flavor": "devel",
                "packages": ["torch==2.4.0", "numpy", "torchaudio"],
            },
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


CUDA = "FROM nvidia/cuda:12.1.1-runtime-ubuntu22.04\n"
CONDA = "dependencies: [six]\n"
LOGIN = f"https://me:{WORD}@host.example"


@pytest.mark.parametrize(
    ("name", "text", "listed"),
    [
        ("environment.yml", f"{CONDA}variables: {{HF_TOKEN: {HF}, A: b}}", "HF_TOKEN"),
        ("environment.yml", f"{CONDA}variables:\n  PGPASSWORD: *{WORD}", "environment.yml:3"),
        ("environment.yml", f"{CONDA}variables:\n  PGPASSWORD: '{WORD}", "environment.yml:3"),
        ("environment.yml", f"dependencies: [six, '{LOGIN}/a b c d']", "host.example"),
        ("environment.yml", f"dependencies: [six, {{pip: ['-i {LOGIN}/simple', a]}}]", "host.example"),
        ("cog.yaml", f"build: {{cuda: 12.1, run: ['PGPASSWORD={WORD} psql']}}", "PGPASSWORD"),
        ("Dockerfile", f"{CUDA}ENV PGPASSWORD={WORD}", "PGPASSWORD"),
        ("Dockerfile", f"{CUDA}ENV PGPASSWORD=a {WORD}", "cannot read"),
        ("Dockerfile", f"{CUDA}LABEL note={GITHUB}", "note"),
        ("Dockerfile", f"{CUDA}ARG TOKEN={WORD}\nRUN fetch $TOKEN", "fetch ... TOKEN"),
        ("Dockerfile", f"ARG TOKEN={WORD}\n{CUDA}RUN pip install a==${{TOKEN}}", "TOKEN"),
        ("Dockerfile", f"{CUDA}ARG TOKEN={WORD}\nENV A=x$TOKEN\nENV B=$A\nLABEL c=$B\nWORKDIR /$B", "B,"),
        ("Dockerfile", f"{CUDA}RUN fetch ${{TOKEN:-{WORD}}}", "TOKEN"),
        ("Dockerfile", f"{CUDA}RUN mysql -p{WORD} && wandb login {WORD} && echo {WORD} > a", "wandb"),
        ("Dockerfile", f"{CUDA}RUN PGPASSWORD={WORD} psql && fetch {noise(32)}", "PGPASSWORD"),
        ("Dockerfile", f"{CUDA}RUN cat <<EOF > a\nword: {WORD}\nEOF", "Dockerfile:3"),
        ("Dockerfile", f"{CUDA}RUN pip install git+https://me:a/{WORD}@host.example/a", "host.example"),
        ("Dockerfile", f"{CUDA}RUN pip install a -i https://host.example/{noise(32)}/simple", "host.example"),
        ("Dockerfile", f"{CUDA}RUN pip install a --proxy me:{WORD}@host.example", "'a'"),
        ("Dockerfile", f"{CUDA}HEALTHCHECK CMD curl -u me:{WORD} localhost", "HEALTHCHECK"),
        ("Dockerfile", f'{CUDA}CMD ["serve", "--api-key", "{WORD}"]', "CMD"),
        ("Dockerfile", f"{CUDA}COPY deploy* /root/.ssh/", "COPY of deploy_key"),
    ],
    ids=lambda text: text if text in ("Dockerfile", "environment.yml", "cog.yaml") else "",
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
