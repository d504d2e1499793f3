"""What `init` makes of a Dockerfile and of cog.yaml. Each result must also load as a spec."""

import io
import tarfile

import pytest
import yaml

from imgbuild.errors import BadInput
from imgbuild.project.docker import installers
from imgbuild.project.dockerfiles import find_dockerfile, read_cog, read_dockerfile
from imgbuild.project.findings import Findings
from imgbuild.spec.loading import load_spec
from support.credentials import GITHUB, HF, WORD, noise, pem
from support.sources import write_tree

CUDA = "FROM nvidia/cuda:12.1.1-runtime-ubuntu22.04\n"
APP = f"{CUDA}WORKDIR /app\nCOPY . .\n"
PYPROJECT = """
[project]
name = "tool"
version = "1"
dependencies = ["numpy>=2"]
optional-dependencies = {gpu = ["a"], web = ["b"]}
[dependency-groups]
dev = ["c"]
docs = ["d"]
"""
BUILDS = '[build-system]\nrequires = ["hatchling"]\n'


@pytest.fixture
def read(tmp_path):
    def read(text, files=(), name="Dockerfile"):
        folder = write_tree(tmp_path / "project", {name: text, **dict(files)})
        found = Findings(folder)
        (read_cog if name == "cog.yaml" else read_dockerfile)(found, name)
        write_tree(folder, {"images/app.yaml": yaml.safe_dump({"cuda": "12.1", **found.keys})})
        found.spec = load_spec(folder / "images/app.yaml")
        found.said = "\n".join(found.left)
        return found

    return read


def test_a_whole_dockerfile(read):
    found = read(
        """
        ARG CUDA=12.1.1
        FROM golang AS tools
        RUN go build
        FROM nvidia/cuda:${CUDA}-cudnn8-runtime-ubuntu22.04 AS base
        ENV DEBIAN_FRONTEND=noninteractive MODE="a b" PATH=/usr/local/cuda/bin:/srv/bin:$PATH
        ENV PORT=${PORT:-8000}
        RUN apt-get update && apt-get install -y -t jammy-backports \\
            python3.11 git \\
            # a comment
            && rm -rf /var/lib/apt/lists/*
        FROM base
        WORKDIR /srv
        COPY requirements.txt .
        RUN pip3 install -U pip; pip3 install torch==2.3.1+cu121 -i https://download.pytorch.org/whl/cu121
        RUN --mount=type=cache,target=/a python3 -m pip install -r /srv/requirements.txt "numpy<2"
        RUN pip install six --upgrade-strategy eager
        COPY --from=tools /go/bin/tool /usr/bin/
        RUN useradd -m svc && chown -R svc:svc /srv
        COPY --chown=svc . .
        USER svc
        EXPOSE $PORT 9000-9001/udp
        HEALTHCHECK --start-period=1m CMD curl -f localhost:$PORT
        CMD python3 -m app
        """,
        {"requirements.txt": ""},
    )
    assert found.keys == {
        "env": {"MODE": "a b", "PORT": "8000"},
        "path": ["/srv/bin"],
        "apt": ["git"],
        "workdir": "/srv",
        "copy": {"..": "/srv"},
        "packages": ["torch==2.3.1+cu121", "numpy<2", "six"],
        "requirements": ["--extra-index-url https://download.pytorch.org/whl/cu121", "../requirements.txt"],
        "user": "svc",
        "expose": ["8000", "9000/udp", "9001/udp"],
        "cmd": ["/bin/sh", "-c", "python3 -m app"],
        "healthcheck": {"command": "curl -f localhost:$PORT", "start_period": "1m"},
    }
    assert found.hints == {"cuda": "12.1", "cudnn": "8", "python": "3.11"}
    assert [it.split(": ")[0].removeprefix("Dockerfile") for it in found.left] == [
        *(":3", ":18", ""),
        ":8, 19",
    ]
    assert not found.installs_unseen


