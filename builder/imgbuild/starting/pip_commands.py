"""The arguments of `pip install`, as keys of a spec."""

import posixpath
import re
from collections.abc import Iterable

from imgbuild.net.credentials import redact
from imgbuild.spec.credentials import masked
from imgbuild.starting.findings import Findings, from_images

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
