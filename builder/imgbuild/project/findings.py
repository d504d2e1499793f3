"""What a project's files say about its image: its requirements, its Python, and how its code gets in."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from imgbuild.errors import BadInput
from imgbuild.spec import limits
from imgbuild.spec.credentials import is_credential, is_secret_name, masked
from imgbuild.spec.reading import read_yaml
from imgbuild.spec.text import Invalid, read_text

# A command that may have a password among its words, where no name marks it.
_MAY_LOG_IN = re.compile(
    r"(?i)token(?!iz)|secret|pass|pw|key|auth|log.?in|cred|licen[cs]e|netrc|user|\b(echo|printf)\b|\w:\S+@"
    r"|(?<!mkdir)\s-(?-i:[aupw])"
)


@dataclass
class Findings:
    """Paths start from `folder`, the project's."""

    folder: Path
    read: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    """What could not be carried over."""
    keys: dict[str, Any] = field(default_factory=dict)
    """As the spec will have them."""
    hints: dict[str, str] = field(default_factory=dict)
    """The `cuda`, `cudnn`, `flavor` and `python` that the authors used. Each gives way to the packages."""
    preferred: dict[str, str] = field(default_factory=dict)
    """The versions of packages that a Dockerfile's base holds. They too give way."""
    installs_unseen: bool = False
    """Whether a Dockerfile's base, or a step such as `make install`, brings packages that are not known."""

    @property
    def own_entry(self) -> str:
        """The entry of `packages` that installs the project itself, with its extras, if there is one."""
        entries = (it.partition(" ")[0] for it in self.keys.get("packages", ()))
        return next((it for it in entries if it.partition("[")[0] == ".."), "")

    @property
    def installs_itself(self) -> bool:
        return bool(self.own_entry)

    def add(self, key: str, *entries: str) -> None:
        self.keys[key] = list(dict.fromkeys([*self.keys.get(key, []), *entries]))

    def set(self, key: str, name: str, value: str) -> None:
        self.keys.setdefault(key, {})[name] = value

    def set_variable(self, key: str, name: str, value: str, where: str) -> None:
        """Set a variable or a label, unless it is a credential or awaits one."""
        if is_credential(name, value) or (not value and is_secret_name(name)):
            self.withhold(name, where)
        else:
            self.set(key, name, value)

    def withhold(self, name: str, where: str) -> None:
        self.left.append(f"{where}: {name}, which may be a secret; pass it with `imgbuild run -e`")

    def text_of(self, name: str) -> str:
        self.read.append(name)
        with blaming(name):
            return read_text(self.folder / name, limits.REQUIREMENTS_BYTES)

    def yaml_of(self, name: str) -> dict[str, Any]:
        """Read a YAML map with every value as text, so that 3.10 stays 3.10."""
        self.read.append(name)
        document = read_yaml(self.folder / name)
        if not isinstance(document, dict):
            raise BadInput(f"{name} is not a map of keys", "Fix it, or move it away.")
        return document


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Give the block's bad value the file, or the option, that it came from."""
    try:
        yield
    except Invalid as fault:
        raise BadInput(fault.cause, fault.remedy, origin=where) from None


def quoted(command: str) -> str:
    """Quote a command for the list of what is left. Of one that may log in, give only names and places."""
    text = masked(" ".join(command.split()))
    if _MAY_LOG_IN.search(re.sub(r"://\*+@", "", text)):
        names = re.findall(r"(?:\$\{?|(?<!\S)(?=\w+=))([A-Z][A-Z_]*)\b", text)
        program = re.findall(r"^[\w./*{-]+", text)
        places = re.findall(r"(?<=> )[~/]\S+|https?://[\w.*@-]+", text)
        text = " ".join(dict.fromkeys([*program, "...", *filter(is_secret_name, names), *places]))
    return text if len(text) <= 100 else f"{text[:97]}..."


def from_images(path: str) -> str:
    """Spell one of the project's paths as a spec in images/ names it."""
    return "/".join(["..", *(part for part in path.split("/") if part not in ("", "."))])
