"""What a project's files say about its image."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from imgbuild.errors import BadInput
from imgbuild.spec import limits, values
from imgbuild.spec.problems import Invalid, shown
from imgbuild.spec.text import read_text

# The image has its own Python and CUDA.
_NOT_FROM_APT = re.compile(
    r"python[\d.]*(-(pip|venv|dev|distutils|setuptools|wheel|is-python3))?|cuda-.*|lib(cudnn|nccl|cublas).*"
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
    torch_index: str = ""
    """PyTorch's own index, which is needed only if the default one lacks that build."""

    def add(self, key: str, *entries: str) -> None:
        self.keys[key] = list(dict.fromkeys([*self.keys.get(key, []), *entries]))

    def set(self, key: str, name: str, value: str) -> None:
        self.keys.setdefault(key, {})[name] = value

    def add_apt(self, name: str) -> None:
        if python := re.fullmatch(r"python(3\.\d+)", name):
            self.keys["python"] = python[1]
        if not _NOT_FROM_APT.fullmatch(name):
            try:
                # A version is that of another distribution.
                self.add("apt", values.apt_package(name.partition("=")[0]))
            except Invalid:
                self.left.append(f"the OS package {shown(name)}")

    def text_of(self, name: str) -> str:
        self.read.append(name)
        try:
            return read_text(self.folder / name, limits.REQUIREMENTS_BYTES)
        except Invalid as fault:
            raise BadInput(f"{name}: {fault.message}", fault.remedy) from None

    def yaml_of(self, name: str) -> dict[str, Any]:
        """Read a YAML map with every value as text, so that 3.10 stays 3.10."""
        try:
            document = yaml.load(self.text_of(name), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise BadInput(f"{name} is not YAML: {' '.join(str(error).split())}", "Mend that line.") from None
        if not isinstance(document, dict):
            raise BadInput(f"{name} is not a map of keys", "Mend it, or move it away.")
        return document


def from_images(path: str) -> str:
    """Spell one of the project's paths as a spec in images/ names it."""
    return "/".join(["..", *(part for part in path.split("/") if part not in ("", "."))])
