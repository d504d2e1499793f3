"""The GPUs that a stack claims, and the driver that each needs."""

from packaging.version import Version

from imgbuild.check.frameworks import compiles_at_run_time
from imgbuild.check.gpus import can_target, gpu_number, runs_on
from imgbuild.check.nvidia import driver_suffices
from imgbuild.fetch.rules import PROJECTS
from imgbuild.lock import Stack


def compilers_reach(stack: Stack, gpu: str) -> bool:
    """Machine code also runs on the later GPUs of its family, but a compiler must know each by name."""
    minor = ".".join(stack.cuda.split(".")[:2])
    return can_target(minor, gpu_number(gpu)) or not compiles_at_run_time(stack.packages)


def with_claimed_gpus(stack: Stack) -> Stack:
    return stack.model_copy(update={"gpus": tuple(gpu for gpu in stack.gpus if compilers_reach(stack, gpu))})


def newer_drivers(stack: Stack) -> dict[str, str]:
    """Return the driver for each GPU that needs more than the stack's floor, since it is served by PTX."""
    if not stack.ptx_driver or driver_suffices(stack.driver, stack.ptx_driver):
        return {}
    versions = {name: Version(it) for name, it in stack.packages.items() if name in PROJECTS}
    rules = (rule for name, it in versions.items() if not it.local for rule in PROJECTS[name].matching(it))
    machine_code = [[it for it in rule.code if it.startswith("sm_")] for rule in rules if rule.code]
    return {
        gpu: stack.ptx_driver for gpu in stack.gpus if not all(runs_on(code, gpu) for code in machine_code)
    }