@pytest.mark.parametrize(
    ("image", "hints", "preferred", "packages"),
    [
        ("nvcr.io/nvidia/cuda:11.6.2-cudnn8-runtime-ubuntu20.04", "cuda=11.6 cudnn=8 python=3.8", {}, ""),
        ("nvidia/cuda:12.8.1-cudnn-devel-ubuntu24.04", "cuda=12.8 cudnn=9 flavor=devel python=3.12", {}, ""),
        (
            "pytorch/pytorch:2.4.0-cuda12.4-cudnn9-devel",
            "cuda=12.4 cudnn=9 flavor=devel python=3.11",
            {"torch": "2.4.0"},
            "torch numpy torchaudio",
        ),
        (
            "nvcr.io/nvidia/pytorch:24.10-py3",
            "flavor=devel python=3.10",
            {"torch": "2.5.0"},
            "torch numpy torchaudio scikit-learn",
        ),
        ("tensorflow/tensorflow:2.15.0-gpu", "python=3.11", {"tensorflow": "2.15.0"}, "tensorflow numpy"),
        ("nvcr.io/nvidia/jax:24.04-py3", "python=3.10", {}, "jax[cuda12]"),
        (
            "me/torch:th2.6.0-cu124-py310",
            "cuda=12.4 python=3.10",
            {"torch": "2.6.0"},
            "torch numpy torchaudio",
        ),
        ("python:3.12-slim-bookworm", "python=3.12", {}, ""),
        ("registry.example:5000/library/ubuntu:jammy", "python=3.10", {}, ""),
        ("condaforge/miniforge3", "", {}, ""),
    ],
)
def test_a_base_gives_hints(read, image, hints, preferred, packages):
    found = read(f"FROM {image}", {"train.py": "import torchaudio\nfrom sklearn import svm"})
    assert found.hints == dict(it.split("=") for it in hints.split())
    assert (found.preferred, found.keys.get("packages", [])) == (preferred, packages.split())
    assert found.installs_unseen


@pytest.mark.parametrize(
    "lines",
    [
        "COPY gpu.txt requirements.txt\nRUN pip install -r requirements.txt",
        "COPY . /a\nCOPY gpu.txt /b/requirements.txt\nWORKDIR /b\nRUN pip install -r requirements.txt",
        "COPY . /a\nRUN mkdir /b && cp /a/gpu.txt /b/ && cd /b && pip install -r gpu.txt",
        "COPY g*.txt /tmp\nRUN (cd /tmp; /usr/bin/python3.10 -m pip install -qr gpu.txt | tee log)",
        "RUN --mount=type=bind,source=gpu.txt,target=/r.txt uv pip sync /r.txt",
        "ARG KIND=gpu\nCOPY . .\nRUN <<END\nfrom=$KIND\npip install -r ${from}.txt\nEND",
        "ARG G=1\nCOPY . .\nRUN if [ $G = 1 ]; then F=gpu; else F=requirements; fi; pip install -r $F.txt",
        "COPY . .\nRUN [ -f absent.txt ] && pip install -r requirements.txt || pip install -r gpu.txt",
        "COPY . .\nRUN bash -c 'source /opt/env/bin/activate && pip install -r gpu.txt'",
        "COPY . .\nRUN ./install.sh",
        "COPY . .\nRUN make deps",
        "COPY . .\nRUN cat gpu.txt | xargs -n 1 pip install",
        "COPY . .\nRUN get() { pip install -r $1; }; get gpu.txt",
        "COPY . .\nRUN grep -v torch gpu.txt > /tmp/less.txt && pip install -r /tmp/less.txt",
        "RUN python3 -m venv /e\nCOPY gpu.txt .\nRUN /e/bin/pip install -r gpu.txt\n"
        f"{CUDA}COPY --from=0 /e /e",
        "COPY gpu.txt .\nRUN pip wheel --no-deps -w /w -r gpu.txt\n"
        f"{CUDA}COPY --from=0 /w /wheels\nRUN pip install /wheels/*",
        f"COPY . .\nRUN pip install -r requirements.txt\n{CUDA}COPY . .\nRUN pip install -r gpu.txt",
        "COPY gpu.txt .\nRUN ~/micromamba/envs/a/bin/pip install -r gpu.txt\n"
        f"{CUDA}COPY --from=0 /root/micromamba /root/micromamba",
        "ONBUILD COPY gpu.txt /r.txt\nFROM 0\nRUN pip install -r /r.txt",
    ],
)
def test_the_file_that_docker_would_install_is_locked(read, lines):
    files = {"gpu.txt": "a", "requirements.txt": "b", "install.sh": "set -e\npip install -r gpu.txt"}
    found = read(CUDA + lines, files | {"Makefile": "deps: ## all\n\t@pip install -r gpu.txt\n"})
    assert (found.keys["requirements"], found.keys.get("packages")) == (["../gpu.txt"], None)


