"""stack.json: an image's record of the stack that it should hold."""

from __future__ import annotations

import json
from typing import NamedTuple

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
}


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

    @property
    def required_gpus(self) -> list[str]:
        return list(dict.fromkeys([*self.gpus, *self.tested_on]))

    def dump(self) -> bytes:
        return (
            json.dumps({"format": _FORMAT, **self._asdict()}, indent=1, ensure_ascii=False).encode() + b"\n"
        )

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
            )
        except (KeyError, TypeError) as error:
            raise ValueError(f"{error} is missing or wrong") from None
