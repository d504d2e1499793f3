"""Reads a Dockerfile on nvidia/cuda or pytorch/pytorch, and the arguments of `pip install`, for init."""

import io
import json
import os
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator

from dockerfile_parse import DockerfileParser

from imgbuild.host.credentials import redact
from imgbuild.host.platforms import DISTRIBUTIONS
from imgbuild.project.findings import Findings, from_images, quoted
from imgbuild.spec.credentials import (
    Place,
    has_credential,
    holds_credentials,
    is_credential,
    is_secret_name,
    masked,
)

_INDEXES = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links")
_WITH_VALUE: tuple[str, ...] = (
    *_INDEXES,
    "-r",
    "--requirement",
    "-c",
    "--constraint",
    "--timeout",
    "--retries",
    "--trusted-host",
    "--proxy",
)
_WITH_VALUE += (
    "--default-timeout",
    "--cache-dir",
    "--progress-bar",
    "--root-user-action",
    "--python",
    "-t",
    "--target",
)
_MATTERS = ("--no-deps", "--no-binary", "-c", "--constraint", "-t", "--target", "--config-settings")
_CUDA_IMAGE = re.compile(r"(?:.*/)?nvidia/cuda:(\d+\.\d+)[\d.]*(?:-(cudnn)(\d*))?-(\w+)-([a-z]+)([\d.]+).*")
_TORCH_IMAGE = re.compile(r"(?:.*/)?pytorch/pytorch:([\d.]+)-cuda(\d+\.\d+)-cudnn(\d+)-(\w+).*")
_PIP = re.compile(r"(?:\S*/)?(?:python[\d.]* -m |uv )?pip[\d.]* (?:-\S+ )*install\b")
_APT = re.compile(r"apt(?:-get)? (?:-\S+ )*install\b")
# What the image does by itself, or what the project's own files are read for.
_ROUTINE = re.compile(
    r"apt(-get)? (-\S+ )*(update|upgrade|clean|autoremove|autoclean)"
    r"|rm -\w+ /(var/(lib/apt|cache)|root/\.cache|tmp/)"
    r"|ln -s\w* \S*(python|pip)|update-alternatives .*python|set -"
    r"|pip\d? cache|uv sync|poetry (install|config)"
    r"|python[\d.]* -m venv|useradd|adduser|groupadd|addgroup|chown"
)
_OWN_VARIABLES = re.compile(r"DEBIAN_FRONTEND|CUDA_(HOME|PATH|VERSION)|VIRTUAL_ENV|(PIP|UV|POETRY|CONDA)_\w+")
_INSTRUCTIONS = {"RUN", "COPY", "ADD", "USER", "EXPOSE", "HEALTHCHECK", "VOLUME", "STOPSIGNAL", "ONBUILD"}
_INSTRUCTIONS |= {"CMD", "ENTRYPOINT", "WORKDIR"}
_OWN_FOLDERS = re.compile(
    r"\$|/usr/local/(cuda|nvidia)|/opt/(conda|venv)|.*/\.?venv/|(/usr(/local)?)?/s?bin$|$"
)


def add_pip_install(found: Findings, arguments: Iterable[str], where: str) -> None:
    names, index = [], ""
    words = iter(arguments)
    for word in words:
        option, _, value = word.partition("=") if word.startswith("--") else (word, "", "")
        value = value or (next(words, "") if option in _WITH_VALUE else "")
        if option in ("-r", "--requirement"):
            _add_path(found, "requirements", value, where)
        elif option in _INDEXES:
            index = value
        elif option in _MATTERS:
            found.left.append(f"{where}: pip's option {option}")
        elif re.match(r"[./]", word):
            _add_path(found, "packages", word, where)
        elif "$" in word or redact(word) != word:
            found.left.append(f"{where}: {masked(word)}, which has a variable or a login")
        elif not word.startswith("-") and word not in ("pip", "setuptools", "wheel", "uv", "poetry"):
            found.add("packages", word)
            names.append(re.split(r"[^\w.-]", word)[0])
    if masked(index) == index and re.match(r"https://download\.pytorch\.org/whl/cu\d+", index):
        found.torch_index = re.sub(r"/torch_stable\.html$|/$", "", index)
    elif index and (masked(index) != index or "$" in index or not names):
        found.left.append(f"{where}: the index {masked(index)}; name it under `indexes`")
    elif index:
        for name in names:
            found.set("indexes", name, index)


def _add_path(found: Findings, key: str, path: str, where: str) -> None:
    """Find in the project what a command names by its path in a container."""
    path, bracket, extras = path.partition("[")
    parts = posixpath.normpath(path).split("/")
    tails = ("/".join(parts[start:]) or "." for start in range(len(parts) + 1))
    usable = (it for it in tails if not it.startswith(("/", "..")) and (found.folder / it).exists())
    tail = next((it for it in usable if key == "packages" or (found.folder / it).is_file()), None)
    is_whole = tail == "." and path.strip("./") and path.rstrip("/") != found.keys.get("workdir")
    if tail is None or is_whole:
        found.left.append(f"{where}: {path}, which is not in the project")
    else:
        found.add(key, from_images(tail) + bracket + extras)