@pytest.mark.parametrize(
    ("commands", "keys"),
    [
        ("pip install six==1.15.0; pip install six==1.16.0", {"packages": ["six==1.16.0"]}),
        ("pip install six==1.15.0; pip install six 'six>1'", {"packages": ["six==1.15.0", "six>1"]}),
        ("pip install six==1.15.0; pip install -U six", {"packages": ["six"]}),
        ("pip install 'six>=2'; pip install 'six<2'", {"packages": ["six<2"]}),
        ("pip install 'six[a]==1'; pip install six==2", {"packages": ["six[a]", "six==2"]}),
        ("pip install six==1.14 b; pip install -r r.txt", {"packages": ["b"], "overrides": None}),
        ("pip install -r r.txt; pip install six==1.16", {"overrides": ["six==1.16"]}),
        ("pip install -e .[gpu]; pip install 'numpy<2'", {"overrides": ["numpy<2"]}),
        ("pip install .[gpu] && pip install '/app[web]'", {"packages": ["..[gpu,web]"]}),
        ("pip install git+https://git.example/x .", {"packages": ["git+https://git.example/x", ".."]}),
        ("pip install 'a;os_name==\"nt\"' a", {"packages": ['a;os_name=="nt"', "a"]}),
        (
            "pip install a==1; pip install 'a==2;os_name==\"nt\"'",
            {"packages": ["a==1", 'a==2;os_name=="nt"']},
        ),
        ("poetry add --group dev --source own a", {"packages": ["a"]}),
        ("uv add -r r.txt --extra b", {"packages": None, "requirements": ["../r.txt"]}),
        ("pip install a b; pip uninstall -y a", {"packages": ["b"]}),
        ("pip install a==1 --no-dependencies", {"packages": ["a==1 --no-deps"]}),
        ("pip install a -c r.txt", {"constraints": ["six==1.15"]}),
        ("pip install a -i https://a.example/simple", {"indexes": {"a": "https://a.example/simple"}}),
        ("pip install a -i https://mirrors.example/simple", {"indexes": None, "requirements": None}),
        (
            "pip install a --extra-index-url https://a.example/s -f https://b.example/w.html",
            {
                "indexes": None,
                "requirements": [
                    "--extra-index-url https://a.example/s",
                    "--find-links https://b.example/w.html",
                ],
            },
        ),
        ("CMAKE_ARGS=-DX=on MAX_JOBS=2 pip install a", {"source": {"a": {"env": {"CMAKE_ARGS": "-DX=on"}}}}),
        (
            "git clone -b v1 https://git.example/x.git /x; cd /x/py; git checkout abc; pip install -e .",
            {"packages": ["git+https://git.example/x.git@abc#subdirectory=py"], "run": None},
        ),
        ("for it in a b; do pip install $it; done", {"packages": ["a", "b"]}),
        ("cat > /l.txt <<END\na==1\nEND\nRUN pip install -r /l.txt", {"packages": ["a==1"]}),
        ("python -m build --wheel && pip install dist/*.whl", {"packages": [".."]}),
        ("python setup.py develop", {"packages": [".."]}),
    ],
)
def test_pip(read, commands, keys):
    found = read(f"{APP}RUN {commands}", {"r.txt": "six==1.15", "pyproject.toml": PYPROJECT})
    assert {key: found.keys.get(key) for key in keys} == keys


def test_a_later_pin_replaces_that_of_a_file(read):
    files = {"a.txt": "six[x]==1.15\nb>=1\nc==1", "b.txt": "c==2"}
    found = read(f"{APP}RUN pip install -r a.txt; pip install six==1.16 'b<3'; pip install -r b.txt", files)
    pins = {it.requirement for it in found.spec.packages}
    assert pins == {"six==1.16", "six[x]==1.16", "b>=1", "b<3", "c==2"}


@pytest.mark.parametrize(
    ("command", "more", "entry", "is_installed"),
    [
        ("uv sync", "", "[dev]", False),
        ("uv sync --frozen --no-dev --extra gpu", BUILDS, "[gpu]", True),
        ("uv sync --all-extras --all-groups --no-install-project", BUILDS, "[gpu,web,dev,docs]", False),
        ("uv sync --group=docs", "[tool.uv]\ndefault-groups = []", "[docs]", False),
        ("uv sync --all-groups --no-group Docs", "", "[dev]", False),
        ("uv export --no-dev -o /r.txt && pip install -r /r.txt", BUILDS, "", False),
        ("poetry install --without dev,docs -E 'gpu web'", "", "[gpu,web]", True),
        ("poetry install --only main --no-root", "", "", False),
    ],
)
def test_a_project_tool_names_the_file_with_its_extras(read, command, more, entry, is_installed):
    found = read(f"{APP}RUN {command}", {"pyproject.toml": PYPROJECT + more})
    assert found.keys["requirements"] == [f"../pyproject.toml{entry}"]
    assert found.keys.get("packages", []) == [".."] * is_installed


