"""A stage's variables and commands, less what only its own Python, CUDA or build needed."""

import re

from imgbuild.project.docker.launchers import without_launcher
from imgbuild.project.docker.shell import SECRET, Shell, Variables, is_known, joined
from imgbuild.project.docker.stage import SYSTEM_FOLDERS, VENV, Missing, Stage
from imgbuild.project.findings import Findings
from imgbuild.spec import values
from imgbuild.spec.credentials import Place, has_credential
from imgbuild.spec.text import Invalid, shown

_FOR_THE_BUILD = re.compile(
    r"DEBIAN_FRONTEND|DEBCONF_\w+|APT_\w+|(?i:(https?|ftp|all|no)_proxy)|MAX_JOBS|CMAKE_(PREFIX_PATH|BUILD_\w+)"
    r"|CUDA_(HOME|PATH|ROOT|VERSION|TOOLKIT_ROOT_DIR)|CUDNN_(VERSION|PATH)|CUDACXX|NV_\w+|NVIDIA_REQUIRE_\w+"
    r"|TORCH_(CUDA_ARCH_LIST|NVCC_FLAGS)|FORCE_CUDA|SETUPTOOLS_USE_DISTUTILS|PYTHON(HOME|USERBASE)|BASH_ENV"
    r"|VIRTUAL_ENV|(PIP|PIPX|PIPENV|UV|POETRY|PDM|CONDA|MAMBA|PYENV)_\w+"
)
_SEARCH_PATHS = {"PATH": "path", "LD_LIBRARY_PATH": "library_paths"}
_OWN_FOLDERS = re.compile(r"/usr/local/(cuda|nvidia).*|.*/(\.local/bin|\.?poetry.*|(site|dist)-packages.*)")
_NEEDS_A_LAUNCHER = re.compile(
    r"\b((uv|poetry|pipenv|conda|mamba|micromamba) (run|activate)|source activate)\b"
)


def is_for_the_build(variable: str) -> bool:
    return bool(_FOR_THE_BUILD.fullmatch(variable))


def add_variables(found: Findings, stage: Stage, missing: list[str]) -> None:
    """Fill `env`, `path`, `library_paths` and `labels`. `missing` lists the paths that our image lacks."""

    def is_there(folder: str) -> bool:
        is_missing = any(f"{folder}/".startswith(f"{it}/") for it in missing)
        return not (is_missing or _OWN_FOLDERS.fullmatch(folder) or stage.python_folder(folder))

    dropped = []
    for name, where in stage.set_at.items():
        value = stage.env[name]
        if SECRET in value:
            found.withhold(name, where)
        elif name in _SEARCH_PATHS:
            folders = [joined("/", it) for it in value.split(":") if it.startswith("/")]
            if own := [it for it in folders if is_there(it) and not SYSTEM_FOLDERS.fullmatch(it)]:
                found.add(_SEARCH_PATHS[name], *own)
        elif name in ("PYTHONPATH", "LD_PRELOAD"):
            if own := [it for it in value.split(":") if it and is_there(it)]:
                _set(found, "env", name, ":".join(own), where)
        elif is_for_the_build(name):
            dropped.append(name)
        else:
            _set(found, "env", name, VENV if stage.python_folder(value) == value else value, where)
    if dropped:
        where = stage.set_at[dropped[0]].rpartition(":")[0]
        found.left.append(f"{where}: {', '.join(dropped)}, which served its own Python, CUDA or build")
    for name, (value, where) in stage.labels.items():
        if SECRET in value:
            found.withhold(name, where)
        else:
            _set(found, "labels", name, value, where)


def _set(found: Findings, key: str, name: str, value: str, where: str) -> None:
    try:
        (values.env_name if key == "env" else values.label_name)(name)
        found.set_variable(key, name, values.single_line(value), where)
    except Invalid as fault:
        found.left.append(f"{where}: {shown(name)}, since {fault.message}")


def add_commands(found: Findings, stage: Stage) -> list[str]:
    """Fill `entrypoint` and `cmd`. Returns the steps that a script among them needs."""
    steps = []
    for key, (typed, where) in stage.commands.items():
        if has_credential(" ".join(typed), Place.LOGINS):
            found.left.append(f"{where}: {key.upper()}, which holds a credential; have it read a variable")
        elif typed and isinstance(stage.find(joined(stage.workdir, typed[0])), Missing):
            found.left.append(f"{where}: {key.upper()}, whose program {shown(typed[0])} is left out")
        elif any(re.search("[\n\t]", it) for it in _command(stage, typed)):
            found.left.append(f"{where}: {key.upper()}, which has a line break or a tab; put it in a script")
        elif words := _command(stage, typed):
            found.keys[key] = words
            for word in " ".join(words).split():
                path = joined(stage.workdir, word)
                writers = (it.command.text for it in stage.steps if path in it.command.outputs)
                if word.endswith(".sh") and (script := stage.text_at(path) or "\n".join(writers)):
                    steps += _for_script(found, stage, script, f"{where}: {word}")
    return steps


def _command(stage: Stage, typed: list[str]) -> list[str]:
    first, stop, instead = without_launcher(typed)
    words = [stage.relocated(it) for it in (*typed[:first], *instead, *typed[stop:])]
    for at in range(2, len(words)):
        if words[at - 1].startswith("-") and words[at - 1].endswith("c") and "sh" in " ".join(words[:at]):
            # Other variables are read when a container starts, and may be set then.
            known = Variables(
                {k: v for k, v in stage.env.items() if is_for_the_build(k) or stage.python_folder(v)}
            )
            script = re.sub(r"\$\{(\w+)\}|\$(\w+)", lambda it: known.get(it[1] or it[2]) or it[0], words[at])  # noqa: B023
            script = script if is_known(script) else words[at]
            script = Shell(stage, Variables(stage.env), stage.workdir).rewritten(script)
            words[at] = re.sub(r"^(true (&&|;) )+", "", re.sub(r"\t| {2,}(?=[^'\"]*$)", " ", script))
    return words


def _for_script(found: Findings, stage: Stage, script: str, what: str) -> list[str]:
    """A script cannot be rewritten, so it gets what it asks for: its environment's folder, or uv."""
    launcher = _NEEDS_A_LAUNCHER.search(script)
    if launcher and launcher[0] == "uv run":
        found.add("packages", "uv")
        found.keys.setdefault("env", {}).update(UV_NO_SYNC="1", UV_PROJECT_ENVIRONMENT=VENV)
    elif launcher:
        found.left.append(f"{what} calls `{launcher[0]}`, which the image lacks and needs not; take that out")
    folders = (it for it in dict.fromkeys(stage.pythons) if it != VENV and re.fullmatch(r"[\w./-]+", it))
    named = (it for it in folders if f"{it.rpartition('/')[2]}/bin/" in script)
    return [
        f"mkdir -p {joined(it, '..')} && ln -sT {VENV} {it}".removeprefix("mkdir -p / && ") for it in named
    ]