def read_dockerfile(found: Findings, name: str) -> None:
    """Read the last stage, and those that it starts from."""
    text = found.text_of(name)
    parser = DockerfileParser(fileobj=io.BytesIO(text.encode()))
    stages: list[list[tuple[str, str, str, dict[str, str]]]] = []
    named: dict[str, int] = {}
    secrets: dict[str, str] = {}
    for line, context in zip(parser.structure, parser.context_structure, strict=True):
        instruction, value = line["instruction"], line["value"]
        own = context.line_args | context.line_envs | context.line_labels
        hidden = _secrets_among(own, value, secrets)
        secrets = {k: v for k, v in secrets.items() if k not in own} | hidden
        if instruction == "FROM":
            words = [word for word in value.split() if not word.startswith("--")]
            base = _expanded(words[0], _first_arguments(parser)) if words else ""
            stages.append([*stages[named[base]]] if base in named else [("FROM", base, name, {})])
            named[words[-1] if words else ""] = len(stages) - 1
        elif stages and instruction != "COMMENT":
            variables = _first_arguments(parser) | {k: v for k, v in context.args.items() if v} | context.envs
            where = f"{name}:{line['startline'] + 1}"
            stages[-1] += [("SECRET", it, where, {}) for it in hidden]
            known = own if instruction in ("ENV", "LABEL") else variables
            stages[-1].append(
                (instruction, value, where, {k: v for k, v in known.items() if k not in secrets})
            )
    if not stages or not _read_base(found, stages[-1][0][1]):
        found.left.append(f"{name}, which starts from neither nvidia/cuda nor pytorch/pytorch")
        return
    for step in stages[-1][1:]:
        try:
            _read_step(found, *step)
        except ValueError:
            found.left.append(f"{step[2]}: {_quoted_line(*step[:2])}")


def _secrets_among(own: dict[str, str], line: str, secrets: dict[str, str]) -> dict[str, str]:
    """Pick those of a line's variables that are credentials, or that an earlier one was expanded into."""
    used = [secrets[name] for name in re.findall(r"\$\{?(\w+)", line) if name in secrets]
    return {
        name: text
        for name, text in own.items()
        if is_credential(name, text) or any(it in text for it in used)
    }


def _quoted_line(instruction: str, value: str) -> str:
    """The parser takes each line of a here-document for an instruction, and such a line may hold anything."""
    if instruction in _INSTRUCTIONS:
        return f"{instruction} {quoted(value)}"
    return "a line of a here-document"


def _first_arguments(parser: DockerfileParser) -> dict[str, str]:
    """Return the ARGs before the first FROM, which every stage may use."""
    found: dict[str, str] = {}
    for line in parser.structure:
        if line["instruction"] == "FROM":
            break
        if line["instruction"] == "ARG":
            found |= dict(re.findall(r"""(\w+)=["']?([^\s"']*)""", line["value"]))
    return found


def _expanded(text: str, variables: dict[str, str]) -> str:
    """Expand variables. A secret one is not among them, and its default is not taken."""
    text = re.sub(
        r"\$\{(\w+):?-[^}]*\}", lambda it: f"${{{it[1]}}}" if is_secret_name(it[1]) else it[0], text
    )
    pattern = r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})"
    return re.sub(pattern, lambda it: variables.get(it[1] or it[2]) or it[3] or it[0], text)


def _read_base(found: Findings, base: str) -> bool:
    if image := _CUDA_IMAGE.fullmatch(base):
        cuda, has_cudnn, cudnn, flavor, distro, version = image.groups()
        cudnn = cudnn or ("9" if has_cudnn else "")
        pythons = (it.python for it in DISTRIBUTIONS.values() if (it.distro, it.version) == (distro, version))
        if python := next(pythons, None):
            found.keys["python"] = python
    elif image := _TORCH_IMAGE.fullmatch(base):
        torch, cuda, cudnn, flavor = image.groups()
        found.add("packages", f"torch=={torch}", "numpy", *_imported(found, "torchvision", "torchaudio"))
    else:
        return False
    found.keys |= {"cuda": cuda} | ({"cudnn": cudnn} if cudnn else {})
    found.keys |= {"flavor": "devel"} if flavor == "devel" else {}
    return True


def _imported(found: Findings, *modules: str) -> list[str]:
    """Keep those of the base's packages that the project's code imports."""
    paths = (path for depth in range(4) for path in found.folder.glob("[!.]*/" * depth + "*.py"))
    code = b"\n".join(path.read_bytes() for path in paths if path.is_file())
    return [it for it in modules if re.search(rf"(?m)^\s*(from|import) .*\b{it}\b".encode(), code)]