def test_conda_commands_go_to_condas_reader(read, monkeypatch):
    asked = []
    monkeypatch.setattr(installers, "read_conda", lambda found, name: asked.append(name))
    monkeypatch.setattr(
        installers, "add_conda_specs", lambda found, specs, where, channels: asked.append((specs, channels))
    )
    found = read(
        f"""{CUDA}RUN wget https://repo.example/Miniconda3.sh -O /tmp/m.sh && sh /tmp/m.sh -bp /opt/conda
        ENV PATH=/opt/conda/envs/x/bin:$PATH LD_LIBRARY_PATH=/opt/conda/lib CONDA_DEFAULT_ENV=x
        COPY envs/gpu.yml /tmp/e.yml
        RUN mamba env create -n x -f /tmp/e.yml && conda clean -a && rm /tmp/e.yml
        SHELL ["conda", "run", "-n", "x", "/bin/bash", "-c"]
        RUN conda install -y -c bioconda hmmer=3.4 && echo "conda activate x" >> ~/.bashrc""",
        {"envs/gpu.yml": ""},
    )
    assert asked == ["envs/gpu.yml", (["hmmer=3.4"], ["bioconda"])]
    assert found.keys == {}


def test_a_clone_of_the_project_is_the_project(read):
    lines = (
        "RUN git clone https://git.example/me/Tool.git && cd Tool && git submodule update && pip install ."
    )
    found = read(f"{CUDA}WORKDIR /w\n{lines}", {"pyproject.toml": PYPROJECT})
    assert found.keys == {"packages": [".."], "copy": {"..": "/w/Tool"}, "workdir": "/w"}


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ('["uv", "run", "--no-sync", "--extra", "gpu", "serve.py", "-v"]', "python serve.py -v"),
        ('["uv", "run", "-m", "app"]', "python -m app"),
        ('["poetry", "run", "serve"]', "serve"),
        ('["conda", "run", "--no-capture-output", "-n", "x", "python3.9", "a.py"]', "python a.py"),
        ('["/env/bin/gunicorn", "a:b"]', "gunicorn a:b"),
        ('["/opt/conda/envs/x/bin/python", "a.py"]', "python a.py"),
        ("$VIRTUAL_ENV/bin/serve --port $PORT", "/bin/sh -c serve --port $PORT"),
        (". /env/bin/activate && exec uv run serve", "/bin/sh -c exec serve"),
        ('bash -c "uv run a.py $ARGS"', '/bin/sh -c bash -c "python a.py $ARGS"'),
    ],
)
def test_a_command_works_without_its_launcher_and_its_environment(read, typed, words):
    variables = "VIRTUAL_ENV=/env PATH=/env/bin:$PATH CUDA_HOME=/c LD_LIBRARY_PATH=/usr/local/cuda/lib64"
    found = read(f"{CUDA}RUN uv venv /env\nENV {variables}\nCMD {typed}")
    assert list(found.keys) == ["cmd"]
    assert " ".join(found.keys["cmd"]) == words


def test_a_script_gets_the_environment_that_it_names(read):
    script = ". /env/bin/activate\nuv run serve"
    found = read(f'{APP}RUN python3 -m venv /env\nCMD ["./go.sh"]', {"go.sh": script})
    assert found.keys["run"] == ["ln -sT /opt/venv /env"]
    assert (found.keys["packages"], found.keys["env"]["UV_NO_SYNC"]) == (["uv"], "1")


