"""Runs the tiers, and gathers their checks into one result."""

from __future__ import annotations

import os
import shutil
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Callable, Dict, Sequence

from imgbuild.frameworks import triton

from .checks import (
    architectures,
    companions,
    compilers,
    importing,
    linking,
    loading,
    packaging,
    paths,
    requirements,
    tools,
)
from .checks.gpu import GpuResult, gpu_tier
from .checks.survey import hiding_unfit, survey_gpus
from .fixes import dockerfile_lines
from .imports import Imports
from .inventory import Inventory
from .process import ProcessRunner, last_lines
from .results import FAILED, PASSED, Check, gpu_status, overall_status

Plan = Dict[str, Callable[[], Check]]

_TIERS = ("files", "load", "import", "compile", "spec")


def run_tiers(
    inventory: Inventory, runner: ProcessRunner, only: Sequence[str] = ()
) -> tuple[list[Check], GpuResult]:
    """Run the checks. `only` narrows the run to those ids and tiers."""
    # These build on the rest of their tier.
    dependent = [name for name in only if name.startswith(("gpu.", "load.together", "load.replaced-path"))]
    only = [*only, *(name.partition(".")[0] for name in dependent)]

    def wanted(check_id: str) -> bool:
        return not only or check_id in only or check_id.partition(".")[0] in only

    survey = survey_gpus(inventory, runner) if wanted("gpu.driver") else None
    with hiding_unfit(survey):
        checks = _without_a_gpu(inventory, runner, wanted)
    return checks, gpu_tier(inventory, runner, survey) if survey else GpuResult([])


def _without_a_gpu(inventory: Inventory, runner: ProcessRunner, wanted: Callable[[str], bool]) -> list[Check]:
    # Each worker may map a whole framework, so a large machine is not used to the full.
    with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:

        def start(plan: Plan) -> list[Future[Check]]:
            return [pool.submit(_guarded, name, check) for name, check in plan.items()]

        def chosen(plan: Plan) -> Plan:
            return {name: check for name, check in plan.items() if wanted(name)}

        try:
            # The loads go first, so that what builds on them can start while the slow checks still run.
            loads = start(chosen(loading.load_checks(inventory, runner, {})))
            imports = Imports(inventory, runner)
            slow = start(chosen({**_compile_checks(inventory, runner), **_import_checks(imports)}))
            rest = start(chosen({**_file_checks(imports, runner), **_tool_checks(inventory, runner)}))
            passed = {future.result().id for future in loads if future.result().status == PASSED}
            names = loading.modules_to_load_together(inventory, passed)
            if len(names) > 1 and wanted("load.together"):
                rest += start({"load.together": partial(loading.check_together, inventory, runner, names)})
            # On a host, LD_LIBRARY_PATH is a fair way to set up an environment.
            repeat = wanted("load.replaced-path") and (inventory.in_image or inventory.stack is not None)
            again = loading.load_checks(inventory, runner, loading.REPLACED) if repeat else {}
            repeated = start({name: check for name, check in again.items() if name in passed})
            checks = [future.result() for future in (*loads, *slow, *rest)]
            if repeated:
                checks.append(loading.check_replaced_path(inventory, [it.result() for it in repeated]))
        except BaseException:
            runner.cancelled = True
            raise

    for name, command in inventory.stack.probes.items() if inventory.stack else ():
        if wanted(f"spec.{name}"):
            checks.append(
                _guarded(f"spec.{name}", partial(tools.check_spec_probe, inventory, runner, name, command))
            )
    return sorted(checks, key=lambda check: _TIERS.index(check.id.partition(".")[0]))


def _file_checks(imports: Imports, runner: ProcessRunner) -> Plan:
    inventory = imports.inventory
    plan: Plan = {
        "files.stack": partial(packaging.check_stack, inventory),
        "files.requirements": partial(requirements.check_requirements, imports, runner),
        "files.owners": partial(packaging.check_owners, imports),
        "files.intact": partial(packaging.check_intact, inventory),
        "files.copies": partial(packaging.check_copies, inventory),
        "files.search-path": partial(paths.check_search_path, inventory),
        "files.driver": partial(paths.check_driver_files, inventory),
        "files.needs": partial(linking.check_needs, inventory),
        "files.symbols": partial(linking.check_symbols, inventory),
        "files.architectures": partial(architectures.check_architectures, inventory),
    }
    if companions.torch_companions(inventory):
        plan["files.torch"] = partial(companions.check_torch_symbols, inventory)
    if companions.variant_groups(inventory):
        plan["load.variants"] = partial(companions.check_variants, inventory, runner)
    return plan


def _import_checks(imports: Imports) -> Plan:
    return {check_id: partial(importing.check_import, imports, check_id) for check_id in imports.targets}


def _compile_checks(inventory: Inventory, runner: ProcessRunner) -> Plan:
    return {
        compilers.compile_check_id(compiler): partial(compilers.check_compiler, inventory, runner, compiler)
        for compiler in inventory.compilers
    }


def _tool_checks(inventory: Inventory, runner: ProcessRunner) -> Plan:
    plan: Plan = {}
    if triton.COMPILER in inventory.compilers:
        plan["load.triton"] = partial(tools.check_triton, inventory, runner)
    if any(
        framework.needs_ptxas and loading.uses_gpu(inventory, framework) for framework in inventory.frameworks
    ):
        plan["load.ptxas"] = partial(tools.check_ptxas, inventory, runner)
    nvrtc = loading.library_to_open(inventory, "nvrtc")
    if nvrtc and inventory.stack and architectures.compilers_cuda(inventory):
        plan["load.targets"] = partial(tools.check_targets, inventory, runner, nvrtc)
    found_nvcc = inventory.in_image and shutil.which("nvcc") is not None
    should_have_nvcc = inventory.stack.has_nvcc if inventory.stack else found_nvcc
    if should_have_nvcc:
        plan["load.nvcc"] = partial(tools.check_nvcc, inventory, runner)
    return plan


def _guarded(check_id: str, check: Callable[[], Check]) -> Check:
    """Run a check. A check that cannot finish has failed, and the others still run."""
    try:
        return check()
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Check(
            check_id,
            FAILED,
            f"the check could not finish: {last_lines(f'{type(error).__name__}: {error}')}",
            "Mend the file that it names. If it names none, please report this as a fault of imgbuild.",
            f"in {place.name}, {os.path.basename(place.filename)}:{place.lineno}",
        )


def summarise(checks: Sequence[Check], gpu: GpuResult) -> dict[str, Any]:
    statuses = [(check.id, check.status) for check in checks]
    return {
        "status": overall_status(statuses),
        "gpu": gpu_status(statuses),
        "gpus": list(gpu.gpus),
        "driver": gpu.driver,
        "checks": [check.to_json() for check in checks],
        "dockerfile": dockerfile_lines(fix for check in checks for fix in check.fixes),
    }
