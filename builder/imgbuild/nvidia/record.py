"""stack.json: an image's record of the stack that it should hold."""

from __future__ import annotations

import json
from types import MappingProxyType
from typing import Mapping, NamedTuple

from imgbuild.nvidia.libraries import LIBRARIES

STACK_FILE = "/opt/imgbuild/stack.json"
_FORMAT = 1
# A file for `imgbuild-check --stack` may be written by hand.
_OPTIONAL: dict[str, object] = {
    "format": _FORMAT,
    "name": "",
    "cudnn": None,
    "python": "",
    "gpus": (),
    "probes": {},
    "named": None,
    "imports": (),
    "overridden": (),
    "accept": {},
    "has_nvcc": False,
}
_ABOUT_CUDA = {
    *(f"files.{name}" for name in ("stack", "intact", "copies", "driver", "search-path", "architectures")),
    *(
        f"load.{name}"
        for name in ("nvcc", "ptxas", "targets", "replaced-path", *(it.name for it in LIBRARIES))
    ),
}


def can_be_accepted(check_id: str) -> bool:
    """Tell whether a spec's `accept` may name this check."""
    return not check_id.startswith(("gpu.", "probe.")) and check_id not in _ABOUT_CUDA


class StackRecord(NamedTuple):
    name: str
    flavor: str
    cuda: str
    cudnn: str | None
    python: str
    driver: str
    packages: dict[str, str]
    gpus: tuple[str, ...]
    """The architectures in the spec's `gpus`."""
    tested_on: tuple[str, ...]
    probes: dict[str, str]
    named: tuple[str, ...] | None = None
    """The packages that the spec asks for, which must import. Older images do not say."""
    imports: tuple[str, ...] = ()
    overridden: tuple[str, ...] = ()
    """The packages for which the spec replaces what others declare."""
    accept: Mapping[str, str] = MappingProxyType({})
    has_nvcc: bool = False

    @property
    def required_gpus(self) -> list[str]:
        return list(dict.fromkeys([*self.gpus, *self.tested_on]))

    def dump(self) -> bytes:
        fields = {"format": _FORMAT, **self._asdict(), "accept": dict(self.accept)}
        return json.dumps(fields, indent=1, ensure_ascii=False).encode() + b"\n"

    @classmethod
    def parse(cls, data: bytes) -> StackRecord:
        """Read a record, or raise ValueError with the reason."""
        try:
            found = {**_OPTIONAL, **json.loads(data)}
            if found["format"] != _FORMAT:
                raise ValueError(f"its format is {found['format']}, and this probe reads {_FORMAT}")
            for key in ("name", "flavor", "cuda", "python", "driver"):
                if not isinstance(found[key], str):
                    raise KeyError(key)
            return cls(
                name=found["name"],
                flavor=found["flavor"],
                cuda=found["cuda"],
                cudnn=found["cudnn"],
                python=found["python"],
                driver=found["driver"],
                packages=dict(found["packages"]),
                gpus=tuple(found["gpus"]),
                tested_on=tuple(found["tested_on"]),
                probes=dict(found["probes"]),
                named=None if found["named"] is None else tuple(found["named"]),
                imports=tuple(found["imports"]),
                overridden=tuple(found["overridden"]),
                accept=dict(found["accept"]),
                has_nvcc=bool(found["has_nvcc"]) or found["flavor"] == "devel",
            )
        except (KeyError, TypeError) as error:
            raise ValueError(f"{error} is missing or wrong") from None
