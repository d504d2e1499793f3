"""Commands such as `uv run`, which only lead into an environment. In our image every command is in it."""

import re

SHELLS = ("sh", "bash", "dash", "zsh")
CONDAS = ("conda", "mamba", "micromamba")

_RUNNERS = ("uv", "poetry", "pipenv", "pdm", "pixi", *CONDAS)
_WITH_VALUE = re.compile(
    r"-[npPCewu]|--(name|prefix|root-prefix|cwd|python|project|directory|package|env-file|environment|index"
    r"|(no-)?extra|(no-|only-)?group|with(-editable|-requirements)?|cache-dir|link-mode|manifest-path)"
)
_ACTIVATES = re.compile(
    r"(source|\.) (\S*/)?(activate|(conda|mamba)\.sh)\b|(\S*/)?(conda|mamba|micromamba) (de)?activate\b"
)
_ENTRYPOINTS = ("/opt/nvidia/nvidia_entrypoint.sh", "/usr/local/bin/_entrypoint.sh")


def without_launcher(words: list[str]) -> tuple[int, int, list[str]]:
    """Return the start and the end of the launcher among a command's words, and what takes its place."""
    if _ACTIVATES.match(" ".join(words)):
        return 0, len(words), ["true"]
    names = [word.rpartition("/")[2] for word in words]
    runners = (at for at, name in enumerate(names) if name in _RUNNERS and words[at + 1 : at + 2] == ["run"])
    if (first := next(runners, None)) is not None:
        stop = first + 2
    elif names[:1] == ["sudo"] or (words and words[0] in _ENTRYPOINTS):
        first, stop = 0, 1
    else:
        return 0, 0, []
    while words[stop:] and words[stop].startswith("-") and words[stop] != "-m":
        stop += 2 if _WITH_VALUE.fullmatch(words[stop]) else 1
    is_for_python = words[stop:] and (words[stop] == "-m" or words[stop].endswith(".py"))
    return first, min(stop, len(words)), ["python"] if is_for_python and names[first] == "uv" else []
