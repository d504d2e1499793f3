"""The GPUs that a stack claims, and the driver that each needs."""

from packaging.version import Version

from imgbuild.check.frameworks import compilers_behind, compiles_at_run_time
from imgbuild.check.gpus import can_target, gpu_number, runs_on
from imgbuild.check.nvidia import driver_suffices, minor_release
from imgbuild.fetch.rules import PROJECTS
from imgbuild.lock import Stack


def obstacle(stack: Stack, gpu: str) -> str | None:
    """Say what keeps a stack from a GPU, though its frameworks and NVIDIA's libraries may have code for it.

    Machine code also runs on the later GPUs of its family, but a compiler must know each by name.
    """
    packages, number = stack.packages, gpu_number(gpu)
    if compiles_at_run_time(packages) and not can_target(minor_release(stack.cuda), number):
        return f"CUDA {stack.cuda} cannot compile kernels for {gpu}"
    for name in compilers_behind(packages, number):
        return f"{name} {packages[name]} cannot compile kernels for {gpu}"
    return lacking_code(stack, gpu)


def lacking_code(stack: Stack, gpu: str) -> str | None:
    """Say which package's own kernels do not run on a GPU, as far as the lock has noted them."""
    code = {it.name: it.code for it in stack.wheels} | {it.name: it.gpus for it in stack.sources}
    lacking = (name for name in code if code[name] and not runs_on(code[name], gpu))
    return next((f"{name} {stack.packages[name]} has no code for {gpu}" for name in lacking), None)


def with_claimed_gpus(stack: Stack) -> Stack:
    return stack.model_copy(update={"gpus": tuple(gpu for gpu in stack.gpus if not obstacle(stack, gpu))})


def newer_drivers(stack: Stack) -> dict[str, str]:
    """Return the driver for each GPU that needs more than the stack's floor, since it is served by PTX."""
    if not stack.ptx_driver or driver_suffices(stack.driver, stack.ptx_driver):
        return {}
    versions = {name: Version(it) for name, it in stack.packages.items() if name in PROJECTS}
    rules = (rule for name, it in versions.items() if not it.local for rule in PROJECTS[name].matching(it))
    known = filter(None, [*(rule.code for rule in rules), *(wheel.code for wheel in stack.wheels)])
    machine_code = [[it for it in code if it.startswith("sm_")] for code in known]
    return {
        gpu: stack.ptx_driver for gpu in stack.gpus if not all(runs_on(code, gpu) for code in machine_code)
    }
