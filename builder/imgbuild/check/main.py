"""imgbuild-check: reads its command line, runs the tiers, and gathers their checks into one result."""

from __future__ import annotations

import argparse
import json
import os
import pwd
import re
import resource
import shutil
import signal
import sys
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Callable, Dict, Mapping, Sequence

from imgbuild.check import (
    companions,
    compilers,
    conda,
    installed,
    linking,
    loading,
    models,
    programs,
    service,
    verbs,
)
from imgbuild.check.conventions import normalise
from imgbuild.check.diagnosis import dockerfile_lines
from imgbuild.check.frameworks import FRAMEWORKS, TRITON
from imgbuild.check.gpu import GpuResult, gpu_tier, hiding_unfit, survey_gpus
from imgbuild.check.host_faults import origin_of
from imgbuild.check.importing import Imports, check_import
from imgbuild.check.inventory import Inventory, walk_image
from imgbuild.check.nvidia import FAMILIES, STACK_FILE, StackRecord, can_be_accepted, minor_release
from imgbuild.check.process import TIMEOUT, ProcessRunner, last_lines, scratch_folder
from imgbuild.check.results import (
    FAILED,
    GPU_REQUIRED,
    PASSED,
    SKIPPED,
    WARNING,
    Check,
    Finding,
    conclude,
    format_junit,
    gpu_status,
    overall_status,
    table,
)

_Plan = Dict[str, Callable[[], Check]]
_TIERS = ("files", "load", "import", "compile", "model", "spec", "service")
_FOR_ANY_USER = ("compile.torch", "load.programs", "load.verbs")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="imgbuild-check", description="Check this Python's CUDA stack.")
    add = parser.add_argument
    add("--json", action="store_true", help="print the result as JSON")
    add("--junit", metavar="FILE", help="also write the result as JUnit XML")
    add("--facts", action="store_true", help="print the versions and GPUs served as JSON, and check nothing")
    add("--require-gpu", action="store_true", help="fail if no GPU is visible")
    add("--only", action="append", default=[], metavar="ID", help="run only this check or tier; repeatable")
    add("--timeout", type=float, default=TIMEOUT, metavar="SECONDS", help="the limit for each process (300)")
    add("--stack", metavar="FILE", help=f"what should be installed ({STACK_FILE} in imgbuild's images)")
    add("--audit", action="store_true", help="search the whole file system, as `imgbuild audit` does")
    add("--guest", action="store_true", help=argparse.SUPPRESS)
    add("--image-user", help=argparse.SUPPRESS)
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.audit and not _has_glibc():
        parser.exit(126, "this Python does not run on glibc\n")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The checks provoke aborts, and a core file would end up in the child image's layer.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        result = _run(options)
    except KeyboardInterrupt:
        return 130
    if options.facts:
        print(json.dumps(result, indent=2))
        return 0
    if not result["checks"]:
        parser.error(f"no check here is called {' or '.join(options.only)}")
    text = json.dumps(result, indent=2) if options.json else table(result)
    sys.stdout.flush()
    sys.stdout.buffer.write(f"\n{text}\n".encode() if options.json else f"{text}\n".encode())
    if options.junit:
        try:
            with open(options.junit, "w", encoding="utf-8") as stream:
                stream.write(format_junit(result, parser.prog))
        except OSError as error:
            parser.exit(3, f"error: cannot write {options.junit}: {error.strerror}\n")
    return 0 if result["status"] == PASSED else 1


def _has_glibc() -> bool:
    try:
        return bool(os.confstr("CS_GNU_LIBC_VERSION"))
    except (ValueError, OSError):
        return False


def _is_stranger(user: str) -> bool:
    name = user.partition(":")[0] or "0"
    uids = [int(name)] if name.isdigit() else [it.pw_uid for it in pwd.getpwall() if it.pw_name == name]
    return os.getuid() not in uids or bool(os.statvfs("/").f_flag & os.ST_RDONLY)


