"""Runs the three tiers, and gathers their checks into one result."""

from __future__ import annotations

import os
import shutil
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Callable, Dict, Sequence

from imgbuild.frameworks import triton

from .checks import architectures, linking, loading, packaging, paths, tools
from .checks.gpu import GpuResult, gpu_tier
from .fixes import dockerfile_lines
from .inventory import Inventory
from .process import ProcessRunner, last_lines
from .results import FAILED, PASSED, Check, gpu_status, overall_status

Plan = Dict[str, Callable[[], Check]]

FILE_CHECKS = {
    "files.stack": packaging.check_stack,
    "files.owners": packaging.check_owners,
    "files.intact": packaging.check_intact,
    "files.copies": packaging.check_copies,
    "files.search-path": paths.check_search_path,
    "files.driver": paths.check_driver_files,
    "files.needs": linking.check_needs,
    "files.symbols": linking.check_symbols,
    "files.architectures": architectures.check_architectures,
}


def run_tiers(
    inventory: Inventory, runner: ProcessRunner, only: Sequence[str] = ()
) -> tuple[list[Check], GpuResult]:
    """Run the checks. `only` narrows the run to those ids and tiers."""
    # These build on the rest of their tier.
    dependent = [name for name in only if name.startswith(("gpu.", "load.together", "load.replaced-path"))]
    only = [*only, *(name.partition(".")[0] for name in dependent)]

    def wanted(check_id: str) -> bool:
        return not only or check_id in only or check_id.partition(".")[0] in only

    # Each worker may map a whole framework, so a large machine is not used to the full.
    with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:

        def run(plan: Plan) -> list[Check]:
            try:
                return list(pool.map(_guarded, plan, plan.values()))
            except BaseException:
                runner.cancelled = True
                raise

        plan: Plan = {name: partial(check, inventory) for name, check in FILE_CHECKS.items()}
        plan.update(loading.load_checks(inventory, runner, {}))
        plan.update(_tool_checks(inventory, runner))
        checks = run({name: check for name, check in plan.items() if wanted(name)})

        passed = {check.id for check in checks if check.status == PASSED}
        names = [framework.name for framework in inventory.frameworks if f"load.{framework.name}" in passed]
        again = loading.load_checks(inventory, runner, loading.REPLACED)
        # On a host, LD_LIBRARY_PATH is a fair way to set up an environment.
        repeat = wanted("load.replaced-path") and (inventory.in_image or inventory.stack is not None)
        plan = {name: check for name, check in again.items() if repeat and name in passed}
        if len(names) > 1 and wanted("load.together"):
            plan = {"load.together": partial(loading.check_together, inventory, runner, names), **plan}
        second = run(plan)
        repeated = [check for check in second if check.id in again]
        checks += [check for check in second if check.id not in again]
        if repeated:
            checks.append(loading.check_replaced_path(inventory, repeated))

    for name, command in inventory.stack.probes.items() if inventory.stack else ():
        if wanted(f"spec.{name}"):
            checks.append(_guarded(f"spec.{name}", partial(tools.check_spec_probe, runner, name, command)))
    return checks, gpu_tier(inventory, runner) if wanted("gpu.driver") else GpuResult([])


def _tool_checks(inventory: Inventory, runner: ProcessRunner) -> Plan:
    plan: Plan = {}
    if triton.PACKAGES & set(inventory.packages):
        plan["load.triton"] = partial(tools.check_triton, inventory, runner)
    if any(
        framework.needs_ptxas and loading.uses_gpu(inventory, framework) for framework in inventory.frameworks
    ):
        plan["load.ptxas"] = partial(tools.check_ptxas, inventory, runner)
    found_nvcc = inventory.in_image and shutil.which("nvcc") is not None
    should_have_nvcc = inventory.stack.flavor == "devel" if inventory.stack else found_nvcc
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