@pytest.mark.parametrize(
    ("lines", "steps", "apt"),
    [
        ("RUN mkdir /d && pip install a && echo x > /d/f\nRUN ls /d", ["mkdir -p /d && echo x > /d/f"], []),
        (
            "ARG V=1\nWORKDIR /w\nRUN wget https://a.example/$V.tar.xz && tar xf $V.tar.xz\nWORKDIR /",
            ["export V=1 && mkdir -p /w && cd /w && wget https://a.example/$V.tar.xz && tar xf $V.tar.xz"],
            ["wget", "xz-utils"],
        ),
        ("RUN <<END\n#!/usr/bin/env python3\nfrom a import b\nEND", ["python3 <<'END_OF_SCRIPT'"], []),
        ("RUN cat <<A > /a && touch /b\n$HOME\nA", ["cat <<A > /a\n$HOME\nA\ntouch /b"], []),
        ("ARG A=x\nCOPY <<END /etc/a\n$A\nEND", ["cat > /etc/a <<'END_OF_FILE'\nx\nEND_OF_FILE"], []),
        (
            "ADD https://a.example/m.pt /m/",
            ["mkdir -p /m && curl -fsSL https://a.example/m.pt -o /m/m.pt"],
            ["curl"],
        ),
        ("RUN python3 -m venv /e && /e/bin/python3.10 -m get_data", ["python -m get_data"], []),
        (
            "RUN sed -i s/a/b/ /usr/lib/python3.10/dist-packages/x.py",
            ["sed -i s/a/b/ /opt/venv/lib/python/site-packages/x.py"],
            [],
        ),
        ("RUN chmod u+s /sbin/ldconfig.real", ["[ ! -e /sbin/ldconfig.real ] || chmod"], []),
        ("ENV A=1\nARG A=2\nRUN touch /$A", ["export A=2 && touch /$A"], []),
        ("RUN > /f", ["> /f"], []),
        ("RUN echo git > /l && cat > /m <<E\nsox\nE\nRUN xargs -a /m apt install", ["git"], ["sox"]),
        ("RUN D=$(date) && touch /$D", ["D=$(date) && touch /$D"], []),
        ("RUN useradd -u 7 me\nUSER me", ["useradd -u 7 me", "find /home/me -user root -exec chown"], []),
    ],
)
def test_a_run_with_no_key_is_a_step(read, lines, steps, apt):
    found = read(CUDA + lines)
    assert len(found.keys["run"]) == len(steps)
    assert all(part in step for step, part in zip(found.keys["run"], steps, strict=True)), found.keys["run"]
    assert found.keys.get("apt", []) == apt


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("RUN curl -L https://a.example/get-pip.py | python3", "has its own Python"),
        ("RUN wget https://a.example/cuda-keyring.deb\nRUN dpkg -i cuda-keyring.deb", "has its own Python"),
        ("RUN ln -s /usr/bin/python3 /usr/bin/python", "has its own Python"),
        ("RUN ln -s /usr/local/cuda/lib64/a.so.1 /usr/lib/a.so", "has its own Python"),
        ("RUN find / -name r.txt | xargs pip install -r", "may install packages"),
        ("RUN f() { touch $1; }; f /a", "its arguments"),
        ('CMD ["sh", "-c", "a\\nb"]', "line break"),
        ("RUN pipx install a", "may install packages"),
        ("RUN if nvidia-smi; then pip install a; fi", "may install packages"),
        ("RUN --mount=type=secret,id=a python3 get.py", "may read a secret"),
        ("RUN --mount=type=bind,target=/m cp /m/a.txt /a", "only mounted"),
        ("COPY --from=a/b /tool /opt/tool\nRUN chmod +x /opt/tool", "needs what Dockerfile:2 would bring"),
        ("COPY --from=a/b /bin/tool /bin/\nRUN tool init", "tool may not be in the image"),
        ("RUN touch /a.txt\nCOPY a.txt /", "Dockerfile:3 replaces what it changes"),
        ("RUN mv /opt/theirs /opt/ours", "/opt/theirs is not in the image"),
        ("RUN curl https://astral.sh/uv/install.sh | sh && mv ~/.local/bin/uv /bin", "has its own Python"),
        ("RUN echo 'open", "cannot be read"),
        ("RUN pip install -r https://a.example/r.txt", "not in the project"),
        ("RUN pip install a==$(cat /v)", "only a build can tell"),
        ("RUN pip install --no-such-option a", "pip would refuse"),
    ],
)
def test_any_other_is_listed_with_the_reason(read, lines, reason):
    found = read(CUDA + lines, {"a.txt": ""})
    assert not found.keys.keys() & {"run", "packages", "requirements"}
    assert reason in found.said