def _run(options: argparse.Namespace) -> dict[str, Any]:
    walked = walk_image() if options.audit else []
    ours = os.path.realpath(sys.prefix) == "/opt/venv" and os.path.isdir(os.path.dirname(STACK_FILE))
    stack_file = options.stack or (STACK_FILE if ours else None)
    stack, unreadable = None, []
    try:
        stack = StackRecord.parse(Path(stack_file).read_bytes()) if stack_file else None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        remedy = "Build the image again, or use `imgbuild audit` if imgbuild did not make it."
        unreadable = [Check("files.stack", FAILED, f"cannot read {stack_file}: {reason}", remedy)]
    inventory = Inventory(stack, in_image=options.audit or stack_file == STACK_FILE, walked=walked)
    inventory.as_stranger = options.image_user is not None and _is_stranger(options.image_user)
    if options.facts:
        return _read_facts(inventory)
    if options.audit and not stack and not inventory.frameworks:
        _move_to_framework_environment(walked)

    with scratch_folder() as scratch:
        flags = ("-E", "-s") if options.guest else ()
        runner = ProcessRunner(options.timeout, scratch, flags, lends_home=not (stack and stack.for_any_user))
        checks, gpu = _run_tiers(inventory, runner, options.only)
    checks = [
        *unreadable,
        *(check for check in checks if not unreadable or check.id != "files.stack"),
        *gpu.checks,
    ]
    checks = [_apply_omit(check, stack) if stack else check for check in checks]
    checks = _apply_accept(checks, stack.accept if stack else {}, all_ran=not options.only)
    if options.require_gpu and summarise(checks, gpu)["gpu"] == "not-run":
        checks.append(GPU_REQUIRED)
    facts = _read_facts(inventory, guest=options.guest)
    return {**summarise(checks, gpu), "facts": facts, "wasted_bytes": installed.wasted_bytes(inventory)}


def _move_to_framework_environment(files: Sequence[str]) -> None:
    """Start again in the environment that has a framework. Many images activate it only in the entrypoint."""
    names = "|".join(framework.name for framework in FRAMEWORKS)
    pattern = re.compile(rf"(.*)/lib/python3\.(?:[89]|\d\d)/site-packages/(?:{names}|jaxlib)/")
    for prefix in dict.fromkeys(match[1] for match in map(pattern.match, files) if match):
        python = f"{prefix}/bin/python"
        if os.access(python, os.X_OK) and "IMGBUILD_CHECK_MOVED" not in os.environ:
            path = f"{prefix}/bin:{os.environ.get('PATH', '')}"
            arguments = [argument for argument in sys.argv if argument != "--guest"]
            os.execve(python, [python, *arguments], {**os.environ, "PATH": path, "IMGBUILD_CHECK_MOVED": "1"})