def _read_step(found: Findings, instruction: str, value: str, where: str, variables: dict[str, str]) -> None:
    keys, plain = found.keys, _expanded(value, variables)
    if instruction == "SECRET":
        found.withhold(value, where)
    elif instruction == "RUN" and "<<" not in value:
        for command in _commands(re.sub(r"^(--\S+\s+)*", "", plain)):
            _read_command(found, command, where)
    elif instruction == "ENV":
        for name, text in variables.items():
            _read_variable(found, name, text, where)
    elif instruction == "LABEL":
        for name, text in variables.items():
            found.set_variable("labels", name, text, where)
    elif instruction == "WORKDIR":
        keys["workdir"] = posixpath.normpath(posixpath.join(keys.get("workdir", "/"), plain.strip("\"'")))
    elif instruction == "USER" and "$" not in plain:
        keys["user"] = None if plain in ("root", "0") else plain
    elif instruction == "EXPOSE" and "$" not in plain:
        found.add("expose", *plain.split())
    elif instruction in ("CMD", "ENTRYPOINT"):
        words = ["/bin/sh", "-c", value] if (array := _array(value)) is None else array
        if has_credential(" ".join(words), Place.LOGINS):
            found.left.append(f"{where}: {instruction}, which holds a credential; have it read a variable")
            words = []
        keys[instruction.lower()] = words
    elif instruction in ("COPY", "ADD") and not re.search(r"--from|://|<<|\$", plain):
        rest = re.sub(r"^(--\S+\s+)*", "", plain)
        _read_copy(found, _array(rest) or shlex.split(rest), where)
    elif instruction not in ("ARG", "SHELL", "MAINTAINER"):
        raise ValueError


def _array(value: str) -> list[str] | None:
    try:
        words = json.loads(value)
    except (ValueError, RecursionError):
        return None
    return list(map(str, words)) if isinstance(words, list) else None


def _commands(script: str) -> Iterator[list[str]]:
    """Split a shell line at && and ;."""
    if (words := _array(script)) is not None:
        yield words
        return
    for command in re.findall(r"""(?:"[^"]*"|'[^']*'|[^;&]|(?<=>)&|&(?!&))+""", script.replace("&&", ";")):
        if words := shlex.split(command, comments=True):
            yield words


def _read_command(found: Findings, words: list[str], where: str) -> None:
    variables = []
    while re.match(r"\w+=|sudo$", words[0]) and words[1:]:
        variables.append(words.pop(0))
    text = " ".join(words)
    arguments = words[words.index("install") + 1 :] if "install" in words else []
    if {"|", "||", ">", ">>"} & set(words) or not (_APT.match(text) or _PIP.match(text)):
        command = " ".join([text, *(it for it in variables if is_secret_name(it.partition("=")[0]))])
        found.left += [] if _ROUTINE.match(text) else [f"{where}: RUN {quoted(command)}"]
    elif _APT.match(text):
        for name in (word for word in arguments if not word.startswith("-")):
            found.add_apt(name)
    else:
        add_pip_install(found, arguments, where)
        names = [it.partition("=")[0] for it in variables if not _OWN_VARIABLES.match(it)]
        found.left += [f"{where}: {name} for a build; set it under `source`" for name in names]


def _read_variable(found: Findings, name: str, text: str, where: str) -> None:
    if name in ("PATH", "LD_LIBRARY_PATH"):
        if folders := [folder for folder in text.split(":") if not _OWN_FOLDERS.match(folder)]:
            found.add("path" if name == "PATH" else "library_paths", *folders)
    elif not _OWN_VARIABLES.fullmatch(name):
        found.set_variable("env", name, text.strip(":") if name == "PYTHONPATH" else text, where)


def _read_copy(found: Findings, words: list[str], where: str) -> None:
    *patterns, target = words
    into = "/" if target.endswith(("/", ".")) or len(patterns) > 1 else ""
    target = posixpath.normpath(posixpath.join(found.keys.get("workdir", "/"), target)).rstrip("/") + into
    for pattern in (posixpath.normpath(it).lstrip("/") for it in patterns):
        paths = sorted(found.folder.glob(pattern)) if pattern not in (".", "") else [found.folder]
        if not paths or pattern.startswith(".."):
            found.left.append(f"{where}: COPY of {pattern}, which is not in the project")
            continue
        for path in paths:
            name = path.relative_to(found.folder).as_posix()
            # An entry of its own would put it into the image.
            with os.scandir((real := path.resolve()).parent) as listing:
                is_secret = any(holds_credentials(name, it) for it in listing if it.name == real.name)
            if is_secret:
                found.left.append(f"{where}: COPY of {name}, which holds a credential; mount it at run time")
            else:
                found.set("copy", from_images(name), target or "/")