def test_a_script_of_a_clone_is_not_run_unseen(read):
    found = read(f"{CUDA}RUN git clone https://git.example/x && x/download.sh\nRUN sh x/start.sh")
    assert found.keys["run"] == ["git clone https://git.example/x && x/download.sh"]
    assert "Dockerfile:3: RUN sh x/start.sh, since it may install packages" in found.said


def test_no_step_removes_what_a_later_copy_brings(read):
    found = read(f"{CUDA}RUN rm -rf /app && mkdir /app\nCOPY . /app")
    assert found.keys == {"copy": {"..": "/app"}}


def test_only_what_was_copied_is_copied(read):
    lines = (
        "COPY run.sh /bin\nCOPY run.sh /b/go\nCOPY --chmod=700 a.txt /a\nCOPY b.txt /tmp/\nRUN rm /tmp/b.txt"
    )
    found = read(CUDA + lines, dict.fromkeys(("run.sh", "a.txt", "b.txt", "c.py"), "x"))
    assert found.keys == {
        "copy": {"../run.sh": "/bin/run.sh", "../a.txt": "/a"},
        "run": ["mkdir -p /b && cp -aT /bin/run.sh /b/go", "chmod -fR 700 /a || true"],
    }


def test_add_unpacks_a_local_tar(read, tmp_path):
    (tmp_path / "project").mkdir()
    with tarfile.open(tmp_path / "project/data.tgz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a"), io.BytesIO())
    assert read(f"{CUDA}ADD data.tgz /data").keys == {
        "copy": {"../data.tgz": "/tmp/data.tgz"},
        "run": ["mkdir -p /data && tar -xf /tmp/data.tgz -C /data && rm -f /tmp/data.tgz"],
    }


def test_the_dockerfiles_own_ignore_file_holds(read):
    files = dict.fromkeys(("a.py", "pkg/b.py", "pkg/notes/c", "data/d"), "x")
    files |= {"docker/Dockerfile.dockerignore": "data\ndocker\n**/notes"}
    found = read(f"{CUDA}COPY . /app", files, "docker/Dockerfile")
    assert found.keys["copy"] == {"../a.py": "/app/a.py", "../pkg/b.py": "/app/pkg/b.py"}
    assert "docker/Dockerfile.dockerignore" in found.read


@pytest.mark.parametrize(
    ("lines", "source"),
    [("COPY r.txt /", "../docker/r.txt"), ("COPY r.txt /\nCOPY a.py /", "../r.txt"), ("COPY . /a", "..")],
)
def test_the_context_is_the_folder_that_has_what_is_copied(read, lines, source):
    found = read(CUDA + lines, {"r.txt": "", "docker/r.txt": "", "a.py": ""}, "docker/Dockerfile")
    assert next(iter(found.keys["copy"])) == source


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ({"Dockerfile": "FROM python", "Dockerfile.gpu": CUDA}, "Dockerfile.gpu"),
        ({"Dockerfile": CUDA, "docker/Dockerfile": CUDA, "Dockerfile.dev": CUDA}, "Dockerfile"),
        (
            {"docker/docker-cuda/Dockerfile": "FROM a", "docker/rocm/Dockerfile": CUDA},
            "docker/docker-cuda/Dockerfile",
        ),
        ({"backend.Dockerfile": CUDA, "Dockerfile": "FROM node:22"}, "backend.Dockerfile"),
        ({"utils/docker/Dockerfile": CUDA, "utils/docker/Dockerfile-cpu": CUDA}, "utils/docker/Dockerfile"),
        ({"Dockerfile": "ARG B=rocm/pytorch\nFROM $B", "Dockerfile.dockerignore": CUDA}, None),
        (dict.fromkeys((".devcontainer/Dockerfile", "docs/Dockerfile", "docker/ci/Dockerfile"), CUDA), None),
    ],
)
def test_which_dockerfile_is_chosen(tmp_path, files, chosen):
    assert find_dockerfile(write_tree(tmp_path, files)) == chosen


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{CUDA}RUM a", "Dockerfile:2: .* unknown instruction"),
        (f"{CUDA}RUN <<END\na", "Dockerfile:2: .* unterminated heredoc"),
        (f"{CUDA}COPY a", "Dockerfile:2: .* lacks an argument"),
        (f'{CUDA}ENV A="b', "Dockerfile:2: .* quote"),
        (f'{CUDA}USER "a b"', "Dockerfile:2: .* USER"),
        ("RUN a", "Dockerfile:1: .* before any FROM"),
        ("# nothing", "has no FROM"),
    ],
)
def test_what_docker_refuses_is_refused(read, text, message):
    with pytest.raises(BadInput, match=message):
        read(text)