def _run_tiers(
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

        def start(plan: _Plan) -> list[Future[Check]]:
            return [pool.submit(_guarded, name, check) for name, check in plan.items()]

        def chosen(plan: _Plan) -> _Plan:
            return {name: check for name, check in plan.items() if wanted(name)}

        try:
            # The loads go first, so that what builds on them can start while the slow checks still run.
            loads = start(chosen(loading.load_checks(inventory, runner, {})))
            rest = start(chosen(_other_checks(inventory, runner)))
            passed = {future.result().id for future in loads if future.result().status == PASSED}
            names = loading.modules_to_load_together(inventory, passed)
            if len(names) > 1 and wanted("load.together"):
                rest += start({"load.together": partial(loading.check_together, inventory, runner, names)})
            # On a host, LD_LIBRARY_PATH is a fair way to set up an environment.
            repeat = wanted("load.replaced-path") and (inventory.in_image or inventory.stack is not None)
            again = loading.load_checks(inventory, runner, loading.REPLACED) if repeat else {}
            repeated = start({name: check for name, check in again.items() if name in passed})
            checks = [future.result() for future in (*loads, *rest)]
            if repeated:
                checks.append(loading.check_replaced_path(inventory, [it.result() for it in repeated]))
        except BaseException:
            runner.cancelled.set()
            raise

    parcel, stack = service.open_parcel(runner.scratch), inventory.stack
    probes = {f"spec.{name}": it for name, it in (stack.probes.items() if stack else ())}
    for name in filter(wanted, probes):
        if stack and stack.has_probe_files and not parcel:
            checks.append(
                Check(name, SKIPPED, "it may need `probe_files`, which only `imgbuild probe` brings")
            )
        else:
            folder = parcel.folder if parcel else None
            check = partial(compilers.check_spec_probe, inventory, runner, name, probes[name], folder)
            checks.append(_guarded(name, check))
    checks += service.check_service(inventory, runner, parcel, wanted) if parcel else ()
    return sorted(checks, key=lambda check: _TIERS.index(check.id.partition(".")[0]))


def _other_checks(inventory: Inventory, runner: ProcessRunner) -> _Plan:
    """Plan those that wait for no load check, the slowest first."""
    imports = Imports(inventory, runner)
    torch = inventory.packages.get("torch")
    compiles = inventory.stack and torch and not torch.version.startswith("1.")
    plan: _Plan = {
        **({"compile.torch": partial(compilers.check_torch_compile, inventory, runner)} if compiles else {}),
        **{
            compilers.compile_check_id(it): partial(compilers.check_compiler, inventory, runner, it)
            for it in inventory.compilers
        },
        **{
            f"model.{it['name']}": partial(models.check_model, inventory, runner, it)
            for it in models.image_models(inventory)
        },
        **{check_id: partial(check_import, imports, check_id) for check_id in imports.targets},
        "files.stack": partial(installed.check_stack, inventory),
        "files.requirements": partial(installed.check_requirements, imports, runner),
        "files.owners": partial(installed.check_owners, imports),
        "files.intact": partial(installed.check_intact, inventory),
        "files.copies": partial(installed.check_copies, inventory),
        "files.search-path": partial(linking.check_search_path, inventory),
        "files.driver": partial(linking.check_driver_files, inventory),
        "files.needs": partial(linking.check_needs, inventory),
        "files.symbols": partial(linking.check_symbols, inventory),
        "files.architectures": partial(companions.check_architectures, inventory),
    }
    if companions.torch_companions(inventory):
        plan["files.torch"] = partial(companions.check_torch_symbols, inventory)
    if companions.variant_groups(inventory):
        plan["load.variants"] = partial(companions.check_variants, inventory, runner)
    if inventory.stack and os.path.isfile(conda.NAMED_FILE):
        plan["load.conda"] = partial(conda.check_conda, imports, runner)
    if programs.packages_to_read(inventory):
        plan["load.programs"] = partial(programs.check_programs, inventory)
    if verbs.nccl_files(inventory):
        plan["load.verbs"] = partial(verbs.check_verbs, inventory, runner)
    if TRITON in inventory.compilers:
        plan["load.triton"] = partial(compilers.check_triton, inventory, runner)
    if any(
        framework.needs_ptxas and loading.uses_gpu(inventory, framework) for framework in inventory.frameworks
    ):
        plan["load.ptxas"] = partial(compilers.check_ptxas, inventory, runner)
    nvrtc = loading.library_to_open(inventory, "nvrtc")
    if nvrtc and inventory.stack and companions.compilers_cuda(inventory):
        plan["load.targets"] = partial(compilers.check_targets, inventory, runner, nvrtc)
    found_nvcc = inventory.in_image and shutil.which("nvcc") is not None
    should_have_nvcc = inventory.stack.has_nvcc if inventory.stack else found_nvcc
    if should_have_nvcc:
        plan["load.nvcc"] = partial(compilers.check_nvcc, inventory, runner)
    return plan


def _guarded(check_id: str, check: Callable[[], Check]) -> Check:
    """Run a check. A check that cannot finish has failed, and the others still run."""
    try:
        return check()
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        said = last_lines(f"{type(error).__name__}: {error}")
        return Check(
            check_id,
            FAILED,
            f"the check could not finish: {said}",
            "Fix the file that it names. If it names none, please report this as a fault of imgbuild.",
            f"in {place.name}, {os.path.basename(place.filename)}:{place.lineno}",
            origin=origin_of(said),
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


def _apply_omit(check: Check, stack: StackRecord) -> Check:
    """A check that lacks only what was left out tells what will not work. Imports must work."""
    if check.status == FAILED and check.id in _FOR_ANY_USER and not stack.for_any_user:
        return check._replace(status=WARNING)
    lacking, omitted = {fix.value for fix in check.fixes if fix.kind == "apt"}, stack.omitted
    is_chosen = lacking and all(it in omitted or (it.endswith("-dev") and "gcc" in omitted) for it in lacking)
    if is_chosen and check.id.startswith(("load.", "compile.")) and not check.about_cuda:
        reason = "`omit`, or a base without apt, leaves that out"
        return check._replace(status=WARNING, remedy="", fixes=(), accepted=reason)
    return check


def _apply_accept(checks: Sequence[Check], accept: Mapping[str, str], *, all_ran: bool) -> list[Check]:
    """Turn each accepted failure into a warning, and report the entries that match none."""

    def key(check: Check) -> str:
        tier, _, name = check.id.partition(".")
        return f"import.{normalise(name)}" if tier == "import" else check.id

    def judged(check: Check) -> Check:
        if check.status != FAILED or key(check) not in accept:
            return check
        if check.about_cuda or not can_be_accepted(check.id):
            return check._replace(summary=f"{check.summary}\n`accept` does not cover CUDA's own libraries")
        return check._replace(status=WARNING, accepted=accept[key(check)])

    ran = {key(check) for check in checks}
    failed = {key(check) for check in checks if check.status == FAILED}
    unused = [
        Finding(
            f"`accept` names {name}, which {'does not fail' if name in ran else 'is no check of this image'}",
            "Remove the entry, or correct its id.",
            status=WARNING,
        )
        for name in accept
        if name not in failed and (all_ran or name in ran)
    ]
    return [*map(judged, checks), *([conclude("accept.unused", unused, "")] if unused else [])]


def _read_facts(inventory: Inventory, *, guest: bool = False) -> dict[str, Any]:
    """Read the stack's versions and GPUs from its files.

    `guest` says that the running Python was brought along, and is not the image's.
    """
    stack, family = inventory.stack, FAMILIES.get(inventory.cuda_major() or 0)
    return {
        "cuda": _cuda_version(inventory),
        "cudnn": stack.cudnn if stack and stack.bundled_by else _version(inventory, "cudnn"),
        "python": None if guest else "{}.{}.{}".format(*sys.version_info),
        "driver": stack.driver if stack else family and family.driver,
        "gpus": companions.gpu_verdicts(inventory),
        "packages": {name: inventory.packages[name].version for name in sorted(inventory.packages)},
    }


def _version(inventory: Inventory, component: str) -> str | None:
    for library in inventory.main_libraries(component):
        if library.is_wheel and library.owner:
            return library.owner.version
        return os.path.basename(library.path).partition(".so.")[2]
    return None


def _cuda_version(inventory: Inventory) -> str | None:
    """Find CUDA's version.

    No file names the toolkit's patch release, so the record gives it as long as cudart agrees.
    """
    runtime = _version(inventory, "cudart")
    minor = minor_release(runtime) if runtime else None
    if inventory.stack and (minor is None or f"{inventory.stack.cuda}.".startswith(f"{minor}.")):
        return inventory.stack.cuda
    return minor
