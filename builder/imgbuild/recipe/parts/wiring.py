"""Registers NVIDIA's folders with the loader, and leaves the image's description in /opt/imgbuild."""

import re
from dataclasses import dataclass

from imgbuild.frameworks.tables import substitutes_among
from imgbuild.lock.model import Lock, Stack
from imgbuild.nvidia.gpus import gpu_architecture
from imgbuild.nvidia.record import StackRecord
from imgbuild.recipe.config import DRIVER_PATH
from imgbuild.recipe.folders import Files
from imgbuild.recipe.part import Draft, Job, Part
from imgbuild.recipe.tools import json_file, tool_files
from imgbuild.spec.model import Spec

_COMMAND = ("tools/image/wire.py", "image")
"""The script and its argument, as paths in the context."""


def host_compiler(stack: Stack) -> str | None:
    """Return the version of the g++ that the lock chose for nvcc."""
    return next((m[1] for name in stack.system if (m := re.fullmatch(r"g\+\+-(\d+)", name))), None)


@dataclass
class Wiring(Part):
    spec: Spec
    lock: Lock
    stack: Stack
    name = "wiring"

    def variables(self) -> dict[str, object]:
        return {"wiring_command": _COMMAND}

    def add_to(self, draft: Draft, job: Job) -> None:
        files = tool_files("image") | self.context_files()
        draft.add("loader wiring", [job.script("Wiring the loader", files, _COMMAND, draft)])

    def context_files(self) -> Files:
        spec, stack = self.spec, self.stack
        record = StackRecord(
            name=spec.name,
            flavor=spec.flavor,
            cuda=stack.cuda,
            cudnn=stack.cudnn,
            python=stack.python,
            driver=stack.driver,
            packages=stack.packages,
            gpus=tuple(map(gpu_architecture, spec.gpus)),
            tested_on=tuple(map(gpu_architecture, spec.tested_on)),
            probes=spec.probes,
            named=self._named(),
            imports=spec.imports,
            overridden=tuple(sorted({package.name for package in spec.overrides})),
            accept=spec.accept,
            has_nvcc=self.compiler is not None,
        )
        wiring = {
            "cuda": stack.cuda,
            "wheels": [wheel.name for wheel in stack.wheels if wheel.role in ("cuda", "cudnn")],
            "compiler": self.compiler,
            "library_paths": [*DRIVER_PATH.split(":"), *spec.library_paths],
        }
        return {
            "image/constraints.txt": "".join(f"{line}\n" for line in stack.constraints).encode(),
            "image/lock.json": self.lock.model_dump_json().encode() + b"\n",
            "image/stack.json": record.dump(),
            "image/wiring.json": json_file(wiring),
        }

    @property
    def compiler(self) -> str | None:
        return host_compiler(self.stack)

    def _named(self) -> tuple[str, ...]:
        """List the locked packages that the spec names, and those whose files stand in for one of them."""
        named = {package.name for package in self.spec.packages if package.is_direct}
        named |= {source.name for source in self.stack.sources if source.address}
        replaced = {it.name for it in self.stack.wheels if it.source == "placeholder" and it.name in named}
        named |= {it.winner for it in substitutes_among(self.stack.packages) if it.loser in replaced}
        return tuple(sorted(named & self.stack.packages.keys()))
