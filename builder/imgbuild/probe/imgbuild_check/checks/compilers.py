"""The compile tier: each package that compiles kernels when it runs must compile one, with no GPU."""

from __future__ import annotations

import re

from imgbuild.frameworks import Compiler
from imgbuild.nvidia.gpus import gpu_number

from .. import fixes
from ..diagnosis import explain
from ..inventory import Inventory
from ..process import ProcessRunner, last_lines
from ..results import SKIPPED, WARNING, Check, conclude
from ..tracebacks import failure_of, involved_in, wants_a_driver
from .importing import REPAIR

_NO_HOST_COMPILER = r"cannot execute .cc1plus|(gcc|g\+\+|c\+\+)'?: (No such file|not found|command not found)"


def compile_check_id(compiler: Compiler) -> str:
    return f"compile.{compiler.name.replace('_', '-')}"


def architecture_to_compile_for(inventory: Inventory) -> int:
    """Choose the spec's newest GPU, or else Hopper where the CUDA knows it."""
    wanted = inventory.stack.required_gpus if inventory.stack else []
    return max(map(gpu_number, wanted), default=90 if (inventory.cuda_major() or 12) >= 12 else 80)


def check_compiler(inventory: Inventory, runner: ProcessRunner, compiler: Compiler) -> Check:
    check_id, package = compile_check_id(compiler), inventory.compilers[compiler]
    if runner.scratch is None:
        return Check(check_id, SKIPPED, "no folder is writable, and a compiler needs one")
    gpu = architecture_to_compile_for(inventory)
    answer = runner.worker("workers.frameworks.compile_for", compiler.name, gpu, env=runner.new_home())
    failure = failure_of(answer)
    if wants_a_driver(answer) or not (failure or answer.value["compiled"]):
        return Check(check_id, SKIPPED, f"the probe cannot drive the compiler of {package} without a GPU")
    if not failure:
        return conclude(check_id, [], f"{package.version} compiles {answer.value['compiled']} for sm_{gpu}")
    remedy = f"List {package.name} under `packages` in a spec, which then brings what its compiler needs."
    lacks_nvcc = inventory.stack and not inventory.stack.has_nvcc and compiler.runs_nvcc
    if inventory.is_locked(package):
        relock = f"The lock lacks its compiler. Run `imgbuild lock --upgrade-package {package.name}`."
        remedy = relock if lacks_nvcc else REPAIR
    answer = answer._replace(error=answer.error or last_lines(failure["error"]))
    finding = explain(inventory, f"{package} cannot compile for sm_{gpu}", answer, remedy)
    if not lacks_nvcc and re.search(_NO_HOST_COMPILER, f"{answer.error}\n{answer.output}"):
        finding = finding._replace(remedy="", fixes=(fixes.apt("g++"),))
    if inventory.stack and not inventory.is_locked(package) and not package.requested:
        # A child's `pip install torch` brings triton along, and breaks nothing that its parent promised.
        finding = finding._replace(status=WARNING)
    involved = () if lacks_nvcc else tuple(it.name for it in involved_in(inventory, failure))
    return conclude(check_id, [finding], "")._replace(involved=involved)