def test_cog(read):
    text = """
    build:
      gpu: true
      cuda: 12.1.1
      python_version: 3.10
      system_packages: [sox]
      python_packages: [a==1]
      sdk_version: 0.18.0
      run:
        - pip install a==2 && curl -o /bin/get https://a.example/get
        - {command: fetch, mounts: [{type: secret, id: a}]}
    environment: [A=b]
    run: run.py:Runner
    concurrency: {max: 2}
    """
    found = read(text, name="cog.yaml")
    assert found.hints == {"cuda": "12.1", "python": "3.10"}
    assert found.keys == {
        "packages": ["a==2", "cog==0.18.0"],
        "apt": ["sox", "curl"],
        "env": {"A": "b"},
        "copy": {"..": "/src"},
        "workdir": "/src",
        "run": ["curl -o /bin/get https://a.example/get"],
    }
    assert all(
        it in found.said for it in ("fetch, since it may read a secret", "run.py:Runner", "`concurrency`")
    )


@pytest.mark.parametrize(
    ("text", "listed"),
    [
        (f"{CUDA}ENV HF_TOKEN {HF}", "HF_TOKEN"),
        (f"{CUDA}ENV PGPASSWORD={WORD}", "PGPASSWORD"),
        (f"{CUDA}ENV PGPASSWORD=a {WORD}", "cannot read"),
        (f"{CUDA}LABEL note={GITHUB}", "note"),
        (f"{CUDA}ARG TOKEN={WORD}\nRUN fetch $TOKEN", "fetch ... TOKEN"),
        (f"ARG TOKEN={WORD}\n{CUDA}RUN pip install a==${{TOKEN}}", "TOKEN"),
        (f"{CUDA}ARG TOKEN={WORD}\nENV A=x$TOKEN\nENV B=$A\nLABEL c=$B\nWORKDIR /$B", "B,"),
        (f"{CUDA}RUN fetch ${{TOKEN:-{WORD}}}", "TOKEN"),
        (f"{CUDA}ENV A=${{TOKEN:-{WORD}}}", "A,"),
        (f"{CUDA}RUN mysql -p{WORD} && wandb login {WORD} && echo {WORD} > a", "wandb"),
        (f"{CUDA}RUN PGPASSWORD={WORD} psql && fetch {noise(32)}", "PGPASSWORD"),
        (f"{CUDA}RUN fetch {noise(32)}", "fetch"),
        (f"{CUDA}RUN export API_KEY={WORD} && python3 get.py $API_KEY", "API_KEY"),
        (f"{CUDA}RUN echo root:{WORD} | chpasswd", "Dockerfile:2"),
        (f"{CUDA}RUN cat <<EOF > a\npassword: {WORD}\nEOF", "Dockerfile:2"),
        (f"{CUDA}RUN curl -L https://me:{WORD}@host.example/m.bin | tar x", "host.example"),
        (f"{CUDA}RUN curl -O https://host.example/{noise(32)}/m.bin", "host.example"),
        (f"{CUDA}ADD https://me:{WORD}@host.example/m.bin /", "host.example"),
        (f"{CUDA}RUN git clone https://me:{WORD}@host.example/a && pip install ./a", "host.example"),
        (f"{CUDA}RUN pip install git+https://me:a/{WORD}@host.example/a", "host.example"),
        (f"{CUDA}RUN pip install a -i https://host.example/{noise(32)}/simple", "host.example"),
        (f"{CUDA}RUN pip install a --proxy me:{WORD}@host.example", "'a'"),
        (f"{CUDA}HEALTHCHECK CMD curl -u me:{WORD} localhost", "HEALTHCHECK"),
        (f'{CUDA}CMD ["serve", "--api-key", "{WORD}"]', "CMD"),
        (f"{CUDA}COPY deploy* /root/.ssh/", "COPY of deploy_key"),
    ],
    ids=lambda text: "",
)
def test_a_credential_is_named_and_never_shown(read, text, listed):
    try:
        found = read(text, {"deploy_key": pem()})
        said = f"{found.keys} {found.left}"
    except BadInput as error:
        said = str(error)
    assert listed in said
    assert not any(it in said for it in (WORD, HF, GITHUB, noise(32), "../deploy_key"))
